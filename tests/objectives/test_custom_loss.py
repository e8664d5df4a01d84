"""A custom loss's digest changes with anything that the loss reads, and with nothing else."""

import collections
import dataclasses
import enum
import functools
import operator
import sys
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from jax.scipy.stats import laplace, norm

from ensemble_kd_jax.objectives.custom_loss import CustomLoss


def compute_digest(value):
    return CustomLoss.from_function(lambda prediction: value(prediction.logits)).digest


def scale_logits(logits, factor=2):
    return factor * logits


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, logits):
        return self.factor * logits

    def divide_logits(self, logits):
        return logits / self.factor


class Shifter(Scaler):
    def __call__(self, logits):
        return self.factor + logits


@dataclasses.dataclass
class Settings:
    power: int = 2

    def __call__(self, logits):
        return logits**self.power


class Temperatures(NamedTuple):
    student: float
    teacher: float


class Reduction(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


def create_with_class_attribute(value):
    @dataclasses.dataclass
    class Loss:
        factor: ClassVar[int] = value

    return Loss()


def create_callable_tuple(function):
    class Loss(NamedTuple):
        factor: int

        def __call__(self, logits):
            return function(logits)

    return Loss(1)


def create_with_derivative(factor):
    function = jax.custom_jvp(scale_logits)
    function.defjvp(lambda primals, tangents: (scale_logits(*primals), factor * tangents[0]))
    return function


def create_with_attribute(value):
    def read_attribute(logits):
        return read_attribute.factor * logits

    read_attribute.factor = value
    return read_attribute


def create_values():
    values = [scale_logits, jax.grad(scale_logits), jnp.abs, np.abs, abs, jnp.log, np.log, *Reduction]
    values += [jax.nn.softmax, scipy.special.softmax, Scaler(1).divide_logits, Scaler(1).__call__, Shifter(1)]
    for distribution in (norm, laplace, scipy.stats.norm, scipy.stats.laplace):
        values += [distribution.logpdf, functools.partial(distribution.logpdf, scale=2)]
    values += [jax.jit(functools.partial(norm.logpdf, scale=3)), jax.jit(functools.partial(laplace.logpdf, scale=3))]
    values += [np.ones(2, dtype) for dtype in (np.float32, np.float16, jnp.bfloat16, np.complex64)]
    values += [create_callable_tuple(jnp.sin), create_callable_tuple(jnp.cos)]
    for number in (2, 3):
        values += [Scaler(number), Scaler(number).divide_logits, Settings(number), Settings(number).__call__]
        values += [jax.vmap(scale_logits, number), optax.linear_schedule(0, 1, number), operator.itemgetter(number)]
        values += [scipy.stats.norm(0, number).logpdf, {"factor": number}.get, {number, "a"}, jax.random.key(number)]
        values += [jax.jit(Scaler(number + 2)), collections.defaultdict(Scaler(number)), np.full(2, number).dot]
        values += [create(number) for create in (create_with_class_attribute, create_with_derivative)]
        values += [create_with_attribute(number), jax.checkpoint(Scaler(number)), jnp.vectorize(Scaler(number))]
    return values


def test_losses_that_close_over_different_values_have_distinct_and_repeatable_digests():
    digests = list(map(compute_digest, values := create_values()))
    assert [value for value, digest in zip(values, digests, strict=True) if digests.count(digest) > 1] == []
    np.random.random()  # SciPy's distributions refer to the global generator.
    assert list(map(compute_digest, create_values())) == digests


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="a digest depends on the version's bytecode")
def test_unambiguous_losses_keep_their_format_1_digests():
    expected_digests = [
        (jnp, "6e6c1723"),
        (jnp.abs, "5ae57dbf"),
        (jnp.add, "ae582525"),
        (jnp.float32, "aab630d5"),
        (np.float32, "aab630d5"),
        (jax.nn.relu, "3c7d8ec3"),
        (jax.nn.log_softmax, "91da3454"),
        (jax.lax.stop_gradient, "db57f999"),
        (optax.softmax_cross_entropy, "b7668f11"),
        (scale_logits, "11fd97f5"),
        (jax.jit(scale_logits), "11fd97f5"),
        (functools.partial(scale_logits, factor=3), "869bccbc"),
        (Settings(3), "5acfcdba"),
        (Temperatures(1.0, 2.0), "cc3ec000"),
        ({"a": [1, None]}, "90584022"),
        (np.arange(3.0), "8031cb07"),
    ]
    assert [(value, compute_digest(value)[:8]) for value, _ in expected_digests] == expected_digests
