"""The demo run on a generated corpus."""

from pathlib import Path
from typing import NamedTuple

from ensemble_kd_jax.api.experiments import Report, run_experiment
from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.data import synthetic
from ensemble_kd_jax.pipeline.work_directory import read_defaults_version
from ensemble_kd_jax.recipes.experiment import Experiment


class DemoResult(NamedTuple):
    report: Report
    decode_config: DecodeConfig
    examples: list[tuple[str, str, str]]  # Each test source, its reference and the final model's translation.


def run_demo(work_directory: Path) -> DemoResult:
    """Generate a corpus in `work_directory`, and run the demo preset on it."""
    corpus_directory = work_directory / "generated-corpus"
    synthetic.write_corpus(corpus_directory)
    config = loading.load_config("demo", {"data.dir": corpus_directory}, read_defaults_version(work_directory))
    experiment = Experiment.from_config(config)
    report = run_experiment(experiment, work_directory)
    test_stage = experiment.inputs.text.held_out[-1]
    translations = experiment.get_evaluation(report.final).read_output(work_directory, test_stage)
    rows = zip(test_stage.read_pairs(work_directory), translations, strict=True)
    examples = [(source, reference, translation) for (source, reference), translation in rows]
    return DemoResult(report, experiment.config.decode, examples)
