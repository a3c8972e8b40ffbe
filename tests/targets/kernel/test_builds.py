"""Every kind of program compiles for GPUs, and is free of races and warnings on the host."""

import re
import subprocess
from pathlib import Path

import pytest

from synth.compiling import CompilerError, compiler_for, shared_library
from synth.targets.kernel import builds
from synth.targets.kernel.source import source_of
from tests.targets.kernel.helpers import PROGRAMS, PULL, kernel_named, verified
from tests.targets.onesided.helpers import two_shot

ARCHITECTURES = "sm_80", "sm_90", "sm_100"


def assert_compiles_without_spills(program, macros, architecture):
    pytest.importorskip("cuda.core")
    binary, log = builds.compile_for_device(source_of(program), [*macros, "RANK=1"], architecture)
    assert binary.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}, log
    assert "warning" not in log


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_program_compiles_for_gpus(name, architecture):
    assert_compiles_without_spills(kernel_named(name).program, builds.macros("bfloat16"), architecture)


@pytest.mark.parametrize(("number", "element"), list(enumerate(builds.ELEMENTS)))
def test_every_type_and_operator_does(number, element):
    macros = builds.macros(element, builds.OPERATORS[number // 2] if number else "SUM")
    assert_compiles_without_spills(kernel_named("switch").program, macros, ARCHITECTURES[1 + number % 2])


@pytest.mark.parametrize(("number", "element"), list(enumerate(builds.ELEMENTS)))
def test_the_host_build_has_no_warning(number, element, tmp_path):
    macros = builds.macros(element, builds.OPERATORS[number % len(builds.OPERATORS)])
    flags = *builds.HOST_FLAGS, "-Wall", "-Wextra", "-Werror", *(f"-D{macro}" for macro in macros)
    shared_library("kernel.cpp", source_of(kernel_named("switch").program), tmp_path, flags)


def test_the_source_needs_no_macros():
    pytest.importorskip("cuda.core")
    assert builds.compile_for_device(source_of(kernel_named("writes").program), [], "sm_90")[0]


def test_a_whole_rack_does():
    assert_compiles_without_spills(
        verified(two_shot(72), lanes=1, window_bytes=64, **PULL).program, builds.macros("float16"), "sm_100"
    )


def test_a_binary_is_built_once_and_a_bad_architecture_is_named(tmp_path, monkeypatch):
    pytest.importorskip("cuda.core")
    source = source_of(kernel_named("packets").program)
    with pytest.raises(CompilerError, match="sm_1:"):
        builds.device_binary(source, [], "sm_1", tmp_path)
    path = builds.device_binary(source, ["RANK=0"], "sm_80", tmp_path)
    monkeypatch.setattr(builds, "compile_for_device", None)
    assert builds.device_binary(source, ["RANK=0"], "sm_80", tmp_path) == path


def under_thread_sanitizer(kernel, folder, damage=lambda source: source):
    driver = Path(__file__).with_name("driver.cpp").read_text()
    (folder / "main.cpp").write_text(damage(source_of(kernel.program)) + driver)
    flags = *builds.HOST_FLAGS, "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-fsanitize=thread"
    subprocess.run([*compiler_for("main.cpp"), *flags, "main.cpp"], cwd=folder, check=True)
    given = kernel.arena_bytes, kernel.window_bytes, kernel.lanes, int(kernel.program.in_place)
    done = subprocess.run([folder / "a.out", *map(str, given)], capture_output=True, text=True, timeout=120)
    if "unexpected memory mapping" in done.stderr:
        pytest.skip("This kernel's address layout is too random for ThreadSanitizer.")
    return done


@pytest.mark.parametrize("name", ["packets in two shots", "reads", "switch", "allgather", "broadcast"])
def test_the_header_is_clean_under_thread_sanitizer(name, tmp_path):
    done = under_thread_sanitizer(kernel_named(name), tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_thread_sanitizer_would_see_a_weak_signal(tmp_path):
    done = under_thread_sanitizer(
        kernel_named("reads"), tmp_path, lambda text: text.replace("_RELEASE", "_RELAXED")
    )
    assert "data race" in done.stderr
