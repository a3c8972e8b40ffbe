"""`synth job`: its time and memory, what sharing costs, and what planning two jobs together gains."""

from __future__ import annotations

import json
import random
import statistics
import tempfile
from pathlib import Path

from measure import print_details, print_table, run_synth

import synth
from synth.importers.loading import build
from synth.topology.schema import Description, Fabric
from synth.units import format_time

MODELS = {
    "Llama-405B": {
        "hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126,
        "num_attention_heads": 128, "num_key_value_heads": 8, "vocab_size": 128256,
    },
    "DeepSeek-V3": {
        "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128,
        "vocab_size": 129280, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128, "n_routed_experts": 256, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 3,
    },
}  # fmt: skip
LAYOUTS = {"Llama-405B": "--tp 8 --pp 16 --sp --seq 8192", "DeepSeek-V3": "--ep 64 --pp 16"}
FABRICS = {"non-blocking": "", "4:1 between pods of 96 nodes": "nodes_per_pod = 96\noversubscription = 4"}
RANKS = {"Llama-405B": (1536, 15360, 16384), "DeepSeek-V3": (2048, 20480)}
PAIRS = 20


def model_rows(folder):
    for name, config in MODELS.items():
        (folder / "config.json").write_text(json.dumps(config))
        for fabric, keys in FABRICS.items():
            for ranks in RANKS[name]:
                (folder / "c.toml").write_text(f'node = "ndv5"\nnodes = {ranks // 8}\n[fabric]\n{keys}\n')
                options = "--model", folder / "config.json", *LAYOUTS[name].split(), "--json"
                run = run_synth("job", folder / "c.toml", *options)
                times = (format_time(run.json[key]) for key in ("baseline_us", "time_us", "bound_us"))
                yield [name, f"{ranks:,}", fabric, f"{run.cpu_s:.1f}", f"{run.peak_mb:.0f}", *times]


def write_trace(path, size_bytes):
    """Like a profiler's: of 100 events, 10 are kernels and 2 are a collective."""
    operator = {"External id": 2098, "Record function id": 1958, "Input Dims": [[8, 4096], []], "Ev Idx": 49}
    call = {"Collective name": "allreduce", "In msg nelems": 1 << 22, "Out msg nelems": 1 << 22}
    call |= {"Group size": 8, "dtype": "Float", "Process Group Ranks": str(list(range(8)))}
    kinds = [("cpu_op", "aten::addmm", operator)] * 88 + [("kernel", "gemm", operator)] * 10
    kinds += [("cpu_op", "record_param_comms", call), ("kernel", "ncclDevKernel_AllReduce", call)]
    lines = [json.dumps({"ph": "X", "cat": c, "name": n, "dur": 90.5, "args": a})[:-1] for c, n, a in kinds]
    with path.open("w") as stream:
        stream.write('{"schemaVersion": 1, "distributedInfo": {"rank": 0, "world_size": 8}, "traceEvents": [')
        rounds = 0
        while stream.tell() < size_bytes:
            rounds += 1
            stream.writelines(f'{line}, "ts": {1e4 * rounds + 100 * n}}},\n' for n, line in enumerate(lines))
        stream.write("{}]}")
    return rounds


def trace_row(folder):
    calls = write_trace(folder / "trace.json", 10**9)
    run = run_synth("job", "ndv5", folder / "trace.json", "--json")
    assert run.json["calls"][0]["count"] == calls
    return ["1 GB", f"{100 * calls:,}", f"{run.cpu_s:.1f}", f"{run.peak_mb:.0f}"]


def job_file(path, collective, groups, size, hosts=None):
    where = f"hosts = {json.dumps(hosts)}\n" if hosts else ""
    call = f'collective = "{collective}"\ngroups = {json.dumps(groups)}\nsize = "{size}"'
    path.write_text(f"{where}[layout]\ntp = 8\ndp = 8\n[[calls]]\n{call}\n")
    return path


def sibling_row(folder, node):
    jobs = (job_file(folder / "job.toml", "allreduce", groups, "1GB") for groups in (["0-63:8"], "dp"))
    alone_us, together_us = (synth.job(node, job, target="nccl").baseline_us for job in jobs)
    return [node, format_time(alone_us), format_time(together_us), f"{together_us / alone_us:.2f}x"]


def pair_row(folder, name, names_hosts):
    """Two jobs of 8 nodes, each with one seeded call, among 24 nodes of which up to 4 are drained."""
    gains, over_stock = [], []
    for seed in range(PAIRS):
        rng = random.Random(seed)
        hosts = [f"node{number}" for number in rng.sample(range(24), 24)]
        fabric = Fabric(kind="fat-tree", nodes_per_leaf=4, oversubscription=4)
        drained = dict.fromkeys(hosts[16 : 16 + rng.randrange(5)], 0)
        cluster = build(Description(node="ndv5", nodes=24, fabric=fabric, faults=drained))
        kinds, sizes = ["allreduce", "allgather", "reducescatter", "alltoall"], ["4MB", "32MB", "256MB"]
        jobs = [
            job_file(folder / f"{n}.toml", rng.choice(kinds), "dp", rng.choice(sizes), own * names_hosts)
            for n, own in enumerate((hosts[:8], hosts[8:16]))
        ]
        plans = synth.job(cluster, jobs)
        gains += [plan.separate_us / plan.time_us for plan in plans]
        over_stock += [plan.baseline_us / plan.time_us for plan in plans]
    figures = min(gains), statistics.geometric_mean(gains), max(gains), statistics.geometric_mean(over_stock)
    return [name, *(f"{figure:.2f}x" for figure in figures)]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        header = ["Model", "GPUs", "Fabric", "CPU s", "Peak MB", "NCCL", "synth", "Bound"]
        print_details("Each size", header, rows := list(model_rows(folder)))
        largest = {(row[0], row[2]): row for row in rows}.values()
        print_table("A step of a large model on ndv5; the last three columns are predicted", header, largest)
        print_table("A large profiler trace", ["Size", "Events", "CPU s", "Peak MB"], [trace_row(folder)])
        print_details(
            "NCCL's allreduce of 1 GiB over 8 nodes, predicted",
            ["Node", "One data-parallel group", "All 8 at once", "Ratio"],
            (sibling_row(folder, node) for node in ("p4d", "ndv4")),
        )
        cases = ("Scattered, as the jobs name them", True), ("For synth to choose", False)
        print_table(
            f"{PAIRS} pairs of jobs on a 4:1 fat tree: each job's predicted gain over planning apart",
            ["Hosts", "Least", "Geometric mean", "Most", "Mean gain over NCCL"],
            (pair_row(folder, *case) for case in cases),
        )


if __name__ == "__main__":
    main()
