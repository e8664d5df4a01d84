"""Transformer big with its usual WMT settings, for millions of pairs on accelerators."""

from ml_collections import ConfigDict

from ensemble_kd_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("base")
    config.model.size = "big"
    config.train.update(learning_rate=5e-4, dropout=0.3)
    return config
