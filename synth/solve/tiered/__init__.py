"""Schedules for large clusters with faults or ragged ends, at a cost in proportion to their size."""
