"""Starts a built kernel on given memory. It knows addresses, and no tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from synth.errors import SynthError

THREADS = 512
_LATE = 1


def arguments_for(
    arenas: Sequence[int],
    rank: int,
    share_bytes: int,
    window_bytes: int,
    timeout_s: float,
    multicast: int = 0,
    file: int = -1,
) -> Any:
    """The header's `Arguments`, whose `input` and `output` are yet to be set."""
    timeout_ns = int(min(timeout_s * 1e9, 2**62))
    return _arguments_type(len(arenas))(
        0, 0, share_bytes, window_bytes, timeout_ns, multicast, rank, file, tuple(arenas)
    )


@cache
def _arguments_type(ranks: int) -> Any:
    class Arguments(ctypes.Structure):
        _fields_ = (
            *((name, ctypes.c_uint64) for name in ("input", "output", "share_bytes", "window_bytes")),
            *((name, ctypes.c_uint64) for name in ("timeout_ns", "multicast")),
            *((name, ctypes.c_int) for name in ("rank", "file")),
            ("arenas", ctypes.c_uint64 * ranks),
        )

    return Arguments


@cache
def host_function(library: Path) -> Any:
    """Takes the address of the arguments, a lane and the number of lanes. It runs without the GIL."""
    function = ctypes.CDLL(str(library)).collective
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), ctypes.c_uint64
    return function


def failure_of(code: int, members: Sequence[int]) -> SynthError:
    """For what the host function returns, unless that is 0."""
    cause, rank = divmod(code, 1 << 32)
    what = "gave up waiting for a peer within the group's timeout" if cause == _LATE else "has died"
    return SynthError(f"A collective broke off, since rank {members[rank]} {what}. Start the job again.")


class DeviceFunction:
    """Loaded into the context that is current, for good."""

    def __init__(self, binary: Path) -> None:
        from cuda.bindings import driver

        self._driver = driver
        module = _checked(*driver.cuModuleLoadData(binary.read_bytes()))
        self._function = _checked(*driver.cuModuleGetFunction(module, b"collective"))

    def __call__(self, arguments: Any, lanes: int, stream: int) -> None:
        """The arguments are copied at once, into the launch or into the graph that is being captured."""
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
        shape = lanes, 1, 1, THREADS, 1, 1
        _checked(
            *self._driver.cuLaunchKernel(
                self._function, *shape, 0, self._driver.CUstream(stream), ctypes.addressof(pointers), 0
            )
        )


def _checked(status: Any, value: Any = None) -> Any:
    if status:
        raise SynthError(f"CUDA reports {status.name}. See the driver's log, or use --target torch.")
    return value
