"""The header, run on the host and, where there is one, with all ranks on one GPU."""

import pytest
import torch

from synth.kinds import Kind
from synth.targets.kernel import builds, launching
from synth.targets.kernel.program import LINE
from tests.targets.kernel.helpers import PROGRAMS, Ranks, assert_right, expected, kernel_named, verified
from tests.targets.onesided.helpers import one_shot

ON_GPU = pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
SHARES = 1, 2, 15, 64, 2880, 3, 1021


@DEVICES
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_build_serves_any_length(name, device):
    ranks = Ranks(kernel_named(name), device)
    for share in SHARES:
        assert_right(ranks, share, torch.bfloat16)


@pytest.mark.parametrize("name", ["allgather", "reducescatter"])
def test_a_large_output_that_passes_the_cache_is_right(name):
    assert_right(Ranks(kernel_named(name, 1, 1 << 16)), 1 << 20)


@DEVICES
@pytest.mark.parametrize("element", builds.ELEMENTS)
def test_every_type_has_every_operator(element, device):
    """Partial sums pass along the ring, so a mean must weigh each contribution once."""
    ranks = Ranks(kernel_named("ring"), device)
    for operator in builds.OPERATORS:
        assert_right(ranks, 333, getattr(torch, element), operator)


@DEVICES
@pytest.mark.parametrize(
    ("dtype", "operator"), [(torch.float16, "AVG"), (torch.int32, "AVG"), (torch.float32, "MAX")]
)
def test_the_switch_has_them_too(dtype, operator, device):
    assert_right(Ranks(kernel_named("switch"), device), 333, dtype, operator)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("device", "instructions"),
    [("cpu", None), ("cpu", "DEFAULT"), pytest.param("cuda", None, marks=ON_GPU)],
)
def test_all_16_bit_values_are_summed_in_fp32_and_rounded_once(dtype, device, instructions):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    generator = torch.Generator().manual_seed(0)
    ranks = Ranks(kernel_named("writes"), device, instructions)
    for other in (values.roll(1027), values[torch.randperm(len(values), generator=generator)]):
        result = ranks([values, other, torch.zeros_like(values)])[0]
        torch.testing.assert_close(result, values + other, rtol=0, atol=0, equal_nan=True)
    large = 2 / torch.finfo(dtype).eps  # to which 1 adds nothing
    assert (ranks([values.new_full((99,), each) for each in (1, large, 1)])[0] == large + 2).all()


@DEVICES
def test_a_mean_does_not_overflow_and_a_nan_is_not_lost(device):
    ranks, large = Ranks(kernel_named("ring"), device), [torch.full((9,), 6e4, dtype=torch.float16)] * 3
    torch.testing.assert_close(ranks(large, "AVG"), large)
    inputs = list(torch.ones(3, 9).fill_diagonal_(torch.nan))
    torch.testing.assert_close(ranks(inputs, "MIN"), expected(Kind.ALLREDUCE, inputs, "MIN"), equal_nan=True)


@DEVICES
def test_old_packets_are_not_taken_for_new_when_their_flag_recurs(device):
    """Only short calls pass between two long ones. The count of calls is set forward by hand."""
    ranks = Ranks(verified(one_shot(2), lanes=1, window_bytes=1024, packets=True), device)

    def flags_after(number, share):
        for arena in ranks.arenas:
            arena[LINE : LINE + 8].view(torch.int64)[0] = number
        assert_right(ranks, share)
        return {flag & 0x7FFFFFFF for flag in ranks.arenas[0][2 * LINE :].view(torch.int32)[1::2].tolist()}

    assert 6 in flags_after(6, 256)
    assert 6 in flags_after(8, 1)
    assert 6 not in flags_after(1 << 30, 1)


@pytest.mark.parametrize("name", ["packets", "writes"])
def test_a_late_rank_fails_the_call_on_all_and_on_itself(name):
    ranks, inputs = Ranks(kernel_named(name), timeout_s=0.2), [torch.ones(600)] * 3
    for absent in ([1], [0, 2], []):
        ranks(inputs, absent=absent)
        assert 0 not in ranks.failures
        assert "gave up waiting" in str(launching.failure_of(min(ranks.failures), range(3)))
