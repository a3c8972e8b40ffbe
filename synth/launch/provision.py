"""A job's bundle in the cache: one process writes it, and all of them check it."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from synth.table import Request, Table
from synth.targets.registry import runtime_for
from synth.targets.runtime import Runtime
from synth.tuning import contents, folders
from synth.tuning.cache import key_for, spare_cache
from synth.tuning.tables import Supply


@dataclass(frozen=True)
class Provision:
    folder: Path
    tables: Sequence[Table]
    source: str
    plans: Sequence[str]  # paths within the folder


def provide(supply: Supply, requests: Sequence[Request]) -> Provision:
    """The same bytes for every process of the job, whatever the state of its cache, or else an error.

    Without plans a process would run NCCL's algorithms against the others' plans, and hang them.
    """
    if supply.cache.is_writable():
        tables, source = supply.tables(requests)
    elif known := supply.known(requests):
        tables, source = known
    else:
        supply = replace(supply, cache=spare_cache())
        tables, source = supply.tables(requests)
    tables = contents.loadable(tables)
    try:
        folder, files = _bundle(supply, tables)
    except folders.UnwritableError:
        folder, files = _bundle(replace(supply, cache=spare_cache()), tables)
    return Provision(folder, tables, source, [name for name in files if "/" in name])


def _bundle(supply: Supply, tables: Sequence[Table]) -> tuple[Path, dict[str, str]]:
    """The folder, and the checksums of its files. Those are stored last, so they vouch for all of it."""
    cache, runtime = supply.cache, runtime_for(tables[0].request.target)
    key = key_for(supply.cluster.digest(), tables)
    folder = cache.folder / "bundles" / key
    runtime.check_folder(folder)
    if _is_intact(folder, files := cache.get(key, dict[str, str]) or {}, runtime):
        return folder, files
    with cache.turn(key) as alone:
        if _is_intact(folder, files := cache.get(key, dict[str, str]) or {}, runtime):
            return folder, files
        for abandoned in folder.glob(f"{folders.DRAFT_PREFIX}*") if alone else ():
            shutil.rmtree(abandoned, ignore_errors=True)
        files = _write(folder, supply, tables)
        cache.put(key, files)
    return folder, files


def _write(folder: Path, supply: Supply, tables: Sequence[Table]) -> dict[str, str]:
    with folders.drafting(folder) as draft:
        contents.add_table(
            draft, tables[0], contents.add_plans(draft, supply.cluster, tables, supply.workers)
        )
        contents.add_files(draft, supply.cluster, tables)
        draft.publish(folders.plan_files(folder))
    return draft.checksums


def _is_intact(folder: Path, files: dict[str, str], runtime: Runtime) -> bool:
    return (
        bool(files)
        and (not runtime.scans_folder or (folder / runtime.plan_folder).is_dir())
        and set(folders.plan_files(folder)) <= {folder / name for name in files}
        and all(folders.checksum(folder / name) == checksum for name, checksum in files.items())
    )
