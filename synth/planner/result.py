"""What `synth.plan` returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from synth.costmodel.links import busiest_link
from synth.files import StrPath, replacing
from synth.intervals import TOO_CLOSE, Spread, is_too_close
from synth.planner.bounds import Bound
from synth.planner.stages import Stage, stages_of
from synth.targets.call import Call
from synth.targets.target import Compiled
from synth.topology.model import Cluster

if TYPE_CHECKING:
    from synth.planner.search import Candidate


@dataclass(frozen=True, eq=False)
class Plan:
    """A verified plan. Every time is predicted, for a message of `size_bytes`."""

    collective: str
    target: str
    ranks: int
    in_place: bool
    algorithm: str
    origin: str
    """Where its schedule came from: "solver", "template", "repair" or "dsl"."""
    protocol: str | None
    steps: int
    """The longest chain of hops."""
    channels: int
    thread_blocks: int
    time_us: float
    time_low_us: float
    time_high_us: float
    """With `time_low_us`, the interval that holds 80% of measurements at a site that the fit has not seen."""
    bound_us: float
    """No plan for this target is quicker: a launch, and the unavoidable hops or bytes."""
    bandwidth_bound_us: float
    """The bytes alone, even with sums and broadcasts in the switch."""
    point_to_point_bound_us: float
    """The same for plans that do without the switch."""
    baseline_us: float | None
    """The stock library's time, or None where it cannot run."""
    busiest_link_us: float
    """How long the busiest link needs for this plan's bytes."""
    bottleneck: str
    size_bytes: int
    min_bytes: int
    max_bytes: int
    multiple_of_elements: int
    """An XML runtime silently runs its own algorithm unless this divides the message's elements."""
    scratch_bytes: int
    stopped: bool
    """The time limit or Ctrl-C ended the search, so another run may give another plan."""
    stages: tuple[Stage, ...]
    assumed: tuple[str, ...]
    """The constants behind the prediction that no measurement or data sheet supports."""
    warnings: tuple[str, ...]
    details: Mapping[str, Any]
    """What only some collectives have, such as the hottest port of an uneven all-to-all."""
    candidates: tuple[Candidate, ...] = field(repr=False)
    _cluster: Cluster = field(repr=False)
    _compiled: Compiled = field(repr=False)
    _advise: Callable[[Plan], list[str]] | None = field(default=None, repr=False)

    @cached_property
    def advice(self) -> tuple[str, ...]:
        """What a setting or some padding would gain. It is worked out on first use, and may take a search."""
        advice = self._advise(self) if self._advise else []
        is_close = is_too_close(self.time_us, self.time_high_us, self.baseline_us)
        return (*advice, *[f"The gain over the stock library is {TOO_CLOSE}."] * is_close)

    @property
    def gap(self) -> float | None:
        """How far the predicted time is above the bound, as a share of the bound."""
        return self.time_us / self.bound_us - 1 if self.bound_us else None

    def write(self, path: StrPath) -> None:
        """Write the plan in its target's format, whole or not at all."""
        compiled = self._compiled
        exported = compiled.target.export(compiled.program, Path(path).suffix.lower())
        with replacing(path) as stream:
            stream.write(exported) if exported else compiled.write(stream)

    def write_hints(self, path: StrPath) -> None:
        """Write the plane and spine of each connection. The cluster's routing must be `pinned`."""
        from synth.solve.choice.pinning import pin, require_pinned

        require_pinned(self._cluster)
        pin(self._cluster, self._compiled.schedule).write(path)

    def to_dict(self, *, explain: bool = False) -> dict[str, Any]:
        """What `synth plan --json` prints."""
        names = [each.name for each in fields(self) if each.repr and each.name != "details"]
        document = {name: getattr(self, name) for name in names} | {"gap": self.gap, **self.details}
        document["advice"] = self.advice
        document["stages"] = [asdict(stage) for stage in self.stages]
        if explain:
            document["candidates"] = [asdict(candidate) for candidate in self.candidates]
        return document


def plan_of(
    cluster: Cluster,
    call: Call,
    compiled: Compiled,
    *,
    origin: str,
    bound_us: float,
    baseline_us: float | None,
    point_to_point_bound_us: float | None = None,
    warnings: Sequence[str] = (),
    candidates: Sequence[Candidate] = (),
    details: Mapping[str, Any] | None = None,
    stopped: bool = False,
) -> Plan:
    """The plan for a compiled schedule that has been verified. The bounds given here count bytes alone."""
    schedule, curve, size_bytes = compiled.schedule, compiled.curve, call.size_bytes
    time_us = compiled.time_us(size_bytes)
    spread = Spread.of(cluster.constants, call.target, cluster.ranks, cluster.nodes)
    low_us, high_us = spread.around(time_us, size_bytes)
    bound = Bound.of(cluster, schedule.collective, call.target, call.launch, bound_us / max(size_bytes, 1))
    return Plan(
        collective=schedule.collective.kind.value,
        target=call.target,
        ranks=cluster.ranks,
        in_place=call.in_place,
        algorithm=schedule.algorithm,
        origin=origin,
        protocol=compiled.protocol and compiled.protocol.value,
        steps=schedule.hops,
        channels=compiled.channels,
        thread_blocks=compiled.blocks,
        time_us=time_us,
        time_low_us=low_us,
        time_high_us=high_us,
        bound_us=float(bound.time_us(size_bytes)),
        bandwidth_bound_us=bound_us,
        point_to_point_bound_us=point_to_point_bound_us or bound_us,
        baseline_us=baseline_us,
        busiest_link_us=float(busiest_link(cluster, schedule)[0]) * size_bytes,
        bottleneck=curve.bottleneck(size_bytes),
        size_bytes=size_bytes,
        min_bytes=call.min_bytes,
        max_bytes=call.max_bytes,
        multiple_of_elements=compiled.multiple_of_elements,
        scratch_bytes=compiled.scratch_fixed_bytes + math.ceil(compiled.scratch_share * size_bytes),
        stopped=stopped,
        stages=stages_of(cluster, schedule),
        assumed=curve.assumed,
        warnings=tuple(warnings),
        details=details or {},
        candidates=tuple(candidates),
        _cluster=cluster,
        _compiled=compiled,
    )
