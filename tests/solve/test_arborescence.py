import itertools

import numpy as np
import pytest

from synth.solve.routing.arborescence import cheapest_trees


def spans(parent):
    reached = np.arange(len(parent))
    for _ in parent:
        reached = np.where(parent[reached] < 0, reached, parent[reached])
    return (parent[reached] < 0).all()


def cost_of(cost, parent):
    return sum(cost[src, dst] for dst, src in enumerate(parent) if src >= 0)


@pytest.mark.parametrize("seed", range(12))
def test_every_root_gets_the_tree_that_exhaustive_search_finds(seed):
    cost = np.random.default_rng(seed).integers(0, 3 + seed, (5, 5)).astype(float)
    for root, parent in enumerate(cheapest_trees(cost, np.arange(5)).ranks):
        choices = itertools.product(*([-1] if dst == root else range(5) for dst in range(5)))
        assert parent[root] == -1
        assert spans(parent)
        assert cost_of(cost, parent) == min(cost_of(cost, each) for each in choices if spans(np.array(each)))
