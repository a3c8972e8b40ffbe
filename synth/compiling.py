"""C and C++ sources compiled on first use, and kept as shared libraries for any number of processes."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from synth.errors import InputError
from synth.files import locked, replacing

_COMPILERS = {".c": ("CC", "cc", "gcc", "clang"), ".cpp": ("CXX", "c++", "g++", "clang++")}
"""By the source's suffix: the variable that names a compiler, and those to look for without it."""

_DIGITS = 16


class CompilerError(InputError):
    """There is no compiler, or it failed."""


def shared_library(name: str, source: str, folder: Path, flags: Sequence[str] = ()) -> Path:
    """The library built from `source`, whose file would be called `name`. It is kept in `folder`.

    The compiler is no part of the key, so a node without one uses what a like node has put in a shared
    folder.
    """
    key = repr([name, source, list(flags), sys.platform, platform.machine(), platform.libc_ver()])
    return built(f"lib{Path(name).stem}", key, ".so", folder, lambda: _compile(name, source, flags))


def built(name: str, key: str, suffix: str, folder: Path, build: Callable[[], bytes]) -> Path:
    """One process builds it for all. Its name ends in its checksum, and a damaged one is built again."""
    stem = f"{name}-{_checksum(key.encode())}"
    if found := _intact(folder, stem, suffix):
        return found
    with locked(folder / f"{stem}.lock"):
        if found := _intact(folder, stem, suffix):
            return found
        content = build()
        path = folder / f"{stem}-{_checksum(content)}{suffix}"
        with replacing(path) as stream:
            stream.write(content)
    return path


def _intact(folder: Path, stem: str, suffix: str) -> Path | None:
    readable = (path for path in sorted(folder.glob(f"{stem}-*{suffix}")) if os.access(path, os.R_OK))
    return next((path for path in readable if path.stem.endswith(_checksum(path.read_bytes()))), None)


def _compile(name: str, source: str, flags: Sequence[str]) -> bytes:
    """Under relative names, so that the bytes do not depend on the temporary folder."""
    command = [*compiler_for(name), "-shared", "-fPIC", "-O2", name, *flags, "-o", "library.so"]
    try:
        with tempfile.TemporaryDirectory(prefix="synth-") as scratch:
            Path(scratch, name).write_text(source)
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
            if done.returncode == 0:
                return Path(scratch, "library.so").read_bytes()
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
    except OSError as error:
        reason = str(error)
    variable = _COMPILERS[Path(name).suffix][0]
    raise CompilerError(
        f"{command[0]} could not compile {name} ({reason}). Set {variable} to one that works."
    )


def compiler_for(name: str) -> list[str]:
    variable, *usual = _COMPILERS[Path(name).suffix]
    try:
        named = shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CompilerError(f"Cannot read {variable}: {error}. Set it to a compiler.") from error
    for program, *arguments in [named] if named else [[each] for each in usual]:
        if path := shutil.which(program):
            return [str(Path(path).absolute()), *arguments]
    missing = f"{variable} names {named[0]!r}, which is not here" if named else "there is none here"
    raise CompilerError(
        f"A compiler is needed for {name}, and {missing}. Install {usual[1]} or set {variable}; or run this "
        "once on a like node that has one, with SYNTH_CACHE_DIR on a file system that both share."
    )


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]
