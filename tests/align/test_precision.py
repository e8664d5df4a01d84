"""The alignment's matrix multiplications, as lowered for a TPU."""

import re

import jax
import numpy as np
import optax
import pytest
from jax import export

from ensemble_kd_jax.align import adversarial, csls, skip_gram
from ensemble_kd_jax.config.transfer import AlignConfig

VECTORS = np.ones((32, 4), np.float32)


def build_csls_call():
    return csls._jitted_select_top_keys, (VECTORS, VECTORS, VECTORS[:, 0], 2)


def build_adversarial_call():
    config = AlignConfig(discriminator_steps=1)
    layers = [(VECTORS[:4], VECTORS[0]), (VECTORS[:4, :1], VECTORS[0, :1])]
    states = jax.eval_shape(lambda: adversarial._init_states(config, VECTORS[:4], layers))
    indices = np.zeros((1, len(VECTORS)), np.int32)
    batch = adversarial.MappingBatch(VECTORS, VECTORS, indices, indices, np.ones((1, 2, *VECTORS.shape), np.float32))
    return adversarial._jitted_step, (config, states, (VECTORS, VECTORS), batch)


def build_skip_gram_call():
    parameters = skip_gram.Parameters(VECTORS, VECTORS[:2])
    corpus = np.array([0, 1, skip_gram.SEPARATOR] * 1000)
    _, batch = next(skip_gram.generate_batches(corpus, np.array([1000, 1000]), 1, np.random.default_rng(0)))
    state = jax.eval_shape(optax.adagrad(0.1).init, parameters)
    return skip_gram._jitted_update, (parameters, state, skip_gram.build_feature_matrix("ab"), batch, 0.1)


@pytest.mark.parametrize("build_call", [build_csls_call, build_adversarial_call, build_skip_gram_call])
def test_matrix_multiplications_keep_float32_precision(build_call):
    function, arguments = build_call()
    module = export.export(jax.jit(function.function, **function.options), platforms=["tpu"])(*arguments).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", module)
    assert products and all("[HIGHEST, HIGHEST]" in product for product in products)
