"""Writing a bundle's folder, and telling its files from other people's."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from synth.errors import InputError
from synth.targets.registry import runtime_for, runtimes
from synth.tuning import switching

MARK = "Written by synth tune, which replaces it at each run."
"""Begins every text file that is no plan, and ends a library. A plan's name ends in its checksum."""

DRAFT_PREFIX = ".draft-"
_NAME_DIGITS = 12
_PLAN_NAME = re.compile(rf"[a-z]+-(?:(?:in|out-of)-place-[0-9]+|own)-[0-9a-f]{{{_NAME_DIGITS}}}\.[a-z]+")
_DRAFTED_BEFORE = ("table.json", "env.sh", "check.sh", "nccl_tuner.conf", "cluster.toml")
"""What the drafts of the first release held besides plans."""


@dataclass(frozen=True)
class Draft:
    """Files that wait beside their places. A runtime parses all of `plans/`, so no draft may lie there."""

    folder: Path
    aside: Path
    is_shared: bool
    checksums: dict[str, str] = field(default_factory=dict)  # by path within the folder

    def add(self, name: str, content: bytes) -> None:
        path = self.aside / switching.NEW / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        self.checksums[name] = hashlib.sha256(content).hexdigest()

    def add_folder(self, name: Path) -> None:
        (self.aside / switching.NEW / name).mkdir(parents=True, exist_ok=True)

    def add_plan(self, target: str, label: str, content: bytes) -> str:
        """Returns its path within the folder."""
        ending = hashlib.sha256(content).hexdigest()[:_NAME_DIGITS]
        name = (runtime_for(target).plan_file or "{}").format(f"{label}-{ending}")
        self.add(name, content)
        return name

    def publish(self, obsolete: Iterable[Path]) -> None:
        """Put the draft in place and remove `obsolete`, as one step. All else in the folder stays."""
        new, gone = self.aside / switching.NEW, {path.relative_to(self.folder) for path in obsolete}
        names = {path.parts[0] for path in gone} | {path.name for path in new.iterdir()}
        if not self.is_shared:
            for name in names:
                self._keep_others(name, gone | set(map(Path, self.checksums)))
            if switching.switch(self.folder, self.aside, names):
                return
        for path in gone - set(map(Path, self.checksums)):  # first, so that no ranges ever overlap
            (self.folder / path).unlink(missing_ok=True)
        for path in filter(Path.is_dir, new.iterdir()):
            (self.folder / path.name).mkdir(exist_ok=True)
        for name in self.checksums:
            (new / name).replace(self.folder / name)

    def _keep_others(self, name: str, ours: Container[Path]) -> None:
        """A folder of plans is switched whole, so the new one gets all that is not ours in the old."""
        if (self.folder / name).is_symlink():
            raise InputError(f"{self.folder / name} is a link, which would be replaced. Move it.")
        if (self.folder / name).is_dir():
            shutil.copytree(
                self.folder / name,
                self.aside / switching.NEW / name,
                symlinks=True,
                ignore=lambda at, names: [n for n in names if Path(at, n).relative_to(self.folder) in ours],
                copy_function=switching.link_or_copy,
                dirs_exist_ok=True,
            )


@contextmanager
def drafting(folder: Path, *, is_shared: bool = False) -> Iterator[Draft]:
    """Wait for any other writer of the folder, clear away what killed ones have left, and begin a draft.

    In a shared folder all writers have the same bytes and may work at once, so it is filled file by file.
    """
    is_new = not os.path.lexists(folder)
    try:
        with ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            if not is_shared:
                stack.enter_context(_turn(folder))
                clear_drafts(folder)
            aside = folder / f"{DRAFT_PREFIX}{os.urandom(4).hex()}"
            aside.mkdir()
            stack.callback(_discard, folder, aside)
            yield Draft(folder, aside, is_shared)
    except OSError as error:
        raise UnwritableError(
            f"Cannot write to {folder}: {str(error.strerror or error).lower()}. Choose a writable folder."
        ) from error
    finally:
        with suppress(OSError):
            if is_new:
                folder.rmdir()  # only if nothing was published


def clear_drafts(folder: Path) -> None:
    """Only while nobody else writes. A folder with a like name and other contents is someone else's."""
    for aside in sorted(folder.glob(f"{DRAFT_PREFIX}*")):
        if aside.is_dir() and not aside.is_symlink():
            others = (path for path in aside.iterdir() if not is_named_like_own(path))
            if all(path.name in (*switching.PARTS, *_DRAFTED_BEFORE) for path in others):
                _discard(folder, aside)


def _discard(folder: Path, aside: Path) -> None:
    if (aside / switching.CURRENT).exists():
        switching.settle(folder, aside)
        (aside / switching.CURRENT).unlink()
    shutil.rmtree(aside, ignore_errors=True)


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """The folder itself is locked, so that no lock file is left in it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked worker may still have it open
        os.close(descriptor)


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
            head = stream.read(200)
            return MARK.encode() in (stream.read()[-200:] if path.suffix == ".so" else head)
    except OSError:
        return False
