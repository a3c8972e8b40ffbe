"""A job's bundle in the cache: one process writes it, and all of them check it.

The others wait on a lock. Without a shared cache or without locks, each does the work, with the same result.
If the writer is killed, the next starts over: drafts never lie in the folder that the runtime reads. The
first process to find a file damaged, missing or added mends it. What a read-only or full cache lacks goes to
a private folder under TMPDIR, and if that fails too, the process raises.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from synth.errors import InputError
from synth.table import STOCK, Request, Table
from synth.targets.registry import runtime_for
from synth.targets.runtime import Runtime
from synth.tuning import contents, folders
from synth.tuning.cache import key_for, spare_cache
from synth.tuning.tables import Supply
from synth.tuning.tuner_rows import common_groups, tuner_rows


@dataclass(frozen=True)
class Provision:
    folder: Path
    tables: Sequence[Table]
    source: str
    plans: Sequence[str]  # paths within the folder
    env: Mapping[str, str]  # what to export
    warnings: Sequence[str]


class _Written(msgspec.Struct):
    """It is stored last, so it vouches for the whole folder."""

    checksums: dict[str, str]
    plans: list[str]
    warnings: list[str]


def provide(supply: Supply, requests: Sequence[Request]) -> Provision:
    """The same bytes for every process of the job, whatever the state of its cache, or else an error.

    Without plans a process would run NCCL's algorithms against the others' plans, and hang them.
    """
    runtime = runtime_for(requests[0].target)
    libraries = contents.compile_libraries(runtime)
    if supply.cache.is_writable():
        tables, source = supply.tables(requests)
    elif known := supply.known(requests):
        tables, source = known
    else:
        supply = replace(supply, cache=spare_cache())
        tables, source = supply.tables(requests)
    tables = contents.loadable(tables)
    try:
        folder, written = _bundle(supply, tables, libraries)
    except folders.UnwritableError:
        folder, written = _bundle(replace(supply, cache=spare_cache()), tables, libraries)
    for name in libraries:
        require_loadable(folder / name)
    env, withheld = contents.variables(runtime, tables[0], folder, written.plans, os.environ)
    warnings = [*written.warnings, *withheld, *runtime.caveats(tables)]
    return Provision(folder, tables, source, written.plans, env, warnings)


def require_loadable(library: Path) -> None:
    """NCCL goes on without a plugin that it cannot load, and would then choose unlike the other nodes."""
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise InputError(
            f"Cannot load {error}. Build it on a like machine, on a file system that is not mounted noexec "
            "(see SYNTH_CACHE_DIR)."
        ) from error


def _bundle(supply: Supply, tables: Sequence[Table], libraries: Mapping[str, bytes]) -> tuple[Path, _Written]:
    cache, runtime = supply.cache, runtime_for(tables[0].request.target)
    found_here = (*libraries.values(), *runtime.own_plans(supply.cluster, tables, os.environ)[0])
    key = key_for(supply.cluster.digest(), tables, [hashlib.sha256(each).hexdigest() for each in found_here])
    folder = cache.folder / "bundles" / key
    runtime.check_folder(folder)
    if (written := cache.get(key, _Written)) and _is_intact(folder, written.checksums, runtime):
        return folder, written
    with cache.turn(key) as alone:
        if (written := cache.get(key, _Written)) and _is_intact(folder, written.checksums, runtime):
            return folder, written
        if alone:
            folders.clear_drafts(folder)
        written = _write(folder, supply, tables, libraries)
        cache.put(key, written)
    return folder, written


def _write(folder: Path, supply: Supply, tables: Sequence[Table], libraries: Mapping[str, bytes]) -> _Written:
    cluster, runtime, for_tuner = supply.cluster, runtime_for(tables[0].request.target), []
    with folders.drafting(folder, is_shared=True) as draft:
        rows, warnings = contents.add_plans(draft, cluster, tables, supply.workers)
        if runtime.name == STOCK:
            for_tuner = tuner_rows(cluster, tables, common_groups(cluster))
            warnings += contents.tuner_warnings(runtime, cluster, for_tuner)
        contents.add_table(draft, tables[0], rows)
        contents.add_files(draft, runtime, cluster, for_tuner)
        for name, content in libraries.items():
            draft.add(name, content)
        draft.publish(folders.plan_files(folder))
    return _Written(draft.checksums, [row["file"] for row in rows if row["file"]], warnings)


def _is_intact(folder: Path, files: dict[str, str], runtime: Runtime) -> bool:
    return (
        (not runtime.scans_folder or (folder / runtime.plan_folder).is_dir())
        and set(folders.plan_files(folder)) <= {folder / name for name in files}
        and all(folders.checksum(folder / name) == checksum for name, checksum in files.items())
    )
