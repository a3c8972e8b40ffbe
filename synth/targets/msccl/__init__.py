"""MSCCL XML, as Azure's executor, RCCL and the legacy runtime load it."""
