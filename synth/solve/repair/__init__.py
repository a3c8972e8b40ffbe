"""Routes for a healthy cluster, adapted to its faults or to a sketch."""
