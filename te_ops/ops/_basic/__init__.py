"""Small ops that belong to no family."""
