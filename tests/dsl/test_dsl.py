import random
import textwrap

import numpy as np
import pytest

import synth
from synth import dsl
from synth.errors import InputError, VerificationError
from synth.files import data_folder
from synth.kinds import Kind
from synth.schedule.checker import check_schedule

ALLTOALL = data_folder("algorithms") / "two_step_alltoall.py"
ALLREDUCE = data_folder("algorithms") / "hierarchical_allreduce.py"


def doubling(cluster):
    algorithm = dsl.Algorithm(cluster, "allreduce", name="butterfly")
    for distance in (1, 2, 4):
        for rank in algorithm.ranks:
            if not rank & distance:
                algorithm.exchange(0, [rank, rank + distance])
    return algorithm


@pytest.mark.parametrize("nodes", [1, 2, 3])
@pytest.mark.parametrize(("path", "kind"), [(ALLTOALL, "alltoall"), (ALLREDUCE, "allreduce")])
def test_the_examples_give_verified_xml(path, kind, nodes):
    plan = synth.plan("ndv4", kind, "1MB", nodes=nodes, fabric="rail-only", algorithm=str(path), effort="low")
    assert plan.algorithm == path.stem
    assert plan.steps == (2 if kind == "allreduce" else 1) * min(nodes, 2)
    assert len(path.read_text().splitlines()) < 30


def test_chunks_that_take_the_same_way_share_a_transfer():
    moves = dsl.load(ALLTOALL, synth.cluster("ndv4", nodes=4), "alltoall").moves
    first, transfer = moves.transfers()
    far = moves.src[first] // 8 != moves.dst[first] // 8
    assert np.bincount(transfer)[far].tolist() == [8] * 32 * 3
    assert np.bincount(transfer)[~far].tolist() == [4] * 32 * 7


def test_a_function_and_an_algorithm_can_be_planned():
    cluster = synth.cluster("ndv4")
    for source in (doubling, doubling(cluster)):
        plan = synth.plan(cluster, "allreduce", "64K", algorithm=source, effort="low")
        assert (plan.algorithm, plan.steps) == ("butterfly", 3)


@pytest.mark.parametrize("kind", [kind for kind in Kind if kind is not Kind.ALLTOALLV])
def test_random_trees_perform_every_collective(kind):
    cluster, generator = synth.cluster("ndv4"), random.Random(0)
    algorithm = dsl.Algorithm(cluster, kind, split=2, root=3)
    for chunk in algorithm.chunks():
        origins = [rank for rank in algorithm.ranks if chunk in algorithm.chunks(origin=rank)]
        wanting = [rank for rank in algorithm.ranks if chunk in algorithm.chunks(destination=rank)]
        generator.shuffle(origins)
        while len(origins) > 1:
            algorithm.reduce(chunk, origins.pop(), generator.choice(origins))
        for rank in [generator.randrange(8), *wanting]:
            algorithm.copy(chunk, generator.choice(origins), rank)
            origins.append(rank)
    check_schedule(dsl.load(algorithm, cluster, kind, root=3))


def test_a_value_is_not_overwritten_before_it_is_read():
    cluster = synth.cluster("ndv4", ranks="0-3")
    algorithm = dsl.Algorithm(cluster, "reduce")
    algorithm.reduce(0, 3, 2)
    algorithm.reduce(0, 2, 1)
    algorithm.copy(0, 1, 3)
    algorithm.copy(0, 0, 1)
    algorithm.reduce(0, 3, 1)
    algorithm.copy(0, 1, 0)
    assert dsl.load(algorithm, cluster, "reduce").moves.step.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("kind", "body", "error", "message"),
    [
        (
            "allgather",
            "a.copy(2, 1, 0)",
            VerificationError,
            r"line 4: rank 1 does not hold chunk 2 \(from rank 2\)",
        ),
        (
            "allgather",
            "a.copy(0, 0, 1)\na.copy(1, 1, 0)",
            VerificationError,
            "line 4: rank 2 never receives chunk 0",
        ),
        ("allgather", "a.reduce(0, 0, 1)", VerificationError, "line 4: allgather never sums"),
        (
            "allreduce",
            "a.reduce(0, 1, 0)\na.reduce(0, 1, 0)",
            VerificationError,
            "line 5: chunk 0 .* rank 1 twice",
        ),
        ("allreduce", "a.reduce(0, [1, 2], 0)\na.copy(0, 0, 1)", VerificationError, "line 4: .* of rank 3"),
        (
            "allreduce",
            "a.exchange(0, [0, 1])\na.reduce(0, 3, 2)\na.reduce(0, 2, 0)\na.copy(0, 0, 2)\na.copy(0, 3, 3)",
            VerificationError,
            "line 4: rank 1 ends with chunk 0",
        ),
        ("allreduce", "a.exchange(0, a.ranks)", VerificationError, "line 4: rank 0 has no path to rank 2"),
        ("allgather", "a.copy(0, 0, 4)", InputError, "line 4: there is no rank 4"),
        ("allgather", "a.copy(0.5, 0, 1)", InputError, "line 4: there is no chunk 0.5"),
        ("allgather", "a.copy(0, [0, 1], 2)", InputError, "line 4: there is no rank"),
        ("allgather", "1 / 0", InputError, "line 4: ZeroDivisionError"),
        ("allgather", "for", InputError, "line 4: SyntaxError"),
        ("allgather", "raise SystemExit", InputError, "line 4: SystemExit"),
        ("allgather", "return None", InputError, "End its function with `return`"),
        ("allgather", "a = Algorithm(cluster, 'gather')", InputError, "is for gather"),
    ],
)
def test_a_wrong_program_is_told_its_chunk_and_line(tmp_path, kind, body, error, message):
    head = f"from synth.dsl import Algorithm\ndef {kind}(cluster):\n    a = Algorithm(cluster, '{kind}')\n"
    (tmp_path / "wrong.py").write_text(head + textwrap.indent(f"{body}\nreturn a\n", "    "))
    with pytest.raises(error, match=message):
        dsl.load(tmp_path / "wrong.py", synth.cluster("ring:4"), kind)


def test_sums_in_different_orders_are_refused():
    cluster = synth.cluster("ndv4", ranks="0-3")
    algorithm = dsl.Algorithm(cluster, "allreduce")
    algorithm.exchange(0, [0, 1])
    algorithm.reduce(0, 2, 0)
    algorithm.reduce(0, 3, 0)
    algorithm.reduce(0, 3, 2)
    algorithm.reduce(0, 2, 1)
    algorithm.copy(0, 0, [2, 3])
    with pytest.raises(VerificationError, match=r"test_dsl.py, line \d+: Ranks 0 and 1 sum chunk 0"):
        dsl.load(algorithm, cluster, "allreduce")


def test_a_file_without_the_collective_says_what_to_define():
    with pytest.raises(InputError, match=r"Define `broadcast\(cluster, root\)`"):
        dsl.load(ALLTOALL, synth.cluster("ndv4"), "broadcast")


def test_what_a_file_prints_stays_out_of_the_results(tmp_path, capsys):
    (tmp_path / "loud.py").write_text("print('hello')\r\n" + ALLTOALL.read_text(), "utf-8-sig")
    dsl.load(tmp_path / "loud.py", synth.cluster("ndv4"), "all-to-all")
    assert capsys.readouterr() == ("", "hello\n")


def test_the_manuals_example_runs(tmp_path):
    manual = (data_folder("algorithms").parent / "docs" / "algorithms.md").read_text()
    (tmp_path / "ring.py").write_text(manual.split("```python")[1].split("```")[0])
    assert synth.plan("ndv4", "allgather", "1MB", algorithm=tmp_path / "ring.py").steps == 7
