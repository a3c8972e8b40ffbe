"""Execution plans as JSON documents, lowered from schedules or written by hand."""

import copy
from dataclasses import replace

import msgspec

import synth
from synth.targets.call import Call
from synth.targets.mscclpp.compiling import Executor
from synth.targets.mscclpp.program import plan_from_document
from synth.targets.mscclpp.rules import verify_plan
from synth.targets.mscclpp.writer import execution_plan
from synth.targets.onesided import lowering
from tests.targets.onesided.helpers import nodes_of

H100, TWO_NODES = synth.cluster("dgx-h100"), synth.cluster("dgx-h100", nodes=2)


def lower(
    schedule, per_node=8, in_place=True, lanes=1, parameters=None, chunk_bytes=16, most=0, window=-1, **call
):
    """On nodes of any size, with the switch and as many blocks as it takes."""
    size, parameters = (
        schedule.collective.buffer_chunks * lanes * chunk_bytes,
        parameters or lowering.Parameters(),
    )
    roomy = replace(TWO_NODES, gpu=replace(H100.gpu, multiprocessors=304))
    executor = Executor(
        roomy,
        Call("mscclpp", size, size, max(size, size // chunk_bytes * most), in_place=in_place, **call),
        schedule,
    )
    program = lowering.lower(
        schedule, executor.abilities(parameters), parameters, in_place, nodes_of(per_node)
    )
    windows = [each for count, each in executor.shapes(program) if count == lanes] or [0]
    plan = execution_plan(program, executor.layout(program, lanes, windows[window]), schedule.algorithm)
    return msgspec.json.decode(msgspec.json.encode(plan))


def findings(document, **options):
    return verify_plan(plan_from_document(document, "plan.json"), same_bits=True, **options)


def faults(document, **options):
    return "\n".join(str(finding) for finding in findings(document, **options) if not finding.warning)


def without_each(document, *names):
    """The plan with each operation of these names left out in turn."""
    for rank, gpu in enumerate(document["gpus"]):
        for number, block in enumerate(gpu["threadblocks"]):
            for step, op in enumerate(block["ops"]):
                if op["name"] in names:
                    damaged = copy.deepcopy(document)
                    del damaged["gpus"][rank]["threadblocks"][number]["ops"][step]
                    yield damaged


def pair(*blocks, channel="memory", collective="allgather", **header):
    """Two ranks that mirror each other, out of place, with one channel and one semaphore.

    An operation such as `put i0 >S1` has sources and destinations; capitals are the peer's buffers.
    `{me}` and `{peer}` are ranks.
    """
    gpus = [
        {
            "id": me, "input_chunks": 1, "scratch_chunks": 4,
            "output_chunks": 1 + (collective == "allgather"),
            "channels": [{"channel_type": channel, "connected_to": [1 - me]}],
            "remote_buffers": [{"rank": 1 - me, "type": t, "access_channel_types": [channel]} for t in "ios"],
            "semaphores": [{"init_value": 0}],
            "threadblocks": [
                {
                    "id": number,
                    "channels": [{"channel_type": channel, "channel_ids": [0]}],
                    "remote_buffer_refs": [{"access_channel_type": channel, "remote_buffer_ids": [0, 1, 2]}],
                    "ops": [_op(op, me, channel, len(blocks)) for op in ops.split(";")],
                }
                for number, ops in enumerate(blocks)
            ],
        }
        for me in (0, 1)
    ]  # fmt: skip
    settings = {"protocol": "Simple", "inplace": False, "max_message_size": 1 << 20, **header}
    return {"name": "test", "collective": collective, **settings, "gpus": gpus}


def _op(text, me, channel, blocks):
    name, *words = text.format(me=me, peer=1 - me).split()

    def ranges(some):
        return [
            {"index": int(w[1:]), "size": 1}
            | ({"type": w[0]} if w[0].islower() else {"buffer_id": "IOS".index(w[0])})
            for w in some
        ]

    return {
        "name": name, "channel_type": channel, "channel_ids": [0], "semaphore_ids": [0],
        "barrier_id": 0, "num_threadblocks": blocks,
        "src_buff": ranges(w for w in words if w[0] != ">"),
        "dst_buff": ranges(w[1:] for w in words if w[0] == ">"),
    }  # fmt: skip
