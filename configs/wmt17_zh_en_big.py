"""The ensemble paper's WMT17 Chinese to English, with Transformer big."""

from ml_collections import ConfigDict

from ensemble_kd_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("wmt17_zh_en")
    config.model.size = "big"
    config.train.update(batch_tokens=3584 * 8, learning_rate=5e-4, dropout=0.3)
    return config
