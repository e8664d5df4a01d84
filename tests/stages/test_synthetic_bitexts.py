"""Synthetic bitexts as teachers, up to the SEL corpus."""

import pytest
from helpers import assert_merged_corpus_equals, write_shared_config

from ensemble_kd_jax.data import text
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline import runner
from ensemble_kd_jax.recipes.overrides import plan_experiment


@pytest.fixture
def read_split(corpus_directory):
    return lambda split: list(
        text.read_parallel([corpus_directory / f"{split}.{side}" for side in ("en", "de")], "utf-8")
    )


@pytest.fixture
def build_corpus(corpus_directory, tmp_path):
    def run_until_corpus(**file_lines):
        overrides = {
            "data.dir": corpus_directory,
            "data.limit": 100,
            "recipe": "sel",
            "teachers.l2r": 0,
            "teachers.r2l": 0,
        }
        for key, lines in file_lines.items():
            (tmp_path / key).write_bytes(text.encode_lines(lines))
            overrides[f"teachers.{key}"] = str(tmp_path / key)
        experiment = plan_experiment(write_shared_config(), overrides)
        experiment.write_plan(tmp_path / "work")
        runner.run_stages([experiment.final.corpus, *experiment.overlaps.values()], tmp_path / "work", parallel=1)
        return experiment

    return run_until_corpus


def format_marian_rows(targets):
    return [
        f"{index} ||| {line} ||| F0= -1 ||| -1" for index, target in enumerate(targets) for line in (target, "Nein")
    ]


def format_fairseq_rows(targets):
    return [f"D-{index}\t-0.5\t{target}" for index, target in reversed(list(enumerate(targets)))]


@pytest.mark.parametrize("format_rows", [list, format_marian_rows, format_fairseq_rows])
def test_pairs_enter_the_corpus_without_held_out_or_degenerate_ones(build_corpus, read_split, format_rows, tmp_path):
    pairs = read_split("train")
    degenerate_pair = (pairs[200][0], "ja " * 20 + "ja")
    sources, targets = zip(*pairs[100:150], ("", ""), read_split("test")[0], degenerate_pair, strict=True)
    table_pairs = [("en", "de"), *pairs[150:200], ("Another source", read_split("valid")[0][1])]
    experiment = build_corpus(
        synthetic=[f"{target}\t{source}" for source, target in table_pairs],
        synthetic_source=sources,
        synthetic_target=format_rows(targets),
    )
    assert_merged_corpus_equals(tmp_path / "work", [*pairs[:200], degenerate_pair])
    assert experiment.final.corpus.read_results(tmp_path / "work")["degenerate"]["synthetic-2"]["repetitive"] == 1
    assert experiment.overlaps["seen_in_synthetic"].get_counts(tmp_path / "work")["test"] == 0


def test_unusable_files_are_rejected(build_corpus, read_split):
    sources, targets = zip(*read_split("train")[100:150], strict=True)
    with pytest.raises(UserError, match="has 49 translations, but must have one for each of the 50 lines"):
        build_corpus(synthetic_source=sources, synthetic_target=targets[1:])
    with pytest.raises(UserError, match=r"synthetic-1 \(.*synthetic_target\) is degenerate"):
        build_corpus(synthetic_source=sources, synthetic_target=sources)
    with pytest.raises(UserError, match="Give a target file for each source file"):
        build_corpus(synthetic_source=sources)
