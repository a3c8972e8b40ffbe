"""Candidates in, the cheapest verified plan out."""
