"""The Multi30k download, against a server on loopback."""

import functools
import gzip
import hashlib
import http.server
import threading

import pytest

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.data.datasets import MULTI30K_SHA256, locate_splits
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage.files import compute_file_digest, get_cache_directory


@pytest.fixture
def data_config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for split, remote_split in {"train": "train", "valid": "val", "test": "test_2016_flickr"}.items():
        for language in ("en", "de"):
            content = gzip.compress(f"{split} {language}\n".encode())
            (tmp_path / f"{remote_split}.{language}.gz").write_bytes(content)
            monkeypatch.setitem(MULTI30K_SHA256, f"{split}.{language}.gz", hashlib.sha256(content).hexdigest())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield loading.load_config("multi30k", {"data.mirror": f"http://127.0.0.1:{server.server_port}"}).data
        server.shutdown()


def test_files_are_downloaded_once(data_config, tmp_path):
    paths = locate_splits(data_config)
    assert gzip.decompress(paths["valid"][1].read_bytes()) == b"valid de\n"
    (tmp_path / "val.de.gz").unlink()
    assert locate_splits(data_config) == paths


@pytest.mark.parametrize("content", [b"changed", None])
def test_a_changed_or_missing_file_is_rejected_and_not_kept(data_config, tmp_path, content):
    (tmp_path / "val.de.gz").unlink()
    if content:
        (tmp_path / "val.de.gz").write_bytes(content)
    with pytest.raises(UserError, match=r"Could not download .*val\.de\.gz.*data\.dir"):
        locate_splits(data_config)
    assert not (get_cache_directory() / "multi30k" / "valid.de.gz").exists()


def test_the_checksums_are_those_of_the_real_files(shared_data_directory):
    assert {name: compute_file_digest(shared_data_directory / "multi30k" / name) for name in MULTI30K_SHA256} == (
        MULTI30K_SHA256
    )
