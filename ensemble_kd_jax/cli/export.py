"""Write a model in another engine's format, for serving.

  ekd export --model work --format ctranslate2 --output student-ct2
  ekd export --model work --format ctranslate2 --output student-int8 --quantization int8
  ekd export --model work --format huggingface --output student-hf

With --quantization or --source, the export's size, BLEU and rate are printed beside the original's.
Hugging Face's format needs a model trained with model.style=marian or student.style=marian.
"""

import argparse
from typing import Any

from ensemble_kd_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, metavar="DIR", help="a model directory, or a work directory for its final model"
    )
    parser.add_argument(
        "--format", default="ctranslate2", choices=["ctranslate2", "huggingface"], help="(default: ctranslate2)"
    )
    parser.add_argument(
        "--output", required=True, type=options.parse_path, metavar="DIR", help="a new or empty directory"
    )
    parser.add_argument("--quantization", choices=["int8"], help="the type of the stored matrices (default: float32)")
    parser.add_argument(
        "--source",
        type=options.parse_path,
        metavar="FILE",
        help="text to measure both models on (default: a work directory's test set, or else its validation set)",
    )
    parser.add_argument("--references", type=options.parse_path, metavar="FILE", help="the translations of --source")
    options.add_encoding_argument(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from ensemble_kd_jax.api.inference import load

    comparison = load(arguments.model).export(
        arguments.output,
        arguments.format,
        quantization=arguments.quantization,
        source=arguments.source,
        references=arguments.references,
        encoding=arguments.encoding,
    )
    print(f"Written to {arguments.output}")
    if comparison:
        print(_format_comparison(comparison))


def _format_comparison(comparison: dict[str, Any]) -> str:
    from ensemble_kd_jax.report.score_table import format_table

    rows = [["model", "size"]]
    if line_count := comparison["lines"]:
        rows[0] += ["engine", "BLEU", "chrF", "tokens/s"]
    for name, engine in (("original", "ekd"), ("exported", "CTranslate2")):
        record = comparison[name]
        rows.append([name, f"{record['bytes'] / 1e6:,.2f} MB"])
        if line_count:
            rows[-1] += [f"{engine} {record['precision']}", f"{record['bleu']:.2f}", f"{record['chrf']:.2f}"]
            rows[-1].append(f"{record['tokens_per_second']:,.0f}")
    note = (
        f"Scores are on {line_count:,} lines." if line_count else "For BLEU and rates, add --source and --references."
    )
    return f"{format_table(rows)}\n{note}"
