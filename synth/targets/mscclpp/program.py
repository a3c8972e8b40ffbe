"""An execution plan, field for field as in its JSON file, with its reader and writer.

The keys are the executor's. It skips those that it does not know, and so does the reader.
"""

from __future__ import annotations

from typing import Annotated, BinaryIO, Literal

import msgspec

from synth.errors import InputError
from synth.kinds import Kind
from synth.targets.mscclpp.limits import VERSION

UNBOUNDED = (1 << 64) - 1

_Index = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]
BufferName = Literal["i", "o", "s"]
BUFFERS: tuple[BufferName, ...] = ("i", "o", "s", "s")  # of a one-sided program's buffers
ChannelType = Literal["memory", "port", "switch"]
ChannelTypes: tuple[ChannelType, ...] = ("memory", "port")


class Range(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """Chunks of a local buffer, or of a remote buffer or a switch channel in the block's list."""

    type: BufferName | None = None
    buffer_id: _Index | None = None
    switch_channel_id: _Index | None = None
    index: _Index
    size: _Index


class Iterations(msgspec.Struct, frozen=True):
    unit_size: _Index  # the bytes of a window
    num_chunks: _Index


class Op(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    src_buff: tuple[Range, ...] = ()
    dst_buff: tuple[Range, ...] = ()
    channel_type: ChannelType | Literal["none"] = "none"
    channel_ids: tuple[_Index, ...] = ()  # positions in the block's list
    semaphore_ids: tuple[_Index, ...] = ()
    barrier_id: _Index | None = None
    num_threadblocks: _Index | None = None
    reduce_op: str = "sum"
    tbg_info: dict[str, int] | None = None
    iter_context: Iterations | None = None
    ops: tuple[Op, ...] = ()  # of a pipeline


class BlockChannels(msgspec.Struct, frozen=True):
    channel_type: ChannelType
    channel_ids: tuple[_Index, ...]  # positions among the rank's channels of this type


class BlockBuffers(msgspec.Struct, frozen=True):
    access_channel_type: ChannelType
    remote_buffer_ids: tuple[_Index, ...]


class Block(msgspec.Struct, frozen=True, kw_only=True):
    id: _Index
    channels: tuple[BlockChannels, ...]
    remote_buffer_refs: tuple[BlockBuffers, ...] = ()
    ops: tuple[Op, ...]

    @property
    def steps(self) -> list[Op]:
        """As the executor counts them: a pipeline, and then the operations in it."""
        return [each for op in self.ops for each in (op, *(op.ops if op.name == "pipeline" else ()))]


class Group(msgspec.Struct, frozen=True):
    size: _Index  # in chunks
    ranks: tuple[_Index, ...]


class Channels(msgspec.Struct, frozen=True, omit_defaults=True):
    """For each type, A's k-th channel to B pairs with B's k-th channel to A."""

    channel_type: ChannelType
    connected_to: tuple[_Index, ...] = ()
    buffer_type: BufferName | None = None  # of a switch channel
    rank_groups: tuple[Group, ...] = ()


class RemoteBuffer(msgspec.Struct, frozen=True):
    rank: _Index
    type: BufferName
    access_channel_types: tuple[ChannelType, ...]


class Semaphore(msgspec.Struct, frozen=True):
    init_value: _Index


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    id: _Index
    input_chunks: _Index
    output_chunks: _Index
    scratch_chunks: _Index
    channels: tuple[Channels, ...]
    remote_buffers: tuple[RemoteBuffer, ...]
    semaphores: tuple[Semaphore, ...] = ()
    threadblocks: tuple[Block, ...]

    def peers(self, channel_type: ChannelType) -> list[int]:
        """The other end of each channel of this type."""
        return [
            peer for each in self.channels if each.channel_type == channel_type for peer in each.connected_to
        ]

    def chunks(self, buffer: str) -> int:
        return {"i": self.input_chunks, "o": self.output_chunks, "s": self.scratch_chunks}[buffer]


class ExecutionPlan(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    collective: str
    protocol: str
    inplace: bool
    num_threads_per_block: _Index = 1024
    buffer_alignment: _Index = 16
    min_message_size: Annotated[int, msgspec.Meta(ge=0)] = 0
    max_message_size: Annotated[int, msgspec.Meta(ge=0)] = UNBOUNDED
    reuse_resources: bool = False
    use_double_scratch_buffer: bool = False
    gpus: Annotated[tuple[Gpu, ...], msgspec.Meta(min_length=1)]

    @property
    def kind(self) -> Kind:
        return Kind.parse(self.collective)

    @property
    def ranks(self) -> int:
        return len(self.gpus)

    @property
    def buffer_length(self) -> int:
        """Chunks in the larger buffer of a rank: a chunk is the nccl-tests size divided by this."""
        return max(self.gpus[0].input_chunks, self.gpus[0].output_chunks)

    @property
    def size_ratio(self) -> int:
        """The nccl-tests size over the size that the executor bounds, which for a gather is the input's."""
        return self.ranks if self.kind is Kind.GATHER else 1


def plan_from_document(document: object, source: str) -> ExecutionPlan:
    """The plan in decoded JSON. It is well formed, but not yet verified."""
    try:
        plan = msgspec.convert(document, ExecutionPlan)
        if plan.kind is Kind.ALLTOALLV:
            raise InputError("An alltoallv has no equal chunks.")
    except (msgspec.ValidationError, InputError, RecursionError) as error:
        raise InputError(
            f"{source} is no MSCCL++ plan that synth can read: {str(error).rstrip('.')}. "
            f"Write it in the format of MSCCL++ {VERSION}."
        ) from error
    return plan


def write_plan(plan: ExecutionPlan, stream: BinaryIO) -> None:
    """One operation to a line. The marks cannot occur within a JSON string, whose quotes are escaped."""
    text = msgspec.json.encode(plan)
    stream.write(
        text[:1] + text[1:].replace(b'{"id":', b'\n{"id":').replace(b'{"name":', b'\n  {"name":') + b"\n"
    )
