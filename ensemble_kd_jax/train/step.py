"""One training step: the gradient of a batch, accumulated over micro-batches, and the optimizer's update."""

import abc
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding

from ensemble_kd_jax.config.training import Optimizer, TrainConfig
from ensemble_kd_jax.data.batching import Batch
from ensemble_kd_jax.nn.layers import gather_outside_layers
from ensemble_kd_jax.nn.ops import Weights
from ensemble_kd_jax.objectives.base import LossTerms, Objective
from ensemble_kd_jax.runtime import sharding
from ensemble_kd_jax.runtime.backend import Backend, replicate_lazily
from ensemble_kd_jax.runtime.compilation import JitFunction
from ensemble_kd_jax.runtime.cpu.layout import ParameterLayout
from ensemble_kd_jax.runtime.sharding import FSDP_AXIS, MESH_AXES, MICRO_BATCH_SPEC, REPLICATED
from ensemble_kd_jax.train.optimizer import Hyperparameters, TrainState, compute_gradient_norm, create_optimizer

MIN_TOKENS_PER_CORE = 256
NEGLIGIBLE_PADDING_FRACTION = 0.02  # Not worth another micro-batch, which accumulates the whole gradient again.
Metrics = dict[str, Array]


class GradientSums(NamedTuple):
    gradient: Weights  # Of the sum of the loss.
    terms: LossTerms


class Trainer(abc.ABC):
    """Holds a training run's state on the devices, and updates it with all of them at once."""

    def __init__(self, objective: Objective, train_config: TrainConfig, backend: Backend) -> None:
        self._objective = objective
        self._train_config = train_config
        self._backend = backend
        self._mesh = sharding.create_mesh(backend.devices, train_config.shards)
        self._micro_batch_tokens = train_config.micro_tokens or backend.get_micro_batch_tokens(
            objective.network_config.architecture, objective.compute
        )

    @abc.abstractmethod
    def copy_state(self) -> TrainState:
        """Copy the whole state to the host. Every host must call this."""

    def copy_weights(self) -> Weights:
        """Copy the whole weights to the host. Every host must call this."""
        return self.copy_state().weights

    def copy_local_state(self) -> dict[str, Weights]:
        """Copy this host's part of `TrainState.to_dict`, as `sharding.copy_local_parts` defines it."""
        return self.copy_state().to_dict()

    @abc.abstractmethod
    def run_step(self, batch: Batch, step: int, frozen_names: frozenset[str] = frozenset()) -> Metrics:
        """Update the weights by one step.

        Args:
            batch: This host's rows of the batch.
            step: Its number, counted from 1.
            frozen_names: The weights that do not change in this step.

        Returns:
            The mean of each loss term, and "gradient_norm". They may still be being computed.
        """

    def _get_hyperparameters(self, step: int) -> np.ndarray:
        return np.array(Hyperparameters.from_config(self._train_config, step), np.float32)

    def _partition_batch(self, batch: Batch, partition_count: int) -> list[Batch]:
        """Split `batch` into partitions shaped [micro-batches, rows, ...], with few micro-batches and padding rows."""
        device_count = len(self._mesh.local_devices)
        row_count, row_length = batch.labels.shape
        rows_per_device = math.ceil(row_count / (partition_count * device_count))
        min_count = math.ceil(rows_per_device / math.ceil(self._micro_batch_tokens / row_length))
        micro_batch_count = min(
            range(min_count, 2 * min_count),
            key=lambda count: max(-rows_per_device % count, NEGLIGIBLE_PADDING_FRACTION * rows_per_device),
        )
        shape = partition_count, micro_batch_count, math.ceil(rows_per_device / micro_batch_count) * device_count

        def split_rows(x: np.ndarray) -> np.ndarray:
            padding = np.zeros((math.prod(shape) - row_count, *x.shape[1:]), x.dtype)
            return np.concatenate([x, padding]).reshape(*shape, *x.shape[1:])

        partitions = jax.tree.map(split_rows, batch)
        return [jax.tree.map(operator.itemgetter(index), partitions) for index in range(partition_count)]


class MeshTrainer(Trainer):
    """One compiled call on all devices makes the whole update."""

    def __init__(
        self, objective: Objective, loss_inputs: Any, train_config: TrainConfig, state: TrainState, backend: Backend
    ) -> None:
        super().__init__(objective, train_config, backend)
        shard_count = self._mesh.shape[FSDP_AXIS]
        self._state = sharding.remove_marks(sharding.put_on_mesh(sharding.mark_sharded(state, shard_count), self._mesh))
        self._loss_inputs = sharding.put_on_mesh(objective.mark_sharded(loss_inputs, shard_count), self._mesh)

    def copy_state(self) -> TrainState:
        state: TrainState = sharding.copy_to_host(self._state)
        return state

    def copy_weights(self) -> Weights:
        weights: Weights = sharding.copy_to_host(self._state.weights)
        return weights

    def copy_local_state(self) -> dict[str, Weights]:
        return {key: sharding.copy_local_parts(arrays) for key, arrays in self._state.to_dict().items()}

    def run_step(self, batch: Batch, step: int, frozen_names: frozenset[str] = frozenset()) -> Metrics:
        (partition,) = self._partition_batch(batch, 1)
        micro_batches = jax.make_array_from_process_local_data(NamedSharding(self._mesh, MICRO_BATCH_SPEC), partition)
        static = self._objective, self._mesh.abstract_mesh, self._train_config.optimizer, frozen_names
        hyperparameters = self._get_hyperparameters(step)
        self._state, metrics = train_step(*static, self._state, self._loss_inputs, micro_batches, hyperparameters)
        return metrics


class CoreTrainer(Trainer):
    """Each CPU core has its own client, so the two halves of `train_step` are separate calls.

    The state is packed, and weights and gradients pass between the clients as NumPy views.
    """

    def __init__(
        self, objective: Objective, loss_inputs: Any, train_config: TrainConfig, state: TrainState, backend: Backend
    ) -> None:
        super().__init__(objective, train_config, backend)
        self._get_loss_inputs = replicate_lazily(loss_inputs)
        self._pack_state(state, frozenset())

    def _pack_state(self, state: TrainState, frozen_names: frozenset[str]) -> None:
        self._layout = ParameterLayout.from_weights(state.weights, frozen_names)
        packed = state.map_weights(lambda weights: self._layout.pack_weights(weights, np))
        self._state: TrainState = sharding.put_on_mesh(packed, self._mesh)

    def copy_state(self) -> TrainState:
        packed: TrainState = sharding.copy_to_host(self._state)
        return packed.map_weights(self._layout.unpack_weights)

    def run_step(self, batch: Batch, step: int, frozen_names: frozenset[str] = frozenset()) -> Metrics:
        def accumulate_partition(device: Any, partition: Batch) -> GradientSums:
            weights = jax.tree.map(np.asarray, self._state.weights)
            sums = _accumulate_on_core(self._objective, self._layout, weights, self._get_loss_inputs(device), partition)
            return GradientSums(*jax.tree.map(np.asarray, sums))

        if self._layout.find_groups(frozen_names) is None:
            self._pack_state(self.copy_state(), frozen_names)
        backend = self._backend
        core_count = min(len(backend.worker_devices), batch.labels.size // MIN_TOKENS_PER_CORE, len(batch.labels))
        jobs = [backend.submit(accumulate_partition, part) for part in self._partition_batch(batch, max(1, core_count))]
        arguments = self._layout.find_groups(frozen_names), self._state, [job.result() for job in jobs]
        hyperparameters = self._get_hyperparameters(step)
        # On a worker's thread, whose allocator keeps large buffers from step to step.
        job = backend.submit(lambda _: _apply_on_core(self._train_config.optimizer, *arguments, hyperparameters))
        self._state, metrics = job.result()
        return metrics


def create_trainer(
    objective: Objective, loss_inputs: Any, train_config: TrainConfig, state: TrainState, backend: Backend
) -> Trainer:
    trainer_type = CoreTrainer if backend.has_core_workers else MeshTrainer
    return trainer_type(objective, loss_inputs, train_config, state, backend)


def _accumulate_gradients(objective: Objective, weights: Any, loss_inputs: Any, micro_batches: Batch) -> GradientSums:
    """Sum over one device's micro-batches. The gradient of a sharded weight is sharded in the same way."""

    def compute_loss(weights: Any, batch: Batch) -> tuple[Array, LossTerms]:
        terms = objective(gather_outside_layers(weights), loss_inputs, batch)
        return terms["loss"][0], terms

    def add_micro_batch(total: Any, batch: Batch) -> tuple[Any, LossTerms]:
        gradient, terms = jax.grad(compute_loss, has_aux=True)(weights, batch)
        return optax.tree.add(total, gradient), terms

    gradient, terms = lax.scan(add_micro_batch, optax.tree.zeros_like(weights), micro_batches)
    return GradientSums(gradient, jax.tree.map(jnp.sum, terms))


def _apply_gradients(
    optimizer_name: Optimizer,
    frozen_names: frozenset[str],
    state: TrainState,
    parts: Sequence[GradientSums],
    hyperparameters: Array,
) -> tuple[TrainState, Metrics]:
    gradient, terms = functools.reduce(optax.tree.add, parts)
    scale = 1 / terms["loss"][1]
    optimizer = create_optimizer(Hyperparameters(*hyperparameters), frozen_names, optimizer_name)
    gradient = optax.tree.scale(scale, gradient)
    updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, state.weights)
    metrics = {name: total / count for name, (total, count) in terms.items()}
    metrics["gradient_norm"] = compute_gradient_norm(gradient, frozen_names)
    return TrainState(optax.apply_updates(state.weights, updates), optimizer_state), metrics


@functools.partial(JitFunction, static_argnums=(0, 1))
def _accumulate_on_core(
    objective: Objective, layout: ParameterLayout, packed: Weights, loss_inputs: Any, micro_batches: Batch
) -> GradientSums:
    gradient, terms = _accumulate_gradients(objective, layout.unpack_weights(packed), loss_inputs, micro_batches)
    return GradientSums(layout.pack_weights(gradient), terms)


_apply_on_core = JitFunction(_apply_gradients, static_argnums=(0, 1), donate_argnums=2)


@functools.partial(JitFunction, static_argnums=(0, 1, 2, 3), donate_argnums=4)
def train_step(
    objective: Objective,
    mesh: AbstractMesh,
    optimizer_name: Optimizer,
    frozen_names: frozenset[str],
    state: TrainState,
    loss_inputs: Any,
    micro_batches: Batch,
    hyperparameters: Array,
) -> tuple[TrainState, Metrics]:
    """The whole update on `mesh`. The new state takes the buffers and the shardings of `state`."""

    def accumulate_on_device(weights: Any, loss_inputs: Any, micro_batches: Batch) -> GradientSums:
        gradient, terms = _accumulate_gradients(objective, weights, loss_inputs, micro_batches)
        return GradientSums(sharding.sum_over_replicas(gradient), lax.psum(terms, MESH_AXES))

    marked_state = sharding.mark_sharded(state, mesh.shape[FSDP_AXIS])
    specs = sharding.get_partition_specs(marked_state)
    accumulate = jax.shard_map(
        accumulate_on_device,
        mesh=mesh,
        in_specs=(specs.weights, sharding.get_partition_specs(loss_inputs), MICRO_BATCH_SPEC),
        out_specs=GradientSums(specs.weights, REPLICATED),  # type: ignore[arg-type]
        check_vma=False,
    )
    sums = sharding.remove_marks(accumulate(marked_state.weights, loss_inputs, micro_batches))
    state, metrics = _apply_gradients(optimizer_name, frozen_names, state, [sums], hyperparameters)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), sharding.remove_marks(specs))
    return lax.with_sharding_constraint(state, shardings), metrics
