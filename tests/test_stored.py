"""Every file in `stored/` opens. A new format, or a new version of one, adds a sample and a line here."""

import json
from pathlib import Path
from pkgutil import resolve_name

import msgspec
import pytest
from click.testing import CliRunner

import synth
from synth.cli import cli
from synth.files import data_folder
from synth.launch.bundles import StoredBundle
from synth.planner.shipped import Shelf
from synth.schedule import stored as schedules
from synth.solve.sketch import read_sketch
from synth.table import Table
from synth.targets.nccl import plugin
from synth.tuning.cache import Cache
from synth.tuning.choices import read_choices
from synth.tuning.recipes import Recipe, expand
from tests.jobs.helpers import loaded
from tests.targets.nccl.helpers import Communicator

STORED = Path(__file__).parent / "stored"


def is_sound(path, _folder):
    return synth.verify(path).ok


def expands(table):
    return expand(synth.cluster("ndv4"), Recipe.of(table, table.rows[0]))[0].startswith(b"<algo ")


def node_gpus(path, folder):
    (folder / "cluster.toml").write_text(f"format = 1\nnode = {json.dumps(str(path))}\n")
    return synth.cluster(folder / "cluster.toml").ranks


def listed_target(path, folder):
    (folder / "table.json").write_bytes(path.read_bytes())
    return StoredBundle.at(folder).runtime.name


def sound_plans(path, _folder):
    return sum(synth.verify(path / plan).ok for plan in StoredBundle.at(path).provision().plans)


def choices(path, _folder):
    return (
        StoredBundle.at(path).serves,
        synth.cluster(path / "cluster.toml").ranks,
        len(read_choices(path).choices),
    )


def tuner_choice(path, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_TUNER_CONFIG_FILE", str(path))
        with Communicator(plugin.compiled(folder), 4, 16, 2) as communicator:
            return communicator.choice("allgather", 1024)


def judged(path, _folder):
    result = CliRunner().invoke(cli, ["probe", "judge", "ndv4", str(path), "--nodes", "2", "--json"])
    return json.loads(result.stdout)["faults"]


def hint_keys(path, folder):
    """Other tools read hints, so it is the writer that must keep to them."""
    pinned = synth.cluster(data_folder("topologies") / "examples" / "pinned.toml", ranks="0,16")
    synth.plan(pinned, "allgather", "1MB", target="schedule", effort="low").write_hints(folder / "new")
    old, new = (json.loads(each.read_text()) for each in (path, folder / "new"))
    return {*old, *old["connections"][0]} - {*new, *new["connections"][0]}


SAMPLES = {
    "bench-bundle-1": (choices, (True, 4, 2)),
    "bundle-1": (sound_plans, 2),
    "bundle-table-1.json": (listed_target, "msccl"),
    "cache-1": (lambda path, _: expands(Cache(path).get("table", Table)), True),
    "cluster.toml": (lambda path, _: synth.cluster(path).ranks, 6),
    "hints.json": (hint_keys, set()),
    "job-1.toml": (lambda path, _: [call.count for call in loaded(path).calls], [160, 1]),
    "kernel-1.json": (is_sound, True),
    "link-list.toml": (lambda path, _: synth.cluster(path).neighbours(1).tolist(), [0, 2]),
    "msccl-1.xml": (is_sound, True),
    "mscclpp-1.json": (is_sound, True),
    "nccl_tuner-1.conf": (tuner_choice, ("ring", "ll")),
    "nccl_tuner-2.conf": (tuner_choice, ("ring", "ll")),
    "node.toml": (node_gpus, 2),
    "probes-1.csv": (judged, {"node1/nic3": 0.5}),
    "record-1.json": (lambda path, _: loaded(path).ranks, 4),
    "schedule-1.json": (is_sound, True),
    "schedule-2.json": (is_sound, True),
    "schedule-3-rails.json": (is_sound, True),
    "schedule-3.json": (is_sound, True),
    "sketch-1.toml": (lambda path, _: read_sketch(path).nodes, 2),
    "tables-1.json": (lambda path, _: msgspec.json.decode(path.read_bytes(), type=Shelf).tables[0].ranks, 8),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_stored_file_opens(name, tmp_path):
    opened, expected = SAMPLES[name]
    assert opened(STORED / name, tmp_path) == expected


def test_no_stored_file_goes_unopened():
    assert {path.name for path in STORED.iterdir()} == {*SAMPLES, "interface-1.json"}  # see test_released.py


def test_every_format_that_is_written_today_has_a_sample():
    written = {
        "bench-bundle": ["synth.tuning.choices:FORMAT"],
        "bundle": ["synth.tuning.contents:FORMAT"],
        "cache": ["synth.tuning.cache:FORMAT"],
        "job": ["synth.topology.schema:FORMAT"],
        "kernel": ["synth.targets.kernel.program:FORMAT"],
        "record": ["synth.importers.traces.records:FORMAT"],
        "schedule": [f"{schedules.__name__}:{name}" for name in vars(schedules) if name.endswith("FORMAT")],
        "sketch": ["synth.solve.sketch_files:FORMAT"],
        "tables": ["synth.planner.shipped:FORMAT"],
    }
    wanted = {f"{stem}-{resolve_name(number)}" for stem, numbers in written.items() for number in numbers}
    assert wanted - {Path(name).stem for name in SAMPLES} == set()
