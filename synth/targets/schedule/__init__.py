"""The schedule as it is, for other tools: no runtime, no limits, and a price on links alone."""
