"""The manual's commands run as they are written, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from synth.cli import cli
from synth.schedule.checker import check_schedule
from synth.schedule.stored import read_schedule
from tests.importers.helpers import smi

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def shell(tmp_path):
    """Runs a script in an empty folder, on a made-up node of 8 GPUs whose torchrun prints its environment."""
    tools, folder = tmp_path / "bin", tmp_path / "work"
    tools.mkdir()
    folder.mkdir()
    nics = [["PXB" if gpu // 2 == nic // 2 else "SYS" for gpu in range(8)] for nic in range(8)]
    for name, script in {
        "nvidia-smi": f"cat <<'END'\n{smi(8, lambda a, b: 'NV12', nics)}END",
        "synth": f'exec "{sys.executable}" -m synth "$@"',
        "torchrun": "env",
    }.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)

    def run(*command):
        env = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_the_readme_shows_the_real_output_of_make_plan(shell):
    command, output = blocks("README.md", "console")[0].removeprefix("$ ").split("\n", 1)
    assert command in (ROOT / "Makefile").read_text()
    assert shell("sh", "-ec", command) == output


def test_the_readmes_other_commands_run(shell):
    script = "".join(block for block in blocks("README.md", "sh") if block.startswith("synth"))
    assert "plans/" in shell("sh", "-ec", f"{script}find bundle -name '*.xml'")


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_python_examples_run(shell, page):
    assert shell(sys.executable, "-c", f"{blocks(page, 'python')[0]}print('done')").endswith("done\n")


def test_the_tutorial_ends_in_a_job_that_has_its_plans(shell):
    output = shell("sh", "-ec", "".join(blocks("docs/tutorial.md", "sh")))
    plans = Path(re.search(r"^MSCCL_ALGO_DIR=(.*)$", output, re.MULTILINE)[1])
    assert {path.suffix for path in plans.iterdir()} == {".xml"}


def test_the_example_schedule_is_right(tmp_path):
    (tmp_path / "ring.json").write_text(blocks("docs/formats.md", "json")[0])
    check_schedule(schedule := read_schedule(tmp_path / "ring.json"))
    assert len(schedule.expanded.moves) == 12


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def commands(group=cli, path=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from commands(command, (*path, name)) if hasattr(command, "list_commands") else [(*path, name)]


@pytest.mark.parametrize("command", list(commands()), ids=" ".join)
def test_every_command_has_an_example_and_a_line_in_the_manual(run, command):
    assert f"synth {' '.join(command)}" in run(*command, "--help").stdout.partition("Example")[2]
    assert f"`{' '.join(command)}" in (ROOT / "docs" / "commands.md").read_text()
