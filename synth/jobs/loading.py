"""From what users type to a `Job`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from synth import files
from synth.errors import InputError, unknown_name
from synth.files import StrPath
from synth.importers.models import read_model
from synth.importers.traces import head_of, read_traces
from synth.importers.traces.calls import Trace
from synth.jobs.job_files import JobFile, read_call
from synth.jobs.layout import AXES, Layout
from synth.jobs.model import Job
from synth.jobs.observed import observed
from synth.jobs.transformer import Workload, derive
from synth.topology.documents import about, located, read_table
from synth.topology.hostlists import MAX_HOSTS, expand_hosts
from synth.units import counted

MAX_JOBS = 64

Hosts = StrPath | Sequence[str]
"""A host list, a file of them, or the names."""

_JOB_FILE = re.compile(r"^[ \t]*(format\s*=\s*\d|\[\[calls\]\]|\[(layout|model)\][ \t]*(#|$))", re.MULTILINE)
_CONFIG = re.compile(r'\s*\{.*"(hidden_size|n_embd|d_model)"\s*:', re.DOTALL)


@dataclass(frozen=True, eq=False)
class Source:
    """A job before it is known how many ranks there is room for."""

    hosts: tuple[str, ...] | None
    make: Callable[[int | None], Job]
    has_model: bool = True

    def job(self, free_ranks: int | None) -> Job:
        """Without the calls that move nothing."""
        found = self.make(free_ranks)
        calls = tuple(call for call in found.calls if call.group_size > 1 and call.groups.size and call.count)
        return replace(found, calls=calls, hosts=self.hosts)


def sources_of(
    jobs: StrPath | Iterable[StrPath],
    hosts: Hosts | Sequence[Hosts] | None = None,
    *,
    model: StrPath | None = None,
    steps: int | None = None,
    **options: Any,
) -> list[Source]:
    """The `options` are parallel sizes and the keys of a `Workload`. They override what a job file says."""
    known = [*AXES, *Workload.__struct_fields__[1:]]
    if stray := options.keys() - known:
        raise unknown_name("option", min(stray), known)
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    sizes = {axis: given.pop(axis) for axis in AXES if axis in given}
    if any(
        not isinstance(count, int) or count < 1 for count in (*sizes.values(), 1 if steps is None else steps)
    ):
        raise InputError("A parallel size, or --steps, is not positive. Give each as a whole number from 1.")
    paths = [jobs] if isinstance(jobs, str | os.PathLike) else list(jobs)
    if not 0 < len(paths) + (model is not None) <= MAX_JOBS:
        raise InputError(
            f"Give 1 to {MAX_JOBS} jobs: job files, --record files, traces, or --model config.json."
        )
    sources = [_source(Path(path), sizes, given, steps) for path in paths]
    if model is not None:
        sources.append(Source(None, partial(_of_model, Path(model), sizes, given)))
    if given and not any(source.has_model for source in sources):
        option = min(given).replace("_", "-")
        raise InputError(f"--{option} describes a model, and no job has one. Leave it out, or add --model.")
    if hosts is None:
        return sources
    is_one = isinstance(hosts, str | os.PathLike) or (len(sources) == 1 and len(hosts) != 1)
    lists: Sequence[Any] = [hosts] if is_one else list(hosts)  # type: ignore[arg-type]
    if len(lists) != len(sources):
        raise InputError(
            f"Cannot match {counted(len(lists), 'host list')} to {counted(len(sources), 'job')}. "
            "Give --hosts once for each job."
        )
    return [replace(source, hosts=read_hosts(own)) for source, own in zip(sources, lists, strict=True)]


def read_hosts(hosts: Hosts) -> tuple[str, ...]:
    """In a file of them, such as a host file, repeats and `slots=8` do not matter."""
    if not isinstance(hosts, str | os.PathLike):
        return tuple(name for each in hosts for name in expand_hosts(each, "--hosts"))
    if isinstance(hosts, str) and "/" not in hosts and not (len(hosts) < 256 and Path(hosts).is_file()):
        return tuple(expand_hosts(hosts, "--hosts"))
    names: dict[str, None] = {}
    for number, line in enumerate(files.read_text(hosts).split("\n"), 1):
        listed = re.sub(r"#.*|\s[\w-]+\s*=\s*\S+|[:*][0-9]+\b|[\"\ufeff]", "", line)
        names |= dict.fromkeys(expand_hosts(listed, f"{hosts}, line {number}"))
        if len(names) > MAX_HOSTS:
            raise InputError(f"{hosts}, line {number}: past the limit of {MAX_HOSTS:,} hosts. List fewer.")
    if not names:
        raise InputError(f"{hosts} names no host. Write one on each line.")
    return tuple(names)


def _source(path: Path, sizes: Mapping[str, int], options: Mapping[str, Any], steps: int | None) -> Source:
    head = "" if path.is_dir() else head_of(path)
    if path.suffix == ".toml" or _JOB_FILE.search(head):
        file = read_table(path, JobFile)
        listed = file.hosts if file.hosts is None or isinstance(file.hosts, str) else ",".join(file.hosts)
        hosts = None if listed is None else tuple(expand_hosts(listed, f"{path}, hosts"))
        return Source(hosts, partial(_of_file, path, file, sizes, options), file.model is not None)
    if '"traceEvents"' not in head and _CONFIG.match(head):
        return Source(None, partial(_of_model, path, sizes, options))
    return Source(None, partial(_of_traces, path.name, read_traces(path), sizes, steps), has_model=False)


def _of_model(
    path: Path, sizes: Mapping[str, int], options: Mapping[str, Any], free_ranks: int | None
) -> Job:
    name = (path.absolute().parent.name if path.name == "config.json" else path.absolute().stem) or "model"
    return derive(name, read_model(path), Layout.of(sizes, free_ranks), _workload(Workload(), options))


def _of_traces(
    name: str, traces: Sequence[Trace], sizes: Mapping[str, int], steps: int | None, free_ranks: int | None
) -> Job:
    layout = Layout.of(sizes, max(trace.world_size or 0 for trace in traces) or free_ranks) if sizes else None
    return observed(name, traces, layout, free_ranks, steps)


def _of_file(
    path: Path, file: JobFile, sizes: Mapping[str, int], options: Mapping[str, Any], free_ranks: int | None
) -> Job:
    with located(path, files.read_text(path)), about("layout"):
        sizes, name = {**file.sizes(), **sizes}, file.name or path.stem
        layout = Layout.of(sizes, free_ranks, file.order())
        found, calls = Job(name, layout.ranks, (), layout), [read_call(table, layout) for table in file.calls]
        ranks = max([layout.ranks, *(int(call.groups.max(initial=0)) + 1 for call in calls)])
        with about("model" if file.model else "calls"):
            if file.model:
                config = path.parent / file.model.config
                found = derive(name, read_model(config), layout, _workload(file.model, options))
            elif not calls:
                raise InputError("The job has no calls. Add [[calls]] tables, or a [model].")
        if ranks > layout.ranks and sizes:
            raise InputError(
                f"A group has rank {ranks - 1}, but the layout has {counted(layout.ranks, 'rank')}. Mend one."
            )
    if not sizes and not file.model and all(isinstance(table.groups, tuple) for table in file.calls):
        ranks = max(int(call.groups.max(initial=0)) + 1 for call in calls) if file.hosts is None else ranks
        return Job(name, ranks, tuple(replace(call, axis=None) for call in calls))
    return replace(found, ranks=ranks, calls=(*found.calls, *calls))


def _workload(base: Workload, options: Mapping[str, Any]) -> Workload:
    try:
        return msgspec.convert(msgspec.to_builtins(base) | dict(options), Workload)
    except msgspec.ValidationError as error:
        complaint, _, key = str(error).partition(" - at `$.")
        raise InputError(f"Wrong value of --{key.rstrip('`')}: {complaint.lower()}. Correct it.") from error
