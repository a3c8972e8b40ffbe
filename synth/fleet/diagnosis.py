"""From the rates of pair tests to the fewest faults that explain them.

A test runs at the rate of its worst part. A part is accused if that explains more of what was measured
than noise would, and if none of its other tests speaks for it.
"""

from __future__ import annotations

import heapq
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from synth.arrays import Floats, Ints
from synth.errors import InputError, TopologyError
from synth.fleet.probes import Part, Probe, network_of
from synth.topology.model import Cluster, build
from synth.topology.schema import Description

SLOW = 0.83  # a part that keeps more of its rate than this passes
_DEAD = 0.02
_SHARES = np.arange(101) / 100
_TOLERANCE = 0.15  # a test may run this much faster than a fault allows, and not refute it
_LEAST_EVIDENCE = 0.05  # in squared shares; three tests at 0.83 give 0.087
_KINDS = ("cable", "port", "nic", "link", "node", "uplinks", "switch", "plane")  # the smallest first


@dataclass(frozen=True)
class Fault:
    part: Part
    share: float  # of the expected rate
    tests: int
    alternatives: tuple[str, ...]  # parts of its kind that the same tests cover, and no others

    @property
    def label(self) -> str:
        return f"{self.part.name}@{self.part.cable}" if self.part.kind == "cable" else self.part.name


@dataclass(frozen=True)
class Diagnosis:
    faults: tuple[Fault, ...]
    good: dict[str, list[str]]  # "nodes", "nics" and "links": tested, and under no suspicion
    untested: list[str]  # NICs and links without a result
    unexplained: list[int]  # slow tests, counting from 1, that no fault accounts for
    typical_share: float  # of the expected rate, in the tests that went well; shares are relative to it
    description: Description  # the cluster, with these faults on top of those that it had

    @property
    def warnings(self) -> list[str]:
        found = []
        if not SLOW < self.typical_share < 1 / SLOW:
            found.append(
                f"Good tests ran at {self.typical_share:.0%} of the expected rate; parts are judged by "
                "that. Check the unit, the cluster's rates, and whether something slows all tests."
            )
        if self.untested:
            found.append(f"{len(self.untested)} parts have no result, such as {self.untested[0]}.")
        if self.unexplained:
            found.append(
                f"No fault explains the slow tests {', '.join(map(str, self.unexplained[:12]))}. Repeat them."
            )
        try:
            build(self.description)
        except TopologyError as error:
            found.append(f"With these faults no plan can span the cluster. {error}")
        return found


def diagnose(cluster: Cluster, probes: Sequence[Probe], results: Sequence[tuple[int, float]]) -> Diagnosis:
    """`results` are positions in `probes`, each with the GB/s that was measured."""
    run = [probes[test] for test, _ in results]
    ratio = np.array([gbs / probes[test].expected_gbs for test, gbs in results])
    well = ratio[ratio >= 0.75 * np.quantile(ratio, 0.9)]
    if not (typical := float(np.median(well))) > 0:
        raise InputError(
            "Nearly every test failed, which says nothing of any part. Run one by hand to see why."
        )
    noise = 1.48 * float(np.median(np.abs(well / typical - 1)))
    evidence = _Evidence(run, np.minimum(ratio / typical, 1.2))
    shares = evidence.explain(max(_LEAST_EVIDENCE, 20 * noise**2))
    faults = tuple(
        Fault(part, share, len(evidence.tests[part]), evidence.twins(part))
        for part, share in sorted(evidence.own_shares(shares).items())
    )
    unexplained = np.flatnonzero(evidence.ratio < evidence.predicted(shares) - max(0.25, 5 * noise))
    tested = _names(list(evidence.tests))
    planned = _names([part for probe in probes for part in probe.headroom])
    return Diagnosis(
        faults=faults,
        good=_good(evidence, faults),
        untested=[name for kind in ("nics", "links") for name in planned[kind] if name not in tested[kind]],
        unexplained=sorted({results[result][0] + 1 for result in unexplained.tolist()}),
        typical_share=typical,
        description=_with_faults(cluster, evidence, probes, faults),
    )


class _Evidence:
    """The measured share of each test's expected rate, and the tests of each part."""

    def __init__(self, run: Sequence[Probe], ratio: Floats) -> None:
        rows: dict[Part, list[tuple[int, float]]] = defaultdict(list)
        for test, probe in enumerate(run):
            for part, headroom in probe.headroom.items():
                rows[part].append((test, headroom))
        self.run, self.ratio = run, ratio
        self.tests: dict[Part, Ints] = {part: np.array([t for t, _ in own]) for part, own in rows.items()}
        self.headroom: dict[Part, Floats] = {
            part: np.array([h for _, h in own]) for part, own in rows.items()
        }

    def predicted(self, shares: dict[Part, float], without: Part | None = None) -> Floats:
        ratio = np.ones(len(self.ratio))
        for part, share in shares.items():
            if part != without:
                ratio[self.tests[part]] = np.minimum(ratio[self.tests[part]], share * self.headroom[part])
        return ratio

    def fit(self, part: Part, predicted: Floats) -> tuple[float, float]:
        """The part's likeliest share, and how much squared error that removes; none if it passes."""
        measured, before = self.ratio[self.tests[part]], predicted[self.tests[part]]
        after = np.minimum(before, _SHARES[:, None] * self.headroom[part])
        errors = ((measured - after) ** 2).sum(axis=1)
        best = int(errors.argmin())
        refuting = (measured > after[best] + _TOLERANCE) & (after[best] < before)
        if _SHARES[best] > SLOW or refuting.mean() > 0.1:
            return 1.0, 0.0
        return float(_SHARES[best]), float(((measured - before) ** 2).sum() - errors[best])

    def explain(self, least: float) -> dict[Part, float]:
        """Accuses the part that explains most until none is left, then acquits those that others cover."""
        shares = self._accuse(least)
        for part in [*sorted(shares, key=lambda part: -shares[part])] * 2:
            if part in shares:
                shares[part], gain = self.fit(part, self.predicted(shares, without=part))
                if gain <= least:
                    del shares[part]
        return shares

    def _accuse(self, least: float) -> dict[Part, float]:
        """A part is weighed again when it seems the best, or when another fault turns up in its tests."""
        shares: dict[Part, float] = {}
        predicted, shelved = self.predicted(shares), set()
        suspects = self._parts_in(np.flatnonzero(self.ratio < SLOW))
        queue = sorted((-math.inf, _KINDS.index(part.kind), part) for part in suspects)
        while queue:
            _, size, part = heapq.heappop(queue)
            share, gain = self.fit(part, predicted)
            if gain <= least:
                shelved.add(part)
            elif queue and (-gain, size, part) > queue[0]:
                heapq.heappush(queue, (-gain, size, part))
            else:
                shares[part] = share
                predicted = np.minimum(predicted, self.predicted({part: share}))
                for other in shelved & self._parts_in(self.tests[part]):
                    shelved.remove(other)
                    heapq.heappush(queue, (-math.inf, _KINDS.index(other.kind), other))
        return shares

    def _parts_in(self, tests: Ints) -> set[Part]:
        return {part for test in tests.tolist() for part in self.run[test].headroom}

    def own_shares(self, shares: dict[Part, float]) -> dict[Part, float]:
        """Faults multiply in a cluster file, so a NIC on a slow leaf answers only for its own loss."""
        own = {}
        for part, share in shares.items():
            around = [other for other in self.run[self.tests[part][0]].headroom if other in shares]
            around = [
                o for o in around if _KINDS.index(o.kind) > _KINDS.index(part.kind) and self.holds(o, part)
            ]
            share /= max(math.prod(shares[other] for other in around), _DEAD)
            if share <= SLOW:
                own[part] = round(share, 2) if share > _DEAD else 0.0
        return own

    def holds(self, outer: Part, inner: Part) -> bool:
        return all(outer in self.run[test].headroom for test in self.tests[inner].tolist())

    def twins(self, part: Part) -> tuple[str, ...]:
        others = [o for o in self.run[self.tests[part][0]].headroom if o.kind == part.kind and o != part]
        return tuple(other.name for other in others if np.array_equal(self.tests[other], self.tests[part]))


def _names(parts: Sequence[Part]) -> dict[str, dict[str, Part]]:
    kinds = {"nodes": "node", "nics": "nic", "links": "link"}
    return {key: {part.name: part for part in parts if part.kind == kind} for key, kind in kinds.items()}


def _good(evidence: _Evidence, faults: Sequence[Fault]) -> dict[str, list[str]]:
    """A part is good if it passed a test and is not accused, nor is any part of it."""
    accused = {name for fault in faults for name in (fault.part.name, *fault.alternatives)}
    accused |= {name.rsplit("/", depth)[0] for name in accused for depth in (1, 2)}
    return {
        key: [
            n
            for n, part in parts.items()
            if n not in accused and evidence.ratio[evidence.tests[part]].max() > SLOW
        ]
        for key, parts in _names(list(evidence.tests)).items()
    }


def _with_faults(
    cluster: Cluster, evidence: _Evidence, probes: Sequence[Probe], faults: Sequence[Fault]
) -> Description:
    """Where the tests cannot tell two parts apart, a plan had better avoid both."""
    found: dict[str, float] = {}
    cables: dict[str, dict[int, float]] = defaultdict(dict)
    planned = Counter(part for probe in probes for part in probe.headroom)
    for part in (part for part in planned if part.kind == "cable"):
        cables[part.name][part.cable] = 1
    for fault in faults:
        for name in (fault.part.name, *fault.alternatives):
            if fault.part.kind == "cable":
                cables[name][fault.part.cable] = fault.share
            else:
                names = (
                    _uplinks(cluster, evidence, Part(name, "uplinks"))
                    if fault.part.kind == "uplinks"
                    else [name]
                )
                found |= dict.fromkeys(names, fault.share)
    for name, own in cables.items():
        if min(own.values()) < 1:
            found[name] = found.get(name, 1) * statistics.mean(own.values())
    for host, part in _names(list(evidence.tests))["nodes"].items():
        if planned[part] <= len(evidence.tests[part]) and evidence.ratio[evidence.tests[part]].max() <= _DEAD:
            found[host] = 0  # it is cut off, and no plan could include it
    known = cluster.description.faults
    merged = known | {name: round(share * known.get(name, 1), 4) for name, share in found.items()}
    return msgspec.structs.replace(cluster.description, faults=merged)


def _uplinks(cluster: Cluster, evidence: _Evidence, leaf: Part) -> list[str]:
    """All links of a leaf that its tests may have crossed."""
    names = []
    for probe in (evidence.run[test] for test in evidence.tests[leaf].tolist()):
        ours, theirs = probe.src.leaf, probe.dst.leaf
        ends = (ours, theirs) if cluster.machine.vertex_name(ours) == leaf.name else (theirs, ours)
        names += [route.lanes[0].name for route in network_of(cluster).routes(*ends) if route.lanes]
    return list(dict.fromkeys(names))
