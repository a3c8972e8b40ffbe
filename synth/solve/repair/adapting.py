"""A solution for the healthy, unconstrained cluster, made to suit the real one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from synth.solve.ordering.steps import Routing
from synth.solve.repair.local_search import detoured
from synth.solve.router import GAP, Goal, Router, Solution
from synth.solve.routing.routes import for_subgroup

_MAX_STALLS = 4
_MAX_HOPS = 1 << 17  # beyond, a repaired routing is not split any finer


def repaired(routing: Routing, first_split: int, router: Router, goal: Goal) -> Iterator[Solution]:
    """In ever finer splits: first with only the detours that it needs, and then rebalanced."""
    network, routes = router.network, routing.routes
    if router.root is None:
        routes = for_subgroup(routes, routing.symmetry, network.symmetry)
    name, best_us = routing.name.removesuffix("-repaired") + "-repaired", np.inf
    for split in (split for split in goal.splits if split % first_split == 0):
        finer = routes[np.repeat(np.arange(len(routes)), split // first_split)]
        usable = detoured(network, finer, router.cut_us * split, router.budget)
        result = router.solution(routing.name if usable is finer else name, usable, split, goal)
        if split == first_split or usable is not finer:
            yield result
        if split == first_split and usable is not finer and _is_brief(result, goal):
            yield router.solution(name, detoured(network, finer, budget=router.budget), split, goal)
        if not goal.is_met(result, router.cut_us):
            result = replace(result, routing=replace(result.routing, name=name))
            yield (result := router.rebalanced(result, router.cut_us, goal, _MAX_STALLS))
        stalled = split >= 8 * first_split and result.estimate.time_us > best_us * (1 - GAP)
        best_us = min(best_us, result.estimate.time_us)
        if goal.is_met(result, router.cut_us) or stalled or 2 * len(finer.hops.src) > _MAX_HOPS:
            return


def _is_brief(solution: Solution, goal: Goal) -> bool:
    """Whether latency outweighs the bytes, so that short detours may beat those that spread the load."""
    return 2 * solution.estimate.busiest_us * goal.share_bytes < solution.estimate.time_us
