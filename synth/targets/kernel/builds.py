"""A program's source, compiled for the host or by NVRTC, and kept for any number of processes."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path

from synth.compiling import CompilerError, built, shared_library

ELEMENTS = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
OPERATORS = ("SUM", "AVG", "MIN", "MAX")

HOST_FLAGS = ("-std=c++17", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing")
_INSTRUCTIONS = {"AVX2": ("-mavx2",), "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")}


def macros(element: str = "float32", operator: str = "SUM") -> list[str]:
    return [f"ELEMENT={element}", f"OPERATOR={operator}"]


def host_library(source: str, defined: Sequence[str], instructions: str, folder: Path) -> Path:
    """`instructions` is the processor's vector extension, as torch names it."""
    flags = [*HOST_FLAGS, *_INSTRUCTIONS.get(instructions, ()), *(f"-D{macro}" for macro in defined)]
    return shared_library("kernel.cpp", source, folder, flags)


def device_binary(source: str, defined: Sequence[str], architecture: str, folder: Path) -> Path:
    """A cubin for an architecture such as `sm_90`."""
    key = repr([source, list(defined), architecture])
    return built(
        "kernel", key, ".cubin", folder, lambda: compile_for_device(source, defined, architecture)[0]
    )


def compile_for_device(source: str, defined: Sequence[str], architecture: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's account of its registers. It needs no GPU."""
    try:
        from cuda.core import Program, ProgramOptions
    except ImportError as error:
        raise CompilerError("Kernels for GPUs need NVRTC. Install synth with its extra `cuda`.") from error
    options = ProgramOptions(
        name="kernel.cu",
        std="c++17",
        arch=architecture,
        fma=False,
        define_macro=list(defined) or None,
        ptxas_options="-v",
    )
    log = io.StringIO()
    try:
        return bytes(Program(source, "c++", options).compile("cubin", logs=log).code), log.getvalue()
    except Exception as error:  # cuda.core's own classes of error are private
        raise CompilerError(f"NVRTC cannot compile for {architecture}: {error}") from error
