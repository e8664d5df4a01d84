"""Runs a metric that is another program, such as COMET, and reads its score for each line."""

import contextlib
import math
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.runtime import cancellation

_PLACEHOLDERS = ("{sources}", "{hypotheses}", "{references}")  # In the order of `Segment`'s fields.
_PLACEHOLDER_LIKE = re.compile(r"\{(?:source|src|hyp|ref|transl)\w*\}", re.IGNORECASE)  # Other braces are text.
_SHELL_OPERATORS = {"|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1", "2>/dev/null"}
_COMET_ROW = re.compile(r"\tSegment \d+\tscore: (\S+)")
_PROBE_SIZE = 3
_POLL_SECONDS = 0.5


class Segment(NamedTuple):
    source: str
    hypothesis: str
    reference: str


@dataclass(frozen=True)
class MetricCommand:
    """A program and its arguments, in which placeholders stand for the paths of line-aligned UTF-8 files."""

    arguments: tuple[str, ...]

    @classmethod
    def from_string(cls, command: str) -> "MetricCommand":
        """Split `command` into words as a shell would. One without placeholders gets all three as last arguments."""
        try:
            arguments = list(map(os.path.expanduser, shlex.split(command)))
        except ValueError as error:
            raise UserError(f"The metric command {command!r} is malformed: {error}.") from error
        if not arguments:
            raise UserError("The metric command is empty.")
        if _SHELL_OPERATORS.intersection(arguments) or re.match(r"\w+=", arguments[0]):
            raise UserError(
                f"The metric command {command!r} runs without a shell, so it cannot have pipes, redirections or "
                "variable assignments. Put those in a script."
            )
        placeholders = {match for argument in arguments for match in _PLACEHOLDER_LIKE.findall(argument)}
        if not placeholders:
            return cls((*arguments, *_PLACEHOLDERS))
        if "{hypotheses}" not in placeholders or placeholders.difference(_PLACEHOLDERS):
            raise UserError(
                f"The metric command {command!r} has {', '.join(sorted(placeholders))}. It requires {{hypotheses}}, "
                "and may also have {sources} and {references}."
            )
        return cls(tuple(arguments))

    @property
    def has_sources(self) -> bool:
        return any("{sources}" in argument for argument in self.arguments)

    def list_scripts(self) -> list[Path]:
        """Return the existing files that hold the metric's code: the program, if given by its path, and scripts."""
        paths = (Path(argument) for argument in self.arguments if argument.endswith((".py", ".sh", ".pl")))
        return list(filter(os.path.isfile, (Path(self.arguments[0]), *paths)))

    def validate_output(self, sources: Iterable[str], references: Iterable[str]) -> None:
        """Score the first references against themselves, so that a broken command fails before any long work."""
        pairs = zip(range(_PROBE_SIZE), sources, references, strict=False)
        self.score_segments([Segment(source, reference, reference) for _, source, reference in pairs])

    def score_segments(self, segments: Sequence[Segment]) -> list[float]:
        """Run the command once, and return a finite score for each of `segments`."""
        with tempfile.TemporaryDirectory() as directory:
            arguments = list(self.arguments)
            for placeholder, lines in zip(_PLACEHOLDERS, zip(*segments, strict=True), strict=True):
                path = Path(directory, f"{placeholder[1:-1]}.txt")
                # Other programs also end a line at CR, U+2028 and the like.
                path.write_bytes("".join(" ".join(line.splitlines()) + "\n" for line in lines).encode())
                arguments = [argument.replace(placeholder, str(path)) for argument in arguments]
            return self._parse_scores(self._run_program(arguments), segments)

    def _run_program(self, arguments: Sequence[str]) -> str:
        """Return the program's standard output."""
        with tempfile.TemporaryFile() as output_file, tempfile.TemporaryFile() as error_file:
            try:
                process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=output_file, stderr=error_file)
            except OSError as error:
                raise self._create_error(
                    f"cannot start ({error.strerror}). Install {arguments[0]}, or give the path of an executable file."
                ) from error
            try:
                while process.returncode is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
                    cancellation.raise_if_cancelled()
            finally:
                process.kill()
                process.wait()
            output_file.seek(0)
            error_file.seek(0)
            output = output_file.read().decode(errors="replace")
            if process.returncode:
                last_lines = (error_file.read().decode(errors="replace") or output).strip().splitlines()[-10:]
                raise self._create_error("\n  ".join([f"failed with exit status {process.returncode}.", *last_lines]))
            return output

    def _parse_scores(self, output: str, segments: Sequence[Segment]) -> list[float]:
        """Read one number per line, or the segment rows of comet-score."""
        scores: list[float] = []
        for field in _COMET_ROW.findall(output) or output.rstrip().splitlines():
            try:
                scores.append(float(field))
            except ValueError:
                raise self._create_error(
                    f"printed {field[:80]!r} in line {len(scores) + 1}. It must print one number for each hypothesis, "
                    "and any other text to standard error."
                ) from None
        if len(scores) != len(segments):
            raise self._create_error(
                f"printed {len(scores):,} scores for {len(segments):,} hypotheses. It must print one for each."
            )
        for score, segment in zip(scores, segments, strict=True):
            if not math.isfinite(score):
                raise self._create_error(
                    f"printed {score} for the hypothesis {segment.hypothesis[:80]!r}, whose reference is "
                    f"{segment.reference[:80]!r}. Every score must be a finite number."
                )
        return scores

    def _create_error(self, problem: str) -> UserError:
        return UserError(f"The metric command `{' '.join(self.arguments)}` {problem}")
