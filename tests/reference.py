"""Oracles: a Transformer and its decoding algorithms in plain NumPy, one sentence at a time and without a cache."""

import numpy as np
from scipy.special import erf, expit, log_softmax, logsumexp, softmax

from ensemble_kd_jax.data.vocabulary import BOS_ID, EOS_ID, MASK_ID

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "swish": lambda x: x * expit(x),
}
LENGTH_OFFSET = 128  # The class of Mask-Predict's length classifier for a target as long as its source.


def compute_log_probabilities(model, source, prefix):
    """Return the next-token distribution after BOS and after each token of `prefix`: [len(prefix) + 1, vocabulary]."""
    return compute_outputs(model, source, [BOS_ID, *prefix])[0]


def compute_outputs(model, source, inputs):
    """Return the log-probabilities [len(inputs), vocabulary], and those of Mask-Predict's length classes or None."""
    weights = model.weights
    architecture = model.architecture

    def apply_linear(name, x):
        return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    def apply_norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.scale"] + weights[f"{name}.bias"]

    def apply_attention(name, queries, keys, values, *, is_causal=False):
        heads = []
        head_inputs = (np.split(x, architecture.heads, -1) for x in (queries, keys, values))
        for query, key, value in zip(*head_inputs, strict=True):
            scores = query @ key.T / np.sqrt(query.shape[-1])
            heads.append(softmax(np.where(np.tri(*scores.shape), scores, -np.inf) if is_causal else scores, -1) @ value)
        return apply_linear(f"{name}.output", np.hstack(heads))

    def apply_sublayer(layer, kind, x, encoded):
        if kind == "feedforward":
            hidden = ACTIVATIONS[architecture.activation](apply_linear(f"{layer}.feedforward.up", x))
            return apply_linear(f"{layer}.feedforward.down", hidden)
        name = f"{layer}.{kind}_attention"
        if kind == "cross":
            keys, values = np.split(apply_linear(f"{name}.key_value", encoded), 2, -1)
            return apply_attention(name, apply_linear(f"{name}.query", x), keys, values)
        is_causal = encoded is not None and model.order != "nat"
        return apply_attention(name, *np.split(apply_linear(f"{name}.query_key_value", x), 3, -1), is_causal=is_causal)

    def apply_stack(name, table, tokens, encoded=None):
        width = architecture.width
        angles = np.outer(range(len(tokens)), [1e-4 ** (2 * index / width) for index in range(width // 2)])
        x = table[tokens] * np.sqrt(width) + np.hstack([np.sin(angles), np.cos(angles)])
        for layer in (f"{name}.layers.{index}" for index in range(getattr(architecture, f"{name}_layers"))):
            for kind in ("self", "feedforward") if encoded is None else ("self", "cross", "feedforward"):
                if architecture.norm == "pre":
                    x = x + apply_sublayer(layer, kind, apply_norm(f"{layer}.{kind}_norm", x), encoded)
                else:
                    x = apply_norm(f"{layer}.{kind}_norm", x + apply_sublayer(layer, kind, x, encoded))
        return apply_norm(f"{name}.norm", x) if architecture.norm == "pre" else x

    table = weights["embedding.table"].astype(np.float64)
    encoded = apply_stack("encoder", weights.get("source_embedding.table", table), [*source, EOS_ID])
    length_scores = log_softmax(apply_linear("length", encoded.mean(0))) if model.order == "nat" else None
    logits = apply_stack("decoder", table, inputs, encoded) @ table.T + weights.get("output_bias", 0)
    return log_softmax(logits, -1), length_scores


def average_distributions(ensemble, source, prefix):
    """Return the logarithm of the weighted mean of the members' next-token probabilities."""
    member_scores = [compute_log_probabilities(member, source, prefix) for member in ensemble.members]
    return logsumexp(member_scores, axis=0, b=np.reshape(ensemble.mixture_weights, (-1, 1, 1)))


def score_pair(ensemble, source, target):
    """Return the log-probability of `target` and the EOS token."""
    target = list(target)[::-1] if ensemble.order == "r2l" else list(target)
    return average_distributions(ensemble, source, target)[range(len(target) + 1), [*target, EOS_ID]].sum()


def run_beam_search(ensemble, source, beam_size, max_length):
    """Run fairseq's beam search. Return (tokens in generation order, log-probability) in the order of finishing."""
    vocabulary = ensemble.vocabularies.target
    active = [([], 0.0)]
    finished = []
    for step in range(max_length + 1):
        candidates = []
        for prefix, total in active:
            scores = total + average_distributions(ensemble, source, prefix)[-1]
            has_text = not vocabulary.is_blank[prefix].all()
            is_allowed = ~vocabulary.is_banned & (step < max_length) & (~vocabulary.is_blank | has_text | (step == 0))
            is_allowed[EOS_ID] = has_text
            candidates += [(scores[token], prefix, token) for token in np.flatnonzero(is_allowed)]
        candidates = sorted(candidates, reverse=True)[: 2 * beam_size]
        finished += [(prefix, total) for total, prefix, token in candidates[:beam_size] if token == EOS_ID]
        active = [([*prefix, int(token)], total) for total, prefix, token in candidates if token != EOS_ID][:beam_size]
        if len(finished) >= beam_size:
            break
    return finished[:beam_size]


def run_mask_predict(ensemble, source, beam_size, passes, max_length):
    """Return (tokens, log-probability) for each of the `beam_size` most probable lengths, best first."""

    def average_outputs(inputs, output_index):
        members = zip(ensemble.members, ensemble.mixture_weights, strict=True)
        return np.log(
            sum(weight * np.exp(compute_outputs(member, source, inputs)[output_index]) for member, weight in members)
        )

    vocabulary = ensemble.vocabularies.target
    lengths = [len(source) + index - LENGTH_OFFSET for index in np.argsort(-average_outputs([EOS_ID], 1))]
    hypotheses = []
    for length in [length for length in lengths if 0 < length <= max_length][:beam_size]:
        tokens = np.zeros(length, int)
        scores = np.zeros(length)
        for pass_index in range(passes):
            masked = np.argsort(scores, kind="stable")[: max(1, length * (passes - pass_index) // passes)]
            tokens[masked] = MASK_ID
            predictions = np.where(vocabulary.is_banned, -np.inf, average_outputs([*tokens, EOS_ID], 0)[:-1])
            predictions[-1, vocabulary.is_blank] = -np.inf
            tokens[masked] = predictions[masked].argmax(-1)
            scores[masked] = predictions[masked].max(-1)
        hypotheses.append((tokens.tolist(), scores.sum()))
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis[1] / len(hypothesis[0]))
