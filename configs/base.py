"""Transformer base with its usual WMT settings, for millions of pairs on accelerators."""

from ml_collections import ConfigDict

from ensemble_kd_jax.config.loading import get_default_config


def get_config() -> ConfigDict:
    config = get_default_config()
    config.vocabulary.size = 32_000
    config.model.size = "base"
    config.train.update(
        steps=100_000,
        batch_tokens=32_768,
        learning_rate=7e-4,
        warmup=4000,
        schedule="inverse_sqrt",
        dropout=0.1,
        validate_every=2000,
        patience=10,
        average=5,
    )
    config.decode.length_penalty = 0.6
    return config
