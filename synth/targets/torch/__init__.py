"""A schedule as stages of point-to-point calls, which `synth.torch` runs. Nothing here needs PyTorch."""
