"""The step of each hop."""
