import numpy as np
import pytest

from synth import InputError
from synth.kinds import Kind
from synth.units import format_size, format_time, parse_dtype, parse_rate, parse_size, parse_time


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64K", 65536),
        ("16MB", 16 << 20),
        ("1 GiB", 1 << 30),
        ("1.5g", 3 << 29),
        (" 12 ", 12),
        (np.int64(7), 7),
    ],
)
def test_sizes_are_binary(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["0", "-1M", 0, "", "1 XB", "1,5G", "nan", "2T", "1e99", True, None])
def test_bad_sizes_are_refused(text):
    with pytest.raises(InputError, match="size"):
        parse_size(text)


def test_rates_are_decimal_and_tell_bits_from_bytes():
    assert [parse_rate(rate) for rate in ("50 GB/s", "400 Gb/s", "400Gbps", "1.6 Tb/s")] == [50, 50, 50, 200]


@pytest.mark.parametrize("text", ["0 GB/s", "-5 GB/s", "50", "50 GB", "1e99 GB/s"])
def test_bad_rates_are_refused(text):
    with pytest.raises(InputError, match="rate"):
        parse_rate(text)


def test_times_and_data_types():
    assert [parse_time(time) for time in ("500 ns", "1 us", "30ms")] == [0.5, 1, 30_000]
    assert [parse_dtype(name) for name in ("BF16", np.float32, "torch.int8")] == [
        "bfloat16",
        "float32",
        "int8",
    ]
    with pytest.raises(InputError, match="Did you mean 'float16'"):
        parse_dtype("flaot16")
    with pytest.raises(InputError, match="time"):
        parse_time("-1 us")


def test_formatting():
    assert [format_size(size) for size in (0, 12, 65280, 1 << 30)] == ["0 B", "12 B", "63.75 KiB", "1 GiB"]
    assert [format_time(us) for us in (41.26, 5200, 1.25e6)] == ["41.3 us", "5.20 ms", "1.25 s"]


def test_shares_are_rounded_as_in_nccl_tests_and_allreduce_never():
    assert Kind.parse("Reduce_Scatter").call_size(65536, 24, 2) == 65280
    assert Kind.parse("all-reduce").call_size(65538, 24, 2) == 65538
    with pytest.raises(InputError, match="at least 384 bytes"):
        Kind.ALLGATHER.call_size(100, 24, 2)
    with pytest.raises(InputError, match="whole number"):
        Kind.ALLREDUCE.call_size(101, 24, 2)
