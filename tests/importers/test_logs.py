import contextlib
import random

import pytest

import synth
from synth.importers.logs import Row, read_logs
from synth.kinds import Kind
from tests.costmodel.helpers import table

TIMES = {1024: 20.5, 1 << 20: 41.25, 1 << 30: 9000.0}
ROWS = tuple(Row(size, in_place, time_us) for size, time_us in TIMES.items() for in_place in (False, True))
LOG = table(Kind.ALLREDUCE, 16, TIMES, named=False)
CSV = """numCycle,collective,ranks,rankspernode,gpusperrank,size,type,redop,inplace,time,algbw,busbw,#wrong
0,"AllGather",2,16,8,1,4096,"float","none",0,72.5,0.05,0.10,"0"
0,"AllGather",2,16,8,1,4096,"float","none",1,71.0,0.05,0.10,"3"
"""


@pytest.fixture
def read(tmp_path):
    def read(content, ranks=16, kind=None, name="run.log"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_logs(tmp_path / name, ranks, kind)

    return read


@pytest.mark.parametrize(
    "prefix", ["", "[1,0]<stdout>:", " 0: ", "[0] ", "node01: ", "2025-01-02T03:04:05.678Z ", "\x1b[32m"]
)
def test_a_launchers_prefix_changes_nothing(read, prefix):
    (log,) = read("".join(prefix + line for line in LOG.splitlines(keepends=True)))
    assert (log.kind, log.rows, log.launch) == (Kind.ALLREDUCE, ROWS, "stream")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(LOG.replace("\n", "\r\n").encode(encoding))[0].rows == ROWS


@pytest.mark.parametrize("cut", ["sum    -1", "  0.09      0"])
def test_a_message_inside_a_row_loses_nothing(read, cut):
    message = "host0:12:34 [0] NCCL INFO NCCL_ALGO set by environment to Ring\nhost1:5:6 [1] NCCL INFO 1 2\n"
    assert cut in LOG
    (log,) = read(LOG.replace(cut, cut + message, 1))
    assert (log.rows, log.algorithm) == (ROWS, "ring")


def test_old_columns_give_an_error_in_place_of_a_count(read):
    (log,) = read("  4096  1024  float  sum  245.0  0.02  0.03  5e-07  246.7  0.02  0.03  4e-01\n")
    assert (log.kind, log.rows, log.dropped) == (Kind.ALLREDUCE, (Row(4096, False, 245.0),), 1)


def test_a_row_that_failed_its_check_is_dropped(read):
    (log,) = read(table(Kind.ALLREDUCE, 16, TIMES, wrong=[1024], graph=1))
    assert (log.rows, log.dropped, log.launch) == (ROWS[1:], 1, "graph")


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace("#wrong", "#wrong,"),
        CSV.replace(",", "\t").replace('"', ""),
    ],
)
def test_csv(read, text):
    (log,) = read(text)
    assert (log.kind, log.rows, log.dropped) == (Kind.ALLGATHER, (Row(4096, False, 72.5),), 1)


@pytest.mark.parametrize(
    "kind", ["allgather", "reducescatter", "allreduce", "alltoall", "broadcast", "reduce"]
)
def test_the_columns_tell_the_collective(read, kind):
    assert read(table(Kind(kind), 16, TIMES, named=False))[0].kind == kind


def test_what_the_columns_leave_open_comes_from_the_name_or_the_caller(read):
    text = table(Kind.SCATTER, 16, TIMES, named=False)
    assert read(text, name="scatter.txt")[0].kind == read(text, kind=Kind.SCATTER)[0].kind == Kind.SCATTER
    with pytest.raises(synth.InputError, match="gather or scatter"):
        read(text)


def test_one_file_may_hold_several_runs(read):
    other = table(Kind.ALLGATHER, 16, TIMES)
    logs = read(LOG + other.replace("allgather", "sendrecv") + other)
    assert [(log.kind, log.rows) for log in logs] == [(Kind.ALLREDUCE, ROWS), (Kind.ALLGATHER, ROWS)]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("# nThread 1\nSegmentation fault\n", "no rows"),
        (table(Kind.ALLREDUCE, 8, TIMES), "on 8 ranks, but the cluster has 16"),
        (table(Kind.ALLREDUCE, 8, TIMES).replace("Rank", "cut"), "on 8 ranks"),
        (table(Kind.ALLGATHER, 16, TIMES).replace("allgather", "hypercube"), "unknown collective"),
        (CSV.replace("72.5", "soon"), "line 2"),
        (CSV.replace('"0"', '"1"'), "no rows that passed"),
    ],
)
def test_a_useless_log_is_refused_with_the_reason(read, text, reason):
    with pytest.raises(synth.InputError, match=reason):
        read(text)


def test_damaged_logs_end_in_rows_or_a_refusal(read):
    draw = random.Random(0)
    words = [
        "",
        "0",
        "-1",
        "9" * 30,
        "1e999",
        "nan",
        '"',
        "\n",
        "\0",
        "#",
        ",",
        "float",
        "NCCL INFO",
        "\u0663",
    ]
    for _ in range(600):
        text = draw.choice([LOG, CSV])
        for _ in range(draw.randint(1, 6)):
            start = draw.randrange(len(text) + 1)
            text = text[:start] + draw.choice(words) + text[start + draw.choice([0, 1, 9]) :]
        with contextlib.suppress(synth.SynthError):
            assert all(
                0 < row.time_us < 1e300 and row.size_bytes > 0 for log in read(text) for row in log.rows
            )


@pytest.mark.parametrize(
    ("name", "ranks", "kind", "rows"),
    [
        ("nccl_a100_2x8_allreduce_old_columns.txt", 16, "allreduce", 60),
        ("nccl_gh200_2x4_allreduce_srun.txt", 8, "allreduce", 60),
        ("nccl_h100_2x4_alltoall_sendrecv_new_header.txt", 8, "alltoall", 20),
        ("rccl_mi250_2x16_allgather_mpirun_info.txt", 32, "allgather", 44),
        ("rccl_mi355x_2x8_allreduce_ring_ll.csv", 16, "allreduce", 36),
    ],
)
def test_published_logs_read_without_their_names(read, corpus, name, ranks, kind, rows):
    (log,) = read((corpus / "nccl-tests-logs" / name).read_bytes(), ranks)
    assert (log.kind, len(log.rows), log.dropped) == (kind, rows, 0)
