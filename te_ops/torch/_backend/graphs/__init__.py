"""What the passes ask of an FX graph, and how they edit one."""
