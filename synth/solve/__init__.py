"""Ways to make a schedule. Only `linear` imports OR-Tools."""
