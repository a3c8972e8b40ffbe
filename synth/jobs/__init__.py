"""A job's calls, planned together on a shared fabric."""
