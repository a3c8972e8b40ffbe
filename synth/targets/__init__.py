"""The runtimes: for each, its limits, lowering, verifier, reader and writer."""
