"""How much a search may do. Work is counted, not timed, so that the same inputs give the same plan."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from synth.errors import InputError, unknown_name


@dataclass(frozen=True)
class Effort:
    name: str
    pricing_rounds: int  # of column generation
    choice_seconds: float  # of CP-SAT's deterministic time, for each choice
    reroutes: int  # tried in one rebalancing
    gap: float  # how far above the bound the busiest link may stay
    schedules: int  # lowered for each call
    lowerings: int  # tried for each schedule
    exploration: int  # units of work for those lowerings, though each schedule gets its first
    refinement: int  # and for the search around the best of them

    @staticmethod
    def named(name: str) -> Effort:
        if str(name).lower() not in EFFORTS:
            raise unknown_name("effort", str(name), EFFORTS)
        return EFFORTS[name.lower()]


EFFORTS = {
    "low": Effort("low", 40, 0.01, 500, 0.05, 2, 2, 36, 4),
    "normal": Effort("normal", 200, 0.05, 3000, 0.008, 5, 4, 60, 30),
    "high": Effort("high", 1000, 1.0, 30000, 0.002, 12, 12, 600, 250),
}


class Stop:
    """The only clock in a search: a time limit, or Ctrl-C."""

    def __init__(self, limit_s: float | None = None) -> None:
        if limit_s is not None and not 0 < limit_s < math.inf:
            raise InputError(f"The time limit {limit_s} is not a positive number. Give seconds, such as 10.")
        self._deadline = math.inf if limit_s is None else time.monotonic() + limit_s
        self.cut_short = False
        """Whether any work was skipped, so that the result depends on the clock."""

    def due(self) -> bool:
        """Whether to skip the next piece of optional work."""
        self.cut_short = self.cut_short or time.monotonic() >= self._deadline
        return self.cut_short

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
