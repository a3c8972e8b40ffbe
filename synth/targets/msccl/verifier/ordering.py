"""Whether one step must end before another starts, for millions of pairs at once.

Nearly all pairs are ordered by one wait, which a sorted table shows. The rest take vector clocks:
first along the waits within each rank, and only then along messages too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Bools, Ints, runs
from synth.targets.msccl.matching import Matching
from synth.targets.msccl.program import NONE, Program

_CLOCK_BYTES = 96 << 20


@dataclass(frozen=True, eq=False)
class Ordering:
    program: Program
    matching: Matching
    wave: Ints

    def by_one_wait(self, first: Ints, second: Ints) -> Bools:
        """Whether by `second` its block has waited for `first`, or for a later step of `first`'s block."""
        keys, latest = self._waits
        key = self._key(first, second)
        found = np.searchsorted(keys, key, side="right") - 1
        rows = len(self.program.steps)
        return np.asarray((keys[found] // rows == key // rows) & (latest[found] >= first))

    def within_rank(self, first: Ints, second: Ints) -> Bools:
        ordered = np.zeros(len(first), bool)
        for pairs, reached in self._search(first, second[None], messages=False):
            ordered[pairs] = reached
        return ordered

    def unordered(self, first: Ints, second: Ints, by_message: Bools) -> Iterator[Ints]:
        """The pairs that nothing orders, a batch at a time. `by_message`: `second`'s own message counts."""
        hopeless = self.wave[first] >= self.wave[second]
        yield np.flatnonzero(hopeless)
        rest = np.flatnonzero(~hopeless)
        step = second[rest]
        sender = np.where(by_message[rest], self.matching.sender[step], NONE)
        starts = np.stack([self._previous[step], self.matching.releaser[step], sender])
        for pairs, reached in self._search(first[rest], starts, messages=True):
            yield rest[pairs[~reached]]

    def _key(self, first: Ints, second: Ints) -> Ints:
        """Sorts by the block of `second`, the id of the block of `first`, and then `second`."""
        block, block_id = self.program.steps.block, self.program.blocks.id
        pair = block[second].astype(np.int64) * (int(block_id.max()) + 1) + block_id[block[first]]
        return pair * len(block) + second

    @cached_property
    def _waits(self) -> tuple[Ints, Ints]:
        """Each wait's key, and the latest step that its block has awaited in that other block by then."""
        waits = np.flatnonzero(self.matching.releaser != NONE)
        keys = self._key(self.matching.releaser[waits], waits)
        order = np.argsort(keys)
        floor = keys[order] - waits[order]
        latest = np.maximum.accumulate(floor + self.matching.releaser[waits[order]]) - floor
        return np.append(NONE, keys[order]), np.append(NONE, latest)

    @cached_property
    def _previous(self) -> Ints:
        steps = self.program.steps
        return np.where(steps.index > 0, np.arange(len(steps), dtype=np.int32) - 1, NONE)

    @cached_property
    def _by_wave(self) -> list[Ints]:
        order = np.argsort(self.wave, kind="stable").astype(np.int32)
        return [order[rows] for rows in runs(self.wave[order])]

    def _search(self, first: Ints, later: Ints, messages: bool) -> Iterator[tuple[Ints, Bools]]:
        """Batches of pairs, and whether `first` is, or precedes, any step in its column of `later`."""
        if not len(first):
            return
        steps = self.program.steps
        edges = [self.matching.releaser, *([self.matching.sender] if messages else [])]
        component = self._components(edges)
        later = np.where(component[steps.block[later]] == component[steps.block[first]], later, NONE)
        column = _columns(np.unique(steps.block[first]), component)[steps.block]
        time = (steps.index + 1).astype(np.min_scalar_type(steps.index.max() + 1))
        width = int(min(column.max() + 1, max(8, _CLOCK_BYTES // time.nbytes)))
        batch = column[first] // width
        for number in range(batch.max() + 1):
            pairs = np.flatnonzero(batch == number)
            # clock[step, c]: the latest step of the block in column c that is or precedes this step.
            clock, own = np.zeros((len(steps) + 1, width), time.dtype), column - number * width
            for rows in self._by_wave[self.wave[first[pairs]].min() : self.wave[later[:, pairs]].max() + 1]:
                known = clock.take(self._previous[rows], axis=0)
                for edge in edges:
                    np.maximum(known, clock.take(edge[rows], axis=0), out=known)
                watched = np.flatnonzero((own[rows] >= 0) & (own[rows] < width))
                known[watched, own[rows[watched]]] = time[rows[watched]]
                clock[rows] = known
            yield pairs, clock[later[:, pairs], own[first[pairs]]].max(axis=0) >= time[first[pairs]]

    def _components(self, edges: list[Ints]) -> Ints:
        """A number for each block, which is equal where a path may join two."""
        from scipy.sparse import coo_array, csgraph

        block, blocks = self.program.steps.block, len(self.program.blocks)
        head = np.concatenate([block[edge != NONE] for edge in edges])
        tail = np.concatenate([block[edge[edge != NONE]] for edge in edges])
        graph = coo_array((np.ones(len(head), bool), (head, tail)), shape=(blocks, blocks))
        return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _columns(watched: Ints, component: Ints) -> Ints:
    """A column of the clocks for each watched block, else NONE. Different components share columns."""
    watched = watched[np.argsort(component[watched], kind="stable")]
    column = np.full(len(component), NONE, np.int32)
    column[watched] = np.arange(len(watched)) - np.searchsorted(component[watched], component[watched])
    return column
