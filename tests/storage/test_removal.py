"""An open descriptor stands in for Drive's trash, since both outlive the removal of a file."""

import pytest

from ensemble_kd_jax.storage.removal import remove_path


@pytest.mark.parametrize(("root", "expected"), [("drive/MyDrive", b""), ("disk", b"weights")])
@pytest.mark.parametrize("removed_name", ["checkpoint", "checkpoint/state/data"])
def test_files_are_truncated_only_on_drive(tmp_path, root, expected, removed_name):
    (path := tmp_path / root / "checkpoint/state/data").parent.mkdir(parents=True)
    path.write_bytes(b"weights")
    with path.open("rb") as trashed_file:
        for _ in range(2):
            remove_path(tmp_path / root / removed_name)
        assert trashed_file.read() == expected
    assert not (tmp_path / root / removed_name).exists()


def test_linked_files_keep_their_content(tmp_path):
    (directory := tmp_path / "MyDrive/checkpoint").mkdir(parents=True)
    for name in ("symbolic", "hard"):
        (tmp_path / name).write_bytes(b"weights")
    (directory / "symbolic").symlink_to(tmp_path / "symbolic")
    (directory / "hard").hardlink_to(tmp_path / "hard")
    remove_path(directory)
    assert (tmp_path / "symbolic").read_bytes() == (tmp_path / "hard").read_bytes() == b"weights"
