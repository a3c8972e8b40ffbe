from hypothesis import given
from hypothesis import strategies as st

from synth.topology.hostlists import compress_hosts, expand_hosts, natural_order


def test_ranges_keep_their_padding_and_order():
    assert expand_hosts("r[1-2]n[09-10,3] login", "") == [
        "r1n09",
        "r1n10",
        "r1n3",
        "r2n09",
        "r2n10",
        "r2n3",
        "login",
    ]


@given(st.lists(st.text("ab-0189", min_size=1, max_size=3), max_size=12))
def test_compressed_names_expand_to_themselves(names):
    assert expand_hosts(",".join(compress_hosts(names)), "") == names


def test_numbers_sort_by_value():
    assert sorted(["n10", "m11", "n9"], key=natural_order) == ["m11", "n9", "n10"]
