import os
import subprocess
import sys
from pathlib import Path

import synth

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "accuracy.py"
SIZES = [1 << 10, 1 << 20, 1 << 25, 1 << 30]
INDEX = """\
file,collective,gpu,sku,nodes,gpus_per_node,nic,nics_per_node,library,algo,plan
good.csv,all_gather,A100-SXM4,DGX A100,4,8,InfiniBand HDR 200G,8,NCCL,,
good.csv,allgather,A100-SXM4,DGX A100,4,8,RoCE 100G,2,NCCL,,
good.csv,allgather,T4,a workstation,1,4,,,NCCL,,
good.csv,allgather,A100-PCIe-40GB,a server,1,4,,,NCCL,,
good.csv,allgather,H100-SXM5,a server,1,16,,,NCCL,,
good.csv,sendrecv,H100-SXM5,DGX H100,1,8,,,NCCL,,
good.csv,allreduce,H100-SXM5,DGX H100,1,8,,,NCCL,CollNet,
good.csv,allreduce,H100-SXM5,DGX H100,1,8,,,MSCCL++,,
good.csv,allreduce,H100-SXM5,DGX H100,1,8,,,MSCCL,,lost.xml
good.csv,allreduce,H100-SXM5,DGX H100,two,8,,,NCCL,,
lost.csv,allreduce,H100-SXM5,DGX H100,1,8,,,NCCL,,
empty.csv,allreduce,H100-SXM5,DGX H100,1,8,,,NCCL,,
"""


def test_the_benchmark_scores_other_sweeps_and_skips_those_it_cannot_predict(tmp_path):
    predictions = synth.cost(synth.cluster("dgx-a100", nodes=4), "nccl:allgather", SIZES)
    rows = [f"{each.size_bytes},{each.time_us}" for each in predictions]
    (tmp_path / "good.csv").write_text("\n".join(["size_bytes,time_us", *rows]))
    (tmp_path / "empty.csv").write_text("size_bytes,time_us\n")
    (tmp_path / "index.csv").write_text(INDEX)
    command = [sys.executable, SCRIPT, "--data", tmp_path, "--sweeps-only"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert printed.count(".csv | ") == 10
    row = next(line for line in printed.splitlines() if "catalogue machines, all sizes | 4 |" in line)
    assert row.endswith("| 0.0% |")  # as shipped
    assert "| Stock library, other machines | 4 |" in printed
