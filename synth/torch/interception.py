"""Stands before torch's kernels for the `c10d` operators, and hands them every call that no plan serves.

It runs in the middle of `import torch`, so it imports little until a first call comes.
"""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from synth.targets.serving import INTERCEPT, is_disabled, is_first_rank
from synth.torch import record
from synth.torch.call import Call
from synth.torch.operators import OPERATORS, Key
from synth.torch.session import Group, forget_decisions, group_of, groups

Kernel = Callable[..., Any]

_DEVICES = ("CPU", "CUDA")

_library: torch.library.Library | None = None
_ways: dict[int, tuple[Any, str | None]] = {}
_patched: list[tuple[type, str, Any]] = []


def install(quietly: bool = False) -> str | None:
    """Follow `SYNTH_INTERCEPT`, set or not. Returns why it cannot, which rank 0 also prints."""
    _uninstall()
    if not os.environ.get(INTERCEPT) or is_disabled():
        return None
    try:
        _override()
    except Exception as error:  # nearly all that it needs is private to torch
        _uninstall()
        del os.environ[INTERCEPT]  # so that this process's children say no more
        cause = f"torch {torch.__version__} lacks what interception needs ({error}). Use torch 2.13."
        if is_first_rank() and not quietly:
            print(f"synth: not in effect, since {cause}", file=sys.stderr, flush=True)
        return cause
    return None


def is_installed() -> bool:
    return _library is not None


def _uninstall() -> None:
    global _library
    if _library is not None:
        _library._destroy()  # type: ignore[no-untyped-call]
        _library = None
        atexit.unregister(_report_no_calls)
    while _patched:
        setattr(*_patched.pop())
    forget_decisions()


def _override() -> None:
    global _library
    for needed in ("_create_work_from_future", "Work.boxed", "Work.unbox", "ProcessGroup.unbox"):
        owner: Any = torch._C._distributed_c10d
        for name in needed.split("."):
            owner = getattr(owner, name)
    _library = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for parse, key in OPERATORS.items():
        _precede(parse.__name__, partial(_kernel, parse, key))
    _precede("barrier", _barrier)
    for name, is_open in (("_start_coalescing", True), ("_end_coalescing", False)):
        _patch(dist.ProcessGroup, name, partial(_noting_batches, is_open))
    _patch(dist.Work, "wait", _waiting_for_any_work)
    atexit.register(_report_no_calls)


def _precede(name: str, make: Callable[[Kernel], Kernel]) -> None:
    """Ours stands just above torch's own kernels, and goes on to them by redispatching.

    To replace them and call them as `get_kernel` gives them would hold the GIL meanwhile. gloo's threads
    take it to free tensors, under a lock that those kernels wait for.
    """
    assert _library is not None
    torch.library.get_kernel(f"c10d::{name}", "CPU")  # there is one to go on to
    kernel = make(getattr(torch.ops.c10d, name).default._handle.redispatch_boxed)
    frames: Any = torch._C._dynamo.eval_frame  # torch.compile must not trace it after a graph break
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    _library.impl(name, kernel, "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]


def _way_on(keys: Any) -> tuple[Any, str | None]:
    """The keys that lead to torch's own kernel, and its device if the tensors are dense ones that we know."""
    below = keys.remove(torch._C.DispatchKey.BackendSelect)
    device = below.highestPriorityTypeId().name
    way = _ways[keys.raw_repr()] = below, device if device in _DEVICES else None
    return way


def _kernel(parse: Callable[..., Call], key_of: Key, stock: Kernel) -> Kernel:
    schema = getattr(torch.ops.c10d, parse.__name__).default._schema
    names = [argument.name for argument in schema.arguments]
    if names != list(inspect.signature(parse).parameters):
        raise TypeError(f"{schema.name} has other arguments")
    group_at = names.index("process_group")
    unbox = dist.ProcessGroup.unbox
    has_tensors = len(schema.returns) == 2

    def kernel(keys: Any, *arguments: Any) -> Any:
        below, device = _ways.get(keys.raw_repr()) or _way_on(keys)
        if device is None:
            return stock(below, *arguments)
        process_group = unbox(arguments[group_at])
        group = groups.get(id(process_group)) or group_of(process_group)
        key = (parse, device, key_of(arguments))
        if (declined := group.declined.get(key)) and declined.left and (prepared := declined.prepared):
            declined.left -= 1
            prepared.tally.count += 1
            group.last_run = prepared.run
        else:
            call, repeat = parse(*arguments), group.repeats.get(key)
            if repeat is None or (work := repeat(call)) is None:
                work = _dispatch()(process_group, group, call, key)
            if work is not None:
                return (arguments[0], work) if has_tensors else work
        if not group.has_served:
            return stock(below, *arguments)
        call = parse(*arguments)
        if not (session := group.sessions.get((call.inputs or call.outputs)[0].device)):
            return stock(below, *arguments)
        with session.worker.before_stock(call.async_op):
            result = stock(below, *arguments)
        if call.async_op and not group.is_coalescing:
            session.worker.after_stock(lambda: dist.Work.unbox(result[1] if has_tensors else result))
        return result

    return kernel


@cache
def _dispatch() -> Callable[..., Any]:
    from synth.torch.dispatch import dispatch

    return dispatch


def _barrier(stock: Kernel) -> Kernel:
    def kernel(keys: Any, *arguments: Any) -> Any:
        for session in group_of(dist.ProcessGroup.unbox(arguments[1])).sessions.values():
            session.worker.join()
        return stock(_way_on(keys)[0], *arguments)

    return kernel


def _patch(owner: type, name: str, make: Callable[[Any], Any]) -> None:
    _patched.append((owner, name, vars(owner)[name]))
    setattr(owner, name, make(getattr(owner, name)))


def _noting_batches(is_open: bool, original: Callable[..., Any]) -> Callable[..., Any]:
    """While the program holds a batch open, it waits for that batch and not for the work of each call."""

    def method(process_group: dist.ProcessGroup, *arguments: Any, **options: Any) -> Any:
        group: Group = group_of(process_group)
        for session in group.sessions.values() if is_open else ():
            session.worker.join()
        group.is_coalescing = False
        result = original(process_group, *arguments, **options)
        group.is_coalescing = is_open
        return result

    return method


def _waiting_for_any_work(original: Callable[..., bool]) -> Callable[..., bool]:
    """An operator can return our work only as a future's, and that refuses a timeout."""

    def wait(work: dist.Work, timeout: timedelta | None = None) -> bool:
        if not timeout:
            return original(work)
        try:
            return original(work, timeout)
        except RuntimeError as error:
            if "FutureWrappingWork" not in str(error):
                raise
        deadline = time.monotonic() + timeout.total_seconds()
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise dist.DistBackendError(f"A collective did not end within {timeout}.")
            time.sleep(1e-3)
        return original(work)

    return wait


def _report_no_calls() -> None:
    if dist.is_initialized():
        record.report_once()
