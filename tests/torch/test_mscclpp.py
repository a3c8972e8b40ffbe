"""Calls served through MSCCL++, whose module is played by one that is as strict as its executor."""

import ctypes
import importlib.machinery
import json
import os
import sys
import types
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import synth
import synth.torch
from synth.errors import LimitError
from synth.kinds import Kind
from synth.schedule.stored import read_schedule, to_document
from synth.torch import mscclpp_engine, trial
from synth.torch.signature import Signature
from synth.torch.stock import call_stock
from tests.targets.mscclpp.helpers import faults
from tests.torch.helpers import intercepted, numbers, write_cluster
from tests.torch.test_trial import delayed


class UniqueId:
    def __init__(self):
        self.is_initialized = True

    def __getstate__(self):
        return os.urandom(8)

    def __setstate__(self, state):
        assert not vars(self), "nanobind takes this for a constructor"
        self.state = state


class Executor:
    """It checks what the real one takes for granted, always sums, and leaves the moving to gloo."""

    calls = None

    def __init__(self, communicator):
        self.protocols, self.connected = set(), {}

    def execute(self, rank, source, target, input_bytes, output_bytes, dtype, plan, stream):
        gpu, kind = plan["gpus"][rank], plan["collective"]
        self.protocols.add(plan["protocol"])
        assert self.connected.setdefault(plan["name"], plan) is plan, "a namesake never gets its channels"
        assert plan["reuse_resources"] and len(self.protocols) == 1 and source % 16 == target % 16 == 0
        assert input_bytes % (16 * gpu["input_chunks"]) == 0
        assert plan["min_message_size"] <= max(input_bytes, output_bytes) <= plan["max_message_size"]
        assert (
            source == target
            if plan["inplace"]
            else source + input_bytes <= target or target + output_bytes <= source
        )
        input, output = (
            torch.frombuffer((ctypes.c_char * length).from_address(at), dtype=dtype)
            for at, length in ((source, input_bytes), (target, output_bytes))
        )
        everything = input.new_empty(len(plan["gpus"]), len(input))
        dist.group.WORLD._get_backend(input.device).allgather([list(everything)], [input.clone()]).wait()
        own = (
            everything.view(
                len(everything), -1, len(output) // (len(everything) if kind == "alltoall" else 1)
            )
            if kind != "allgather"
            else everything
        )
        results = {
            "allgather": lambda: own,
            "alltoall": lambda: own[:, rank],
            "allreduce": lambda: own.sum(0),
        }
        output.copy_(results.get(kind, lambda: own.sum(0)[rank])().reshape(-1))
        Executor.calls.append(plan["protocol"])


def loaded_plan(path, rank):
    plan = json.loads(Path(path).read_text())
    assert not faults(plan)
    return plan


@contextmanager
def installed():
    module = types.ModuleType("mscclpp")
    module.__spec__ = importlib.machinery.ModuleSpec("mscclpp", None)
    module.DataType, module.Executor, module.ExecutionPlan = torch, Executor, loaded_plan
    module.TcpBootstrap, module.Communicator = mock.Mock(create_unique_id=UniqueId), mock.Mock()
    module._mscclpp, Executor.calls = types.SimpleNamespace(CppUniqueId=UniqueId), []
    module.is_nvls_supported = lambda: False
    sys.modules["mscclpp"] = module
    try:
        with (
            mock.patch.object(mscclpp_engine.Plans, "device_type", "cpu"),
            mock.patch.dict(mscclpp_engine._links),
        ):
            yield
    finally:
        del sys.modules["mscclpp"]


def is_served():
    return synth.torch.last_run().algorithm != "torch"


def serves(rank, cluster, cache):
    data = [numbers(peer, (1025,), torch.int32)[1:] for peer in range(4)]  # at no multiple of 16 bytes
    with (
        installed(),
        intercepted(
            cluster,
            "0-3",
            cache=cache,
            target="mscclpp",
            collectives=["alltoall", "allreduce", "allgather", "reducescatter"],
            force=True,
        ),
    ):
        dist.all_reduce(total := numbers(rank, (1025,), torch.int32)[1:])
        assert is_served() and torch.equal(total, sum(data))
        whole = torch.cat([data[rank]] * 4)
        dist.all_gather_single(whole, whole[1024 * rank : 1024 * (rank + 1)])
        assert is_served() and torch.equal(whole, torch.cat(data))
        whole = data[rank].clone()
        dist.reduce_scatter_single(own := whole[256 * rank : 256 * (rank + 1)], whole)
        assert is_served() and torch.equal(own, sum(data).chunk(4)[rank])
        dist.all_to_all_single(output := torch.empty(1024, dtype=torch.int32), data[rank])
        assert is_served() and torch.equal(output, torch.cat([each.chunk(4)[rank] for each in data]))

        whole = torch.empty(2048, dtype=torch.complex64)  # a conjugate's memory does not hold its values
        synth.torch.all_gather_single(whole, torch.full((512,), 1j).conj())
        assert is_served() and (whole == -1j).all()

        calls = len(Executor.calls)
        dist.all_reduce(largest := data[rank].clone(), dist.ReduceOp.MAX)
        assert torch.equal(largest, torch.stack(data).amax(0))
        for length, dtype in ((1023, torch.int32), (512, torch.int64), (4096, torch.int8)):
            dist.all_reduce(ones := torch.ones(length, dtype=dtype))
            assert not is_served() and (ones == 4).all()
        assert len(Executor.calls) == calls

        with mock.patch.object(mscclpp_engine, "is_capturing", return_value=True):
            dist.all_reduce(data[rank].clone())
        dist.all_reduce(data[rank].clone())
        dist.all_reduce(data[rank].clone())
        assert Executor.calls[-3:] == ["Simple", "Simple", "LL"]

        dist.all_reduce(ones := torch.ones(1024))  # the same plan, for another type
        assert is_served() and (ones == 4).all()

        calls = len(Executor.calls)
        dist.all_reduce(ones := torch.ones(1024), group=dist.new_group())
        assert (ones == 4).all() and len(Executor.calls) == calls


def without_sweep():
    """The plan files of a launch take a sweep, and play no part here."""
    return mock.patch("synth.launch.effect.Launch._provision", return_value=None)


def launched(rank, function, *arguments):
    with without_sweep():
        function(rank, *arguments)


def test_it_serves_what_it_can_and_declines_the_rest(small_job, tmp_path):
    small_job(launched, serves, "dgx-a100", tmp_path)


def tried(rank, cluster, cache):
    slow_stock = mock.patch.object(trial, "call_stock", delayed(call_stock))
    with installed(), intercepted(cluster, "0-3", cache=cache, target="mscclpp"), slow_stock:
        dist.all_reduce(ones := torch.ones(4096))
        assert is_served(), synth.torch.last_run()
        assert (ones == 4).all() and len(Executor.calls) > 4, Executor.calls


def test_a_plan_serves_after_its_trial(small_job, tmp_path):
    small_job(launched, tried, write_cluster(tmp_path, "small"), tmp_path)


def engine_on_a_gpu():
    schedule = read_schedule(Path(__file__).parents[1] / "stored" / "schedule-2.json")
    plan = mock.Mock(schedule=to_document(schedule), lowering={"lanes": 1})
    peers = mock.Mock(device=torch.device("cuda"))
    peers.conference.ask = lambda word, answer: word()
    with installed():
        return mscclpp_engine.Plans(plan, peers)


def test_a_call_waits_for_the_last_on_another_stream():
    engine, (first, second) = engine_on_a_gpu(), (mock.Mock(), mock.Mock())
    engine.link, data = mscclpp_engine._Link(None), torch.zeros(4)
    with (
        mock.patch("torch.cuda.current_stream", side_effect=[first, first, second]),
        mock.patch.object(mscclpp_engine, "is_capturing", return_value=False),
    ):
        for _ in range(3):
            engine.execute((mock.Mock(), None), data, data, None)
    first.wait_stream.assert_not_called()
    second.wait_stream.assert_called_once_with(first)


def test_the_switch_is_declined_where_the_machine_has_none():
    with pytest.raises(LimitError, match="NVLS"):
        engine_on_a_gpu().runner(Signature(Kind.ALLREDUCE, 1 << 20, torch.float32), None)


def test_a_launch_says_when_the_module_is_missing():
    with without_sweep(), mock.patch.dict(os.environ):
        setup = synth.init("ndv4", target="mscclpp", intercept=False)
    assert "will not run" in setup.message and "1f5f065" in " ".join(setup.warnings)
