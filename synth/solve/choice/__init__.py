"""Whole chunks to routes, and whole connections to spines, by CP-SAT."""
