"""Spreading work over cores. Results do not depend on how it is spread."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from synth.errors import SynthError

if TYPE_CHECKING:
    from synth.planner.search import Progress

MAX_PROCESSES = 8  # each may hold a plan for 1,024 GPUs

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Workers:
    """The caller's executor; without one, a process per core for as long as there is work."""

    executor: Executor | None = None
    progress: Progress | None = None

    def map(self, what: str, work: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> Iterator[_Result]:
        own = None if self.executor else _own_pool(len(tasks))
        executor = self.executor or own
        try:
            self._report(what, None)
            for done, result in enumerate(executor.map(work, tasks) if executor else map(work, tasks), 1):
                self._report(what, done / len(tasks))
                yield result
        except BrokenExecutor as error:
            raise SynthError(
                "A worker process died, perhaps for lack of memory. Free some, or run on fewer cores."
            ) from error
        finally:
            if own:
                own.shutdown(cancel_futures=True)

    def _report(self, what: str, share: float | None) -> None:
        if self.progress:
            self.progress(what, share)


def _own_pool(tasks: int) -> Executor | None:
    """Workers are forked, because spawned ones would run the caller's script again."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return None
    processes = min(tasks, len(os.sched_getaffinity(0)), MAX_PROCESSES)
    if processes < 2:
        return None
    try:
        return ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _follow_parent)
    except (OSError, NotImplementedError):  # some containers have no shared memory for its queues
        return None


def _follow_parent() -> None:
    """End when the parent does: an orphan would hold the cache's lock for ever."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C then leaves no traceback

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
