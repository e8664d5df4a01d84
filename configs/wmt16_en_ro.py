"""The ensemble paper's WMT16 English to Romanian: Transformer base on 600,000 pairs.

tensorflow-datasets cannot download SETimes, so set `data.dir`. Without it, `ekd run` lists the files that it needs.
"""

from ml_collections import ConfigDict

from ensemble_kd_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("base")
    config.data.update(source="en", target="ro", tfds="wmt16_translate/ro-en:1.0.0")
    config.model.norm = "post"
    # The paper gives no dropout or step count. These suit a corpus of this size.
    config.train.update(dropout=0.3, steps=30_000, validate_every=1000, clip=0)
    config.distil.steps_factor = 1.5
    if config.defaults_version >= 6:
        config.data.augment = 0.0  # As in the paper.
    return config
