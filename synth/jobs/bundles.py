"""A bundle for exactly one job's groups and sizes."""

from __future__ import annotations

import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from synth.compiling import CompilerError
from synth.costmodel.features import domain_of_rank
from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.jobs.arrangement import Arrangement
from synth.jobs.hosts import by_host, host_names
from synth.jobs.layout import ranks_text
from synth.jobs.model import Call
from synth.jobs.options import Option
from synth.jobs.result import JobPlan
from synth.kinds import TUNED_KINDS, Kind
from synth.planner.result import Plan
from synth.schedule.stored import to_document
from synth.table import ANY_DTYPE, STOCK, Request, Row, Table, TunerRow
from synth.targets.registry import ON_STOCK_TORCH, runtime_for
from synth.targets.runtime import Runtime
from synth.topology.model import Cluster
from synth.tuning import bundle, contents, folders, scripts
from synth.tuning.choices import CHOICES_FILE, Choice, StoredPlan, encode_choices
from synth.tuning.chosen import listed_choice, require_replaceable
from synth.units import format_size

_ROW_REACH = 0.125  # of its size, on either side: a model's sizes are a little off the real ones

_Served = list[tuple[Call, Option]]


def bundle_folders(output: StrPath, jobs: Sequence[Arrangement]) -> list[Path]:
    """One for each job. Refuses now, before any long work, what `write_bundle` would refuse."""
    if refusal := _runtime(jobs[0], is_tuned=False).refusal:
        raise InputError(refusal)
    folder = require_replaceable(output)
    names = [re.sub(r"[^\w.-]|^\.", "_", each.job.name)[:100] or "job" for each in jobs]
    names = [f"{n + 1}-{name}" for n, name in enumerate(names)] if len(set(names)) < len(names) else names
    return [folder / name for name in names] if len(jobs) > 1 else [folder]


def write_bundle(folder: Path, job: Arrangement, plan: JobPlan) -> list[str]:
    """Returns warnings."""
    served = sorted(
        zip(job.job.calls, job.options or [Option()] * len(plan.calls), strict=True),
        key=lambda each: (not each[1].plans, -each[0].count * each[0].size_bytes),
    )
    cluster, tuner_rows = _cluster(job), list(_tuner_rows(job, served))
    runtime, serving = _runtime(job, is_tuned=bool(tuner_rows)), runtime_for(ON_STOCK_TORCH)
    request = Request(Kind.ALLREDUCE, True, runtime.name, ANY_DTYPE, job.workshop.effort)
    table = Table(request, cluster.ranks, cluster.nodes, job.setting.queue_pairs if job.setting else 1, ())
    settings = dict(plan.variables.get("*", {}))
    warnings = [
        f"The bundle sets nothing for single hosts. Set {name}={value} on {host} yourself."
        for host, own in plan.variables.items()
        for name, value in own.items()
        if host != "*"
    ]
    folder = bundle.checked_folder(folder, runtime)
    with folders.drafting(folder) as draft:
        warnings += bundle.inspect_folder(folder, runtime)
        rows, env = [], {}
        if runtime.plan_file and not runtime.plans_itself:
            rows = _add_plan_files(draft, runtime, job, served, warnings)
        elif job.workshop.targets:
            choices = [choice for call, option in served for choice in _choices(call, option)]
            draft.add(CHOICES_FILE, encode_choices(choices, None))
            contents.add_files(draft, serving, cluster)
            rows, env = list(map(listed_choice, choices)), serving.environment(table, folder, ())
        if runtime.name == STOCK:
            warnings += _add_tuner(draft, runtime, cluster, tuner_rows)
        env |= runtime.environment(table, folder, [row["file"] for row in rows if row["file"]]) | settings
        draft.add(scripts.ENV_FILE, os.fsencode(scripts.env_script(runtime, env)))
        contents.add_table(draft, table, rows, cluster=cluster.name, check=(), settings=settings)
        draft.publish(bundle.own_files(folder))
    return warnings


def _runtime(job: Arrangement, *, is_tuned: bool) -> Runtime:
    """The one that reads the bundle. Plans that serve torch's calls can do so beside the tuner."""
    runtimes = [runtime_for(name) for name in job.workshop.targets]
    if runtimes and not runtimes[0].plans_itself:
        return runtimes[0]
    return runtime_for(STOCK if is_tuned or not runtimes else ON_STOCK_TORCH)


def _cluster(job: Arrangement) -> Cluster:
    """As a launch on the job's hosts would make it."""
    cluster, rows = job.cluster, by_host(job.cluster, job.ranks)
    is_first = np.array_equal(job.ranks, np.arange(len(job.ranks)))
    if is_first and len(job.ranks) == cluster.ranks:
        return cluster
    if rows is None or rows.shape[1] < cluster.node.gpus:
        return loading.cluster(cluster, ranks=cluster.gpu_of_rank[job.ranks].tolist())
    if is_first and not (
        cluster.description.hosts or cluster.description.faults or cluster.description.ranks
    ):
        return loading.cluster(cluster, nodes=len(rows))
    return loading.cluster(cluster, hosts=host_names(cluster, rows))


def _choices(call: Call, option: Option) -> Iterator[Choice]:
    if call.collective not in TUNED_KINDS:
        return
    if not option.plans:
        yield Choice(Kind(call.collective), tuple(map(ranks_text, call.groups)), call.size_bytes)
    for shape, made in option.plans.items():
        compiled = made._compiled
        schedule, time_us = to_document(compiled.schedule), compiled.time_us(call.size_bytes)
        stored = StoredPlan(made.target, made.algorithm, schedule, dict(compiled.lowering), time_us)
        groups = tuple(map(ranks_text, call.groups[shape.rows]))
        yield Choice(Kind(call.collective), groups, call.size_bytes, stored)


def _tuner_rows(job: Arrangement, served: _Served) -> Iterator[TunerRow]:
    """The plugin knows only a communicator's nodes and ranks, so calls that it would confuse must agree."""
    wishes: dict[tuple[Kind, int, int], dict[int, set[tuple[str, str] | None]]] = {}
    for call, option in served:
        domains = np.sort(domain_of_rank(job.cluster)[job.ranks[call.groups]])
        for nodes in np.unique(1 + np.count_nonzero(np.diff(domains), axis=1)).tolist():
            by_size = wishes.setdefault((call.priced_as[0], nodes, call.group_size), {})
            by_size.setdefault(call.size_bytes, set()).add(option.pair)
    for (kind, nodes, ranks), by_size in sorted(wishes.items()):
        sizes = sorted(by_size)
        for before, size, after in zip([0, *sizes], sizes, [*sizes[1:], 3 * sizes[-1]], strict=False):
            if len(by_size[size]) == 1 and (pair := min(by_size[size], key=str)):
                reach = int(size * _ROW_REACH)
                low, high = (
                    max(size - reach, (before + size) // 2 + 1),
                    min(size + reach, (size + after) // 2),
                )
                yield TunerRow(kind, low, high, pair[0], str(pair[1]), nodes, ranks)


def _add_tuner(draft: folders.Draft, tuner: Runtime, cluster: Cluster, rows: Sequence[TunerRow]) -> list[str]:
    contents.add_files(draft, tuner, cluster, rows)
    warnings = contents.tuner_warnings(tuner, cluster, rows)
    try:
        for name, content in contents.compile_libraries(tuner).items():
            draft.add(name, content)
    except CompilerError as error:
        warnings.append(f"The bundle lacks the tuner plugin, which `synth run` will try to build. {error}")
    return warnings


def _add_plan_files(
    draft: folders.Draft, runtime: Runtime, job: Arrangement, served: _Served, warnings: list[str]
) -> list[contents.ListedRow]:
    """Such a runtime knows a communicator only by its number of ranks, so unlike groups can have no plan."""
    shapes = {
        (call.collective, call.group_size, call.size_bytes, shape.key)
        for call, _ in served
        for shape in job.siblings(call).shapes
    }
    unlike = Counter(key[:3] for key in shapes)
    plans: dict[tuple[str, int, int], Plan] = {}
    for call, option in served:
        key = call.collective, call.group_size, call.size_bytes
        for made in option.plans.values():
            if unlike[key] == 1 and made.size_bytes == call.size_bytes and len(plans) != runtime.max_plans:
                plans.setdefault(key, made)
            elif key not in plans:
                what = f"{call.collective} of {format_size(call.size_bytes)} on {call.group_size} ranks"
                warnings.append(f"The plan for {what} is left out: {runtime.name} could not pick it safely.")
    rows, tables = [], []
    for made in plans.values():
        made._compiled.write(stream := io.BytesIO())
        label = f"{made.collective}-{'in' if made.in_place else 'out-of'}-place-{made.size_bytes:011}"
        keys = (
            "collective",
            "in_place",
            "ranks",
            "min_bytes",
            "max_bytes",
            "size_bytes",
            "algorithm",
            "time_us",
        )
        rows.append(
            {key: getattr(made, key) for key in keys}
            | {"file": draft.add_plan(runtime.name, label, stream.getvalue())}
        )
        sample = made.size_bytes, made.time_us, made.baseline_us
        row = Row(min_bytes=made.min_bytes, max_bytes=made.max_bytes, schedule=label, samples=(sample,))
        request = Request(Kind(made.collective), made.in_place, runtime.name, ANY_DTYPE, job.workshop.effort)
        tables.append(Table(request, made.ranks, 1, 1, (row,)))
    own_plans, notes = runtime.own_plans(job.cluster, tables, os.environ)
    for content in own_plans:
        draft.add_plan(runtime.name, f"{runtime.name}-own", content)
    if runtime.scans_folder:
        draft.add_folder(runtime.plan_folder)
    warnings += [*notes, *runtime.caveats(tables)]
    return rows
