"""From a TE graph to the fewest sweeps over memory."""
