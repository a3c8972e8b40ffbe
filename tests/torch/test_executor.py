"""Given schedules on real gloo processes: lengths, types, operators, layouts, and the order of sums."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist

import synth.torch
from synth.collective import Collective
from synth.kinds import TUNED_KINDS, Kind
from synth.schedule import Moves, Schedule
from synth.schedule.stored import encode_schedule
from synth.solve.templates.baselines import BASELINES
from synth.torch import staged
from tests.torch.helpers import assert_ours_ran, bits, compare_with_torch, error_of, numbers

RANKS = 8
Op = dist.ReduceOp


@functools.cache
def baseline(name, kind, root=0):
    return BASELINES[name](synth.cluster("dgx1"), Kind(kind), root)


def baselines(name):
    return [baseline(name, kind) for kind in TUNED_KINDS]


def one_shot():
    src, dst = np.nonzero(~np.eye(RANKS, dtype=bool))
    return Schedule.whole("one-shot", Collective(Kind.ALLREDUCE, RANKS), Moves.of(0, src, dst, 0, True))


def _every_pace(rank, plans):
    usual = staged._PACK_BELOW_BYTES
    for slices, packed, counts in (
        (1, True, (1, 37)),
        (1, False, (3, 1001)),
        (3, True, (1001,)),
        (4, False, (37,)),
    ):
        staged._PACK_BELOW_BYTES = packed << 60
        synth.torch.configure(plans=plans, slices=slices)
        for kind in TUNED_KINDS:
            for count in counts:
                compare_with_torch(rank, kind, count)
                assert synth.torch.last_run().slices == slices
    staged._PACK_BELOW_BYTES = usual


@pytest.mark.parametrize("name", BASELINES)
def test_textbook_schedules_equal_torch_at_every_pace(job, name):
    job(_every_pace, baselines(name))


def _sum_floats(rank, plan):
    synth.torch.configure(plans=[plan], slices=2)
    return compare_with_torch(rank, "allreduce", 1003, torch.float32)


def test_sums_are_formed_in_ascending_order_of_rank(job):
    ordered = functools.reduce(torch.add, (numbers(rank, (1003,), torch.float32) for rank in range(RANKS)))
    assert job(_sum_floats, one_shot()) == [bits(ordered)] * RANKS


def _run_allreduce(rank, plan):
    data = numbers(rank, (1 << 17,))
    synth.torch.run(plan, data, data)
    return bits(data)


def test_a_move_sends_the_value_from_before_its_step(job):
    """Ranks 0 and 1 swap their contributions, in parts too large to be packed, before anything is summed."""
    others = np.arange(1, RANKS)
    moves = Moves.join(
        [Moves.of(0, [0, 1], [1, 0], 0), Moves.of(5, others, 0, 0, True), Moves.of(9, 0, others, 0)]
    )
    plan = Schedule.whole("swap", Collective(Kind.ALLREDUCE, RANKS), moves)
    assert (
        job(_run_allreduce, plan) == [bits(sum(numbers(rank, (1 << 17,)) for rank in range(RANKS)))] * RANKS
    )


def _every_type(rank, plans):
    synth.torch.configure(plans=plans)
    for dtype in (torch.int8, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64):
        for kind in TUNED_KINDS:
            compare_with_torch(rank, kind, 13, dtype)
    compare_with_torch(rank, "allreduce", 13, torch.complex64)
    for dtype in (torch.bool, torch.int16, torch.uint32, torch.float8_e4m3fn, torch.complex128):
        output = torch.empty(RANKS * 5, dtype=dtype)
        synth.torch.all_gather_into_tensor(output, numbers(rank, (5,), dtype))
        assert bits(output) == b"".join(bits(numbers(other, (5,), dtype)) for other in range(RANKS))


def test_every_type(job):
    job(_every_type, baselines("allpairs"))


def _every_operator(rank, plans):
    synth.torch.configure(plans=plans)
    for op in (Op.PRODUCT, Op.MIN, Op.MAX, Op.BAND, Op.BOR, Op.BXOR, Op(Op.SUM)):
        ours, theirs = numbers(rank, (40,)), numbers(rank, (40,))
        share = torch.empty(5, dtype=torch.int64)
        synth.torch.reduce_scatter_tensor(share, ours, op)
        synth.torch.all_reduce(ours, op)
        dist.all_reduce(theirs, op)
        assert torch.equal(ours, theirs)
        assert torch.equal(share, theirs[5 * rank :][:5])
    for op, dtype, scale, expect in (
        (Op.AVG, torch.float32, 1, lambda every: every.mean(0)),
        (Op.AVG, torch.float16, 512, lambda every: every.mean(0)),
        (Op.AVG, torch.int32, 1, lambda every: every.mean(0).trunc()),
        (dist._make_nccl_premul_sum(0.5), torch.float64, 1, lambda every: every.sum(0) / 2),
        (Op.SUM, torch.int16, 1, lambda every: every.sum(0)),
        (Op.SUM, torch.uint16, 1, lambda every: every.sum(0)),
        (Op.MAX, torch.uint64, 2.0**57, lambda every: every.amax(0)),
        (Op.MIN, torch.float8_e5m2, 1, lambda every: every.amin(0)),
        (Op.SUM, torch.bool, 1, lambda every: every.any(0)),
    ):
        every = torch.stack([numbers(other, (21,)).abs().double() * scale for other in range(RANKS)])
        data = every[rank].to(dtype, copy=True)
        synth.torch.all_reduce(data, op)
        assert_ours_ran("allreduce")
        torch.testing.assert_close(data.double(), expect(every).to(dtype).double(), rtol=2e-3, atol=0)


def test_every_operator_and_those_that_gloo_lacks(job):
    job(_every_operator, baselines("doubling"))


def _every_layout(rank, plans):
    synth.torch.configure(plans=plans, force=False)
    every = torch.stack([numbers(other, (RANKS, 6), torch.int32) for other in range(RANKS)])
    total, mine = every.sum(0, dtype=torch.int32), every[rank]

    strided = mine.clone()
    synth.torch.all_reduce(strided.T[::2])
    assert torch.equal(strided[:, ::2], total[:, ::2])
    assert torch.equal(strided[:, 1::2], mine[:, 1::2])

    scalar = torch.tensor(float(rank), requires_grad=True)
    with torch.inference_mode():
        synth.torch.all_reduce(scalar, async_op=True).wait()
    assert scalar.item() == 28

    for places in (
        range(RANKS),
        [0] * RANKS,
    ):  # of the share in the larger buffer: in place, or just overlapping
        whole = mine.clone()
        synth.torch.all_gather_into_tensor(whole, whole[places[rank]])
        assert torch.equal(whole, every[range(RANKS), places])
        whole = mine.clone()
        synth.torch.reduce_scatter_tensor(whole[places[rank]], whole)
        assert torch.equal(whole[places[rank]], total[rank])

    whole = mine.clone()
    synth.torch.all_to_all_single(whole, whole)
    assert torch.equal(whole, every[:, rank])
    transposed = torch.empty(6, RANKS, dtype=torch.int32).T
    synth.torch.all_to_all_single(transposed, mine.T.contiguous().T, async_op=True).wait()
    assert torch.equal(transposed, every[:, rank])

    synth.torch.all_reduce(torch.empty(0))
    synth.torch.all_gather_into_tensor(torch.empty(0, 3), torch.empty(0, 3))


@pytest.mark.filterwarnings("ignore:synth.torch knows no cluster")
@pytest.mark.parametrize("name", ["ring", "tree", None])
def test_strided_and_overlapping_tensors_whether_we_or_torch_serve_them(job, name):
    job(_every_layout, baselines(name) if name else [])


def _many_at_once(rank, plans):
    synth.torch.configure(plans=plans, slices=2)
    counts = [5000, 3, 70_000, 5000]
    tensors, own = [numbers(rank, (count,)) for count in counts], torch.ones(3)
    works = [synth.torch.all_reduce(tensor, async_op=True) for tensor in tensors]
    dist.all_reduce(own)
    compare_with_torch(rank, "allgather", 9)
    for work, tensor, count in zip(works, tensors, counts, strict=True):
        assert isinstance(work, dist.Work)
        assert work.wait()
        assert work.is_completed()
        assert work.get_future().wait()[0] is tensor
        assert torch.equal(tensor, sum(numbers(other, (count,)) for other in range(RANKS)))
    assert own.tolist() == [RANKS] * 3

    worker = synth.torch.session.session_of(dist.group.WORLD, torch.device("cpu")).worker
    scratch = worker.scratch
    assert synth.torch.all_reduce(numbers(rank, (60_000,))) is None
    assert worker.scratch is scratch


def test_asynchronous_calls_mix_with_others_and_share_their_scratch(job):
    job(_many_at_once, baselines("ring"))


def _ours_then_torchs(rank, plan):
    synth.torch.configure(plans=[plan], slices=8)
    for _ in range(2):  # the second time, no conferring holds the ranks back
        data, gathered = torch.ones(5000), torch.empty(RANKS * 5000)
        synth.torch.all_reduce(data, async_op=True)
        synth.torch.all_gather_into_tensor(gathered, data)
        assert synth.torch.last_run().algorithm == "torch"
        assert (gathered == RANKS).all()


def test_a_blocking_call_that_torch_serves_follows_an_earlier_schedule(job):
    job(_ours_then_torchs, baseline("ring", "allreduce"))


def _rooted(rank, files, root):
    every = torch.stack([numbers(other, (RANKS, 7)) for other in range(RANKS)])
    nothing, at_root = every.new_empty(0), rank == root
    for kind, data, expected in (
        ("broadcast", every[rank] if at_root else nothing, every[root]),
        ("reduce", every[rank], every.sum(0) if at_root else nothing),
        ("gather", every[rank, 0], every[:, 0] if at_root else nothing),
        ("scatter", every[rank] if at_root else nothing, every[root, rank]),
    ):
        output = torch.zeros_like(expected)
        synth.torch.run(files[kind], output, data)
        assert_ours_ran(kind)
        assert torch.equal(output, expected)
    assert "needs an output of 56 elements" in str(
        error_of(synth.torch.run, files["reduce"], every, every[0])
    )


def test_plan_files_of_rooted_collectives(job, tmp_path):
    files = {kind: tmp_path / f"{kind}.json" for kind in ("broadcast", "reduce", "gather", "scatter")}
    for kind, file in files.items():
        file.write_bytes(encode_schedule(baseline("tree", kind, 3)))
    job(_rooted, files, 3)
