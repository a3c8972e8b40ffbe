"""Permutations of the ranks that map a coloured graph onto itself: checking them, and finding them."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from synth.arrays import Ints, row_keys
from synth.shifts import Shifts

MAX_SEARCHED_EDGES = 20_000
_SAMPLES = 64


@dataclass(frozen=True, eq=False)
class Graph:
    """Every edge is listed in both directions."""

    vertices: int
    vertex_of_rank: Ints
    tail: Ints
    head: Ints
    colour: Ints

    def edge_images(self, image_of_rank: Ints) -> Ints | None:
        """Where each edge goes when the ranks go there. None if no way to move the rest is found.

        A switch is known by where it stands among the ranks, so it goes to the switch that stands likewise
        among their images. Switches that stand alike keep their order. The result is checked edge by edge.
        """
        vertex_order, rounds = self._places
        marks = self._marks(np.argsort(image_of_rank))
        image = np.empty(self.vertices, np.int64)
        image[vertex_order] = np.argsort([next(marks) for _ in range(rounds)][-1], kind="stable")
        keys, edge_order = self._edges
        moved = self._keys(image[self.tail], image[self.head])
        order = np.argsort(moved, kind="stable")
        if np.any(moved[order] != keys) or np.any(
            image[self.vertex_of_rank] != self.vertex_of_rank[image_of_rank]
        ):
            return None
        edge_image = np.empty_like(order)
        edge_image[order] = edge_order
        return edge_image

    @cached_property
    def looks(self) -> Ints:
        """Of each rank: a number that it shares with every rank that an automorphism may take it to."""
        mark = np.isin(np.arange(self.vertices), self.vertex_of_rank).astype(np.uint64)
        for _ in range(8):
            np.add.at(mark, self.tail, _mixed(mark[self.head] + _mixed(~self.colour.astype(np.uint64))))
        return np.unique(mark[self.vertex_of_rank], return_inverse=True)[1]

    def _keys(self, tail: Ints, head: Ints) -> Ints:
        return (tail * self.vertices + head) * (int(self.colour.max(initial=0)) + 1) + self.colour

    @cached_property
    def _edges(self) -> tuple[Ints, Ints]:
        keys = self._keys(self.tail, self.head)
        order = np.argsort(keys, kind="stable")
        return keys[order], order

    @cached_property
    def _places(self) -> tuple[Ints, int]:
        """The vertices in the order of their marks, and the rounds after which marks tell no more apart."""
        marks, distinct, rounds = self._marks(np.arange(len(self.vertex_of_rank))), -1, 0
        best = current = next(marks)
        while (count := int(np.count_nonzero(np.diff(np.sort(current))))) > distinct:
            best, distinct, rounds, current = current, count, rounds + 1, next(marks)
        return np.argsort(best, kind="stable"), rounds

    def _marks(self, label_of_rank: Ints) -> Iterator[Any]:
        """Round by round: a hash of what each vertex sees, starting from the ranks' labels."""
        mark = np.zeros(self.vertices, np.uint64)
        mark[self.vertex_of_rank] = _mixed(label_of_rank.astype(np.uint64) + np.uint64(1))
        tail, head, salt = self._unlabelled_edges
        while True:
            mark = mark.copy()
            np.add.at(mark, tail, _mixed(mark[head] + salt))
            yield mark

    @cached_property
    def _unlabelled_edges(self) -> tuple[Ints, Ints, Any]:
        rows = ~np.isin(self.tail, self.vertex_of_rank, kind="table")
        return self.tail[rows], self.head[rows], _mixed(~self.colour[rows].astype(np.uint64))


def _mixed(values: Any) -> Any:
    """The finalizer of SplitMix64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def generator(grid: Ints, axis: int) -> Ints:
    """The image of each rank under one step along an axis."""
    image = np.empty(grid.size, np.int64)
    image[grid.ravel()] = np.roll(grid, -1, axis).ravel()
    return image


def confirmed(graph: Graph, grid: Ints) -> tuple[Ints, list[Ints]]:
    """The grid with only those axes that are symmetries of the graph, and what each does to the edges."""
    images = {a: graph.edge_images(generator(grid, a)) for a in range(1, grid.ndim) if grid.shape[a] > 1}
    kept = {axis: image for axis, image in images.items() if image is not None}
    shape = [grid.shape[axis] for axis in kept]
    return np.moveaxis(grid, list(kept), range(-len(kept), 0)).reshape(-1, *shape), list(kept.values())


def enlarged(graph: Graph, grid: Ints, tiers: Sequence[Ints]) -> Ints:
    """The largest grid found by adding axes to this one, or to none. The search is seeded and bounded.

    The first attempts add the axes that stay inside each tier's groups before those that cross them.
    """
    if len(grid) == 1 or len(graph.tail) > 2 * MAX_SEARCHED_EDGES:
        return grid
    fewest = grid.size // np.gcd.reduce(np.bincount(graph.looks))  # orbits: each lies within one look
    best, chance = grid, random.Random(0)
    none, anywhere = np.arange(grid.size), np.zeros(grid.size, np.int64)
    attempts = [(grid, tiers), (none, tiers), (none, ()), (none, ())]
    for found, stages in attempts[: 4 if grid.size <= 256 else 1]:
        for within in (*stages, anywhere):
            while min(len(best), len(found)) > fewest:
                if (larger := _with_axis(graph, found, within, chance)) is None:
                    break
                found = larger
        found = confirmed(graph, found)[0]
        best = found if len(found) < len(best) else best
    return best


def _with_axis(graph: Graph, grid: Ints, within: Ints, chance: random.Random) -> Ints | None:
    """One more axis, as long as can be: an automorphism that commutes with the shifts and fixes no orbit."""
    generators, shifts = _centralizer(graph, grid, within), Shifts(grid)
    longest: list[Ints] = []
    element: Ints = np.arange(grid.size)
    for _ in range(_SAMPLES if generators else 0):
        for step in generators:
            element = step[element] if chance.random() < 0.5 else element
        longest = max(longest, _free_powers(element, shifts), key=len)
        if len(longest) == len(grid):
            break
    if len(longest) < 2:
        return None
    orbits = np.array([shifts.orbit(power[shifts.representatives]) for power in longest])
    firsts = grid[orbits.min(axis=0) == np.arange(len(grid))]
    return np.stack([power[firsts] for power in longest], axis=-1)


def _free_powers(element: Ints, shifts: Shifts) -> list[Ints]:
    """The largest group of the element's powers in which all but the first move every orbit."""
    identity, orbit = np.arange(len(element)), shifts.orbit(np.arange(len(element)))
    powers: list[Ints] = [identity]
    while not np.array_equal(power := element[powers[-1]], identity):
        if len(powers) == 256:
            return []
        powers.append(power)
    moves_all = (orbit[np.array(powers)] != orbit).all(axis=1)
    strides = (s for s in range(1, len(powers) + 1) if len(powers) % s == 0 and moves_all[s::s].all())
    return powers[:: next(strides)]


def _centralizer(graph: Graph, grid: Ints, within: Ints) -> list[Ints]:
    """Generators of the automorphisms that commute with the shifts and keep ranks `within` their groups.

    igraph colours only vertices, so each edge gets one in its middle, and each step of a shift gets two.
    """
    once, ranks = graph.tail < graph.head, graph.vertex_of_rank
    middle = graph.vertices + np.arange(np.count_nonzero(once))
    edges = [(graph.tail[once], middle), (middle, graph.head[once])]
    colours = [np.zeros(graph.vertices, np.int64), 2 * grid.ndim + graph.colour[once]]
    colours[0][ranks] = -2 - within
    for axis in range(1, grid.ndim):
        start, end = sum(map(len, colours)) + np.arange(2 * grid.size).reshape(2, -1)
        edges += [(ranks, start), (start, end), (end, ranks[generator(grid, axis)])]
        colours.append(np.repeat([2 * axis, 2 * axis + 1], grid.size))
    colour = row_keys(np.concatenate(colours))
    coloured = _igraph().Graph(len(colour), np.hstack(edges).T.tolist())
    found = coloured.automorphism_group(color=colour.tolist())
    rank_of_vertex = np.zeros(graph.vertices, np.int64)
    rank_of_vertex[ranks] = np.arange(len(ranks))
    return [rank_of_vertex[np.array(image)[ranks]] for image in found]


def _igraph() -> Any:
    """igraph loads matplotlib, which takes longer than most plans. Our own commands hide that from it.

    It could then never plot, so in anyone else's process it is imported as it is.
    """
    hides = "synth.cli" in sys.modules and "matplotlib" not in sys.modules
    if hides:
        sys.modules["matplotlib"] = None  # type: ignore[assignment]
    try:
        import igraph
    finally:
        if hides:
            del sys.modules["matplotlib"]
    return igraph
