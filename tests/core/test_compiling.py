import ctypes
import subprocess
import sys

import pytest

from synth.compiling import CompilerError, shared_library

SOURCE = "int answer(void) { return ANSWER; }"


def built(folder, answer=42):
    return shared_library("answer.c", SOURCE, folder, [f"-DANSWER={answer}"])


def test_flags_and_source_are_the_key_and_the_bytes_repeat(tmp_path):
    assert [ctypes.CDLL(str(built(tmp_path, answer))).answer() for answer in (1, 2, 1)] == [1, 2, 1]
    assert len(list(tmp_path.glob("*.so"))) == 2
    assert built(tmp_path / "other", 1).read_bytes() == built(tmp_path, 1).read_bytes()


def test_cpp(tmp_path):
    source = '#include <string>\nextern "C" int length() { return std::string(5, 0).size(); }'
    assert ctypes.CDLL(str(shared_library("length.cpp", source, tmp_path))).length() == 5


def test_a_node_without_a_compiler_uses_the_cache_or_refuses(tmp_path, monkeypatch):
    library = built(tmp_path)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert built(tmp_path) == library
    with pytest.raises(CompilerError, match=r"there is none here\. Install gcc or set CC"):
        built(tmp_path, 7)
    monkeypatch.setenv("CC", "absent -m64")
    with pytest.raises(CompilerError, match="CC names 'absent'"):
        built(tmp_path, 7)


def test_a_compilers_error_is_passed_on(tmp_path):
    with pytest.raises(CompilerError, match=r"could not compile answer\.c .*error.*ANSWER"):
        shared_library("answer.c", SOURCE, tmp_path)
    assert not list(tmp_path.glob("*.so"))


def test_a_damaged_library_is_built_again(tmp_path):
    content = (library := built(tmp_path)).read_bytes()
    library.write_bytes(content[:1000])
    assert built(tmp_path).read_bytes() == content


def test_many_processes_compile_once(tmp_path, monkeypatch):
    (tmp_path / "counting").write_text(f'#!/bin/sh\necho >> "{tmp_path}/runs"\nexec cc "$@"\n')
    (tmp_path / "counting").chmod(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "counting"))
    script = (
        "import pathlib, sys, synth.compiling as c\n"
        "print(c.shared_library('a.c', 'int a;', pathlib.Path(sys.argv[1])))"
    )
    command = [sys.executable, "-c", script, tmp_path / "cache"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(6)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert not any(process.returncode for process in processes)
    assert (tmp_path / "runs").read_text() == "\n"
