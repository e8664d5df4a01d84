"""Compare systems with a baseline: BLEU and chrF, with confidence intervals and paired bootstrap p-values.

  ekd compare --baseline old.de --system new.de --references news.de --language de
  ekd compare --baseline old.de --system work --source news.en --references news.de --language de --page diff.html

A system is a file of translations, a model directory or a work directory.
"""

import argparse
import json

from ensemble_kd_jax.cli import evaluate, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", required=True, metavar="FILE|DIR", help="the system to compare with")
    parser.add_argument("--system", required=True, action="append", metavar="FILE|DIR", help="one or more times")
    evaluate.add_scoring_arguments(parser)
    parser.add_argument(
        "--page", type=options.parse_path, metavar="FILE.html", help="write a page of the lines that differ most"
    )


def run_command(arguments: argparse.Namespace) -> None:
    from ensemble_kd_jax.api.comparison import compare_systems
    from ensemble_kd_jax.report.score_table import format_comparison

    comparison = compare_systems(
        arguments.baseline,
        *arguments.system,
        references=arguments.references,
        language=arguments.language,
        source=arguments.source,
        metric=arguments.metric,
        page=arguments.page,
        encoding=arguments.encoding,
    )
    print(json.dumps(comparison) if arguments.json else format_comparison(comparison))
