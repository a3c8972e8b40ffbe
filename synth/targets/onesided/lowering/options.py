"""What a runtime can do, and the choices that a lowering has within that."""

from __future__ import annotations

from dataclasses import dataclass

from synth.errors import LimitError

_UNLIMITED = 1 << 30


@dataclass(frozen=True)
class Abilities:
    blocks: int  # on one rank, over all lanes
    direct: bool = False  # peers may touch the caller's buffers; otherwise only scratch
    ports: bool = False
    packets: bool = True
    switch: bool = False
    pipelines: bool = True
    double_buffers: bool = True  # plain scratch too; packets always alternate
    any_move: bool = True
    """If not, it has only these moves. A copy of local data to one target, local or on the switch, or to
    peers. A sum of the switch to the switch. A sum to one local plain target, perhaps one of local packets,
    and then peers: of a local source and others, all local or all remote; or of packets and a last plain one.
    """
    fuses: bool = True  # if not, and without `any_move`, a sum of local plain sources writes to no peer
    ops_per_block: int = _UNLIMITED
    channels_per_block: int = _UNLIMITED  # to memory, as many ports, and as many buffers of peers for each
    fan: int = _UNLIMITED  # channels of one operation, its peers' targets, and its sources beyond the first

    def require(self, parameters: Parameters, ports: bool) -> None:
        pulls = parameters.pull_sums or parameters.pull_copies
        for lacking, what in (
            (ports and not self.ports, "cross the network"),
            (parameters.packets and not self.packets, "use packets"),
            (parameters.pipelined and not self.pipelines, "run a pipeline"),
            (parameters.pull_copies and not self.any_move, "copy from a peer"),
            (parameters.packets and (pulls or parameters.pipelined), "pull or pipeline packets"),
        ):
            if lacking:
                raise LimitError(f"This target cannot {what} here. Try another, such as --target torch.")


@dataclass(frozen=True)
class Parameters:
    packets: bool = False
    pull_sums: bool = False  # a sum reads its operands from the peers, which otherwise write them
    pull_copies: bool = False
    spread: int = 1  # the blocks of a lane that share the busiest stage's tasks
    pipelined: bool = False  # each stage has blocks of its own, which loop over windows
    slots: int = 0  # of a pipeline: see `Program.slots`
