"""A single-valued flag cannot be given two values."""

import pytest

from ensemble_kd_jax.cli.main import create_parser


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("evaluate --hypotheses first --references r --hypotheses second --language de", "--hypotheses"),
        ("translate --model m --input first --input=second", "--input"),
        ("translate --model m --beam 4 --beam 5", "--beam"),
        ("align --dictionary first --dictionary second", "--dictionary"),
        ("run --config=tiny --config=base --workdir=w", "--config"),
        ("run --config=tiny --workdir=w --config.data.train=first --config.data.train second", "--config.data.train"),
    ],
)
def test_two_values_are_rejected(ekd, command, flag):
    assert f"{flag} takes one value, but is given twice" in ekd(*command.split(), fails=True)


def test_equal_values_and_multi_valued_flags_are_accepted():
    root_parser = create_parser()
    arguments = root_parser.parse_args(["translate", "--model=a", "--model=b", "--beam=5", "--beam=5"])
    assert (arguments.model, arguments.beam) == (["a", "b"], "5")
    assert root_parser.parse_args(["translate", "--model=a", "--beam=6"]).beam == "6"
