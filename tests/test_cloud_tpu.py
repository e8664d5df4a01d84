"""tools/cloud_tpu.sh, with mocks of gcloud and of the wheel build."""

import os
import shlex
import subprocess
import tomllib

from helpers import REPOSITORY


def test_hosts_install_what_the_wmt_presets_need_and_receive_the_arguments(tmp_path):
    mocks = {"gcloud": f'printf "%s\\0" "$@" >> "{tmp_path}/arguments"', "python3": 'touch "${@: -2:1}/ekd.whl"'}
    for name, body in mocks.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    arguments = ["--config=wmt14_en_de", "--workdir=gs://bucket/my work"]
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
    subprocess.run([REPOSITORY / "tools/cloud_tpu.sh", "name", "zone", *arguments], env=environment, check=True)
    install_words, run_words = (
        shlex.split(argument.removeprefix("--command="))
        for argument in (tmp_path / "arguments").read_text().split("\0")
        if argument.startswith("--command=")
    )
    assert install_words[install_words.index("--python") + 1] == (REPOSITORY / ".python-version").read_text().strip()
    extras = next(word for word in install_words if ".whl[" in word).partition("[")[2].rstrip("]").split(",")
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert {"gcs", "tfds"} <= set(extras) <= set(project["optional-dependencies"])
    assert {"tensorflow-cpu", "numpy<2.6"} <= set(install_words)
    assert run_words[2:6] == ["run", *arguments, "--config.pod.coordinator=auto"]
