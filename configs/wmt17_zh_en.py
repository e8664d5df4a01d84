"""The ensemble paper's WMT17 Chinese to English: Transformer base on 20.6 million distinct pairs.

tensorflow-datasets cannot download CWMT, so set `data.dir`. Without it, `ekd run` lists the files that it needs.
"""

from ml_collections import ConfigDict

from ensemble_kd_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("base")
    config.data.update(source="zh", target="en", tfds="wmt17_translate/zh-en:1.0.0", deduplicate=True)
    config.vocabulary.joint = False
    config.model.norm = "post"
    config.train.update(steps=200_000, clip=0)  # The paper gives no step count.
    config.distil.steps_factor = 1.5
    if config.defaults_version >= 6:
        config.data.augment = 0.0  # As in the paper.
    return config
