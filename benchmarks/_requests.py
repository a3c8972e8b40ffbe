"""Seeded requests for plans. Run as a script, it prints their predicted times under any release of synth."""

import json
import random
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import synth

COLLECTIVES = ("allgather", "reducescatter", "allreduce", "alltoall")
SCALED = ("ndv4", "ndv5", "ndv4", "ndv5", "ndv2", "mi300x")
ALONE = ("torus:4x4", "ring:8", "mesh:3x3", "mi250", "ncv4", "dgx2")


@dataclass(frozen=True)
class Request:
    node: str
    nodes: int
    fabric: str
    faults: tuple[tuple[str, float], ...]
    collective: str
    size_bytes: int
    target: str | None

    def __str__(self):
        faults = "".join(f", {name} at {share}" for name, share in self.faults)
        where = f"{self.nodes} x {self.node}" + f" {self.fabric}" * (self.nodes > 1)
        return f"{where}{faults}: {self.collective} of {self.size_bytes} for {self.target or 'XML'}"

    def cluster(self):
        text = f'format = 1\nnode = "{self.node}"\n'
        text += f'nodes = {self.nodes}\n[fabric]\nkind = "{self.fabric}"\n' * (self.nodes > 1)
        text += "[faults]\n" + "".join(f'"{name}" = {share}\n' for name, share in self.faults)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "cluster.toml")).write_text(text)
            return synth.cluster(path)

    def plan(self, **options):
        return synth.plan(self.cluster(), self.collective, self.size_bytes, target=self.target, **options)

    def larger(self):
        return replace(self, size_bytes=2 * self.size_bytes)

    def slower(self):
        """One more NIC or cable at half its rate."""
        cable = "gpu0-nvswitch" if self.node in ("ndv4", "ndv5", "dgx2") else "gpu0-gpu1"
        return replace(self, faults=(*self.faults, ("node0/nic0" if self.nodes > 1 else cable, 0.5)))


def request(seed):
    """Up to 64 GPUs, and 1 KiB to 1 GiB. A third of the sizes are no power of two."""
    draw = random.Random(seed)
    node = draw.choice(ALONE if draw.random() < 0.25 else SCALED)
    nodes = 1 if node in ALONE else draw.choice((1, 2, 2, 3, 4, 4, 8))
    faults = ()
    if nodes > 1 and node != "ndv2" and draw.random() < 0.3:
        faults = ((f"node1/nic{draw.randrange(8)}", draw.choice((0, 0.5))),)
    return Request(
        node,
        nodes,
        draw.choice(("rail-optimized", "rail-optimized", "rail-only")),
        faults,
        draw.choice(COLLECTIVES),
        draw.choice((8, 8, 8, 8, 8, 8, 9, 11, 12)) << draw.randint(7, 27),
        draw.choice((None,) * 7 + ("torch", "torch", "schedule")),
    )


if __name__ == "__main__":
    print(json.dumps([round(request(seed).plan().time_us, 3) for seed in range(int(sys.argv[1]))]))
