"""Putting tuned plans in effect for a job."""
