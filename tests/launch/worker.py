"""One rank of a job: calls `synth.init`, and reports what its runtime would find."""

import hashlib
import json
import os
import sys
from pathlib import Path

import synth

setup = synth.init("ndv4", fabric="rail-only", collectives="alltoall", effort="low")
plans = Path(os.environ["MSCCL_ALGO_DIR"]).iterdir()
checksums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in plans}
report = {"source": setup.source, "ranks": setup.ranks, "plans": checksums}
Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(report))
