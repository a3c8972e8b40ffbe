import io
import json

import numpy as np
import pytest

from synth.errors import InputError, SynthError
from synth.importers.matrices import read_traffic
from tests.solve.uneven.helpers import mutations

MATRIX = [[0, 1200, 3], [4, 0, 1234567], [7, 8, 0]]
CLEAN = "0,1200,3\n4,0,1234567\n7,8,0\n"


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="matrix"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t").encode("utf-16"),
        "\ufeffsep=;\r\n;r0;r1;r2\r\n\r\nr0;0;1200,00;3\r\nr1;4;0;1.234.567\r\nr2;7;8;0\r\n;;;\r\n",
        ",0,1,2\n0,0,1200,3\n1,4,0,1234567\n2,7,8,0",
        "0,1,2\n" + CLEAN,
        "1,0,1200,3\n2,4,0,1234567\n3,7,8,0",
        '"a","b","c"\n"a",0,1200,3\n"b",4,0,1234567\n"c",7,8,0',
        'Traffic of layer 3,,,,\n,,,,\n,0,"1,200",3,\n,4,0,"1,234,567",\n,7,8,0,\nExported today',
        "from,gpu2,gpu0,gpu1,Total\ngpu1,1234567,4,0,9\ngpu0,3,0,1200,9\ngpu2,0,7,8,9\nTotal,1,1,1,3",
        "# bytes\n0.0e+00  1.2e+03 3.0\n 4 0 1234567\n7 8 0\n",
        "r0,r1,r2,rank,note\n7,8,0,2,x\n0,1200,3,0,\n4,0,1234567,1,y",
        "src/dst,8,9,10\n8,0,1200,3\n9,4,0,1234567\n10,7,8,0",
        json.dumps(MATRIX),
        json.dumps({"layer": 3, "counts": MATRIX}),
        npy(np.array(MATRIX, ">u4")),
        npy(np.asfortranarray(MATRIX, float)),
    ],
    ids=lambda content: repr(content[:16]),
)
def test_every_form_reads_like_the_clean_one(saved, content):
    counts, unit_bytes = read_traffic(saved(content), 3)
    assert (counts * unit_bytes).tolist() == MATRIX


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("4,", "-4,", 1), "row 2, column 1: the count -4 is negative"),
        (
            "to,a,b,c\n\n" + CLEAN.replace("0,1200", "x,0,12.5").replace("\n", "\ny,", 2),
            "row 3, column 3: .* fractional",
        ),
        (CLEAN.replace("8", ""), "row 3, column 2: the count is missing"),
        (CLEAN.replace(",3\n", "\n"), "row 1, column 3: the count is missing"),
        (CLEAN.replace("0,1200", ",1200"), "row 1, column 1: the count is missing"),
        (CLEAN.replace("7,8", "#N/A,8"), "row 3, column 1: '#N/A' is not a count"),
        (CLEAN.replace("8", "#N/A"), "row 3, column 2: '#N/A' is not a count"),
        (CLEAN.replace(",", ";").replace("1200", "1.000"), "row 1, column 2: '1.000' may be fractional"),
        (CLEAN.replace("567", "567,9"), "row 2, column 4: the row is longer"),
        (CLEAN + "1,2,3\n", "4 rows and 3 columns, but the cluster has 3 ranks"),
        ("1,2\n3,4\n5,6", "--token-bytes"),
        ("[[0, 1, 2], [3, 4], [5, 6, 7]]", "row 2, column 3: the count is missing"),
        ("[[0, 1, 2], [3, true, 4], [5, 6, 7]]", "row 2, column 2"),
        (npy(np.diag([1, np.nan, 1])), "row 2, column 2: the count is missing"),
        (npy(np.array(MATRIX, object)), "not numbers"),
        (npy(np.array(MATRIX))[:-5], "no usable .npy"),
        (CLEAN.replace("8", "1e30"), "past the limit"),
        (b"PK\x03\x04", "workbook"),
        ("", "no counts"),
    ],
    ids=lambda content: repr(content[:16]),
)
def test_a_wrong_count_is_refused_with_its_place(saved, content, message):
    with pytest.raises(InputError, match=message):
        read_traffic(saved(content), 3)


def test_a_column_of_senders_is_no_expert_however_they_are_numbered(saved):
    counts, _ = read_traffic(saved("rank,code,maths,law,art\n8,1,2,4,8\n9,16,32,64,128"), 2, 1)
    assert counts.tolist() == [[3, 12], [48, 192]]


def test_the_unit_never_cuts_an_element_and_never_prevents_spreading():
    assert read_traffic([[0, 12], [20, 0]], 2)[1] == 4
    assert read_traffic(np.full((2, 2), 1 << 30), 2)[1] == 256


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        (None, [[3, 12], [48, 193]]),
        ("[1, 0, 0, 1]", [[6, 9], [96, 145]]),
        ("1,0,0,1", [[6, 9], [96, 145]]),
        ("rank\n1\n0\n0\n1", [[6, 9], [96, 145]]),
        ("rank;expert\n1;3\n0;1\n0;2\n1;0", [[6, 9], [96, 145]]),
        ("[0, 0, 0, [0, 1]]", [[11, 4], [177, 64]]),
        ('{"phy2log": [[0, 1, 3, 2, 3, 2]]}', [[7, 8], [113, 128]]),
    ],
)
def test_tokens_go_to_their_experts_ranks(saved, placement, expected):
    matrix = saved("source,e0,e1,e2,e3\n0,1,2,4,8\n1,16,32,64,129")
    counts, unit_bytes = read_traffic(matrix, 2, "4K", placement and saved(placement, "placement"))
    assert (counts.tolist(), unit_bytes) == (expected, 4096)


@pytest.mark.parametrize(
    ("placement", "message"), [([0, 1], "no rank for expert 2"), ([0, 1, 2], "on rank 2")]
)
def test_a_wrong_placement_is_refused(placement, message):
    with pytest.raises(InputError, match=message):
        read_traffic([[1, 2, 3], [4, 5, 6]], 2, 16, placement)


def test_real_routing_counts_are_read(corpus):
    counts, _ = read_traffic(corpus / "topologies/moe-load/olmoe-layer0-8x64.csv", 8, 4096)
    assert (counts.sum(), counts[0, 0]) == (35768, 856)


@pytest.mark.parametrize(
    "seed",
    [
        b";a;b;c\na;0;1;2\nb;3;4;5\nc;6;7;8\n",
        b'{"matrix": [[0,1,2],[0,1,2],[0,1,2]]}',
        npy(np.eye(3)),
        b"0,1\n1,2\n2,0",
        b'{"phy2log": [[0,1,2]]}',
    ],
    ids=["sheet", "json", "npy", "pairs", "slots"],
)
def test_damaged_files_end_in_a_result_or_an_error(saved, seed):
    outcomes = set()
    for path in map(saved, mutations(seed, 200)):
        for arguments in ((path, 3), (path, 3, 16), (MATRIX, 3, 16, path)):
            try:
                outcomes.add(read_traffic(*arguments)[0].shape)
            except SynthError:
                outcomes.add("refused")
    assert outcomes == {(3, 3), "refused"}
