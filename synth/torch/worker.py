"""Runs a group's plans one after another, beside the caller: on a thread, or on a CUDA stream."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from synth.torch.peers import is_capturing
from synth.torch.reduction import Reduction

Job = Callable[[], object]
"""On a thread it must start none of torch's collectives: their order would be chance."""


class Runner(Protocol):
    """One rank's part of a plan, for one signature."""

    scratch_bytes: int
    slices: int
    stages: int

    def views_of(self, scratch: Tensor) -> list[Tensor]: ...

    def __call__(
        self, output: Tensor, input: Tensor, reduction: Reduction | None, scratch: list[Tensor]
    ) -> None:
        """`scratch` is what `views_of` gave."""


class Pending(dist.Work):
    """What an asynchronous call returns. As with torch's own, waiting on CUDA blocks only the stream."""

    def __init__(self, outputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self._outputs, self._gpu = list(outputs), device if device.type == "cuda" else None
        self._future: torch.futures.Future[list[Tensor]] = torch.futures.Future(
            devices=[device] if self._gpu else None
        )
        self._posted: concurrent.futures.Future[torch.cuda.Event | None] = concurrent.futures.Future()

    def finish(self) -> Pending:
        """The outputs are ready once this thread's stream has come this far."""
        self._posted.set_result(torch.cuda.current_stream(self._gpu).record_event() if self._gpu else None)
        self._future.set_result(self._outputs)
        return self

    def settle(self, job: Job) -> None:
        """Run the job on this thread, and pass its outcome to those who wait."""
        try:
            job()
        except Exception as error:
            self._posted.set_exception(error)
            self._future.set_exception(error)  # type: ignore[arg-type]
        else:
            self.finish()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._posted.result(timeout.total_seconds() if timeout else None)
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        if not self._posted.done():
            return False
        event = None if self._posted.exception() else self._posted.result()
        return event is None or bool(event.query())  # type: ignore[no-untyped-call]

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """C++ sees a Python future's error only once a callback has raised it."""
        return self._future if self._gpu else self._future.then(torch.futures.Future.value)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs


class Worker:
    """For memory on the host. Jobs run in the order given, so they share one scratch buffer."""

    def __init__(self, device: torch.device, wire: torch.device) -> None:
        self.device, self.scratch = device, torch.empty(0, dtype=torch.uint8, device=wire)
        self._views: WeakKeyDictionary[Runner, list[Tensor]] = WeakKeyDictionary()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "synth.torch")
        self._last: concurrent.futures.Future[None] | None = None

    def scratch_for(self, runner: Runner) -> list[Tensor]:
        if (views := self._views.get(runner)) is None:
            if runner.scratch_bytes > self.scratch.numel():
                self._views.clear()
                self.scratch = self.scratch.new_empty(runner.scratch_bytes)
            views = self._views[runner] = runner.views_of(self.scratch)
        return views

    def release(self) -> None:
        """Give the scratch memory back, as after a trial that was lost."""
        self._views.clear()
        self.scratch = self.scratch.new_empty(0)

    def submit(
        self,
        job: Job,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        async_op: bool,
        threaded: bool = True,
    ) -> Pending | None:
        if async_op and threaded and self.device.type == "cpu":  # a thread would not see a GPU's stream
            pending = Pending(outputs, self.device)
            self._last = self._thread.submit(pending.settle, job)
            return pending
        self.join()
        job()
        return Pending(outputs, self.device).finish() if async_op else None

    def join(self) -> None:
        """What the caller does next follows all jobs so far."""
        if self._last is not None:
            self._last.result()
            self._last = None

    def before_stock(self, async_op: bool) -> AbstractContextManager[object]:
        """Within this, a call of torch's keeps its place among our jobs. gloo orders only blocking ones."""
        if not async_op:
            self.join()
        return nullcontext()

    def after_stock(self, work: Callable[[], dist.Work]) -> None:
        """Later jobs follow this asynchronous call, if the backend's own would."""


class StreamWorker(Worker):
    """For memory on a GPU. Only streams wait, never the host.

    During a graph capture, a job runs on the caller's stream, with scratch from the graph's own pool.
    So nothing waits on a stream outside the capture, and nothing that we free later is in a graph.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, device)
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._running: torch.cuda.Event | None = None
        self._stock: Any = None  # the future of torch's latest asynchronous call

    def scratch_for(self, runner: Runner) -> list[Tensor]:
        if is_capturing(self.device):
            return runner.views_of(self.scratch.new_empty(runner.scratch_bytes))
        if (views := self._views.get(runner)) is not None:
            return views
        with torch.cuda.stream(self._stream):
            return super().scratch_for(runner)

    def submit(
        self,
        job: Job,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        async_op: bool,
        threaded: bool = True,
    ) -> Pending | None:
        if is_capturing(self.device):
            job()
            return Pending(outputs, self.device).finish() if async_op else None
        with self._beside():
            if self._stock is not None:
                self._stock.wait()
                self._stock = None
            job()
            self._running = self._stream.record_event()
            if async_op:
                for tensor in (*outputs, *inputs):
                    tensor.record_stream(self._stream)
                return Pending(outputs, self.device).finish()
        torch.cuda.current_stream(self.device).wait_event(self._running)
        return None

    def join(self) -> None:
        if self._is_running():
            torch.cuda.current_stream(self.device).wait_event(self._running)  # type: ignore[arg-type]

    def before_stock(self, async_op: bool) -> AbstractContextManager[object]:
        """NCCL's stream waits for the one that calls it, which for an asynchronous call is then ours."""
        return self._beside() if async_op and self._is_running() else super().before_stock(async_op)

    def after_stock(self, work: Callable[[], dist.Work]) -> None:
        if not is_capturing(self.device):
            self._stock = work().get_future()

    def _is_running(self) -> bool:
        if self._running is None or is_capturing(self.device):
            return False
        if self._running.query():  # type: ignore[no-untyped-call]
            self._running = None
        return self._running is not None

    @contextmanager
    def _beside(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            yield
