"""MSCCL++ execution plans: one-sided writes, signals and waits."""
