"""What `import torch` runs in every program of an environment that has synth.

It stands outside the package so that it imports nothing, not even a program's own `synth.py`.
"""

import os


def load() -> None:
    if os.environ.get("SYNTH_INTERCEPT"):
        from synth.torch.interception import install

        install()
