"""Replacing several entries of a folder as one, so that a kill leaves all the old ones or all the new.

The folder itself stays, as other people's files may be in it. For a moment each entry is a link through
`DRAFT/current`, which one rename turns from `DRAFT/old` to `DRAFT/new`. Then the links give way to what
they lead to. After a kill they still lead to a whole bundle, and `settle` finishes the work.

On NFS, `plans/` is missing for an instant during the switch. A file system without symbolic links gets the
files one by one.
"""

from __future__ import annotations

import ctypes
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

OLD, NEW, CURRENT, LINK = PARTS = ("old", "new", "current", "link")

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def switch(folder: Path, draft: Path, names: Iterable[str]) -> bool:
    """Give each name what `draft/new` has under it, or nothing. False if the file system has no links."""
    (draft / OLD).mkdir()
    try:
        (draft / CURRENT).symlink_to(OLD)
    except OSError:
        return False
    for name in sorted(names):
        _divert(folder / name, draft)
    (draft / LINK).symlink_to(NEW)
    (draft / LINK).replace(draft / CURRENT)
    settle(folder, draft)
    return True


def settle(folder: Path, draft: Path) -> None:
    """Put what is current in the place of each link into `draft`, which may then be deleted."""
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink() and entry.readlink() == _way(entry, draft):
            real = draft / CURRENT / entry.name
            if real.is_file():
                real.replace(entry)
            elif not (real.is_dir() and _exchange(real, entry)):
                entry.unlink()
                if real.is_dir():
                    real.rename(entry)
    for real in sorted((draft / CURRENT).glob("*")):  # if a kill fell between two such steps
        if real.is_dir() and not os.path.lexists(folder / real.name):
            real.rename(folder / real.name)


def link_or_copy(source: Path | str, copy: Path | str) -> None:
    try:
        os.link(source, copy, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, copy, follow_symlinks=False)


def _divert(entry: Path, draft: Path) -> None:
    kept = draft / OLD / entry.name
    (draft / LINK).symlink_to(_way(entry, draft))
    if entry.is_dir():
        kept.symlink_to(_way(entry, draft))
        if _exchange(entry, kept):
            (draft / LINK).unlink()
            return
        kept.unlink()
        entry.rename(kept)
    elif entry.exists():
        link_or_copy(entry, kept)
    (draft / LINK).replace(entry)


def _way(entry: Path, draft: Path) -> Path:
    return Path(draft.name, CURRENT, entry.name)


def _exchange(first: Path, second: Path) -> bool:
    """Only this puts a link in a folder's place at once. Without it, as on NFS, the name is briefly free."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(
        renameat2 and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    )
