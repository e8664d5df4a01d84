"""Atomic writes, records and checksums."""

import os
import time

import pytest

from ensemble_kd_jax.storage import files


def get_mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o755])
def test_a_replaced_file_keeps_its_mode_and_its_new_content_is_never_more_readable(tmp_path, mode):
    (path := tmp_path / "output").write_text("old")
    path.chmod(mode)
    (directory := tmp_path / "output.partial").mkdir()
    with files.write_atomically(path, directory) as temporary:
        temporary.write_text("new")
        assert get_mode(temporary) == 0o600
    assert (path.read_text(), get_mode(path)) == ("new", mode)
    assert get_mode(directory) & 0o044 & ~mode == 0


def test_a_new_file_has_the_default_mode(tmp_path):
    (tmp_path / "expected").touch()
    files.write_bytes(tmp_path / "actual", b"")
    assert get_mode(tmp_path / "actual") == get_mode(tmp_path / "expected")


@pytest.mark.parametrize(
    "content", ["", "null", "[]", '["format"]', "1", '{"format": null}', '{"format": 1}', '{"format": 1, "outer": {}}']
)
def test_a_malformed_record_is_named(tmp_path, content):
    (path := tmp_path / "record.json").write_text(content)
    with pytest.raises(files.CorruptFileError, match=r"record\.json .* The advice\.$"):
        files.read_record(path, "The advice.")["outer"]["inner"]


def test_a_cached_checksum_does_not_hide_a_change_that_keeps_the_size_and_the_modification_time(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_TIMESTAMP_RESOLUTION_SECONDS", 0)
    (path := tmp_path / "file").write_bytes(b"123456789")
    checksums = files.compute_checksums(tmp_path, [path])
    assert checksums == {"file": {"bytes": 9, "crc32": "cbf43926"}}  # The standard's check value.
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        time.sleep(0.001)
        path.write_bytes(b"123456780")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(files.CorruptFileError, match="CRC-32"):
        files.verify_checksums(tmp_path, checksums)
