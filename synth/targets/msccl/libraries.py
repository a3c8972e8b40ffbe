"""Whether the NCCL that a job will load can use XML plans. The library is read, never loaded."""

from __future__ import annotations

import mmap
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from synth.targets.msccl.limits import LIMITS

_SYSTEM_FOLDERS = (
    "/usr/local/lib",
    "/usr/local/cuda/lib64",
    "/opt/rocm/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
)
_WHEEL_FOLDERS = ("nvidia/nccl/lib", "torch/lib")
_SCHEDULER = "libmsccl-scheduler.so"
_REMEDY = 'Use a runtime that loads XML, or the target "nccl" or "torch".'


def library_warnings(target: str, environ: Mapping[str, str]) -> list[str]:
    """Only warnings: what one process finds on its machine must not change its plans."""
    stem = "librccl.so" if target == "rccl" else "libnccl.so"
    library = next((path for path in _candidates(stem, environ) if path.is_file()), None)
    if library is None:
        return [f"No {stem} was found here, and a stock NCCL cannot use XML plans. {_REMEDY}"]
    if not _contains(library, b"MSCCL_XML_FILES" if LIMITS[target].legacy else b"MSCCL_ALGO_DIR"):
        return [f"{library} cannot use XML plans for {target}, and will ignore them. {_REMEDY}"]
    if not LIMITS[target].legacy and (
        environ.get("MSCCL_SCHEDULER") or library.with_name(_SCHEDULER).exists()
    ):
        return ["An external MSCCL scheduler selects plans by other rules than the tuned ones. Remove it."]
    return []


def _candidates(stem: str, environ: Mapping[str, str]) -> Iterator[Path]:
    """In the order in which they win: preloaded, loaded already, on the library path, then installed."""
    named = re.split(r"[:\s]+", environ.get("LD_PRELOAD", ""))
    with suppress(OSError):
        named += re.findall(r" (/.*)", Path("/proc/self/maps").read_text(errors="replace"))
    yield from (Path(name) for name in named if Path(name).name.startswith(stem))
    folders = [Path(name) for name in environ.get("LD_LIBRARY_PATH", "").split(":") if name]
    folders += [Path(entry, wheel) for entry in sys.path for wheel in _WHEEL_FOLDERS]
    for folder in (*folders, Path(sys.prefix, "lib"), *map(Path, _SYSTEM_FOLDERS)):
        with suppress(OSError):
            yield from sorted(folder.glob(f"{stem}*"))


def _contains(library: Path, word: bytes) -> bool:
    try:
        with library.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(word) >= 0
    except (OSError, ValueError):
        return False
