"""The target `kernel`: a one-sided program as C++ of our own, for CUDA and for host threads."""
