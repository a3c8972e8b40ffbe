"""The predicted time of an MSCCL program: by formula, and by simulation."""
