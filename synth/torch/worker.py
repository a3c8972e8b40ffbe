"""Runs a group's schedules one after another, beside the caller: on a thread, or on a CUDA stream."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

Job = Callable[[Tensor], object]
"""Is given the scratch memory. On a thread it must start no collective: their order would be chance."""


class Pending(dist.Work):
    """What an asynchronous call returns. As with torch's own, waiting on CUDA blocks only the stream."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._output = output
        self._future: torch.futures.Future[list[Tensor]] = torch.futures.Future(
            devices=[output.device] if output.is_cuda else None
        )
        self._posted: concurrent.futures.Future[torch.cuda.Event | None] = concurrent.futures.Future()

    def settle(self, job: Callable[[], object]) -> None:
        """Run the job on this thread and stream, and pass its outcome to those who wait."""
        try:
            job()
        except Exception as error:
            self._posted.set_exception(error)
            self._future.set_exception(error)  # type: ignore[arg-type]
        else:
            stream = torch.cuda.current_stream(self._output.device) if self._output.is_cuda else None
            self._posted.set_result(None if stream is None else stream.record_event())
            self._future.set_result([self._output])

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
        return self._future

    def result(self) -> list[Tensor]:
        self.wait()
        return [self._output]


class Worker:
    """Jobs run in the order given, so they can share one scratch buffer, which only ever grows."""

    def __init__(self, device: torch.device) -> None:
        self.scratch = torch.empty(0, dtype=torch.uint8, device=device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "synth.torch")
        self._last: Pending | None = None

    def reserve(self, size_bytes: int) -> None:
        if size_bytes > self.scratch.numel():
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                self.scratch = self.scratch.new_empty(size_bytes)

    def submit(self, job: Job, output: Tensor, input: Tensor, threaded: bool) -> Pending:
        pending, scratch = Pending(output), self.scratch
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(output.device))
            output.record_stream(self._stream)
            input.record_stream(self._stream)
            with torch.cuda.stream(self._stream):
                pending.settle(lambda: job(scratch))
        elif threaded and not output.is_cuda:  # another thread would not see the caller's stream
            self._thread.submit(pending.settle, lambda: job(scratch))
            self._last = pending
        else:
            self.join()
            pending.settle(lambda: job(scratch))
        return pending

    def join(self) -> None:
        """What the caller does next follows all jobs so far. On CUDA, only its stream waits."""
        if self._stream is not None:
            torch.cuda.current_stream(self.scratch.device).wait_stream(self._stream)
        elif self._last is not None:
            self._last.wait()
            self._last = None
