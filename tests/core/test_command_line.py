import os
import pty
import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete

import synth
from synth.cli import cli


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
