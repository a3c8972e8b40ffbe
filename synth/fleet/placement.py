"""`synth.place`: which host takes which ranks of a job.

Without a job, a typical step stands in: 1,024 allreduces in tensor groups, 512 allgathers in context groups,
1,024 all-to-alls in expert groups and 32 messages each way between stages. Gradients are taken to overlap
with other work, so their allreduce counts only if there is nothing else.

Up to 40,000 different orders are all compared. Beyond that, hosts are packed leaf by leaf, and then swapped
while that helps.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from synth import files
from synth.arrays import Ints
from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.jobs.hosts import by_host, host_names, outer_levels, ranks_of_hosts
from synth.jobs.joint import Fabric, arrange
from synth.jobs.layout import Layout, does_not_divide, neighbours
from synth.jobs.loading import Hosts, read_hosts, sources_of
from synth.jobs.model import SENDRECV, Call, Job
from synth.jobs.ordering import Ordering
from synth.jobs.planning import as_given
from synth.kinds import Kind
from synth.topology.model import Cluster
from synth.units import parse_size

if TYPE_CHECKING:
    from synth.planner.search import Progress

_GROUP_NAMES = {"tp": "tensor", "cp": "context", "ep": "expert", "pp": "pipeline", "dp": "data"}
_TYPICAL_STEP = (  # 32 microbatches through 8 layers
    ("tp", Kind.ALLREDUCE, 1024),
    ("cp", Kind.ALLGATHER, 512),
    ("ep", Kind.ALLTOALL, 1024),
    ("pp", SENDRECV, 32),
    ("dp", Kind.ALLREDUCE, 0),  # gradients travel behind other work, so they count only when alone
)


@dataclass(frozen=True)
class GroupTimes:
    """How one kind of group fares. Times are of one message or, for a described job, of a step's calls."""

    group: str
    size: int
    time_us: float
    given_time_us: float
    baseline_us: float | None  # of the stock library, for a described job
    given_baseline_us: float | None
    spans: dict[str, int]  # the most nodes, domains, leaves or pods that one group is in
    given_spans: dict[str, int]


@dataclass(frozen=True)
class Placement:
    """Times are predicted for a step: in the order of `hosts`, and in the given one."""

    name: str | None  # of a described job
    hosts: tuple[str, ...]  # each takes the next `gpus_per_node` ranks
    gpus_per_node: int
    groups: tuple[GroupTimes, ...]
    time_us: float
    given_time_us: float
    baseline_us: float | None
    given_baseline_us: float | None
    size_bytes: int | None  # of the one message, where no job is described
    warnings: tuple[str, ...]
    path: str | None = None
    library: str | None = None  # for a described job, the stock one: NCCL or RCCL

    def host_file(self) -> str:
        """The host of each rank, one on a line: the one form that both srun and mpirun read."""
        return "".join(f"{host}\n" * self.gpus_per_node for host in self.hosts)

    def to_dict(self) -> dict[str, Any]:
        """What `synth place --json` prints."""
        return asdict(self)


def place(
    cluster: Cluster | StrPath,
    hosts: Hosts | None = None,
    *,
    job: StrPath | Iterable[StrPath] = (),
    nodes: int | None = None,
    fabric: str | None = None,
    size: int | str = "64MB",
    target: str | None = None,
    effort: str = "normal",
    output: StrPath | None = None,
    progress: Progress = lambda _what, _share: None,
    **description: Any,
) -> Placement | list[Placement]:
    """The order of hosts for a job, or for a typical step of a layout. Several jobs give a list.

    The arguments are the options of `synth place`, and `description` is as for `synth.job`.
    """
    built = loading.cluster(cluster, nodes=nodes, fabric=fabric)
    if job or description.get("model"):
        given = as_given(built, sources_of(job, hosts, **description), False, target, effort, progress)
        if output is not None and len(given.jobs) > 1:
            raise InputError(
                "A host file is for one job. Leave out -o, and take each job's hosts from --json."
            )
        separate, final = (arrange(given, keep_order=keep)[1] for keep in (True, False))
        stock = Fabric([replace(each, setting=None, options=None) for each in final.jobs])
        found = [_of_job(number, final, separate, stock, given) for number in range(len(given.jobs))]
    else:
        sizes = {axis: description.pop(axis, None) for axis in _GROUP_NAMES}
        if stray := [name for name, value in description.items() if value]:
            raise InputError(f"--{stray[0].replace('_', '-')} describes a job. Give --job or --model too.")
        found = [_of_layout(built, hosts, sizes, parse_size(size))]
    if output is not None:
        files.write_text(output, found[0].host_file())
        found[0] = replace(found[0], path=str(output))
    return found if len(found) > 1 else found[0]


def _of_layout(
    cluster: Cluster, hosts: Hosts | None, sizes: dict[str, int | None], size_bytes: int
) -> Placement:
    ranks = ranks_of_hosts(cluster, None if hosts is None else read_hosts(hosts))
    if (layout := Layout.of(sizes, ranks.size)).ranks != ranks.size:
        raise does_not_divide(sizes, ranks.size)
    calls = [
        Call(
            name,
            neighbours(layout.groups(axis)) if name == SENDRECV else layout.groups(axis),
            size_bytes,
            count,
            axis=axis,
        )
        for axis, name, count in _TYPICAL_STEP
        if layout.size(axis) > 1
    ]
    typical = Job(
        "", ranks.size, (replace(calls[0], count=calls[0].count or 1), *calls[1:]) if calls else (), layout
    )
    ordering = Ordering(cluster, typical, typical.calls, ranks)
    orders = list(ordering.best()), list(range(len(ranks)))
    times_us = [ordering.times_us(order) for order in orders]
    groups = tuple(
        GroupTimes(
            _GROUP_NAMES[str(call.axis)],
            layout.size(str(call.axis)),
            *(time_us, given_us, None, None),
            *(_spans(cluster, ranks[order].ravel()[call.groups]) for order in orders),
        )
        for call, time_us, given_us in zip(calls, *times_us, strict=True)
    )
    time_us, given_us = map(typical.step_us, times_us)
    names, warnings = host_names(cluster, ranks[orders[0]]), _warnings(cluster.assumptions, groups)
    return Placement(None, names, ranks.shape[1], groups, time_us, given_us, None, None, size_bytes, warnings)


def _of_job(number: int, *fabrics: Fabric) -> Placement:
    """The fabrics are: placed and as given with synth, and the same two with the stock library."""
    end, start = fabrics[0].jobs[number], fabrics[1].jobs[number]
    if (rows := by_host(end.cluster, end.ranks)) is None:
        raise InputError(f"The ranks of {end.job.name} do not fill its hosts evenly. Give its --hosts.")
    prices = [each.jobs[number].prices(each.loads[number]) for each in fabrics]
    times_us = np.array([[price.time_us if price else np.inf for price in own] for own in prices])
    kinds: dict[tuple[str | None, int, int], list[int]] = {}
    for row, call in enumerate(end.job.calls):
        kinds.setdefault(
            (call.axis, call.group_size, 0 if call.axis else int(np.ptp(call.groups[0]))), []
        ).append(row)
    groups = []
    for (axis, size, width), own in kinds.items():
        part = replace(end.job, calls=tuple(end.job.calls[row] for row in own))
        members = np.vstack([call.groups for call in part.calls])
        name = _GROUP_NAMES.get(axis, axis) if axis else f"ranks {width // (size - 1)} apart"
        spans = (_spans(end.cluster, each.ranks[members]) for each in (end, start))
        groups.append(
            GroupTimes(name, size, *(_finite(part.step_us(row)) for row in times_us[:, own]), *spans)
        )
    time_us, given_us, stock_us, given_stock_us = (_finite(each.times_us[number]) for each in fabrics)
    steps_us = time_us, given_us, stock_us, given_stock_us
    warnings = _warnings((*end.cluster.assumptions, *end.job.assumptions), groups)
    hosts = host_names(end.cluster, rows), rows.shape[1]
    library = end.cluster.gpu.library
    return Placement(end.job.name, *hosts, tuple(groups), *steps_us, None, warnings, library=library)


def _finite(time_us: float) -> Any:
    return float(time_us) if time_us < np.inf else None


def _spans(cluster: Cluster, groups: Ints) -> dict[str, int]:
    places = {"node": cluster.machine.host_of_rank} | {
        level.name: level.group for level in outer_levels(cluster)
    }
    return {
        name: 1 + int(np.count_nonzero(np.diff(np.sort(of[groups])), axis=1).max())
        for name, of in places.items()
    }


def _warnings(assumptions: Iterable[str], groups: Sequence[GroupTimes]) -> tuple[str, ...]:
    warnings = [f"Assumed: {note}" for note in assumptions]
    if any(each.group == "tensor" and each.spans.get("domain", each.spans["node"]) > 1 for each in groups):
        warnings.append(
            "Some tensor groups do not fit in one scale-up domain. A smaller --tp would be much faster."
        )
    return tuple(warnings)
