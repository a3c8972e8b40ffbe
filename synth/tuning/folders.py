"""Writing a bundle's folder, and telling its files from other people's."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from synth.errors import InputError
from synth.table import Request, Row
from synth.targets.registry import runtime_for, runtimes

MARK = "Written by synth tune, which replaces it at each run."
"""Stands at the top of every file that is no plan. A plan's name ends in the checksum of its content."""

DRAFT_PREFIX = ".draft-"
_NAME_DIGITS = 12
_PLAN_NAME = re.compile(rf"[a-z]+-(in|out-of)-place-[0-9]+-[0-9a-f]{{{_NAME_DIGITS}}}\.[a-z]+")


@dataclass(frozen=True)
class Draft:
    """Files that wait beside their places. A runtime parses all of `plans/`, so no draft may lie there."""

    folder: Path
    aside: Path
    checksums: dict[str, str] = field(default_factory=dict)  # by path within the folder

    def add(self, name: str, content: bytes) -> None:
        with (self.aside / Path(name).name).open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        self.checksums[name] = hashlib.sha256(content).hexdigest()

    def add_plan(self, request: Request, row: Row, content: bytes) -> str:
        """Returns its path within the folder."""
        placement = "in-place" if request.in_place else "out-of-place"
        ending = hashlib.sha256(content).hexdigest()[:_NAME_DIGITS]
        stem = f"{request.collective}-{placement}-{row.min_bytes:011}-{ending}"
        name = (runtime_for(request.target).plan_file or "{}").format(stem)
        self.add(name, content)
        return name

    def publish(self, obsolete: Iterable[Path]) -> None:
        """Old plans go first: if this is cut short, ranges are missing, but none overlap."""
        for path in obsolete:
            if path.relative_to(self.folder).as_posix() not in self.checksums:
                path.unlink(missing_ok=True)
        for name in self.checksums:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.aside / Path(name).name).replace(self.folder / name)


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    aside, is_new = None, not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        aside = tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=folder)
        yield Draft(folder, Path(aside))
    except OSError as error:
        raise UnwritableError(
            f"Cannot write to {folder}: {str(error.strerror or error).lower()}. Choose a writable folder."
        ) from error
    finally:
        if aside:
            shutil.rmtree(aside, ignore_errors=True)
        with suppress(OSError):
            if is_new:
                folder.rmdir()  # only if nothing was published


class UnwritableError(InputError):
    """The folder is read-only, full or no folder."""


def plan_files(folder: Path) -> list[Path]:
    """All that a runtime would load, whoever put it there."""
    names = {runtime.plan_folder for runtime in runtimes() if runtime.plan_file}
    entries = (path for name in names for path in (folder / name).glob("*"))
    return sorted(path for path in entries if path.is_symlink() or not path.is_dir())


def checksum(path: Path) -> str | None:
    """None unless it is a plain, readable file."""
    try:
        if path.is_symlink() or not path.is_file():
            return None
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None


def is_named_like_own(path: Path) -> bool:
    return _PLAN_NAME.fullmatch(path.name) is not None


def is_own_plan(path: Path) -> bool:
    """Whether synth wrote these very bytes under this name."""
    return is_named_like_own(path) and (checksum(path) or "").startswith(path.stem[-_NAME_DIGITS:])


def is_marked(path: Path) -> bool:
    try:
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as stream:
            return MARK.encode() in stream.read(200)
    except OSError:
        return False
