"""English to German image captions: 29,000 pairs, which two CPU cores can take through SWEL."""

from ml_collections import ConfigDict

from ensemble_kd_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("tiny")
    config.data.update(source="en", target="de", download="multi30k")
    # Trained twice as long on so little text, the control needs more dropout to be a fair baseline.
    config.distil.control_dropout = 0.3
    config.distil.dropout_factor = 0.5  # For every recipe: the published scores are measured with it.
    return config
