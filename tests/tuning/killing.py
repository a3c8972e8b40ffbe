"""Kills `synth.tune` just before chosen calls to the file system: `killing.py FOLDER POINTS [no-exchange]`.

Prints what each kill left, and whether the next run cleared up. It forks, so it runs apart from pytest.
"""

import json
import os
import random
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import synth
from synth.tuning import contents, switching

folder, points = Path(sys.argv[1]), int(sys.argv[2])
exchange = (lambda *_: False) if "no-exchange" in sys.argv else switching._exchange
expand, expanded, calls, fatal = contents.expand, {}, [], None


def expand_once(cluster, recipe):
    if (key := repr((recipe.request, recipe.row))) not in expanded:
        expanded[key] = expand(cluster, recipe)
    return expanded[key]


def count(event, arguments):
    changes = event in ("os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "exchange")
    if changes or (event == "open" and "w" in str(arguments[1])):
        if len(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(event)


def tune(collective, target):
    calls.clear()
    with ThreadPoolExecutor(1) as executor:
        synth.tune(
            "ndv4", collective, ranks="0-3", effort="low", target=target, output=folder, executor=executor
        )


def visible(path=folder):
    """As a runtime or a shell reads it, through any link."""
    if not path.is_dir():
        return path.read_bytes() if path.exists() else "dangling"
    found = {each.name: visible(each) for each in path.iterdir() if not each.name.startswith(".draft-")}
    return {name: content for name, content in found.items() if content != "dangling" or path != folder}


def start_over():
    shutil.rmtree(folder)
    shutil.copytree(saved, folder)


contents.expand = expand_once
switching._exchange = lambda *paths: sys.audit("exchange") or exchange(*paths)
sys.addaudithook(count)
tune("alltoall", "rccl")
tune("allgather", "msccl")
for name in ("notes.txt", "plans/mine.xml", "plans/old/notes.txt"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
old, saved = visible(), shutil.copytree(folder, f"{folder}-saved")
tune("alltoall", "rccl")
new, all_calls, entries = visible(), len(calls), sorted(folder.rglob("*"))
outcomes = []
for point in sorted(random.Random(0).sample(range(all_calls), min(points, all_calls))):
    start_over()
    if not (child := os.fork()):
        fatal = point
        tune("alltoall", "rccl")
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    left = visible()
    state = "old" if left == old else "new" if left == new else "mixed" if "plans" in left else "no plans"
    tune("alltoall", "rccl")
    is_clean = sorted(folder.rglob("*")) == entries and not any(map(Path.is_symlink, entries))
    outcomes.append((state, is_clean and visible() == new))
print(json.dumps(outcomes))
