"""Removes files so that their space is freed, also on Google Drive."""

import contextlib
import os
import shutil
from pathlib import Path

_DRIVE_ROOTS = {"MyDrive", "My Drive", "Shareddrives", ".shortcut-targets-by-id"}  # Under Colab's mount point.


def is_on_drive(path: Path) -> bool:
    return not _DRIVE_ROOTS.isdisjoint(path.resolve().parts)


def remove_path(path: Path) -> None:
    """Remove the file or directory `path`, ignoring errors: another process may be removing it too.

    Drive moves a removed file to its trash, where it counts against the quota for 30 days, so there it is truncated
    first. Elsewhere that would destroy its hard links, such as those of a backup.
    """
    if not path.is_symlink() and is_on_drive(path):
        for file in (path, *path.rglob("*")):
            with contextlib.suppress(OSError):
                if not file.is_symlink() and file.stat().st_nlink == 1:
                    os.truncate(file, 0)
    with contextlib.suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() and not path.is_symlink() else path.unlink()
