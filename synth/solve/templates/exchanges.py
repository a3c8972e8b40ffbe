"""Allreduce for small messages: ranks exchange partial sums, and each forms the total itself.

That halves the hops of a reduce-scatter followed by an allgather, at the price of more bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from synth.arrays import Ints
from synth.collective import Collective
from synth.kinds import Kind
from synth.schedule import Moves, Schedule

_MAX_MOVES = 1 << 17
_MAX_PEERS = 32


def exchange_schedules(grid: Ints, splits: Sequence[int]) -> Iterator[Schedule]:
    """The forms for ranks laid out as `grid[domain, local]`. Not every pair in them need be able to talk."""
    domains, size = grid.shape
    if grid.size <= _MAX_PEERS:
        yield butterfly("one-shot", grid.ravel(), [grid.size])
    for factors in _factorings(domains):
        if grid.size * (sum(factors) + 2 * size) > _MAX_MOVES:
            continue
        stages = "x".join(map(str, factors))
        yield butterfly(f"exchange-{size}x{stages}", grid.ravel(), [size, *factors])
        for chunks in splits if size > 1 else ():
            yield _scattered(f"scatter-exchange-{stages}", grid, factors, chunks)


def outer_exchanges(grid: Ints, chunks: int) -> Iterator[Schedule]:
    """For `grid[group, domain, rail]`: each group sums by itself, so only the totals leave it, in one hop."""
    groups, domains, rails = grid.shape
    chunk = np.arange(chunks)
    rail = chunk * rails // chunks  # the chunks of one rail are neighbours, and domains own them in turn
    domain = (chunk - np.searchsorted(rail, rail)) * domains // np.bincount(rail)[rail]
    domain = (domain + rail) % domains
    other, of_rail = np.nonzero(np.arange(rails)[:, None] != rail)
    in_domain = grid[:, :, other], grid[:, :, rail[of_rail]]
    other, of_domain = np.nonzero(np.arange(domains)[:, None] != domain)
    on_rail = grid[:, other, rail[of_domain]], grid[:, domain[of_domain], rail[of_domain]]
    for factors in _factorings(groups):
        moves = [
            Moves.of(0, *in_domain, of_rail, True),
            Moves.of(1, *on_rail, of_domain, True),
            *_exchanges(grid[:, domain, rail], factors, first_step=2),
            Moves.of(len(factors) + 2, *on_rail[::-1], of_domain),
            Moves.of(len(factors) + 3, *in_domain[::-1], of_rail),
        ]
        name = f"sum-then-exchange-{'x'.join(map(str, factors))}"
        yield Schedule.whole(name, Collective(Kind.ALLREDUCE, grid.size, chunks), Moves.join(moves))


def butterfly(name: str, ranks: Ints, factors: Sequence[int]) -> Schedule:
    """Groups of each factor exchange in turn. Ranks beyond the factors' product join through a partner."""
    core, extra = np.split(ranks, [int(np.prod(factors))])
    partners = core[: len(extra)]
    moves = [Moves.of(0, extra, partners, 0, True), Moves.of(len(factors) + 1, partners, extra, 0)]
    moves += _exchanges(core[:, None], factors, first_step=1)
    return Schedule.whole(name, Collective(Kind.ALLREDUCE, len(ranks)), Moves.join(moves))


def _scattered(name: str, grid: Ints, factors: Sequence[int], chunks: int) -> Schedule:
    """Reduce-scatter in each domain, exchange along each rail, allgather in each domain."""
    owner = np.arange(chunks) * grid.shape[1] // chunks
    other, chunk = np.nonzero(np.arange(grid.shape[1])[:, None] != owner)
    moves = [
        Moves.of(0, grid[:, other], grid[:, owner[chunk]], chunk, True),
        *_exchanges(grid[:, owner], factors, first_step=1),
        Moves.of(len(factors) + 1, grid[:, owner[chunk]], grid[:, other], chunk),
    ]
    return Schedule.whole(name, Collective(Kind.ALLREDUCE, grid.size, chunks), Moves.join(moves))


def _exchanges(grid: Ints, factors: Sequence[int], first_step: int) -> Iterator[Moves]:
    """Each column of `grid` sums the chunk of its own number."""
    stride, chunks = 1, np.arange(grid.shape[1])
    for step, factor in enumerate(factors, first_step):
        groups = grid.reshape(-1, factor, stride, len(chunks))
        src, dst = np.nonzero(~np.eye(factor, dtype=bool))
        yield Moves.of(step, groups[:, src], groups[:, dst], chunks, True)
        stride *= factor


def _factorings(count: int) -> list[list[int]]:
    """`count` as a product, with factors as large as each of a few ceilings allows."""
    factorings: list[list[int]] = []
    for ceiling in (_MAX_PEERS, 8, 4, 2):
        factors, rest = [], count
        while factor := next((f for f in range(ceiling, 1, -1) if rest % f == 0), 0):
            factors.append(factor)
            rest //= factor
        if factors and rest == 1 and factors not in factorings:
            factorings.append(factors)
    return factorings
