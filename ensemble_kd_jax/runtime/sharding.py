"""The device mesh of a training run, and arrays on it.

A batch's rows are split over all devices. The devices along FSDP_AXIS hold one copy of the parameters between them,
each matrix split along its last axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ensemble_kd_jax.errors import UserError

DATA_AXIS = "data"
FSDP_AXIS = "fsdp"
MESH_AXES = DATA_AXIS, FSDP_AXIS
REPLICATED = PartitionSpec()
MICRO_BATCH_SPEC = PartitionSpec(None, MESH_AXES)  # Of arrays shaped [micro-batches, rows, ...].


def create_mesh(devices: Sequence[Any], shard_count: int = 1) -> Mesh:
    """Each `shard_count` consecutive `devices` hold one copy of the parameters. With 0, all of them do."""
    if shard_count and len(devices) % shard_count:
        raise UserError(f"train.shards is {shard_count}, which does not divide the {len(devices)} device(s) here.")
    grid = np.array(devices).reshape(-1, shard_count or len(devices))
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * 2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedArray:
    """An array whose last axis is split along FSDP_AXIS. Inside `shard_map`, `gather_shards` reassembles it."""

    array: Any


def _is_sharded(x: Any) -> bool:
    return isinstance(x, ShardedArray)


def mark_sharded(tree: Any, shard_count: int, min_ndim: int = 2) -> Any:
    """Wrap the arrays of `tree` that have `min_ndim` axes and whose last axis `shard_count` divides."""

    def mark_array(x: Any) -> Any:
        is_divisible = shard_count > 1 and x.ndim >= min_ndim and x.shape[-1] % shard_count == 0
        return ShardedArray(x) if is_divisible else x

    return jax.tree.map(mark_array, tree)


def remove_marks(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.array if _is_sharded(x) else x, tree, is_leaf=_is_sharded)


def get_partition_specs(tree: Any) -> Any:
    """A PartitionSpec for each array of a marked `tree`."""

    def get_spec(x: Any) -> Any:
        return ShardedArray(PartitionSpec(*[None] * (x.array.ndim - 1), FSDP_AXIS)) if _is_sharded(x) else REPLICATED

    return jax.tree.map(get_spec, tree, is_leaf=_is_sharded)


def gather_shards(tree: Any) -> Any:
    """Inside `shard_map`, all-gather the marked arrays. The gradient of this is a reduce-scatter."""

    def gather_array(x: Any) -> Any:
        return lax.all_gather(x.array, FSDP_AXIS, axis=x.array.ndim - 1, tiled=True) if _is_sharded(x) else x

    return jax.tree.map(gather_array, tree, is_leaf=_is_sharded)


def sum_over_replicas(tree: Any) -> Any:
    """Inside `shard_map`, sum each array of a marked `tree` over the devices that hold the same part of it."""
    return jax.tree.map(lambda x: lax.psum(x, DATA_AXIS if _is_sharded(x) else MESH_AXES), tree, is_leaf=_is_sharded)


def put_on_mesh(tree: Any, mesh: Mesh) -> Any:
    """Transfer a marked `tree`, of which every host has a whole copy, to `mesh`."""

    def put_array(x: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(mesh, spec)
        if sharding.is_fully_addressable:
            return jax.device_put(x, sharding)
        # `device_put` would broadcast all of it, to check that the hosts agree.
        return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

    return jax.tree.map(put_array, tree, get_partition_specs(tree))


def copy_to_host(tree: Any) -> Any:
    """Whole NumPy copies of the arrays of `tree`. Every host must call this."""
    if all(x.is_fully_addressable for x in jax.tree.leaves(tree)):
        return jax.tree.map(np.array, jax.copy_to_host_async(tree))
    return jax.tree.map(np.array, multihost_utils.process_allgather(tree, tiled=True))


def copy_local_parts(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    """NumPy copies of this host's part of the first replica of each array that it has a part of.

    No device communicates. Concatenated along the last axis in host order, the hosts' parts are the whole array.
    """

    def list_parts(x: Any) -> list[Any]:
        shards = (shard for shard in x.addressable_shards if shard.replica_id == 0)
        return [shard.data for shard in sorted(shards, key=lambda shard: shard.index[-1].start or 0)]

    shards = {name: list_parts(x) for name, x in arrays.items()}
    return {name: np.concatenate(parts, -1) for name, parts in jax.copy_to_host_async(shards).items() if parts}


def reduce_any(flags: Sequence[bool]) -> list[bool]:
    """Return whether each flag is set on any host, through the devices. Every host must call this."""
    return list(map(bool, multihost_utils.process_allgather(np.array(flags, np.int32)).any(0)))
