"""Our tuner plugin, `tuner.c`, and the table that it reads."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from synth.compiling import shared_library
from synth.table import TunerRow

SOURCE = Path(__file__).with_name("tuner.c")


def compiled(folder: Path) -> Path:
    """The plugin for this machine, built into `folder` unless it is there."""
    return shared_library(SOURCE.name, SOURCE.read_text(), folder, ["-std=gnu99"])


def table_text(rows: Iterable[TunerRow]) -> str:
    """Every row leaves the number of channels to NCCL."""
    lines = [
        "# format 2",
        "# For synth's plugin. NCCL's example plugin would run every call that has no row on one channel.",
        "# collective, min bytes, max bytes, algorithm, protocol, channels, nodes, ranks",
        *(
            f"{kind},{low},{high},{algorithm},{protocol.lower()},0,{nodes},{ranks}"
            for kind, low, high, algorithm, protocol, nodes, ranks in rows
        ),
        "# end",
    ]
    return "\n".join(lines) + "\n"
