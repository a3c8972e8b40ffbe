"""Memory that the ranks of one peer-to-peer domain share: zeroed, and equally large on each."""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from synth.errors import SynthError
from synth.torch.peers import Peers

_on_gpus: list[Arenas] = []
"""They are never freed, since a graph may use them."""


@dataclass(frozen=True, eq=False)
class Arenas:
    addresses: tuple[int, ...]  # of each rank's, in this process
    multicast: int = 0
    file: int = -1  # on the host: each rank holds a lock on the byte of its number for as long as it lives
    owners: tuple[object, ...] = ()


def share(peers: Peers, domain: range, size_bytes: int) -> Arenas:
    """All of the group's ranks call this, each with its own domain. It raises on all of them or on none."""
    return (_on_device if peers.device.type == "cuda" else _on_host)(peers, domain, size_bytes)


def _on_host(peers: Peers, domain: range, size_bytes: int) -> Arenas:
    """One file without a name. Only its owner's processes can open it, and it ends with the last of them."""
    stride, name = size_bytes + -size_bytes % mmap.PAGESIZE, f"synth-{secrets.token_hex(8)}"
    files = []

    def offer() -> tuple[str, str] | None:
        if peers.rank != domain[0]:
            return None
        files.append(file := os.fdopen(os.memfd_create(name), "r+b"))
        os.fchmod(file.fileno(), 0o600)
        os.posix_fallocate(file.fileno(), 0, len(domain) * stride)
        return f"/proc/{os.getpid()}/fd/{file.fileno()}", name

    path, name = peers.conference.ask(offer, list)[domain[0]]
    with peers.conference.agreeing():
        if not (Path(path).is_symlink() and name in str(Path(path).readlink())):
            raise SynthError(
                f"It cannot reach the memory of rank {peers.members[domain[0]]}. Run the ranks of a node "
                "on one machine, as one user and in one container."
            )
        file = files[0] if files else Path(path).open("r+b")  # noqa: SIM115
        memory = mmap.mmap(file.fileno(), len(domain) * stride)
        file.seek(domain.index(peers.rank))
        os.lockf(file.fileno(), os.F_TLOCK, 1)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return Arenas(tuple(range(start, start + len(memory), stride)), 0, file.fileno(), (file, memory))


def _on_device(peers: Peers, domain: range, size_bytes: int) -> Arenas:
    """torch's symmetric memory. It finds the ranks by the name of a process group, so they get one."""
    with peers.conference.agreeing():
        from torch.distributed import _symmetric_memory as symmetric

        memory = symmetric.empty(size_bytes, dtype=torch.uint8, device=peers.device).zero_()
        torch.cuda.current_stream(peers.device).synchronize()
    name = f"synth-{peers.conference.ask(lambda: None, lambda _: secrets.token_hex(8))}-{domain[0]}"
    with peers.conference.agreeing():
        group = peers.group_of(domain, name)
        handle: Any = symmetric.rendezvous(memory, group)
        _on_gpus.append(Arenas(tuple(handle.buffer_ptrs), handle.multicast_ptr, -1, (memory, group, handle)))
        if handle.buffer_ptrs[handle.rank] != memory.data_ptr():
            raise SynthError("torch's symmetric memory is not where it should be. Use torch 2.13.")
    return _on_gpus[-1]
