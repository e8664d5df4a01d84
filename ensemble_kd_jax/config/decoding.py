"""The config sections for decoding and for scoring its output."""

from dataclasses import dataclass
from typing import Literal

from ensemble_kd_jax.config.fields import define_field

DECODING_KINDS = {"translate", "pretrained-translate"}  # The kinds of stage that translate a corpus.
Precision = Literal["auto", "float32", "bfloat16", "int8"]


# The `decode` keys that a run's models are served with. The others suit a machine, not a model.
SEARCH_KEYS = ("beam", "passes", "length_penalty", "length_ratio", "length_extra")


@dataclass(frozen=True)
class DecodeConfig:
    """Beam search and Mask-Predict decoding."""

    beam: int = define_field(4, "Beam size; for Mask-Predict, the number of length candidates", minimum=1, maximum=64)
    passes: int = define_field(
        10,
        "Mask-Predict iterations",
        minimum=1,
        maximum=100,
        optional=True,
        requires="a Mask-Predict teacher or student",
    )
    length_penalty: float = define_field(
        1.0,
        "Exponent of length normalization: a hypothesis scores log-probability / length ** exponent",
        minimum=0,
        maximum=10,
    )
    length_ratio: float = define_field(
        3.0, "Maximum output length, as a multiple of the source length", minimum=0, maximum=20
    )
    length_extra: int = define_field(10, "Subwords added to the maximum output length", minimum=2, maximum=1024)
    precision: Precision = define_field("auto", "Input type of matrix multiplications")
    shard_lines: int = define_field(
        20_000,
        "Lines per resumable shard",
        minimum=1,
        operational=True,
        requires="a recipe that translates a corpus",
        condition=lambda _, stage_kinds: stage_kinds & DECODING_KINDS,
    )

    def get_max_output_length(self, source_length: int) -> int:
        """Return the maximum number of subwords before the EOS token. It does not depend on the batch."""
        return int(self.length_ratio * source_length) + self.length_extra


@dataclass(frozen=True)
class MetricConfig:
    """An external metric, such as COMET, that the report adds to BLEU and chrF."""

    command: str = define_field(
        "",
        "Command that scores each line, given the files {sources}, {hypotheses} and {references}",
        condition=lambda *_: True,
    )
    name: str = define_field(
        "metric",
        "That metric's name in the report",
        requires="metric.command",
        condition=lambda config, _: config.metric.command,
    )
