"""Map one language's word vectors onto another's, and induce a dictionary.

  ekd align --source-vectors zh.vec --target-vectors en.vec --dictionary zh-en.txt --output zh-en

Vectors are in word2vec's or fastText's text format, most frequent word first. Without a dictionary, identical tokens
are the seed pairs; with too few seed pairs the mapping is unsupervised.
"""

import argparse
import json
from typing import Any

from ensemble_kd_jax.cli import options
from ensemble_kd_jax.config.transfer import AlignConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    file_options: dict[str, Any] = {"type": options.parse_path, "metavar": "FILE"}
    parser.add_argument(
        "--source-vectors", required=True, help="the vectors to map, plain or compressed", **file_options
    )
    parser.add_argument(
        "--target-vectors", required=True, help="the space to map them into, of any dimension", **file_options
    )
    seed_group = parser.add_mutually_exclusive_group()
    seed_group.add_argument("--dictionary", help="seed pairs: a source word and a translation per row", **file_options)
    seed_group.add_argument("--unsupervised", action="store_true", help="use no seed pairs, not even identical tokens")
    parser.add_argument("--test-dictionary", help="pairs that are used only to measure precision", **file_options)
    parser.add_argument("--output", required=True, type=options.parse_path, metavar="DIR", help="the output directory")
    parser.add_argument("--json", action="store_true", help="print a JSON object")
    parser.add_argument("--seed", type=int, default=1, metavar="N", help="the random seed (default: 1)")
    options.add_encoding_argument(parser)
    options.add_config_arguments(parser, AlignConfig)


def run_command(arguments: argparse.Namespace) -> None:
    from ensemble_kd_jax.api.evaluation import align_vectors

    report = align_vectors(
        arguments.source_vectors,
        arguments.target_vectors,
        arguments.output,
        dictionary=arguments.dictionary,
        test_dictionary=arguments.test_dictionary,
        unsupervised=arguments.unsupervised,
        encoding=arguments.encoding,
        seed=arguments.seed,
        **options.get_config_values(arguments, AlignConfig),
    )
    print(json.dumps(report) if arguments.json else f"{_format_summary(report)}\nWritten to {arguments.output}")


def _format_summary(report: dict[str, Any]) -> str:
    lines = [f"{'Supervised' if report['supervised'] else 'Unsupervised'}, with {report['seed_pairs']:,} seed pairs"]
    if report["seed_coverage"] is not None:
        lines[0] += f" (coverage {report['seed_coverage']:.1%})"
    lines.append(f"Kept the mapping of the phase '{report['phase']}'")
    if report["measured_on"]:
        precisions = " / ".join(f"{report[f'precision_at_{rank}']:.3f}" for rank in (1, 5, 10))
        test_words = f"{report['measured_words']:,} words of the {report['measured_on']}"
        lines.append(f"Precision at 1 / 5 / 10: {precisions} on {test_words} (coverage {report['coverage']:.1%})")
    if report.get("test_words_in_seeds"):
        lines.append(
            f"{report['test_words_in_seeds']:,} of those words are also seed words, which inflates the precision"
        )
    if skipped_count := report["skipped_source_words"] + report["skipped_target_words"]:
        lines.append(f"Skipped {skipped_count:,} word(s) with truncated UTF-8")
    return "\n".join(lines)
