"""Packing, and the stream of training batches."""

import functools
from collections import Counter

import numpy as np
import pytest

from ensemble_kd_jax.data import packing, text
from ensemble_kd_jax.data.batching import BatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.data.vocabulary import BOS_ID, EOS_ID


def generate_corpus(seed, pair_count, outlier_count=0):
    """Pair n's source repeats 10 + n, and its target counts up from there."""
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.gamma(5, rng.uniform(1, 5), pair_count) + 1, np.full(outlier_count, 400))
    ratio = rng.uniform(0.5, 2)
    sources = [[10 + n] * max(1, int(length * ratio * rng.uniform(0.8, 1.2))) for n, length in enumerate(lengths)]
    targets = [list(range(10 + n, 10 + n + int(length))) for n, length in enumerate(lengths)]
    return Corpus.from_sentences(sources, targets), sources, targets


@pytest.mark.parametrize(
    ("seed", "pair_count", "outlier_count"), [(0, 1, 0), (1, 7, 0), (2, 3000, 0), (3, 3000, 2), (4, 2, 9)]
)
def test_every_pair_is_packed_once_and_fits(seed, pair_count, outlier_count):
    corpus, _, _ = generate_corpus(seed, pair_count, outlier_count)
    buckets = packing.pack_corpus(corpus)
    assert sorted(np.concatenate([bucket.pair_indices for bucket in buckets])) == list(range(len(corpus)))
    for bucket in buckets:
        for side in ("source", "target"):
            row_lengths = np.add.reduceat(corpus.pairs[f"{side}_length"][bucket.pair_indices] + 1, bucket.offsets[:-1])
            assert row_lengths.max() <= getattr(bucket, f"{side}_length")
            assert len(bucket) < 100 or row_lengths.mean() > 0.95 * getattr(bucket, f"{side}_length")


@pytest.mark.parametrize("order", ["l2r", "r2l"])
def test_batches_contain_every_pair_intact_and_equally_often(order):
    corpus, sources, targets = generate_corpus(5, 200, 3)
    buckets = packing.pack_corpus(corpus)
    batches = BatchLoader(corpus, buckets, 500, order=order, seed=1)
    pair_counts = Counter()
    shapes = set()
    for batch in map(batches.__getitem__, range(200)):
        shapes.add((batch.source.shape, batch.labels.shape))
        assert ((batch.weights > 0) == (batch.target_segments > 0)).all()
        for segment in range(1, batch.target_segments.max() + 1):
            in_source = batch.source_segments == segment
            in_target = batch.target_segments == segment
            pair_index = batch.source[in_source][0] - 10
            target = targets[pair_index][:: -1 if order == "r2l" else 1]
            assert batch.source[in_source].tolist() == [*sources[pair_index], EOS_ID]
            assert batch.labels[in_target].tolist() == [*target, EOS_ID]
            assert batch.inputs[in_target].tolist() == [BOS_ID, *target]
            assert batch.target_positions[in_target].tolist() == list(range(len(target) + 1))
            assert in_source.any(1).tolist() == in_target.any(1).tolist()
            pair_counts[pair_index] += 1
    assert len(shapes) == len(buckets) == 2
    assert len(pair_counts) == len(corpus) and max(pair_counts.values()) - min(pair_counts.values()) <= 2


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    corpus, _, _ = generate_corpus(6, 200)
    create_loader = functools.partial(BatchLoader, corpus, packing.pack_corpus(corpus), 500, "l2r")
    loader = create_loader(seed=1)
    batches = [loader[step] for step in range(40)]
    np.testing.assert_equal(create_loader(seed=1)[39], batches[39])
    assert (create_loader(seed=2)[39].labels != batches[39].labels).any()
    assert len({int(seed) for batch in batches for seed in batch.seeds}) == 40 * len(batches[0].seeds)


def test_multi30k_is_read_completely(shared_data_directory):
    paths = [shared_data_directory / "multi30k" / f"train.{language}.gz" for language in ("en", "de")]
    rows = list(text.read_parallel(paths))
    assert len(rows) == 29_000 and "\t" in rows[7365][1]
