"""Turn a Hugging Face Marian model, such as one of OPUS-MT's, into a model directory.

  ekd import --model Helsinki-NLP/opus-mt-en-de --output opus-en-de

It then translates, teaches (teachers.models), is fine-tuned (teachers.start) or is a parent (parent.model).
"""

import argparse

from ensemble_kd_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="HUB_NAME|DIR", help="its name on the hub, or its directory")
    parser.add_argument(
        "--output", required=True, type=options.parse_path, metavar="DIR", help="a new or empty directory"
    )
    for side in ("source", "target"):
        parser.add_argument(f"--{side}", metavar="LANG", help=f"the {side} language (default: the model's)")
    parser.add_argument(
        "--code", help="for a model with several target languages: which, as in cmn_Hans for >>cmn_Hans<<"
    )


def run_command(arguments: argparse.Namespace) -> None:
    from ensemble_kd_jax.api.inference import import_model

    model = import_model(
        arguments.model, arguments.output, source=arguments.source, target=arguments.target, code=arguments.code
    )
    print(f"Written to {arguments.output}: {repr(model).strip('<>')}")
