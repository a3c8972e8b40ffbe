"""Rings, meshes and tori of GPUs, which relay everything that is not for a neighbour."""

from __future__ import annotations

import math
import re

import numpy as np

from synth.arrays import Ints
from synth.topology.documents import WordError
from synth.topology.schema import MAX_NODE_GPUS, Link, Node

LINK_RATE = "50 GB/s"


def is_grid(name: str) -> bool:
    return name.lower().startswith(("ring:", "mesh:", "torus:"))


def grid_node(name: str) -> Node:
    """`ring:8`, `mesh:4x8` or `torus:4x4x4`, with ranks in row-major order."""
    wraps, grid = _parse(name)
    pairs: set[tuple[int, int]] = set()
    for axis in range(grid.ndim):
        lines = np.moveaxis(grid, axis, 0)
        ends = (lines, np.roll(lines, -1, 0)) if wraps and len(lines) > 2 else (lines[:-1], lines[1:])
        pairs.update(zip(*(end.ravel().tolist() for end in ends), strict=True))
    links = tuple(Link(between=(f"gpu{a}", f"gpu{b}"), bandwidth=LINK_RATE) for a, b in sorted(pairs))
    return Node(gpus=grid.size, links=links)


def grid_symmetry(name: str) -> Ints:
    """A grid for `Shifts`: the translations of a torus, or the reflections of a mesh's even axes."""
    wraps, grid = _parse(name)
    if wraps:
        return grid[None]
    even = [axis for axis, length in enumerate(grid.shape) if length % 2 == 0]
    for axis in even:
        near, far = np.split(grid, 2, axis)
        grid = np.stack([near, np.flip(far, axis)], axis=-1)
    return grid.reshape(-1, *[2] * len(even))


def _parse(name: str) -> tuple[bool, Ints]:
    match = re.fullmatch(r"(ring(?=:\d+$)|mesh|torus):(\d{1,9}(?:x\d{1,9}){0,11})", name.lower(), re.ASCII)
    shape = [int(length) for length in match[2].split("x")] if match else [0]
    if not match or min(shape) < 1:
        raise WordError(f"Cannot read the graph {name[:80]!r}. Write ring:8, mesh:4x8 or torus:4x4x4.", name)
    if math.prod(shape) > MAX_NODE_GPUS:
        raise WordError(
            f"{name} is past the limit of {MAX_NODE_GPUS:,} GPUs in a graph. Give a smaller one.", name
        )
    grid = np.arange(math.prod(shape))
    return match[1] != "mesh", grid.reshape([length for length in shape if length > 1] or [1])
