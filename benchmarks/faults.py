"""What dead NICs cost, what the order of hosts costs, and how long large clusters take to read."""

import tempfile
from pathlib import Path

from measure import print_details, print_table, run_synth

from synth.files import data_folder

ALTERNATING = (data_folder("topologies") / "examples" / "custom.toml").read_text()
IN_ORDER = ALTERNATING.replace("01,03,05,07", "01-04").replace("02,04,06,08", "05-08")


def planned(text, collective):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "cluster.toml").write_text(text)
        return run_synth("plan", path, collective, "--size", "1GB", "--ideal", "--json")


def with_dead_nics(nodes, fabric, dead):
    faults = "".join(f'"node1/nic{nic}" = 0\n' for nic in range(dead))
    return f'format = 1\nnode = "ndv4"\nnodes = {nodes}\n[fabric]\nkind = "{fabric}"\n[faults]\n{faults}'


def degradation(nodes, counts):
    for fabric in ("rail-optimized", "rail-only"):
        for collective in ("allgather", "alltoall"):
            healthy, *hurt = (planned(with_dead_nics(nodes, fabric, k), collective) for k in (0, *counts))
            kept = (healthy.json["busiest_link_us"] / run.json["busiest_link_us"] for run in hurt)
            cells = (f"{share / (1 - dead / 8):.1%}" for share, dead in zip(kept, counts, strict=True))
            yield fabric, collective, *cells, f"{max(run.cpu_s for run in hurt):.1f}"


def host_orders():
    for name, text in (("in order", IN_ORDER), ("alternating", ALTERNATING)):
        plan = planned(text, "allreduce").json
        yield name, f"{plan['busiest_link_us']:.0f}", f"{plan['time_us']:.0f}"


def reading():
    for arguments in ("ndv4 --nodes 128", "ndv4 --nodes 16384", "gb200 --nodes 32760", "torus:16x16x16"):
        run = run_synth("topology", "show", *arguments.split(), "--json")
        yield f"`{arguments}`", f"{run.json['gpus']:,}", f"{run.cpu_s:.1f}", f"{run.peak_mb:.0f}"


def main():
    for nodes, counts in ((4, (1, 2, 3, 4)), (8, (1, 4))):
        title = (
            f"Link throughput with k dead NICs on {nodes} ndv4 nodes, against (8 - k)/8 of the healthy one"
        )
        header = "Fabric", "Collective", *(f"k = {dead}" for dead in counts), "Slowest plan, CPU s"
        (print_table if nodes == 4 else print_details)(title, header, degradation(nodes, counts))
    header = "Hosts", "Busiest link, us", "Predicted, us"
    print_details("Allreduce of 1 GiB on 8 nodes under two leaves and a 4:1 spine", header, host_orders())
    header = "Cluster", "GPUs", "CPU s", "Peak MB"
    print_details("`synth topology show`, which also finds the symmetry", header, reading())


if __name__ == "__main__":
    main()
