"""Predicted times of plans and of the stock library, and the fit of their constants."""
