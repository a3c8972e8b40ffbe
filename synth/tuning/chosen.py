"""A bundle of choices for particular groups and sizes, as `bench` writes one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from synth.files import StrPath
from synth.kinds import Kind
from synth.table import ANY_DTYPE, STOCK, Request, Table, usual_placement
from synth.targets.registry import ON_STOCK_TORCH, runtime_for
from synth.topology.model import Cluster
from synth.tuning import bundle, contents, folders, scripts
from synth.tuning.choices import CHOICES_FILE, Choice, class_range, encode_choices


def require_replaceable(output: StrPath) -> Path:
    """Refuse now, before any long work, a folder that `write_bundle` would refuse later."""
    runtime = runtime_for(ON_STOCK_TORCH)
    folder = bundle.checked_folder(output, runtime)
    with folders.drafting(folder):
        bundle.inspect_folder(folder, runtime)
    return folder


def write_bundle(
    output: StrPath, cluster: Cluster, choices: Sequence[Choice], software: str | None, effort: str
) -> None:
    folder, runtime = require_replaceable(output), runtime_for(ON_STOCK_TORCH)
    table = Table(
        Request(Kind.ALLREDUCE, True, runtime.name, ANY_DTYPE, effort), cluster.ranks, cluster.nodes, 1, ()
    )
    with folders.drafting(folder) as draft:
        draft.add(CHOICES_FILE, encode_choices(choices, software))
        draft.add(
            scripts.ENV_FILE, os.fsencode(scripts.env_script(runtime, runtime.environment(table, folder, ())))
        )
        contents.add_files(draft, runtime, cluster)
        contents.add_table(
            draft, table, [listed_choice(choice) for choice in choices], cluster=cluster.name, check=()
        )
        draft.publish(bundle.own_files(folder))


def listed_choice(choice: Choice) -> contents.ListedRow:
    sizes, plan = class_range(choice.size_bytes), choice.plan
    return {
        "collective": choice.collective.value,
        "in_place": usual_placement(choice.collective),
        "min_bytes": sizes[0],
        "max_bytes": sizes[-1],
        "algorithm": plan.algorithm if plan else STOCK,
        "size_bytes": choice.size_bytes,
        "time_us": plan and plan.time_us,
        "measured_us": choice.measured_us,
        "baseline_measured_us": choice.baseline_measured_us,
        "file": None,
    }
