"""Textbook routes and schedules: warm starts for the solver, and what it is compared with."""
