"""Every stored format reads the same however it was saved, and a damaged file is read or refused."""

import gzip
import json
import random
import re
import shutil
from pathlib import Path

import pytest

import synth
from synth.importers.logs import read_logs
from synth.importers.matrices import read_traffic
from synth.importers.topology import import_files
from synth.importers.traces import read_traces
from synth.launch.bundles import StoredBundle
from synth.solve.sketch_files import read_sketch_file
from synth.tuning.choices import read_choices
from tests.importers.helpers import mutated

TESTS = Path(__file__).parent
SEEDS = 60
SAVINGS = {
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "packed": lambda text: gzip.compress(text.encode()),
    "padded": lambda text: f"\n{text}\n\n".encode(),
}
ODD_VALUES = [
    "null",
    "NaN",
    "Infinity",
    "-1",
    "0",
    "1",
    "2",
    "1.5",
    "1e300",
    "9" * 19,
    '""',
    '"x"',
    "[]",
    "{}",
]


def cluster(path):
    return synth.cluster(path).digest()


def plan(path):
    verdict = synth.verify(path)
    return verdict.ok, len(verdict.faults), len(verdict.warnings)


def bundle(path):
    return StoredBundle.at(path.parent).listing, read_choices(path.parent)


READERS = {
    "stored/cluster.toml": cluster,
    "stored/link-list.toml": cluster,
    "stored/node.toml": cluster,
    "stored/sketch-1.toml": read_sketch_file,
    "stored/schedule-1.json": plan,
    "stored/schedule-2.json": plan,
    "stored/schedule-3.json": plan,
    "stored/kernel-1.json": plan,
    "stored/mscclpp-1.json": plan,
    "stored/record-1.json": lambda path: read_traces(path)[0].counts,
    "stored/bench-bundle-1/table.json": bundle,
    "stored/bench-bundle-1/choices.json": bundle,
    "importers/user-files/amd-json.json": lambda path: import_files([path]),
    "importers/user-files/tests-json.json": lambda path: read_logs(path, 8),
    "importers/user-files/moe-layers-as-ranks.json": lambda path: read_traffic(path, 8, 64, layer=7)[
        0
    ].tolist(),
    "importers/user-files/sglang-placement.json": lambda path: read_traffic(
        path.with_name("tokens-4x8.csv"), 4, 64, path
    )[0].tolist(),
}


def copied(name, folder):
    shutil.copytree((TESTS / name).parent, folder, dirs_exist_ok=True)
    return folder / Path(name).name


def with_an_odd_value(text, seed):
    """Most damage to bytes leaves no valid document. This reaches the checks behind the parser."""
    draw = random.Random(seed)
    value = draw.choice(list(re.finditer(r'(?<=[:=\[,])\s*(-?[\d.]+|"[^"]*"(?!\s*:)|true|false)', text)))
    return text[: value.start()] + draw.choice(ODD_VALUES) + text[value.end() :]


@pytest.mark.parametrize("name", READERS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    path, read = copied(name, tmp_path), READERS[name]
    text, clean = path.read_text(), read(path)
    for how, save in SAVINGS.items():
        path.write_bytes(save(text))
        assert read(path) == clean, how
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(text), indent="\t", sort_keys=True))
        assert read(path) == clean


@pytest.mark.parametrize("name", [*READERS, "stored/msccl-1.xml"])
@pytest.mark.parametrize("damage", [mutated, with_an_odd_value])
def test_a_damaged_file_is_read_or_refused(tmp_path, name, damage):
    path, refusals = copied(name, tmp_path), []
    text = path.read_text()
    for seed in range(SEEDS):
        path.write_text(damage(text, seed))
        try:
            READERS.get(name, plan)(path)
        except synth.SynthError as error:
            refusals.append(str(error))
    assert refusals and all(len(refusal) < 1000 for refusal in refusals)


def test_a_cluster_file_in_windows_code_page_keeps_its_names(tmp_path):
    text = 'node = "ndv5"\nhosts = ["z\u00fcrich-[1-2]"]\n[faults]\n"z\u00fcrich-2/nic3" = 0.5\n'
    (tmp_path / "ours.toml").write_text(text, "cp1252")
    assert synth.cluster(tmp_path / "ours.toml").hosts == ("z\u00fcrich-1", "z\u00fcrich-2")
