"""Ways to make a schedule. Only this package imports OR-Tools."""
