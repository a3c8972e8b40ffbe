import json
from pathlib import Path

import numpy as np
import pytest

import synth
from synth.errors import InfeasibleError, InputError, SynthError
from synth.files import data_folder
from synth.kinds import Kind
from synth.solve.sketch import Sketch, read_sketch
from tests.solve.uneven.helpers import mutations

STORED = Path(__file__).parents[1] / "stored" / "sketch-1.toml"
TACCL = {
    "nnodes": 2,
    "intranode_sketch": {"strategy": "switch", "switch_hyperedge_strategy": ["uc-min"]},
    "internode_sketch": {"strategy": "relay", "internode_conn": {"3": [2]}, "enforce_ordering": True},
    "symmetry_offsets": [[8, 16]],
    "hyperparameters": {"input_chunkup": 2},
}


@pytest.fixture
def sketch_of(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "sketch").write_text(text, encoding)
        return read_sketch(tmp_path / "sketch")

    return read


def allowed(sketch, cluster):
    ranks = np.arange(cluster.ranks)
    return sketch.allows(cluster, ranks[:, None], ranks)


def test_the_stored_sketch_opens():
    sketch, cluster = read_sketch(STORED), synth.cluster("ndv4", nodes=2)
    sketch.check(cluster, Kind.ALLGATHER)
    pairs = allowed(sketch, cluster)
    assert np.argwhere(pairs[:8, 8:]).tolist() == [[0, 0], [0, 1], [4, 4], [4, 5]]
    assert np.argwhere(~pairs[8:, 8:]).tolist() == [[2, 3], [3, 2], [6, 7], [7, 6]]
    assert sketch.symmetry_for(cluster).grid.tolist() == [[rank, rank + 8] for rank in range(8)]
    assert (sketch.split(Kind.ALLGATHER, 16), sketch.split(Kind.ALLREDUCE, 16)) == (2, 32)
    assert (sketch.max_blocks, sketch.max_channels) == (32, 4)


def test_taccl_keys_without_meaning_are_named(sketch_of):
    sketch = sketch_of(json.dumps(TACCL, indent=1).replace("\n", "\r\n"), "utf-16")
    assert (sketch.nodes, sketch.relays, sketch.chunks) == (2, ((3, 2),), 2)
    assert [w.split("`")[1] for w in sketch.warnings] == ["switch_hyperedge_strategy", "enforce_ordering"]


def test_taccls_own_sketch_is_followed(corpus):
    path, cluster = corpus / "topologies/taccl/sk1-ndv2-n2.json", synth.cluster("ndv2", nodes=2)
    plan = synth.plan(cluster, "allgather", "1MB", sketch=path, target="schedule", effort="low")
    moves = plan._compiled.schedule.expanded.moves
    far = moves[moves.src // 8 != moves.dst // 8]
    assert set(zip(far.src, far.dst, strict=True)) == {(0, 9), (8, 1)}
    with pytest.raises(InputError, match="topology, not a sketch"):
        read_sketch(corpus / "topologies/taccl/topo-ndv2-1MB.json")


@pytest.mark.parametrize(
    "path", sorted((data_folder("algorithms") / "sketches").iterdir()), ids=lambda p: p.stem
)
def test_the_examples_can_be_followed(path):
    sketch, cluster = read_sketch(path), synth.cluster("ndv4", nodes=2)
    plan = synth.plan(cluster, "reducescatter", "1MB", sketch=path, target="schedule", effort="low")
    moves = plan._compiled.schedule.expanded.moves
    assert sketch.allows(cluster, moves.src, moves.dst).all()


@pytest.mark.parametrize(
    ("text", "order"),
    [("chunks = 1", 32), ("relays = [0]", 4), ("forbidden = [[0, 1]]", 1), ("symmetry = []", 1)],
)
def test_the_symmetry_preserves_the_allowed_pairs(sketch_of, text, order):
    sketch, cluster = sketch_of(text), synth.cluster("ndv5", nodes=4)
    symmetry, pairs = sketch.symmetry_for(cluster), allowed(sketch, cluster)
    assert symmetry.order == order
    for image in symmetry.apply(np.arange(order)[:, None], np.arange(32)):
        assert (pairs[np.ix_(image, image)] == pairs).all()


def test_relays_do_not_bind_nvlink_between_nodes():
    assert allowed(Sketch(relays=((0, 0),)), synth.cluster("gb200", nodes=2)).all()


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("relays = { 0 = [1] }\nforbidden = [[2, 3]]", "allgather", "`relays` in .*no route is left"),
        ("relays = []", "allgather", "`relays` in"),
        ("relays = [0]\nforbidden = [[0, 8]]", "alltoall", "`relays` together with `forbidden`"),
        ("symmetry = [{ offset = 8 }]", "broadcast", "`symmetry`.*moves the root"),
        ("symmetry = [{ offset = 1, group = 3 }]", "allgather", "does not fit 16 ranks"),
        ("symmetry = [{ offset = 1 }]", "allgather", "does not map the cluster"),
        ("symmetry = [{ offset = 8 }, { offset = 8 }]", "allgather", "not independent"),
        ("relays = [0]\nsymmetry = [{ offset = 1, group = 8 }]", "allgather", "the set of relays"),
    ],
)
def test_an_impossible_sketch_is_told_which_constraint_fails(sketch_of, text, kind, message):
    with pytest.raises(InfeasibleError, match=message):
        sketch_of(text).check(synth.cluster("ndv4", nodes=2, fabric="rail-only"), Kind(kind))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("relais = [0]", "Did you mean 'relays'"),
        ('{"hyperparameters": {"input_chunkups": 1}}', "Did you mean 'input_chunkup'"),
        ("chunks = 0", "chunks"),
        ("format = 2", "Upgrade"),
        ("relays = [8]", "GPUs are 0 to 7"),
        ("forbidden = [[0, 16]]", "ranks are 0 to 15"),
        ("nodes = 4", "--nodes 4"),
        ("relays = [0", "not valid TOML"),
        ("", "empty"),
    ],
)
def test_a_malformed_sketch_is_bad_input(sketch_of, text, message):
    with pytest.raises(InputError, match=message):
        sketch_of(text).check(synth.cluster("ndv4", nodes=2), Kind.ALLGATHER)


@pytest.mark.parametrize("seed", [STORED.read_bytes(), json.dumps(TACCL).encode()], ids=["toml", "json"])
def test_damaged_sketches_end_in_a_result_or_an_error(tmp_path, seed):
    cluster, outcomes = synth.cluster("ndv4", nodes=2), set()
    for content in mutations(seed, 250):
        (tmp_path / "sketch").write_bytes(content)
        try:
            read_sketch(tmp_path / "sketch").check(cluster, Kind.ALLGATHER)
            outcomes.add("read")
        except SynthError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def planned(tmp_path, text, cluster, kind, size, **options):
    (tmp_path / "sketch").write_text(text)
    return synth.plan(
        cluster, kind, size, sketch=tmp_path / "sketch", target="schedule", effort="low", **options
    )


def test_an_allreduce_follows_relays_that_lead_one_way(tmp_path):
    plan = planned(tmp_path, "relays = { 0 = [1] }", synth.cluster("ndv2", nodes=2), "allreduce", "16M")
    moves = plan._compiled.schedule.expanded.moves
    far = moves[moves.src // 8 != moves.dst // 8]
    assert set(zip(far.src.tolist(), far.dst.tolist(), strict=True)) == {(0, 9), (8, 1)}
    assert plan.busiest_link_us == pytest.approx(plan.bandwidth_bound_us)


@pytest.mark.parametrize("size", [2, 14, "16K"])
def test_a_small_allreduce_keeps_the_symmetry_that_was_asked_for(tmp_path, size):
    plan = planned(tmp_path, "symmetry = [{ offset = 8 }]", synth.cluster("ndv4", nodes=3), "allreduce", size)
    moves = plan._compiled.schedule.expanded.moves
    pairs = set(zip(moves.src.tolist(), moves.dst.tolist(), strict=True))
    assert pairs == {((src + 8) % 24, (dst + 8) % 24) for src, dst in pairs}


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("symmetry = [{ offset = 1 }]", "symmetry"),
        ("chunks = 3", "chunks"),
        ("forbidden = [[0, 4]]", "forbidden"),
    ],
)
def test_an_algorithm_is_told_which_key_it_breaks(tmp_path, text, key):
    with pytest.raises(InfeasibleError, match=f"does not follow `{key}`"):
        planned(tmp_path, text, "ndv4", "allreduce", "3M", algorithm="tree")
