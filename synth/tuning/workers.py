"""Spreading work over cores. Results do not depend on how it is spread."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, TypeVar

from synth.errors import InputError, SynthError
from synth.version import __version__

if TYPE_CHECKING:
    from synth.planner.search import Progress

MAX_PROCESSES = 8  # each may hold a plan for 1,024 GPUs
_CONNECT_S = 20  # to reach a scheduler, and again for its first worker

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Workers:
    """The caller's executor; without one, a process per core for as long as there is work."""

    executor: Executor | None = None
    progress: Progress | None = None
    most_processes: int | None = None  # of its own

    def map(self, what: str, work: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> Iterator[_Result]:
        own = None if self.executor else _own_pool(min(len(tasks), self.most_processes or len(tasks)))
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


@contextmanager
def connected(scheduler: str | None) -> Iterator[Executor | None]:
    """The workers of the Dask scheduler at this address. Dask gives a dead worker's tasks to the others."""
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise InputError("--scheduler needs Dask. Install collective-synth[dask].") from error
    try:
        client = Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {scheduler!r}. Start one, and give its tcp://HOST:PORT."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_S)
            versions = set(client.run(metadata.version, "collective-synth").values())
        except (TimeoutError, ImportError):
            versions = set()
        if versions != {__version__}:
            raise InputError(
                f"{scheduler} needs workers that all have synth {__version__}. Start some there."
            )
        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise SynthError("Several Dask workers died on one task. Give each more memory.") from error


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
