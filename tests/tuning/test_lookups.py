import json
import random
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

import synth
from synth.kinds import TUNED_KINDS, Kind
from synth.planner import shipped
from synth.table import Table
from synth.targets.msccl.reader import read_program
from synth.topology import catalogue
from synth.tuning import cache, lookups, regenerate
from synth.tuning.recipes import Recipe, expand
from synth.tuning.tables import Supply
from tests.tuning.helpers import FOUR_GPUS, assert_sound

STORED = Path(__file__).parents[1] / "stored"


def forget():
    shipped.shelf_for.cache_clear()
    lookups._from_table.cache_clear()


@pytest.fixture(scope="module")
def made_tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shipped, "FOLDER", folder)
        patch.setattr(regenerate, "TUNED_KINDS", [Kind.ALLGATHER])
        assert CliRunner().invoke(regenerate.command, ["ndv4", "--nodes", "1"]).exit_code == 0
    return folder


@pytest.fixture
def tables(made_tables, monkeypatch):
    """Only one table is shipped: allgather on one ndv4."""
    monkeypatch.setattr(shipped, "FOLDER", made_tables)
    forget()
    yield made_tables
    forget()


def small(**changes):
    return synth.lookup("ndv4", "alltoall", **{"size": "16K", **FOUR_GPUS, **changes})


def entries():
    return sorted((cache.users_cache().folder / "entries").glob("*"))


def test_a_table_answers_by_any_spelling_and_for_the_same_cluster_as_an_object(tables):
    config = synth.lookup("ndv4", "allgather", size="64K")
    assert config.source == "table"
    assert config.time_us < 0.9 * config.baseline_us
    assert synth.lookup("Standard_ND96asr_v4", "All-Gather", size=65536, nodes=1, dtype="bf16") == config
    assert synth.lookup(synth.cluster("ndv4"), "allgather", size="64K") == config
    assert not entries()


def test_a_bundle_from_a_table_is_for_the_data_type_that_was_asked_for(tables, tmp_path):
    bundle = synth.tune("ndv4", "allgather", dtype="float64", output=tmp_path)
    assert json.loads((tmp_path / "table.json").read_text())["dtype"] == "float64"
    assert bundle.check[0].endswith("-d double")


def test_the_command_answers_from_a_table_without_numpy(tables):
    script = (
        "import pathlib, sys; from synth.planner import shipped; from synth.cli import cli;"
        "shipped.FOLDER = pathlib.Path(sys.argv[1]);"
        "cli('lookup ndv4 allgather --size 1MB --json'.split(), standalone_mode=False);"
        "assert not {'numpy', 'scipy', 'ortools'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, tables], capture_output=True, text=True, check=True)
    answer = json.loads(done.stdout)
    assert answer["source"] == "table"
    assert {"algorithm", "reason", "protocol", "channels", "env", "time_us", "baseline_us"} < set(answer)


def test_the_written_plan_is_the_one_that_was_priced(tables, run, tmp_path):
    path = tmp_path / "plan.xml"
    answer = json.loads(
        run("lookup", "ndv4", "allgather", "--size", "96K", "--out-of-place", "--json", "-o", path).stdout
    )
    program = read_program(path)
    assert (program.min_bytes, program.max_bytes) == (answer["min_bytes"], answer["max_bytes"])
    assert program.out_of_place and not program.in_place
    (priced,) = json.loads(run("cost", "ndv4", path, "--size", "96K", "--json").stdout)
    assert answer["time_us"] == pytest.approx(priced["time_us"], rel=0.006)


@pytest.mark.parametrize(("size", "reason"), [(256, "outside the tuned range"), ("1T", "outside|no plan")])
def test_nccl_runs_outside_the_tuned_range(tables, size, reason, tmp_path):
    config = synth.lookup("ndv4", "allgather", size=size)
    assert (config.algorithm, config.protocol, config.time_us) == ("nccl", None, config.baseline_us)
    with pytest.raises(synth.InfeasibleError, match=reason):
        config.write(tmp_path / "plan.xml")


def test_nccl_runs_where_the_chunks_do_not_divide_the_count():
    whole, odd = (
        synth.lookup("ndv4", "allreduce", size=size, **FOUR_GPUS) for size in (1 << 16, (1 << 16) + 2)
    )
    assert whole.algorithm != "nccl" and whole.multiple_of_elements > 1
    assert (odd.algorithm, odd.time_us) == ("nccl", odd.baseline_us)
    assert "would not select" in odd.reason


def test_another_node_count_is_solved_and_not_rounded(tables):
    assert synth.lookup("ndv4", "allgather", nodes=3, size="64K", time_limit=1e-9).size_bytes == 65280


def test_a_table_is_ignored_once_its_data_files_change(tables, monkeypatch):
    monkeypatch.setattr(catalogue, "digest", lambda name: "edited")
    assert synth.lookup("ndv4", "allgather", size="64K", effort="low").source == "solved"


@pytest.mark.usefixtures("solved_once")
def test_a_solved_answer_is_cached_for_every_size():
    first, again = small(), small()
    assert (first.source, again.source, small(size="1G").source) == ("solved", "cache", "cache")
    assert (first.algorithm, first.time_us) == (again.algorithm, again.time_us)


@pytest.mark.usefixtures("solved_once")
def test_the_key_covers_all_that_a_table_depends_on(monkeypatch, tmp_path):
    faulty = tmp_path / "faulty.toml"
    faulty.write_text('format = 1\nnode = "ndv4"\nnodes = 2\n[faults]\n"node1/nic0" = 0.5\n')
    asked = {"collective": "allreduce", "size": "1M", "target": "nccl", "nodes": 2, "cluster": "ndv4"}
    changes = [{}, {"cluster": "p4d"}, {"cluster": faulty}, {"nodes": 3}, {"fabric": "fat-tree"}]
    changes += [{"dtype": "int8"}, {"in_place": False}, {"effort": "high"}]
    assert {synth.lookup(**asked | change).source for change in changes} == {"solved"}
    assert synth.lookup(**asked).source == "cache"
    for name, value in (("__version__", "9"), ("_solver_version", lambda: "9")):
        monkeypatch.setattr(cache, name, value)
        assert synth.lookup(**asked).source == "solved"
    assert {small(target=target).source for target in ("msccl", "rccl")} == {"solved"}


def test_a_result_that_the_clock_stopped_is_not_cached():
    assert small(time_limit=1e-9).source == "solved"
    assert not entries()


def test_a_damaged_entry_is_solved_again():
    right = small()
    (path,) = entries()
    content = path.read_bytes()
    path.write_bytes(content.replace(b'"channels":', b'"channels":1', 1))
    assert small() == right
    assert path.read_bytes() == content


@pytest.mark.usefixtures("solved_once")
def test_no_mutation_of_an_entry_is_taken_for_another_table():
    store, rng = cache.users_cache(), random.Random(6)
    small()
    (path,) = entries()
    content, table = path.read_bytes(), store.get(path.stem, Table)
    for _ in range(300):
        at = rng.randrange(len(content))
        path.write_bytes(
            content[:at] + rng.randbytes(rng.randrange(3)) + content[at + rng.choice([1, 9999]) :]
        )
        assert store.get(path.stem, Table) in (None, table)


@pytest.mark.usefixtures("solved_once")
def test_a_cache_that_cannot_be_written_still_gives_the_answer(tmp_path, monkeypatch):
    right = small()
    (tmp_path / "file").touch()
    monkeypatch.setenv("SYNTH_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert small() == right


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("ndv4 broadcast --size 1M", "ignore its root"),
        ("ndv4 allreduce --size 1M --nodes 0", "nodes"),
        ("ndv4 allreduce --size lots", "size"),
        ("ndv44 allreduce --size 1M", "ndv4"),
        ("ndv4 allreduce --size 1M --nodes 3 --time-limit -1", "time limit"),
    ],
)
def test_bad_input_is_refused(run, arguments, complaint):
    result = run("lookup", *arguments.split())
    assert result.exit_code == 2
    assert complaint in result.stderr


def test_stored_tables_still_open_and_expand():
    shelf = msgspec.json.decode((STORED / "tables-1.json").read_bytes(), type=shipped.Shelf)
    assert_sound(shelf.tables[0])
    table = cache.Cache(STORED / "cache-1").get("table", Table)
    assert expand(synth.cluster("ndv4"), Recipe.of(table, table.rows[0]))[0].startswith(b"<algo ")


REGENERATE = "Run `make tables`."


def test_a_family_shares_plans_and_equal_machines_share_a_table(tmp_path, monkeypatch, request):
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    monkeypatch.setattr(regenerate, "TUNED_KINDS", [Kind.ALLTOALL])
    request.addfinalizer(forget)
    forget()
    words = ["ndv5-h200", "--nodes", "1", "--target", "mscclpp", "--target", "nccl", "--cores", "1"]
    done = CliRunner().invoke(regenerate.command, words)
    made = [str(Path(line.split(":")[0]).relative_to(tmp_path)) for line in done.output.splitlines()]
    assert made == [f"{n}/1.{target}.json" for target in ("nccl", "mscclpp") for n in ("ndv5", "ndv5-h200")]
    asked = {"collective": "alltoall", "size": "64K", "target": "mscclpp"}
    own, equal, wider = (
        synth.lookup(name, **asked, dtype=dtype)
        for name, dtype in (("ndv5-h200", "bf16"), ("dgx-h200", "bf16"), ("dgx-h200", "float32"))
    )
    assert own == equal and (own.source, wider.source) == ("table", "table")
    assert own.multiple_of_elements == 2 * wider.multiple_of_elements
    wider.write(tmp_path / "plan.json")
    (priced,) = synth.cost("dgx-h200", tmp_path / "plan.json", "64K")
    assert wider.time_us == pytest.approx(priced.time_us, rel=0.01)
    assert synth.lookup("ndv5", **asked, dtype="int8", time_limit=1e-9).source == "solved"


def test_every_machine_with_a_current_gpu_is_shipped_or_equals_one_that_is():
    digests = {catalogue.digest(node) for family in shipped.FAMILIES for node in family}
    gpus = "h100", "h200", "b200", "b300", "gb200", "gb300", "mi300x", "mi355x"
    assert {catalogue.digest(n) for n in catalogue.names() if catalogue.node(n).gpu in gpus} == digests


@pytest.mark.parametrize("target", shipped.MOST_NODES)
def test_no_table_of_another_target_is_stale(target):
    for place in (place for family in shipped.families() for place in family if place.target == target):
        if shelf := place.read():
            assert shelf == shipped.shelf_for(*place), REGENERATE
            assert shelf.cluster == synth.cluster(place.node, nodes=place.nodes).digest()
            for table in shelf.tables if target != "nccl" else ():
                assert_sound(shelf.with_schedules(table))


@pytest.mark.parametrize("node", shipped.NODES)
def test_shipped_tables_are_made_from_todays_inputs(node):
    for nodes in shipped.SCALES:
        shelf = shipped.shelf_for(node, nodes)
        assert shelf, REGENERATE
        assert shelf.cluster == synth.cluster(node, nodes=nodes).digest()
        assert [table.request.collective for table in shelf.tables[::2]] == list(TUNED_KINDS)
        for table in shelf.tables:
            assert_sound(shelf.with_schedules(table))


def test_a_shipped_table_is_what_the_solver_gives_today():
    shelf = shipped.shelf_for("ndv4", 2)
    assert shelf, REGENERATE
    table = shelf.with_schedules(next(t for t in shelf.tables if t.request.collective is Kind.ALLTOALL))
    assert Supply(synth.cluster("ndv4", nodes=2)).solve([table.request]) == [table]
