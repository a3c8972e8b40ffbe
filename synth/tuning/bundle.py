"""`tune`: plans for every size, written as a folder that a job can be pointed at."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from synth.arrays import Ints
from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.kinds import Kind
from synth.table import STOCK, Request, Table, parse_effort, parse_launch, tuned_kinds
from synth.targets.registry import runtime_for
from synth.targets.runtime import Runtime
from synth.topology.assembly import listed_gpus
from synth.topology.model import Cluster
from synth.tuning import contents, folders, scripts
from synth.tuning.choices import CHOICES_FILE
from synth.tuning.measured import Run, correction_of, of_other_gpus, read_runs
from synth.tuning.tables import Supply
from synth.tuning.tuner_rows import common_groups, tuner_rows
from synth.tuning.workers import Workers, connected
from synth.units import parse_dtype

if TYPE_CHECKING:
    from synth.planner.search import Progress

_TEXT_FILES = (contents.TABLE_FILE, scripts.ENV_FILE, scripts.CHECK_FILE, CHOICES_FILE)


@dataclass(frozen=True)
class Bundle:
    """A folder of verified plans, with the variables that put them in effect."""

    path: Path
    target: str
    rows: tuple[contents.ListedRow, ...]  # as in `table.json`
    env: Mapping[str, str]  # as in `env.sh`
    check: tuple[str, ...]  # the commands of `check.sh`, if the target has any
    warnings: tuple[str, ...]
    library: str = "NCCL"  # the stock one, which is RCCL on AMD GPUs


def tune(
    cluster: Cluster | StrPath,
    collectives: str | Iterable[str] = (),
    *,
    output: StrPath,
    nodes: int | None = None,
    fabric: str | None = None,
    ranks: str | None = None,
    hosts: str | Iterable[str] | None = None,
    target: str | None = None,
    dtype: object = "float16",
    effort: str = "normal",
    launch: str = "stream",
    measured: StrPath | Iterable[StrPath] = (),
    groups: Iterable[str | Iterable[int]] | None = None,
    time_limit: float | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Bundle:
    """Write a bundle for these collectives (by default all four) into the folder `output`.

    A plan is kept only at sizes where it beats the stock library by more than 10%. `measured` names
    nccl-tests logs, whose timings overrule predictions. `time_limit` is in seconds for each collective.
    `groups` has the ranks of each communicator that NCCL's tuner should serve; by default, the usual ones.
    The work goes to `executor`, to the Dask cluster at `scheduler`, or else to this machine's cores; the
    result is the same.
    """
    kinds = tuned_kinds(collectives)
    model = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks, hosts=hosts)
    runtime, stock = runtime_for(target, model.gpu.vendor), runtime_for(STOCK)
    runs = _runs(measured, model, kinds, runtime)
    folder = checked_folder(output, runtime)
    options = parse_dtype(dtype), parse_effort(effort)
    requests = [replace(each, launch=parse_launch(launch)) for each in runtime.requests(kinds, *options)]
    supply = Supply(model, time_limit_s=time_limit)
    others = _checked_groups(model, groups) if runtime is stock else ()
    libraries = contents.compile_libraries(runtime)
    with connected(scheduler) as dask, folders.drafting(folder) as draft:
        supply = dataclasses.replace(supply, workers=Workers(executor or dask, progress))
        warnings = [*model.warnings, *of_other_gpus(runs, model.gpu.name), *inspect_folder(folder, runtime)]
        tables = contents.loadable(_tables(supply, requests, runs))
        rows, of_plans = contents.add_plans(draft, model, tables, supply.workers)
        plans = [row["file"] for row in rows if row["file"]]
        # env.sh overrides the user's NCCL_ variables, so those of this shell do not count.
        environ = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
        env, withheld = contents.variables(runtime, tables[0], folder, plans, environ)
        check = _add_scripts(draft, tables, env, rows)
        stock_runs = [run for run in runs if runtime is stock or not run.tuned]
        for_stock = [kind for kind in stock.kinds if kind in kinds or runtime is not stock]
        for_tuner = tuner_rows(
            model, _tables(supply, stock.requests(for_stock, *options), stock_runs), others
        )
        for each in dict.fromkeys((stock, runtime)):
            contents.add_files(draft, each, model, for_tuner)
        for name, content in libraries.items():
            draft.add(name, content)
        checksums = {name: draft.checksums[name] for name in runtime.files(model, for_tuner)}
        notes = {"check": check, "warnings": of_plans, "checksums": checksums}
        contents.add_table(draft, tables[0], rows, cluster=model.name, **notes)
        draft.publish(own_files(folder))
    warnings += [*of_plans, *withheld, *runtime.caveats(tables)]
    warnings += contents.tuner_warnings(runtime, model, for_tuner) if runtime is stock else []
    return Bundle(folder, runtime.name, tuple(rows), env, check, tuple(warnings), model.gpu.library)


def own_files(folder: Path) -> list[Path]:
    """What a new bundle makes obsolete. A cluster file stays, as the user may be tuning from it."""
    texts = map(folder.joinpath, (*_TEXT_FILES, *runtime_for(STOCK).file_names))
    return [*filter(folders.is_own_plan, folders.plan_files(folder)), *filter(folders.is_marked, texts)]


def _checked_groups(cluster: Cluster, groups: Iterable[str | Iterable[int]] | None) -> Iterable[Ints]:
    if groups is None:
        return common_groups(cluster)
    texts = [groups] if isinstance(groups, str) else groups
    return [listed_gpus(g if isinstance(g, str) else ",".join(map(str, g)), cluster.ranks) for g in texts]


def checked_folder(output: StrPath, runtime: Runtime) -> Path:
    if output == "" or "\0" in str(output):
        raise InputError(f"{output!r} is no folder's name. Give one, or `.` for the current folder.")
    runtime.check_folder(Path(output).absolute())
    return Path(output).absolute()


def _runs(
    measured: StrPath | Iterable[StrPath], cluster: Cluster, kinds: Sequence[Kind], runtime: Runtime
) -> list[Run]:
    paths = [measured] if isinstance(measured, str | os.PathLike) else list(measured)
    if paths and runtime.plans_itself:
        raise InputError(
            f"{runtime.reads} have trials of their own. Leave the logs out, and use `synth bench`."
        )
    return read_runs(paths, cluster.ranks, kinds)


def _tables(supply: Supply, requests: Sequence[Request], runs: Sequence[Run]) -> list[Table]:
    """The predicted tables, swept again where there are timings. Those are not cached."""
    predicted = supply.tables(requests)[0] if requests else []
    timed = [table for table in predicted if any(run.log.kind is table.request.collective for run in runs)]
    corrections = {table.request: correction_of(table, runs) for table in timed}
    corrected = {table.request: table for table in supply.solve(list(corrections), corrections)}
    return [corrected.get(table.request, table) for table in predicted]


def _add_scripts(
    draft: folders.Draft,
    tables: Sequence[Table],
    env: Mapping[str, str],
    rows: Sequence[contents.ListedRow] = (),
) -> tuple[str, ...]:
    """Returns the commands that check the bundle."""
    runtime = runtime_for(tables[0].request.target)
    draft.add(scripts.ENV_FILE, os.fsencode(scripts.env_script(runtime, env)))
    if not runtime.in_nccl:
        if commands := runtime.checks(draft.folder, tables[0], rows):
            draft.add(scripts.CHECK_FILE, os.fsencode(scripts.commands_script(commands)))
        return tuple(commands)
    checked = list({table.request.collective: table for table in tables}.values())
    draft.add(scripts.CHECK_FILE, os.fsencode(scripts.check_script(draft.folder, checked, list(env))))
    return tuple(scripts.check_command(table, list(env)) for table in checked)


def inspect_folder(folder: Path, runtime: Runtime) -> list[str]:
    """Refuse a folder where the bundle would replace or load someone's file. Returns milder warnings."""
    for name in (*_TEXT_FILES, *runtime_for(STOCK).file_names, *runtime.file_names):
        if os.path.lexists(folder / name) and not folders.is_marked(folder / name):
            raise InputError(
                f"{folder / name} was not written by synth tune, which would replace it. "
                "Move it, or choose another folder."
            )
    loaded = [path for path in folders.plan_files(folder) if path.parent == folder / runtime.plan_folder]
    foreign = [path for path in loaded if runtime.scans_folder and not folders.is_own_plan(path)]
    for path in foreign:
        if path.suffix != Path(runtime.plan_file or "").suffix or folders.is_named_like_own(path):
            raise InputError(
                f"{path} is no plan as synth tune wrote it, and the runtime loads every file in that folder. "
                "Move it, or choose another folder."
            )
    return [
        f"{path} is not from synth tune. The runtime loads it too, so ranges may overlap." for path in foreign
    ]
