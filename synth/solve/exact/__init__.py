"""The step model: the latency/bandwidth frontier of a small cluster, with proofs."""
