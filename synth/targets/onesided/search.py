"""Which lowerings of a schedule to try for a call, and with how many lanes and how long a window."""

from __future__ import annotations

import math
import typing
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache

import msgspec
import numpy as np

from synth.arrays import Bools, Ints
from synth.budget import Budget
from synth.errors import InputError, LimitError
from synth.schedule import Schedule
from synth.targets.call import Call
from synth.targets.onesided.formula import Constants, Formula
from synth.targets.onesided.lowering import Abilities, Parameters, lower
from synth.targets.onesided.program import Program
from synth.targets.target import Lowering
from synth.topology.model import Cluster, LinkKind

Shape = tuple[int, int]
"""Lanes; and the bytes of a window, or 0 for no windows."""

_TIE = 1.01  # an earlier shape is simpler, so a later one must gain this much
_PACKET_BYTES = 16 << 20  # beyond, their doubled bytes never pay
_PIPELINE_BYTES = 2 << 20  # below, a pipeline has nothing to overlap
_MOVES_PER_WORK, _OPERATIONS_PER_WORK = 30, 25


class Runner(typing.Protocol):
    """What the search asks of a runtime, for one call on one cluster."""

    @property
    def cluster(self) -> Cluster: ...

    @property
    def call(self) -> Call: ...

    @property
    def prefix(self) -> str:
        """Of its constants."""

    def abilities(self, parameters: Parameters) -> Abilities: ...

    def shapes(self, program: Program) -> list[Shape]:
        """Those in which it can run the program, the preferred first; or else a `LimitError`."""


@dataclass(frozen=True, eq=False)
class Choice:
    parameters: Parameters
    formula: Formula
    lanes: int
    window_bytes: int
    time_us: float = math.nan

    @property
    def lowering(self) -> Lowering:
        """Only what differs from the defaults."""
        values = {"lanes": self.lanes, "window_bytes": self.window_bytes, **asdict(self.parameters)}
        defaults = {"window_bytes": 0, **asdict(Parameters())}
        return {name: value for name, value in values.items() if value != defaults.get(name)}


def stored(lowering: Lowering) -> tuple[Parameters, Shape]:
    """What `Choice.lowering` recorded."""
    try:
        parameters = msgspec.convert(dict(lowering), Parameters)
        lanes, window_bytes = msgspec.convert((lowering.get("lanes"), lowering.get("window_bytes", 0)), Shape)
        if min(lanes - 1, parameters.spread - 1, parameters.slots, window_bytes - parameters.pipelined) < 0:
            raise msgspec.ValidationError("a number is too small")
    except msgspec.ValidationError as error:
        raise InputError(f"The stored lowering is damaged: {error}. Make the plan again.") from error
    return parameters, (lanes, window_bytes)


def priced(runner: Runner, schedule: Schedule, parameters: Parameters) -> Formula:
    """The lowered program is its `program`."""
    call = runner.call
    abilities = runner.abilities(parameters)
    return _priced(runner.cluster, schedule, abilities, parameters, call.in_place, runner.prefix, call.launch)


@lru_cache(maxsize=16)
def _priced(
    cluster: Cluster,
    schedule: Schedule,
    abilities: Abilities,
    parameters: Parameters,
    in_place: bool,
    prefix: str,
    launch: str,
) -> Formula:
    def far(src: Ints, dst: Ints) -> Bools:
        apart = np.equal(cluster.paths(src, dst).kind, LinkKind.NETWORK)
        if parameters.packets and apart.any() and not cluster.constant("network.ll_safe"):
            raise LimitError(
                "This network may show a packet's flag before its data. Use the Simple protocol."
            )
        return np.asarray(apart)

    program = lower(schedule, abilities, parameters, in_place, far)
    return Formula(cluster, program, Constants.of(cluster, prefix), launch)


def recalled(runner: Runner, schedule: Schedule, lowering: Lowering) -> Choice:
    """The choice that was stored. Lanes that no longer fit beside each other are given up."""
    parameters, (lanes, window_bytes) = stored(lowering)
    formula = priced(runner, schedule, parameters)
    most = runner.abilities(parameters).blocks // formula.program.blocks
    return Choice(parameters, formula, max(n for n in range(1, most + 1) if lanes % n == 0), window_bytes)


def choose(runner: Runner, schedule: Schedule, parameters: Parameters) -> Choice:
    """The quickest shape."""
    formula = priced(runner, schedule, parameters)
    lanes, window = np.array(runner.shapes(formula.program)).T
    times_us = formula.time_us(runner.call.size_bytes, lanes, window)
    best = int(np.argmax(times_us <= _TIE * times_us.min()))
    return Choice(parameters, formula, int(lanes[best]), int(window[best]), float(times_us[best]))


def choices(
    runner: Runner, schedule: Schedule, budget: Budget, near: Lowering | None = None
) -> Iterator[Choice]:
    """One of each family, the likeliest first; then the best two, with other spreads. Or a `LimitError`."""
    tried: dict[Parameters, Choice | LimitError] = {}
    work = 3 + len(schedule.moves) * schedule.symmetry.order / _MOVES_PER_WORK

    def attempt(parameters: Parameters) -> Iterator[Choice]:
        parameters = replace(parameters, spread=min(parameters.spread, runner.abilities(parameters).blocks))
        if parameters not in tried:
            try:
                runner.abilities(parameters).require(parameters, ports=False)
                budget.spend(work)
                tried[parameters] = choice = choose(runner, schedule, parameters)
                budget.spend(choice.formula.graph.operations / _OPERATIONS_PER_WORK)
            except LimitError as refusal:
                tried[parameters] = refusal.with_traceback(None)
            else:
                yield choice

    def ranked() -> list[Choice]:
        return sorted(
            (each for each in tried.values() if isinstance(each, Choice)), key=lambda each: each.time_us
        )

    families = _families(runner, schedule)
    for parameters in [stored(near)[0], *families] if near else families:
        yield from attempt(parameters)
        if isinstance(refusal := tried.get(parameters), LimitError) and "thread blocks" in str(refusal):
            yield from attempt(replace(parameters, spread=1))
    for place in (0, 1, 0):
        for best in ranked()[place : place + 1]:
            spread = best.parameters.spread
            for other in (2 * spread, max(spread // 2, 1), 1):
                yield from attempt(replace(best.parameters, spread=other))
    if not ranked():
        raise next(each for each in (tried.get(families[0]), *tried.values()) if isinstance(each, LimitError))


def _families(runner: Runner, schedule: Schedule) -> list[Parameters]:
    cluster, size_bytes = runner.cluster, runner.call.size_bytes
    peers = int(np.bincount(cluster.levels[1].group).max()) if len(cluster.levels) > 1 else cluster.ranks
    pulls = (
        [(False, False), (True, False), (True, True)]
        if schedule.collective.kind.reduces
        else [(False, False), (False, True)]
    )
    plain = [Parameters(False, *each, spread=min(max(peers, 8), 32)) for each in pulls]
    packed = [Parameters(packets=True, spread=min(max(peers, 8), 72))] * (size_bytes <= _PACKET_BYTES)
    if size_bytes < _PIPELINE_BYTES:
        families = packed + plain if size_bytes < _PIPELINE_BYTES // 2 else plain + packed
    else:
        depths = (0, 2) if len(cluster.levels) > 1 else (2, 4, 0)  # the network wants long windows
        piped = [replace(each, pipelined=True, slots=slots) for each in plain for slots in depths]
        families = plain + piped + packed if size_bytes < 8 * _PIPELINE_BYTES else piped + plain + packed
    if runner.call.protocol is None:
        return families
    return (
        [Parameters(packets=True, spread=8)]
        if runner.call.protocol == "LL"
        else [each for each in families if not each.packets]
    )
