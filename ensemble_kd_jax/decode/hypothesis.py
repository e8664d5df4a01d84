"""The input and the result of a search."""

from typing import NamedTuple

Source = tuple[int, ...]  # Subword ids, without the EOS token.


class Hypothesis(NamedTuple):
    """Decoding shards store its fields in this order."""

    text: str
    log_probability: float
    length: int  # The number of predicted subwords. A beam search predicts the EOS token too.

    def compute_score(self, length_penalty: float) -> float:
        return float(self.log_probability / self.length**length_penalty)


NBestLists = dict[Source, list[Hypothesis]]  # The list of a source whose scores were not finite is empty.
