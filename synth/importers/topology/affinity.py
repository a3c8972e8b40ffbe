"""Which NICs each GPU uses. Files list storage NICs too, and leave ties."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from synth.importers.topology.facts import Distance, Nic

GpuNics = tuple[tuple[int, ...], ...]


def nics_of_gpus(nics: Sequence[Nic], gpus: int) -> GpuNics:
    """The nearest, then the fastest, spread evenly. Several only if every GPU has as many beside it."""
    if not nics:
        return ((),) * gpus
    sharers: dict[tuple[Distance, tuple[int, ...]], list[int]] = {}
    for gpu in range(gpus):
        merits = [(max(nic.distances[gpu], Distance.TREE), -(nic.rate_gbs or 0)) for nic in nics]
        best = min(merits)
        sharers.setdefault((best[0], tuple(i for i, m in enumerate(merits) if m == best)), []).append(gpu)
    candidates = [nic for _, choices in sharers for nic in choices]
    each = 1
    if len(set(candidates)) == len(candidates) and all(distance == Distance.TREE for distance, _ in sharers):
        each = max(1, min(len(choices) // len(group) for (_, choices), group in sharers.items()))
    chosen: dict[int, tuple[int, ...]] = {}
    for (_, choices), group in sorted(sharers.items(), key=lambda item: item[0][0]):
        ordered = _least_used(nics, choices, chosen)[: each * len(group)]
        for position, gpu in enumerate(group):
            start = position * len(ordered) // len(group)
            chosen[gpu] = tuple(sorted(ordered[start : start + each]))
    return tuple(chosen[gpu] for gpu in range(gpus))


def _least_used(nics: Sequence[Nic], choices: Sequence[int], chosen: dict[int, tuple[int, ...]]) -> list[int]:
    """Cards with one port go first: those with two usually serve storage. Shared ones follow their users."""
    users = Counter(nic for used in chosen.values() for nic in used)
    first_user = {nic: gpu for gpu in sorted(chosen, reverse=True) for nic in chosen[gpu]}
    fewest = min(users[nic] for nic in choices)
    free = [nic for nic in choices if users[nic] == fewest]
    return sorted(free, key=lambda nic: (first_user.get(nic, 0), nics[nic].shares_card))
