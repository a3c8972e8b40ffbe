"""Whether the NCCL that a job will load can use XML plans."""

from __future__ import annotations

from collections.abc import Mapping

from synth.targets.libraries import contains, installed_library
from synth.targets.msccl.limits import LIMITS

_SCHEDULER = "libmsccl-scheduler.so"
_REMEDY = 'Use a runtime that loads XML, or the target "nccl" or "torch".'


def loads_xml(target: str, environ: Mapping[str, str]) -> bool | None:
    """None if no library is found."""
    library = installed_library(_stem(target), environ)
    word = b"MSCCL_XML_FILES" if LIMITS[target].legacy else b"MSCCL_ALGO_DIR"
    return None if library is None else contains(library, word)


def _stem(target: str) -> str:
    return "librccl.so" if target == "rccl" else "libnccl.so"


def library_warnings(target: str, environ: Mapping[str, str]) -> list[str]:
    """Only warnings: what one process finds on its machine must not change its plans."""
    stem = _stem(target)
    library = installed_library(stem, environ)
    if library is None:
        others = "RCCL from 2.28.3" if target == "rccl" else "a stock NCCL"
        return [f"No {stem} was found here, and {others} cannot use XML plans. {_REMEDY}"]
    if not loads_xml(target, environ):
        return [f"{library} cannot use XML plans for {target}, and will ignore them. {_REMEDY}"]
    if not LIMITS[target].legacy and (
        environ.get("MSCCL_SCHEDULER") or library.with_name(_SCHEDULER).exists()
    ):
        return ["An external MSCCL scheduler selects plans by other rules than the tuned ones. Remove it."]
    return []
