"""What every target must do. A new line in the registry is tested here without further work."""

import io
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import synth
from synth.budget import Budget
from synth.costmodel.links import chunk_shares
from synth.kinds import TUNED_KINDS, Kind
from synth.solve.templates.baselines import BASELINES
from synth.table import Row, Table
from synth.targets.call import Call
from synth.targets.registry import REGISTRY, Entry, read_plan, runtime_for, target_for

WITH_PLANS = [*(name for name, entry in REGISTRY.items() if entry.target), "toy"]
WITH_RUNTIME = [name for name, entry in REGISTRY.items() if entry.runtime]
SIZE = 1 << 18


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    monkeypatch.setitem(REGISTRY, "toy", Entry("tests.targets.toy:Toy", None))


@pytest.fixture
def cluster(name):
    if name == "kernel":  # it spans one domain
        return synth.cluster("ndv4", ranks="0-3")
    return synth.cluster("ndv4", nodes=2, ranks="0,1,8,9")


def written(compiled):
    compiled.write(stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize("kind", TUNED_KINDS)
@pytest.mark.parametrize("name", WITH_PLANS)
def test_a_target_conforms(tmp_path, cluster, name, kind):
    target, call = target_for(name), Call(name, SIZE, SIZE, 2 * SIZE - 1, in_place=kind is not Kind.ALLTOALL)
    schedule = BASELINES["ring"](cluster, kind)
    assert target.fits(schedule.collective.buffer_chunks, call)
    assert (target.max_peers(cluster, call) or 3) >= 3
    compiled = next(target.candidates(cluster, schedule, call, Budget()))
    assert [finding for finding in compiled.verify() if not finding.warning] == []
    assert call.elements % compiled.multiple_of_elements == 0

    stored = json.loads(json.dumps(compiled.lowering))
    assert written(target.compile(cluster, compiled.schedule, call, stored)) == written(compiled)

    (tmp_path / "plan").write_bytes(written(compiled))
    assert read_plan(tmp_path / "plan")[0].format == target.format
    owner, program = read_plan(tmp_path / "plan", name)
    facts, sends = owner.describe(program), owner.sends(cluster, program)
    assert (owner, facts.kind, facts.min_bytes <= SIZE <= facts.max_bytes) == (target, kind, True)
    assert [finding for finding in owner.verify(program, cluster) if not finding.warning] == []
    assert any(not finding.warning for finding in owner.verify(program, synth.cluster("ndv4")))
    assert sends.share.sum() == pytest.approx(chunk_shares(schedule.collective, schedule.moves.chunk).sum())

    curve = owner.price(cluster, program)
    assert curve.time_us(SIZE) == pytest.approx(compiled.time_us(SIZE), rel=0.05)
    assert (np.diff(curve.time_us(1 << np.arange(10, 34))) >= 0).all()


@pytest.mark.parametrize("name", WITH_PLANS)
def test_a_file_is_no_plan_for_a_target_of_another_format(tmp_path, cluster, name):
    synth.plan(cluster, "allgather", SIZE, target=name, algorithm="ring", effort="low").write(tmp_path / "p")
    for other in (each for each in WITH_PLANS if target_for(each).format != target_for(name).format):
        with pytest.raises(synth.InputError, match=f"no plan for {other}. Name .*{name}"):
            synth.verify(tmp_path / "p", target=other)


@pytest.mark.parametrize("name", WITH_RUNTIME)
def test_a_runtime_conforms(tmp_path, cluster, name):
    runtime = runtime_for(name)
    request = runtime.requests([Kind.ALLREDUCE], "float16", "low")[0]
    row = Row(min_bytes=1 << 10, max_bytes=1 << 20, multiple_of_elements=4, samples=((1 << 10, 5.0, 9.0),))
    table = Table(request, cluster.ranks, cluster.nodes, 1, (row,))
    plans = [runtime.plan_file.format("a")] if runtime.plan_file else []
    environment = runtime.environment(table, tmp_path, plans)
    assert (request.target, runtime.selects(table, SIZE)) == (name, True)
    assert runtime.settings(table).items() <= environment.items()
    assert any(str(tmp_path) in value for value in environment.values())
    assert {*runtime.files(cluster, []), *runtime.libraries(tmp_path)} == set(runtime.file_names)
    assert bool(runtime.plan_file) == bool(REGISTRY[name].target)


def test_no_runtime_imports_numpy():
    script = "import sys, synth.targets.registry as r; list(r.runtimes()); print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_the_import_contract_covers_every_target():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    contracts = project["tool"]["importlinter"]["contracts"]
    protected = {module for contract in contracts for module in contract.get("protected_modules", ())}
    homes = [home for name in REGISTRY.keys() - {"toy"} for home in vars(REGISTRY[name]).values() if home]
    assert {home.rpartition(".")[0] for home in homes} <= protected


def test_one_module_is_a_target_for_all_commands_but_tuning(run, tmp_path):
    plan, page = tmp_path / "plan.toy", tmp_path / "page.html"
    made = run("plan", "ring:4", "allgather", "--size", "1MB", "--target", "toy", "-o", plan, "--json")
    assert plan.read_text().startswith("toy allgather 4")
    assert run("verify", plan, "--cluster", "ring:4").exit_code == 0
    (priced,) = json.loads(run("cost", "ring:4", plan, "--size", "1MB", "--json").stdout)
    assert priced["time_us"] == pytest.approx(json.loads(made.stdout)["time_us"])
    for subject in ([plan], ["--target", "toy", "--effort", "low"]):
        assert run("report", "ring:4", *subject, "-o", page).exit_code == 0
        assert "one toy" in page.read_text()

    plan.write_text("".join(plan.read_text().splitlines(keepends=True)[:-1]))
    assert run("verify", plan).exit_code == 1
    for command in (
        ["tune", "ring:4", "-o", tmp_path / "b"],
        ["lookup", "ring:4", "allgather", "--size", "1M"],
    ):
        refused = run(*command, "--target", "toy")
        assert (refused.exit_code, "The target toy has no runtime" in refused.stderr) == (2, True)
    assert not (tmp_path / "b").exists()
