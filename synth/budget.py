"""How much a search may do. Work is counted, not timed, so that the same inputs give the same plan.

There is one currency. Each part of the search states its work from the size of its problem, in units of about
a millisecond of one core.
"""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from synth.errors import InputError


class Budget:
    """The work done so far, and the only clock in a search: a time limit, or Ctrl-C."""

    def __init__(self, limit_s: float | None = None) -> None:
        if limit_s is not None and not 0 < limit_s < math.inf:
            raise InputError(f"The time limit {limit_s} is not a positive number. Give seconds, such as 10.")
        self._deadline = math.inf if limit_s is None else time.monotonic() + limit_s
        self.spent = 0.0
        self.stopped = False
        """Whether the clock made any work be skipped, so that another run may give another plan."""

    def spend(self, work: float) -> None:
        self.spent += work

    def lasts(self, until: float = math.inf) -> bool:
        """Whether to do the next piece of optional work, in a part that ends when `until` is spent."""
        if self.spent >= until:
            return False
        self.stopped = self.stopped or time.monotonic() >= self._deadline
        return not self.stopped

    @contextmanager
    def on_interrupt(self) -> Iterator[None]:
        """Let a first Ctrl-C end the search, and a second one the program, unless it has its own handler."""
        ours = threading.current_thread() is threading.main_thread()
        if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return

        def interrupt(_number: int, _frame: object) -> None:
            self._deadline = -math.inf
            signal.signal(signal.SIGINT, signal.default_int_handler)

        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
