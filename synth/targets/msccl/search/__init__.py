"""Which lowerings to try."""
