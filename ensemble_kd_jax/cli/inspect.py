"""Show what a run would read and what cleaning would drop, without training.

  ekd inspect --config=tiny --config.data.dir=corpus --config.data.source=en --config.data.target=fr

It takes the flags of ekd run, and writes nothing.
"""

import argparse
import json

from ensemble_kd_jax.cli.run import parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="PRESET|FILE.py", help="tiny, multi30k, ... or a file")
    parser.add_argument("--workdir", metavar="DIR", help="optional; an older work directory may keep older defaults")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_command(arguments: argparse.Namespace) -> None:
    overrides = parse_overrides(arguments.overrides)

    from ensemble_kd_jax.api.inspection import inspect_data

    inspection = inspect_data(arguments.config, overrides, workdir=arguments.workdir)
    print(json.dumps(inspection.data, indent=2) if arguments.json else inspection)
