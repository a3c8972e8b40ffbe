import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest
from click.shell_completion import ShellComplete

import synth
from synth.cli import cli
from synth.cli.planning import _shape


@pytest.mark.parametrize(
    ("words", "typed", "offered"),
    [
        ([], "pl", ["plan", "place"]),
        (["plan"], "ndv5", ["ndv5", "ndv5-h200"]),
        (["plan", "ndv4"], "alltoall", ["alltoall", "alltoallv"]),
        (["plan", "ndv4", "alltoall", "--target"], "r", ["rccl"]),
    ],
)
def test_the_shell_completes_commands_machines_collectives_and_targets(words, typed, offered):
    completions = ShellComplete(cli, {}, "synth", "").get_completions(words, typed)
    assert sorted(item.value for item in completions) == sorted(offered)


def test_version(run):
    assert synth.__version__ in run("--version").stdout


def test_progress_shows_on_a_terminal_and_without_colour_if_asked():
    script = (
        "from synth.cli.output import progress\n"
        "with progress('Planning') as report:\n    report('[red]Lowering', 0.5)\n    input()"
    )
    screen, terminal = pty.openpty()
    env = os.environ | {"NO_COLOR": "1", "TERM": "xterm-256color"}
    process = subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stderr=terminal, env=env
    )
    os.close(terminal)  # so that reading fails, and does not wait, if the process dies
    shown = b""
    while b"Lowering" not in shown:
        shown += os.read(screen, 4096)
    process.kill()
    process.communicate()
    os.close(screen)
    assert b"[red]Lowering" in shown
    assert b"\x1b[3" not in shown


@pytest.mark.parametrize(
    "command, said",
    [
        ("plan ndv4 allreduce --size 1MB --ranks 3", "ndv4, 1 GPU, in place"),
        ("plan ring:4 allgather --size 1MB --target schedule --effort low", "as fast, on links alone)"),
        ("plan ring:4 allgather --size 64 --target torch --algorithm ring", "x as long)"),
        ("topology show ndv4 --nodes 2 --fabric fat-tree", "1 plane, 1 switch, 16 ports"),
        ("cost ndv4 nccl:allreduce --size 1K", " MB/s"),
        ("cost ndv4 nccl:allreduce --size 1K --trace {folder}/trace.json", "Leave out --trace.\n"),
        ("tune ring:2 allgather --effort low -o {folder}/bundle", "There is nothing to gain"),
        ("lookup mi300x allreduce --size 1MB", "RCCL, predicted"),
        ("lookup mi300x allreduce --size 1TB", "outside the tuned range"),
        ("tune mi300x allreduce --target nccl -o {folder}/bundle", " RCCL\n"),
        ("plan mi300x allreduce --size 1K --target kernel --algorithm allpairs", "no job can run it on AMD"),
        ("plan ncv4-1gpu broadcast --size 1K --target torch", "none, as there is nothing to send"),
        ("plan ncv4-1gpu alltoall --size 1K --target schedule", "none, as there is nothing to send"),
        ("lookup ring:2 allgather --size 1K --target schedule --effort low", "own choice, on links alone"),
    ],
)
def test_output_reads_rightly_at_the_edges(run, tmp_path, command, said):
    assert said in run(*(word.format(folder=tmp_path) for word in command.split())).output


@pytest.fixture
def small_calls(tmp_path):
    path = tmp_path / "job.toml"
    call = 'collective = "allreduce"\ngroups = "tp"\nsize = "4K"\n'
    path.write_text(f"format = 1\n[layout]\ntp = 8\n[[calls]]\n{call}")
    return path


@pytest.mark.parametrize("command", ["place mi300x", "compare mi300x mi325x"])
def test_the_stock_library_of_amd_gpus_is_rccl(run, small_calls, command):
    output = run(*command.split(), "--job", small_calls, "--effort", "low").output
    assert "RCCL" in output and "NCCL" not in output


def test_a_job_is_promised_no_kernel_on_amd_gpus(run, small_calls):
    assert synth.job("ndv5", small_calls, effort="low").calls[0].target == "kernel"
    assert synth.job("mi300x", small_calls, effort="low").calls[0].target != "kernel"
    result = run("job", "mi300x", small_calls, "--target", "kernel")
    assert (result.exit_code, "no job can run it on AMD" in result.stderr) == (2, True)


def test_steps_that_outnumber_the_hops_are_told_apart_from_them():
    plan = synth.plan("ring:4", "allgather", "1MB", target="schedule", algorithm="ring")
    assert dict(_shape(plan))["Algorithm"] == "ring, 3 hops"
    assert dict(_shape(replace(plan, steps=2)))["Algorithm"] == "ring, 3 steps (at most 2 hops for a chunk)"
