"""The manual's commands run as they are written, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import synth
from synth.cli import cli
from synth.schedule.checker import check_schedule
from synth.schedule.stored import read_schedule
from tests.importers.helpers import smi

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODEL = {
    "model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2,
    "num_attention_heads": 8, "vocab_size": 32000,
}  # fmt: skip


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def shell(tmp_path):
    """Runs a script beside the files that the manual names, on a made-up node of 8 GPUs.

    Its torchrun prints its environment, unless `torchrun` is another script.
    """
    tools, folder = tmp_path / "bin", tmp_path / "work"
    tools.mkdir()
    folder.mkdir()
    nics = [["PXB" if gpu // 2 == nic // 2 else "SYS" for gpu in range(8)] for nic in range(8)]
    for name, content in {
        "config.json": json.dumps(MODEL),
        "ring.py": blocks("docs/algorithms.md", "python")[0],
        "today.toml": blocks("docs/faults.md", "toml")[0],
        "tokens.csv": "".join(f"{64 + rank}" + ",8" * 15 + "\n" for rank in range(16)),
        "train.py": (ROOT / "examples" / "train.py").read_text(),
    }.items():
        (folder / name).write_text(content)

    def run(script, torchrun="env"):
        for name, content in {
            "nvidia-smi": f"cat <<'END'\n{smi(8, lambda a, b: 'NV12', nics)}END",
            "python": f'exec "{sys.executable}" "$@"',
            "synth": 'exec python -m synth "$@"',
            "torchrun": torchrun,
        }.items():
            (tools / name).write_text(f"#!/bin/sh\n{content}\n")
            (tools / name).chmod(0o755)
        env = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def sample(page):
    """The command that a page shows with its output, and that output."""
    return blocks(page, "console")[0].removeprefix("$ ").split("\n", 1)


def test_the_readmes_two_commands_predict_and_start_a_job(shell):
    output = shell(blocks("README.md", "sh")[0])
    assert "With synth" in output and re.search(r"^(SYNTH_TORCH|MSCCL_ALGO_DIR)=", output, re.MULTILINE)


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel's host build needs Linux")
def test_the_tutorial_runs_on_real_processes(shell, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = 'exec python -m torch.distributed.run --local-addr 127.0.0.1 "$@"'
    output = shell("".join(blocks("docs/tutorial.md", "sh")), torchrun)
    recorded, served = re.findall(r"^loss (\S+),", output, re.MULTILINE)
    assert recorded == served and "# reducescatter on 2 ranks" in output
    command, shown = sample("docs/tutorial.md")
    assert re.findall(r"[a-z]+", shell(command)) == re.findall(r"[a-z]+", shown)


@pytest.mark.parametrize(
    ("page", "printed"),
    [("speed-up", "Hottest port"), ("faults", "written to after.json"), ("fabrics", "Switch ports")],
)
def test_a_guides_commands_run(shell, page, printed):
    assert printed in shell("".join(blocks(f"docs/{page}.md", "sh")))


@pytest.mark.parametrize(("page", "printed"), [("xml", "MSCCL_ALGO_DIR="), ("algorithms", "ring.xml")])
def test_a_guide_shows_real_output_and_its_other_commands_run(shell, page, printed):
    command, output = sample(f"docs/{page}.md")
    assert shell(command) == output
    assert printed in shell("".join(blocks(f"docs/{page}.md", "sh")))


def test_make_plan_is_the_guides_command():
    assert sample("docs/xml.md")[0] in (ROOT / "Makefile").read_text()


def test_the_librarys_example_runs(shell):
    example = blocks("docs/reference/library.md", "python")[0]
    assert "<algo " in shell(f"python <<'END'\n{example}END\nhead -n 5 alltoall.xml")


def test_the_example_clusters_and_job_load(tmp_path):
    for number, text in enumerate(blocks("docs/reference/clusters.md", "toml")):
        (tmp_path / f"{number}.toml").write_text(text)
    assert [synth.cluster(path).ranks for path in sorted(tmp_path.iterdir())] == [512, 3, 64]
    (tmp_path / "job.toml").write_text(blocks("docs/reference/formats.md", "toml")[0])
    (tmp_path / "hosts.toml").write_text('node = "ndv5"\nhosts = ["gpu-[01-16]"]\n')
    assert synth.job(tmp_path / "hosts.toml", tmp_path / "job.toml", target="nccl").ranks == 128


def test_the_example_schedule_is_right(tmp_path):
    (tmp_path / "ring.json").write_text(blocks("docs/reference/formats.md", "json")[0])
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
    assert f"`{' '.join(command)}" in (ROOT / "docs" / "reference" / "commands.md").read_text()
