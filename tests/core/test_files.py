import gzip

import pytest

from synth import InputError
from synth.files import read_bytes, read_text, replacing, require_writable, streaming, write_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, pack):
    (tmp_path / "file").write_bytes(pack("1 \u00b5s\r\nZo\u00eb\u2019s\rc\n".encode(encoding)))
    assert read_text(tmp_path / "file") == "1 \u00b5s\nZo\u00eb\u2019s\nc\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_stream_reads_in_any_form_of_unicode(tmp_path, encoding):
    (tmp_path / "file").write_bytes(gzip.compress("1 \u00b5s\r\n".encode(encoding)))
    with streaming(tmp_path / "file") as stream:
        assert stream.read() == "1 \u00b5s\n"


def test_joined_gzip_files_are_read_to_the_end(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(b"first\n") + gzip.compress(b"second\n"))
    assert read_text(tmp_path / "file") == "first\nsecond\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"x" * 2000, "limit"),
        (gzip.compress(b"x" * 2000), "limit"),
        (gzip.compress(b"xyz")[:-6], "truncated"),
    ],
    ids=["large", "large-unpacked", "truncated"],
)
def test_large_and_truncated_files_are_refused(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_bytes(tmp_path / "file", 1024)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_text(tmp_path / "plan", "old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "plan") as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"plan": "old"}


def test_a_write_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real").touch(0o640)
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", [".", "missing/plan"])
def test_unwritable_paths_are_refused(tmp_path, name):
    with pytest.raises(InputError, match="Cannot write"):
        require_writable(tmp_path / name)
    with pytest.raises(InputError, match="Cannot write"):
        write_text(tmp_path / name, "")
