"""From a TE graph to loop nests."""
