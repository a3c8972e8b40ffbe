import numpy as np
import pytest

from synth.arrays import group_rows, sort_order


@pytest.fixture(params=[(0, 3), (40, 3), (3000, 3), (3000, 1000), (3000, 1 << 27), (3000, 1 << 40)], ids=str)
def columns(request):
    """Short and long, dense and sparse, and too wide for one key."""
    rows, width = request.param
    rng = np.random.default_rng(request.param)
    values = rng.integers(-width, width, 50)
    return (
        rng.choice(values, rows),
        rng.random(rows) < 0.5,
        rng.integers(0, 3, rows, np.uint8),
        rng.choice(values, rows),
    )


def test_rows_sort_stably_by_their_first_column_first(columns):
    assert sort_order(*columns).tolist() == np.lexsort(columns[::-1]).tolist()


def test_groups_are_numbered_in_sorted_order_and_name_their_first_row(columns):
    _, first, group = np.unique(np.column_stack(columns), axis=0, return_index=True, return_inverse=True)
    assert [each.tolist() for each in group_rows(*columns)] == [first.tolist(), group.ravel().tolist()]
