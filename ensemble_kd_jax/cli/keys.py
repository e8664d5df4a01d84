"""Print a preset's config keys, with their values and descriptions.

  ekd keys --config=multi30k
  ekd keys --config=base train decode.beam

A * marks a value that is not the default.
An unset key of `student` is as in `model`, and one of `model` as in its size.
"""

import argparse

from ensemble_kd_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", default="tiny", metavar="PRESET|FILE.py", help="default: tiny")
    parser.add_argument(
        "search_terms", nargs="*", metavar="WORD", help="print only the keys whose name or description contains one"
    )


def run_command(arguments: argparse.Namespace) -> None:
    from ensemble_kd_jax.config.loading import describe_keys, list_presets, load_config

    terms = [term.lower() for term in arguments.search_terms or [""]]
    keys = describe_keys(load_config(arguments.config))
    matching_keys = [key for key in keys if any(term in f"{key.name} {key.description}".lower() for term in terms)]
    if not matching_keys:
        raise UserError(f"No key contains {' or '.join(map(repr, arguments.search_terms))}. ekd keys prints them all.")
    for key in matching_keys:
        assignment = f"{key.name}={key.value_text}{' *' if key.is_changed else ''}"
        choices = f": {', '.join(key.choices)}" if key.choices else ""
        print(f"{assignment:36}  {key.description}{choices}")
    if not arguments.search_terms:
        print(f"\nChange one with --config.KEY=VALUE. The presets are {', '.join(list_presets())}.")
