import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import synth
from synth.tuning import folders, switching
from tests.tuning.helpers import files_of

OLD = {"table.json": b"old", "check.sh": b"old", "plans/a.xml": b"old"}
NEW = {"table.json": b"new", "env.sh": b"new", "plans/b.xml": b"new"}


def write(folder, files):
    with folders.drafting(folder) as draft:
        for name, content in files.items():
            draft.add(name, content)
        draft.publish(folder / name for name in OLD | NEW if (folder / name).exists())


@pytest.fixture(scope="module")
def solved_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("solved"))


@pytest.mark.parametrize(("system", "points"), [("local", 50), ("no-exchange", 20)])
def test_a_kill_leaves_the_old_bundle_or_the_new_and_the_next_run_no_debris(
    tmp_path, monkeypatch, solved_cache, system, points
):
    monkeypatch.setenv("SYNTH_CACHE_DIR", solved_cache)
    command = [
        sys.executable,
        Path(__file__).with_name("killing.py"),
        tmp_path / "bundle",
        str(points),
        system,
    ]
    outcomes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)
    assert len(outcomes) == points and all(is_clean for _, is_clean in outcomes)
    states = [state for state, _ in outcomes]
    if system == "no-exchange" or not switching._exchange(tmp_path / "bundle", tmp_path / "bundle-saved"):
        assert states.count("no plans") <= 2  # between two renames
        states = [state for state in states if state != "no plans"]
    assert [state for state, _ in itertools.groupby(states)] == ["old", "new"]


def test_the_current_folder_stays_itself_and_keeps_what_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, OLD)
    (tmp_path / "plans").chmod(0o750)
    (tmp_path / "plans/link.xml").symlink_to("../elsewhere.xml")
    (tmp_path / ".draft-chapter1").mkdir()
    theirs = {".draft-chapter1/text": b"mine", "elsewhere.xml": b"mine"}
    for name, content in theirs.items():
        (tmp_path / name).write_bytes(content)
    write(tmp_path, NEW)
    assert files_of(Path()) == NEW | theirs | {"plans/link.xml": b"mine"}
    assert (tmp_path / "plans/link.xml").is_symlink() and (tmp_path / "plans").stat().st_mode & 0o777 == 0o750


def test_the_first_releases_drafts_are_cleared_too(tmp_path):
    (tmp_path / ".draft-x81_qk0z").mkdir()
    for name in ("env.sh", "allgather-in-place-00000001024-0123456789ab.xml"):
        (tmp_path / ".draft-x81_qk0z" / name).touch()
    write(tmp_path, NEW)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["env.sh", "plans", "table.json"]


@pytest.mark.parametrize("missing", ["os.link", "pathlib.Path.symlink_to", "fcntl.flock"])
def test_a_file_system_that_lacks_links_or_locks_gets_the_bundle_too(tmp_path, missing):
    with mock.patch(missing, side_effect=PermissionError):
        write(tmp_path, OLD)
        write(tmp_path, NEW)
    assert files_of(tmp_path) == NEW


def test_writers_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [tmp_path] * 20, [OLD, NEW] * 10))
    assert files_of(tmp_path) in (OLD, NEW)


def test_a_linked_folder_of_plans_is_left_alone(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "plans").symlink_to("theirs")
    with pytest.raises(synth.InputError, match="is a link"):
        write(tmp_path, NEW)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plans", "theirs"]
