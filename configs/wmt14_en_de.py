"""The ensemble paper's WMT14 English to German: Transformer big on 4.5 million pairs."""

from ml_collections import ConfigDict

from ensemble_kd_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("big")
    config.data.update(source="en", target="de", tfds="wmt14_translate/de-en:1.0.0")
    config.model.norm = "post"
    # The paper's batch is 3,584 tokens on each of 8 GPUs, accumulated 16 times. It gives no step count.
    config.train.update(batch_tokens=3584 * 8 * 16, learning_rate=1e-3, steps=30_000, validate_every=1000, clip=0)
    config.distil.steps_factor = 1.5
    if config.defaults_version >= 6:
        config.data.augment = 0.0  # As in the paper.
    return config
