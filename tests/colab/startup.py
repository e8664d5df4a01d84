"""An IPython startup file that imitates Colab's kernel: its imports, `google.colab`, and the mount of Google Drive.

Drive has no links, and its trash keeps each deleted or replaced file, which still counts against the quota. The size of
each such file is appended to $TRASH_LOG.
"""

import importlib
import os
import sys
import types
from pathlib import Path

for module_name in ("numpy", "pandas", "matplotlib.pyplot", "PIL.Image", "psutil", "google.auth"):
    importlib.import_module(module_name)


def mount_drive(mount_point):
    Path(mount_point, "MyDrive").mkdir(parents=True, exist_ok=True)

    def resolve_path(name, directory_descriptor):
        parent = Path.cwd() if directory_descriptor < 0 else Path(f"/proc/self/fd/{directory_descriptor}").readlink()
        return parent / os.fsdecode(name)

    def audit_operation(event, arguments):
        if event in ("os.link", "os.symlink") and Path(arguments[1]).is_relative_to(mount_point):
            raise OSError(f"Drive does not support {event}.")
        if event in ("os.remove", "os.rename"):
            path = resolve_path(*arguments) if event == "os.remove" else resolve_path(arguments[1], arguments[3])
            if path.is_relative_to(mount_point) and path.is_file():
                with Path(os.environ["TRASH_LOG"]).open("a") as log:
                    print(path.stat().st_size, path, file=log)

    sys.addaudithook(audit_operation)


sys.modules["google.colab"] = types.ModuleType("google.colab")
sys.modules["google.colab"].drive = types.SimpleNamespace(mount=mount_drive)
sys.modules["google.colab"].output = types.SimpleNamespace()  # JAX's debugger imports it.
