"""A worker process whose model is the JSON dictionary in `model.safetensors`, for tests without PyTorch."""

import json
import os
import signal
import time

from ensemble_kd_jax.decode.hypothesis import Hypothesis
from ensemble_kd_jax.pretrained import worker


class DictionaryGenerator:
    """Logs its process id and each request's line count. It dies in the request whose number is in the file `kill`."""

    precision = "float32"

    def __init__(self, teacher, **_options):
        print("A library's message on standard output.", flush=True)
        self.directory = teacher.files.fetch_directory()
        self.translations = json.loads((self.directory / "model.safetensors").read_bytes())
        self.request_count = 0
        with (self.directory / "starts.log").open("a") as log:
            print(os.getpid(), file=log)

    def translate_lines(self, lines, _decode_config, on_progress):
        self.request_count += 1
        if (path := self.directory / "kill").exists() and int(path.read_text()) == self.request_count:
            path.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        on_progress(1)
        if lines == ["block"]:
            time.sleep(600)
        with (self.directory / "requests.log").open("a") as log:
            print(len(lines), file=log)
        translations = map(self.translations.get, lines)
        return [[[Hypothesis(translation, -1.0, 2)] if translation else []] for translation in translations]


worker._load_generator = DictionaryGenerator
worker.serve_requests()
