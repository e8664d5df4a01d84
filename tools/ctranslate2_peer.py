"""Runs CTranslate2 with tuned batching and threading. As a script it does not import JAX.

python tools/ctranslate2_peer.py EXPORT INPUT OUTPUT CONFIG_AS_JSON     translates a file
python tools/ctranslate2_peer.py cuda|cpu EXPORT INPUT STEP_COUNT       prints its best rate at beam 4, as JSON
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import ctranslate2
import sentencepiece


class EngineConfig(NamedTuple):
    precision: str
    beam_size: int
    replica_count: int
    thread_count: int  # For each replica.
    batch_size: int  # In sentences.
    length_ratio: float
    length_extra: int
    has_forced_length: bool  # Every output is as long as its limit.
    device: str = "cpu"


class Engine:
    def __init__(self, export_directory: str, config: EngineConfig) -> None:
        self.config = config
        self._translator = ctranslate2.Translator(
            export_directory,
            config.device,
            compute_type=config.precision,
            inter_threads=config.replica_count,
            intra_threads=config.thread_count,
        )
        self._source_tokenizer = sentencepiece.SentencePieceProcessor(f"{export_directory}/source.spm")
        self._target_tokenizer = sentencepiece.SentencePieceProcessor(f"{export_directory}/target.spm")

    def translate_lines(self, lines: list[str]) -> tuple[list[str], int]:
        """Return the translations and their token count. A batch gets the length limit of its median-length line."""
        config = self.config
        sources = self._source_tokenizer.encode(lines, out_type=str)
        order = sorted(range(len(lines)), key=lambda index: -len(sources[index]))
        jobs = []
        for start in range(0, len(order), config.batch_size):
            batch = [sources[index] for index in order[start : start + config.batch_size]]
            limit = int(config.length_ratio * len(batch[len(batch) // 2])) + config.length_extra + 1
            limits = {"min_decoding_length": limit if config.has_forced_length else 1, "max_decoding_length": limit}
            jobs += self._translator.translate_batch(batch, beam_size=config.beam_size, asynchronous=True, **limits)
        hypotheses = {index: job.result().hypotheses[0] for index, job in zip(order, jobs, strict=True)}
        eos_count = 0 if config.has_forced_length else len(lines)
        translations = [self._target_tokenizer.decode(hypotheses[index]).strip() for index in range(len(lines))]
        return translations, sum(map(len, hypotheses.values())) + eos_count


def measure_rate(engine: Engine, lines: list[str]) -> float:
    started_at = time.perf_counter()
    return engine.translate_lines(lines)[1] / (time.perf_counter() - started_at)


def measure_best_rate(device: str, export_directory: str, lines: list[str], step_count: int) -> dict[str, object]:
    """Decode `lines` for `step_count` steps with the replicas and batch size that are fastest on a sample of them."""
    precision = "float16" if device == "cuda" else "float32"
    sample = lines[:4096]
    sample_rates = {}
    for replica_count in (1, 2):
        config = EngineConfig(
            precision=precision,
            beam_size=4,
            replica_count=replica_count,
            thread_count=1,
            batch_size=256,
            length_ratio=0,
            length_extra=step_count - 1,
            has_forced_length=True,
            device=device,
        )
        engine = Engine(export_directory, config)
        engine.translate_lines(sample[:512])
        for batch_size in (256, 512, 1024):
            engine.config = config._replace(batch_size=batch_size)
            sample_rates[engine, engine.config] = measure_rate(engine, sample)
    engine, config = max(sample_rates, key=sample_rates.__getitem__)
    engine.config = config
    name = f"CTranslate2 {ctranslate2.__version__} {precision}, {config.replica_count} x {config.batch_size} sentences"
    return {"name": name, "rate": measure_rate(engine, lines)}


def read_lines(path: str) -> list[str]:
    return Path(path).read_text("utf-8").split("\n")[:-1]


def main() -> None:
    match sys.argv[1:]:
        case ["cuda" | "cpu" as device, export_directory, input_path, step_count]:
            print(json.dumps(measure_best_rate(device, export_directory, read_lines(input_path), int(step_count))))
        case [export_directory, input_path, output_path, config_json]:
            engine = Engine(export_directory, EngineConfig(*json.loads(config_json)))
            translations, _ = engine.translate_lines(read_lines(input_path))
            Path(output_path).write_text("".join(f"{line}\n" for line in translations), "utf-8")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
