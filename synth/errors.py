"""The errors that users can cause. Each message names the cause and the remedy."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class SynthError(Exception):
    """Base of every error that synth raises on purpose."""

    exit_status = 2


class InputError(SynthError):
    """An argument or a file is wrong."""


class TopologyError(InputError):
    """The cluster is malformed, or cannot carry what is asked of it."""


class InfeasibleError(SynthError):
    """The request is well formed, but no plan satisfies it."""

    exit_status = 1


class LimitError(InfeasibleError):
    """A plan would exceed a limit of its runtime. The message has the limit's name and number."""


class VerificationError(SynthError):
    """A plan would hang or give a wrong result."""

    exit_status = 1


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest right one."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" Choose from: {', '.join(names)}." if len(names) <= 24 else ""
    return InputError(f"Unknown {what} {name[:80]!r}.{guess}{choices}")
