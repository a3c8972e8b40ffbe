"""All-to-all with one message for each pair of domains. Its rails differ, so only domains may shift."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from synth.shifts import Shifts
from synth.solve.router import Goal, Router, Solution
from synth.solve.routing.network import Network
from synth.solve.routing.pool import Pool
from synth.solve.templates.composed import inside_paths
from synth.solve.templates.hierarchy import Hierarchy

_MAX_RANKS = 2048


def gathered(router: Router, goal: Goal) -> Iterator[Solution]:
    network, hierarchy = router.network, router.hierarchy
    if hierarchy.domains <= 4 or hierarchy.domain_size.min() == 1 or network.ranks > _MAX_RANKS:
        return
    outer = Network(network.cluster, _between_domains(network.symmetry, hierarchy), network.allows)
    paths = hierarchy.gathered_paths(
        np.sort(outer.symmetry.representatives), inside_paths(network, hierarchy)
    )
    if (whole := Pool.whole(outer, paths)).usable:
        yield router.solution("gather-send-scatter", whole, 1, goal)


def _between_domains(symmetry: Shifts, hierarchy: Hierarchy) -> Shifts:
    """The subgroup without the axes that run inside a domain."""
    domains = hierarchy.domain[symmetry.grid]
    inner = [axis for axis in range(1, domains.ndim) if not np.diff(domains, axis=axis).any()]
    grid = np.moveaxis(symmetry.grid, inner, range(1, len(inner) + 1))
    return Shifts(grid.reshape(-1, *grid.shape[len(inner) + 1 :])) if inner else symmetry
