import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from synth.kinds import Kind
from synth.table import UNBOUNDED, TunerRow
from synth.targets.nccl import plugin
from synth.targets.nccl.plugin import table_text
from tests.targets.nccl.helpers import COLLECTIVES, COSTS, VERSIONS, WARN, Communicator

STORED = Path(__file__).parents[2] / "stored"
ROWS = [
    TunerRow(Kind.ALLGATHER, 0, 65535, "ring", "LL", 2, 16),
    TunerRow(Kind.REDUCESCATTER, 1 << 20, 1 << 33, "ring", "LL128", 2, 16),
    TunerRow(Kind.ALLREDUCE, 1 << 19, (1 << 22) - 1, "tree", "LL128", 2, 16),
    TunerRow(Kind.ALLREDUCE, 1 << 22, 1 << 24, "ring", "Simple", 2, 16),
    TunerRow(Kind.ALLREDUCE, 1 << 32, UNBOUNDED, "nvls_tree", "Simple", 2, 16),
    TunerRow(Kind.ALLREDUCE, 4096, 1 << 23, "nvls", "Simple", 1, 8),
]
TEXT = table_text(ROWS)

every_version = pytest.mark.parametrize("version", VERSIONS)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return plugin.compiled(tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def table(tmp_path, monkeypatch):
    path = tmp_path / "nccl_tuner.conf"
    path.write_text(TEXT)
    monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", str(path))
    return path


def listed(collective, size, nodes, ranks):
    for row in ROWS:
        if (row.collective, row.nodes, row.ranks) == (collective, nodes, ranks):  # noqa: SIM102
            if row.min_bytes <= size <= row.max_bytes:
                return row.algorithm, row.protocol.lower()
    return None


def answers(library, version=6, ranks=16, nodes=2):
    with Communicator(library, version, ranks, nodes) as communicator:
        return [communicator.choice(kind, 1 << power) for kind in COLLECTIVES for power in (0, 20, 23, 33)]


@every_version
def test_each_row_holds_up_to_its_edges_and_no_further(library, table, version):
    for row in ROWS:
        with Communicator(library, version, row.ranks, row.nodes) as communicator:
            for size in (max(row.min_bytes - 1, 0), row.min_bytes, row.max_bytes, row.max_bytes + 1):
                for collective in COLLECTIVES:
                    expected = listed(collective, size, row.nodes, row.ranks)
                    assert communicator.choice(collective, size) == expected
                    assert communicator.channels == 0
            assert any("Applied config for" in text for _, text in communicator.log)
            assert communicator.plugin.name == b"synth"
            assert version < 6 or communicator.plugin.chunk_size is None


@every_version
@pytest.mark.parametrize(("ranks", "nodes"), [(16, 4), (16, 1), (8, 2), (2, 2), (2, 16), (1, 1), (17, 2)])
def test_other_communicators_are_untouched(library, table, version, ranks, nodes):
    assert not any(answers(library, version, ranks, nodes))


@every_version
def test_an_unavailable_choice_gives_way_to_the_next_row_or_to_nccl(library, table, version):
    without_nvls = {pair: cost for pair, cost in COSTS.items() if "nvls" not in pair[0]}
    with Communicator(library, version, 16, 2) as communicator:
        assert communicator.choice("allreduce", 1 << 33, without_nvls) is None
    table.write_text(TEXT + "allreduce,0,99999999999,ring,simple,0,2,16\n")
    with Communicator(library, version, 16, 2) as communicator:
        assert communicator.choice("allreduce", 1 << 33, without_nvls) == ("ring", "simple")
        assert communicator.choice("allreduce", 1 << 33) == ("nvls_tree", "simple")


def test_old_versions_get_no_algorithm_that_they_lack(library, table):
    table.write_text("allgather,0,9,pat,simple,0,4,4\nallgather,10,19,tree,ll,0,4,4\n")
    for version, expected in ((2, None), (3, None), (4, ("pat", "simple"))):
        with Communicator(library, version, 4, 4) as communicator:
            assert communicator.choice("allgather", 8) == expected
            assert version > 2 or communicator.choice("allgather", 16) is None


@pytest.mark.parametrize("variable", ["NCCL_PROTO", "NCCL_ALGO"])
def test_version_2_cannot_see_what_is_ruled_out_and_steps_aside(library, table, monkeypatch, variable):
    monkeypatch.setenv(variable, "^LL128" if variable == "NCCL_PROTO" else "Ring")
    assert not any(answers(library, 2))


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_the_guard_on_fp8_rings_holds(library, table, version):
    fp8 = {pair: cost * (1024 if pair[0] == "ring" else 1) for pair, cost in COSTS.items()}
    slow_ring = {pair: cost * (8 if pair[0] == "ring" else 1) for pair, cost in COSTS.items()}
    quick_ring = {pair: cost * (1024 / 8 if pair[0] == "ring" else 1) for pair, cost in COSTS.items()}
    only_rings = {pair: cost for pair, cost in fp8.items() if pair[0] == "ring"}
    with Communicator(library, version, 16, 2) as communicator:
        assert communicator.choice("allreduce", 1 << 23, fp8) is None
        assert communicator.choice("allreduce", 1 << 23, quick_ring) is None
        assert communicator.choice("allreduce", 1 << 23, slow_ring) == ("ring", "simple")
        assert communicator.choice("allreduce", 1 << 20, fp8) == ("tree", "ll128")
        assert communicator.choice("reducescatter", 1 << 23, only_rings) == ("ring", "ll128")


def test_the_optional_columns(library, table):
    table.write_text("reduce,0,9,ring,ll,4,-1,-1,2,1\nreduce,0,9,ring,simple,-1,-1,8,-1\n")
    with Communicator(library, 6, 8, 1) as communicator:
        assert communicator.choice("reduce", 8, grouped=2, registered=1) == ("ring", "ll")
        assert communicator.channels == 4
        for grouped, registered in ((1, 1), (2, 0)):
            assert communicator.choice("reduce", 8, COSTS, grouped, registered) == ("ring", "simple")
            assert communicator.channels == 0


DAMAGED = {
    "a cut row": TEXT[: TEXT.index(",16\n") + 2],
    "missing rows": TEXT[: TEXT.index("allreduce")],
    "an unknown word": TEXT.replace("reducescatter", "alltoall"),
    "a short row": TEXT.replace(",0,1,8", ",1,8"),
    "a long row": TEXT.replace(",0,1,8", ",0,1,8,1,1,1"),
    "a negative size": TEXT.replace("4096", "-4096"),
    "a size past 64 bits": TEXT.replace("4096", "18446744073709551616"),
    "a unit": TEXT.replace("4096", "4K"),
    "zeros": TEXT + "\0" * 100,
    "a later format": TEXT.replace("format 2", "format 3"),
    "too long": TEXT + "#" * (1 << 20),
}


@every_version
@pytest.mark.parametrize("damage", [*DAMAGED, "no file", "a folder", "no variable"])
def test_a_damaged_or_missing_table_leaves_nccls_choices(library, table, monkeypatch, version, damage):
    table.unlink()
    if damage in DAMAGED:
        table.write_text(DAMAGED[damage])
    elif damage == "a folder":
        table.mkdir()
    elif damage == "no variable":
        monkeypatch.delenv("NCCL_TUNER_CONFIG_FILE")
    assert not any(answers(library, version))
    with Communicator(library, version, 16, 2) as communicator:
        assert [level for level, _ in communicator.log] == [WARN]


def test_a_table_that_is_cut_anywhere_decides_nothing(library, table):
    for length in range(len(TEXT.rstrip())):
        table.write_text(TEXT[:length])
        assert not any(answers(library))


def test_a_table_from_an_editor_reads_the_same(library, table):
    expected = answers(library)
    table.write_text("\ufeff" + TEXT.upper().replace(",", " ,\t").replace("\n", "\r\n\r\n").rstrip())
    assert any(expected) and answers(library) == expected
    table.write_text(TEXT.replace("\n", "\r"))
    assert answers(library) == expected


@every_version
def test_stored_tables_keep_their_rows_and_lose_the_catch_alls(library, monkeypatch, version):
    monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", str(STORED / "nccl_tuner-1.conf"))
    with Communicator(library, version, 16, 2) as communicator:
        assert communicator.choice("allgather", 1310719) == ("ring", "ll")
        assert communicator.choice("allgather", 1310720) == ("ring", "ll128")
        assert communicator.choice("allreduce", 1 << 40) == ("nvls_tree", "simple")
    assert not any(answers(library, version, 8, 1))
    monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", str(STORED / "nccl_tuner-2.conf"))
    with Communicator(library, version, 16, 2) as communicator:
        assert communicator.choice("allreduce", 1 << 20) == ("tree", "ll128")


def test_a_thousand_starts_on_eight_threads_give_one_answer(library, table):
    together = threading.Barrier(8)

    def start(number):
        together.wait(60)
        return tuple(answers(library, VERSIONS[number % len(VERSIONS)]))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(start, range(1000))) == {tuple(answers(library))}
    assert any(answers(library))


@pytest.mark.parametrize(
    ("sanitizer", "modes"), [("address,undefined", ("threads", "fuzz")), ("thread", ("threads",))]
)
def test_it_is_clean_under_the_sanitizers(table, tmp_path, sanitizer, modes):
    build = ["cc", "-g", "-O1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    empty = subprocess.run([*build, "-xc", "-", "-o", tmp_path / "empty"], input=b"int main(void) {}")
    if empty.returncode or subprocess.run([tmp_path / "empty"]).returncode:
        pytest.skip(f"the {sanitizer} sanitizer does not run here")
    source = Path(__file__).with_name("stress.c")
    subprocess.run([*build, f"-I{plugin.SOURCE.parent}", source, "-o", tmp_path / "stress"], check=True)
    for mode in modes:
        done = subprocess.run([tmp_path / "stress", mode], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        assert mode != "fuzz" or min(map(int, done.stdout.split())) > 300  # both refused and used tables


def test_it_compiles_without_a_warning(tmp_path):
    flags = "-std=gnu99", "-O2", "-Wall", "-Wextra", "-Werror"  # some warnings need the optimizer
    subprocess.run(["cc", *flags, "-c", plugin.SOURCE], cwd=tmp_path, check=True)
