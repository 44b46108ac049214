"""The passes over a whole graph, before it is cut into regions."""
