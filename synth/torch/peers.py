"""A process group, as reached from one device. Calls to its backend pass interception by."""

from __future__ import annotations

import os
import platform
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from synth.errors import SynthError
from synth.topology.launchers import local_rank
from synth.torch.agreement import Conference, digest
from synth.version import __version__

Post = tuple[bool, int, Tensor]
"""Whether it is a send, the peer's rank in the group, and the memory."""

Place = tuple[str, int | None, str]
"""A rank's host, its number among the job's ranks there, and its `software`."""

_TAG = 0x53594E  # keeps gloo from matching our messages with the caller's own
_UNTIMED = ("NCCL_DEBUG", "NCCL_HOSTID")


@dataclass(frozen=True, eq=False)
class Peers:
    """It holds no reference to the group itself."""

    backend: Any  # torch's own object
    backend_name: str
    device: torch.device  # of the caller's tensors
    rank: int
    members: tuple[int, ...]  # the job's ranks
    store: Store

    @staticmethod
    def of(group: dist.ProcessGroup, device: torch.device) -> Peers:
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if device.type not in backends:
            raise SynthError(f"The process group has no backend for tensors on {device}. Move the tensors.")
        store = PrefixStore(device.type, dist.distributed_c10d._get_process_group_store(group))
        members = tuple(dist.get_process_group_ranks(group))
        return Peers(group._get_backend(device), backends[device.type], device, group.rank(), members, store)

    @property
    def ranks(self) -> int:
        return len(self.members)

    @cached_property
    def wire(self) -> torch.device:
        """Where messages start and end."""
        return torch.device("cpu") if self.backend_name == "gloo" else self.device

    @cached_property
    def timeout_s(self) -> float:
        options = getattr(self._bare, "options", None)
        return float((options._timeout if options else dist.default_pg_timeout).total_seconds())

    @cached_property
    def conference(self) -> Conference:
        return Conference(self.store, self.rank, self.members, self.timeout_s)

    @cached_property
    def name(self) -> str:
        shown = ", ".join(map(str, self.members[:4]))
        return shown if self.ranks <= 4 else f"{shown} ... {self.members[-1]}"

    @cached_property
    def place(self) -> Place:
        return socket.gethostname(), local_rank(os.environ), self.software

    @cached_property
    def software(self) -> str:
        """All that timings depend on, besides the hosts."""
        processor, library = platform.machine(), self.backend_name
        if self.device.type == "cuda":
            processor = torch.cuda.get_device_name(self.device)
        if library == "nccl":
            library += " " + ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
            tuning = (name for name in os.environ if name.startswith(("NCCL_", "RCCL_")))
            values = sorted(f"{name}={os.environ[name]};" for name in tuning if not name.startswith(_UNTIMED))
            library += f" with settings {digest(*map(os.fsencode, values))}"
        return f"{processor}, torch {torch.__version__}, {library}, synth {__version__}"

    def gather(self, row: Tensor) -> Tensor:
        """Every rank's row, on the host: quicker than the store, for what is exchanged at each call."""
        rows = row.new_empty(self.ranks, len(row))
        self._host.allgather([list(rows)], [row]).wait()
        return rows

    def rail(self, width: int) -> Peers:
        """Every `width`th rank, this one among them. All ranks ask together."""
        if width not in self._rails:
            ranks = range(self.rank % width, self.ranks, width)
            with self.conference.agreeing():
                backend = self._backend_for(self.backend_name, ranks)
                backend.allreduce([torch.zeros(1, device=self.device)]).wait()  # NCCL connects at first use
            members = tuple(self.members[rank] for rank in ranks)
            self._rails[width] = replace(self, backend=backend, rank=self.rank // width, members=members)
        return self._rails[width]

    def group_of(self, ranks: range, name: str) -> Any:
        """One that torch finds by name. It needs a backend to keep that. All ranks ask together."""
        group: Any = dist.ProcessGroup(PrefixStore(name, self.store), ranks.index(self.rank), len(ranks))
        backend, gloo = self._backend_for("gloo", ranks), dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(gloo)
        for device in ("cpu", "cuda"):
            group._register_backend(torch.device(device), gloo, backend)
        group._set_group_name(name)
        torch._C._distributed_c10d._register_process_group(group.group_name, group)
        return group

    def in_safe_order(self, posts: Sequence[tuple[bool, int, int]]) -> list[tuple[bool, int, int]]:
        """One stage's messages, each as a `Post` but for its memory, in the order to post them in.

        gloo tells the sender of each receive, and that word must not queue behind our own data. Elsewhere a
        message may block those after it, so all ranks follow one order of pairs and directions.
        """
        if self.backend_name == "gloo":
            return sorted(posts, key=lambda post: post[0])
        return sorted(posts, key=lambda post: (post[1], post[0] == (post[1] < self.rank)))

    def exchange(self, posts: Sequence[Post]) -> None:
        """Post the messages, as one batch where the backend has those, and wait for them."""
        backend = self._bare
        if self._batches:
            backend._start_coalescing()
        works = [
            (backend.send if sends else backend.recv)([memory], peer, _TAG) for sends, peer, memory in posts
        ]
        for work in [backend._end_coalescing()] if self._batches else works:
            work.wait()

    def connect(self) -> None:
        """NCCL makes its communicator in the first batch, and needs all ranks for that, idle ones too."""
        if self._batches:
            sent, received = torch.zeros(2, 1, device=self.wire)
            self.exchange([(True, self.rank, sent), (False, self.rank, received)])

    @cached_property
    def _bare(self) -> Any:
        """Without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL, which in some releases hides batching."""
        return getattr(self.backend, "wrapped_pg", self.backend)

    @cached_property
    def _batches(self) -> bool:
        return self.backend_name == "nccl" and hasattr(self._bare, "_start_coalescing")

    @cached_property
    def _host(self) -> Any:
        if self.backend_name == "gloo":
            return self._bare
        return self._backend_for("gloo", range(self.ranks))

    @cached_property
    def _rails(self) -> dict[int, Peers]:
        return {}

    def _backend_for(self, name: str, ranks: range) -> Any:
        """One of our own. All of the group's ranks make theirs together."""
        life = self.store.add(f"synth/backends{self.members[self.rank]}", 1)
        store = PrefixStore(f"synth/backend{life}/{ranks[0]}", self.store)
        timeout = timedelta(seconds=self.timeout_s)
        if name == "gloo":
            return dist.ProcessGroupGloo(store, ranks.index(self.rank), len(ranks), timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, ranks.index(self.rank), len(ranks), options)


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device now goes into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
