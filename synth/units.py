"""Sizes, rates, times and data types as people type and read them."""

from __future__ import annotations

import math
import numbers
import re
from fractions import Fraction

from synth.errors import InputError, unknown_name

MAX_SIZE_BYTES = 1 << 40

ELEMENT_BYTES = {
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "float8_e4m3": 1, "float8_e5m2": 1,
    "int8": 1, "uint8": 1, "int32": 4, "uint32": 4, "int64": 8, "uint64": 8,
}  # fmt: skip
_DTYPE_ALIASES = {
    "half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32",
    "double": "float64", "fp64": "float64", "fp8": "float8_e4m3", "float8": "float8_e4m3",
    "float8_e4m3fn": "float8_e4m3", "int": "int32", "long": "int64",
}  # fmt: skip

_NUMBER = r"([-+]?(?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:[eE][-+]?\d{1,2})?)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)
_RATE = re.compile(rf"{_NUMBER}\s*([kKmMgGtT]?)(B|b|bit)(?:/s|ps)", re.ASCII)
_TIME = re.compile(rf"{_NUMBER}\s*(ns|us|\u00b5s|\u03bcs|ms|s)")


def parse_size(size: int | str, *, allow_zero: bool = False) -> int:
    """Bytes in `64K`, `16MB`, `1 GiB` or `1.5g`. Prefixes are binary, as in nccl-tests."""
    if isinstance(size, numbers.Integral) and not isinstance(size, bool):
        size_bytes = int(size)
    elif match := _SIZE.fullmatch(" ".join(str(size).split())):
        size_bytes = int(Fraction(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    else:
        raise InputError(f"Cannot read the size {size!r}. Write bytes, or a size such as 64K, 16MB or 1.5g.")
    if size_bytes < (0 if allow_zero else 1):
        raise InputError(f"The size {size!r} is not positive. Give at least one byte, such as 1MB.")
    if size_bytes > MAX_SIZE_BYTES:
        raise InputError(f"The size {size!r} is past the limit of 1 TiB. Give a smaller one.")
    return size_bytes


def parse_rate(rate: str) -> float:
    """GB/s in `50 GB/s` or `400 Gb/s`. Prefixes are decimal; `B` is bytes and `b` is bits."""
    match = _RATE.fullmatch(" ".join(str(rate).split()))
    if not match:
        raise InputError(f'Cannot read the rate {rate!r}. Write it with its unit: "50 GB/s" or "400 Gb/s".')
    prefix = 1000 ** " kmgt".index((match[2] or " ").lower())
    rate_gbs = float(Fraction(match[1]) * prefix / (10**9 if match[3] == "B" else 8 * 10**9))
    if rate_gbs <= 0:
        raise InputError(f"The rate {rate!r} is not positive. Give the link's real rate, or remove the link.")
    if not 1e-6 <= rate_gbs <= 1e9:
        raise InputError(f"The rate {rate!r} is outside 1 kB/s to 1,000,000 TB/s. Check its unit.")
    return rate_gbs


def parse_time(time: str) -> float:
    """Microseconds in `700 ns`, `1 us` or `30 ms`."""
    match = _TIME.fullmatch(" ".join(str(time).split()))
    time_us = float(match[1]) * {"ns": 1e-3, "ms": 1e3, "s": 1e6}.get(match[2], 1) if match else math.nan
    if not 0 <= time_us <= 1e9:
        raise InputError(f'Cannot read the time {time!r}. Write 0 to 1000 s with its unit, such as "1 us".')
    return time_us


def parse_dtype(dtype: object) -> str:
    """The key of `ELEMENT_BYTES` for a name such as `bf16`, or for a torch or numpy type."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in ELEMENT_BYTES:
        raise unknown_name("data type", name, ELEMENT_BYTES)
    return name


def format_size(size_bytes: float) -> str:
    """`1 MiB`, `63.75 KiB` or `12 B`."""
    power = min(4, max(0, int(size_bytes).bit_length() - 1) // 10)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_time(time_us: float) -> str:
    """`41.3 us`, `5.20 ms` or `1.25 s`."""
    if time_us < 1e3:
        return f"{time_us:.1f} us"
    return f"{time_us / 1e3:.2f} ms" if time_us < 1e6 else f"{time_us / 1e6:.2f} s"


def counted(number: int, noun: str) -> str:
    """`1 GPU`, `1,024 GPUs` or `2 switches`."""
    return f"{number:,} {noun if number == 1 else noun + ('es' if noun.endswith(('ch', 's')) else 's')}"


def format_interval(low_us: float, high_us: float) -> str:
    return f"{format_time(low_us)} to {format_time(high_us)}"
