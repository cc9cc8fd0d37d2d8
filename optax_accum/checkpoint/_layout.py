"""Converts a state between its per-device form and one that does not depend on the devices.

With `axis_name`, each device holds its own part of a window's sum. `fold` adds up the parts.
`spread` gives each new device a copy of the total, marked so that only one of them counts it:

    on 2 devices                  folded             on 3 devices
    buffer [[1.], [3.]]           buffer [4.]        buffer [[4.], [4.], [4.]]
    owners [[0, 2], [1, 2]]       owners None        owners [[0, 1], [0, 1], [0, 1]]

Under `pmap`, every other leaf has a leading axis of replicas too, which `fold` drops if they are
equal. If `pmap` spans several processes, each process holds only the rows of its own devices. The
last functions of this file convert between those local rows and one global array.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optax_accum._state import sums
from optax_accum._state.reader import States
from optax_accum._state.states import AccumulateState
from optax_accum._util import boxes
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _processes

_ONE_ROW_PER_DEVICE = jax.P("devices")


def fold(tree: Tree) -> Tree:
    """Adds up the per-device sums of `accumulate(axis_name=...)`, for saving.

    The result is the state that the same `accumulate` without `axis_name` would have. If `tree`
    comes from `pmap`, every leaf whose replicas are equal also loses its leading axis. A tree
    without per-device sums is returned as it is. In a multi-process run, every process calls it.

    Args:
        tree: An optimizer state with all its devices' parts, or any tree that holds one.

    Raises:
        ValueError: If a device's part of an open window is missing, as after taking replica 0.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> from optax_accum.checkpoint import fold
        >>> tx = oa.accumulate(optax.sgd(0.1), 4, axis_name="data")
        >>> add = lambda grad: tx.update(grad, tx.init(0.0), weight=1)[1]
        >>> print(fold(jax.vmap(add, axis_name="data")(jnp.array([1.0, 3.0]))).buffer)
        4.0
    """
    scalar = replicated_scalar(tree)

    def has_replicas(leaf: Any) -> bool:
        """Whether `leaf` has the leading axes and the number of devices that `pmap` gives."""
        if scalar is None or not isinstance(leaf, jax.Array | np.ndarray):
            return False
        has_leading_axes = leaf.shape[: scalar.ndim] == scalar.shape
        return has_leading_axes and _device_count(leaf) == _device_count(scalar)

    if is_multiprocess_pmap(scalar):
        tree = jax.tree.map(lambda x: _to_global_rows(x) if has_replicas(x) else x, tree)
        scalar = replicated_scalar(tree)

    def one_replica(leaf: Any) -> Any:
        """Returns the first replica of `leaf` if all are equal, and otherwise `leaf` itself."""
        if not has_replicas(leaf):
            return leaf
        first = leaf[(0,) * scalar.ndim]
        both_nan = (leaf != leaf) & (first != first)
        is_equal = (leaf == first) | both_nan
        return first if is_equal.all() else leaf

    return States(tree).map_all(lambda x: sums.layout_of(x).fold(one_replica, to_host), one_replica)


def spread(folded: Tree, like: Tree) -> Tree:
    """Undoes `fold` for the devices of `like`, however many they are.

    Args:
        folded: What `fold` returned.
        like: The same tree as this run needs it, such as from `init_sharded`, or replicated for
            `pmap`. Only its shapes and shardings are read, so it may be abstract.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> from optax_accum.checkpoint import fold, spread
        >>> state = oa.accumulate(optax.sgd(0.1), 4, axis_name="data").init(jnp.zeros(3))
        >>> fold(state).buffer.shape, spread(fold(state), like=state).buffer.shape
        ((3,), (1, 3))
    """
    scalar = replicated_scalar(like)

    def spread_sum(state: AccumulateState, target: AccumulateState) -> AccumulateState:
        """Returns the folded `state` with its sum laid out for the devices of `target`."""
        target_layout = sums.layout_of(target)
        has_plain_sum = type(sums.layout_of(state)) is sums.SumLayout
        if has_plain_sum and isinstance(target_layout, sums.PerDeviceSum):
            jax.tree.map_with_path(_check_shape, state.buffer, folded_like(target).buffer)
        return target_layout.spread(state, _place)

    def spread_leaf(path: jax.tree_util.KeyPath, leaf: Any, target: Any) -> Any:
        """Returns `leaf` with the shape and placement of `target`, if that is an array."""
        if not isinstance(target, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
            return leaf
        if is_multiprocess_pmap(scalar) and _is_global_shape(np.shape(leaf), target):
            leaf = _to_local_rows(leaf)
        _check_shape(path, leaf, target, np.ndim(scalar))
        if isinstance(target, np.ndarray):
            return np.broadcast_to(leaf, target.shape).copy()
        return _place(leaf, target)

    with_spread_sums = States(folded).map_accumulators(spread_sum, like)
    return jax.tree.map_with_path(spread_leaf, with_spread_sums, like)


def folded_like(like: Tree) -> Tree:
    """Returns `like` with each per-device buffer abstract, and shaped as `fold` would shape it."""

    def drop_axes(leaf: Any, count: int) -> jax.ShapeDtypeStruct:
        """Returns an abstract `leaf` without its first `count` axes."""
        sharding = _without_leading_axes(committed_sharding(leaf), count)
        return jax.ShapeDtypeStruct(leaf.shape[count:], leaf.dtype, sharding=sharding)

    return States(like).map_accumulators(lambda x: sums.layout_of(x).folded_like(drop_axes))


def replicated_scalar(tree: Tree) -> Any:
    """Returns a scalar of an `AccumulateState` to which `pmap` has added axes, or else `None`.

    Its shape, such as `[devices]`, is that of the leading axes of every replicated leaf in `tree`.
    """
    for state in States(tree).accumulators:
        scalar = boxes.unbox(state.window.total_weight)
        if state.axes.content and scalar.ndim:
            return scalar
    return None


def committed_sharding(leaf: object) -> Sharding | None:
    """Returns the sharding of `leaf`, or `None` if it has none or jit is still free to move it.

    The result of an eager `init`, for example, is not committed to its device.
    """
    if isinstance(leaf, jax.Array) and not leaf.committed:
        return None
    return getattr(leaf, "sharding", None)


def to_host(array: object) -> np.ndarray:
    """Returns all of `array` in NumPy. If it spans processes, all of them must call this."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def _check_shape(
    path: jax.tree_util.KeyPath, leaf: Any, target: Any, replica_ndim: int = 0
) -> None:
    """Raises `ValueError` unless `leaf` is shaped like `target`, or like one of its replicas.

    The first `replica_ndim` axes of `target` index the replicas. `path` names the leaf.
    """
    if np.shape(leaf) not in (target.shape, target.shape[replica_ndim:]):
        raise ValueError(
            f"{jax.tree_util.keystr(path) or 'The leaf'} has shape {np.shape(leaf)}, but "
            f"{target.shape} in `like`. Pass the state of the same model and optimizer."
        )


def _place(leaf: Any, target: Any) -> jax.Array:
    """Returns `leaf`, of shape `[...]`, broadcast and sharded like `target`, `[*replicas, ...]`."""
    sharding = committed_sharding(target)
    has_target_shape = isinstance(leaf, jax.Array) and leaf.shape == target.shape
    if has_target_shape and committed_sharding(leaf) == sharding:
        return leaf
    if _processes.is_global(leaf) and not _processes.is_global(target) and leaf.is_fully_replicated:
        leaf = leaf.addressable_data(0)
    if sharding is None:  # A copy from the host is uncommitted, as `target` is.
        return jnp.broadcast_to(jax.device_get(leaf), target.shape)
    replica_ndim = len(target.shape) - np.ndim(leaf)
    leaf = jax.device_put(leaf, _without_leading_axes(sharding, replica_ndim))
    if not replica_ndim:
        return leaf
    broadcast = functools.partial(jnp.broadcast_to, shape=target.shape)
    return jax.jit(broadcast, out_shardings=sharding)(leaf)


def _without_leading_axes(sharding: Sharding | None, count: int) -> Sharding | None:
    """Returns `sharding` for an array that has lost its first `count` axes."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec(*sharding.spec[count:]))
    return sharding


def _device_count(leaf: object) -> int:
    """Returns the number of devices that hold `leaf`, which is 1 for a value on the host."""
    return len(leaf.sharding.device_set) if isinstance(leaf, jax.Array) else 1


def is_multiprocess_pmap(scalar: Any) -> bool:
    """Whether a `replicated_scalar` has only this process's rows of a `pmap` over several."""
    is_local = jax.process_count() > 1 and not _processes.is_global(scalar)
    return is_local and np.shape(scalar) == (jax.local_device_count(),)


def with_global_rows_if_stored(target: Any, stored_shape: list[int] | None) -> Any:
    """Returns what to load for a `target` of shape `[local_devices, ...]` under `pmap`.

    That is an abstract global array if `stored_shape` is `[devices, ...]`, and else `target`.
    """
    if stored_shape is None or not _is_global_shape(tuple(stored_shape), target):
        return target
    sharding = NamedSharding(_pmap_mesh(), _ONE_ROW_PER_DEVICE)
    return jax.ShapeDtypeStruct(stored_shape, target.dtype, sharding=sharding)


def _to_global_rows(leaf: Any) -> jax.Array:
    """Joins each process's `[local_devices, ...]` into `[devices, ...]`, without moving a row."""
    return multihost_utils.host_local_array_to_global_array(leaf, _pmap_mesh(), _ONE_ROW_PER_DEVICE)


def _to_local_rows(leaf: Any) -> Any:
    """Returns this process's rows `[local_devices, ...]` of an array `[devices, ...]`."""
    if not _processes.is_global(leaf):
        start = jax.process_index() * jax.local_device_count()
        return leaf[start : start + jax.local_device_count()]
    return multihost_utils.global_array_to_host_local_array(leaf, _pmap_mesh(), _ONE_ROW_PER_DEVICE)


def _is_global_shape(shape: tuple[int, ...], target: Any) -> bool:
    """Whether `target` has the shape `[local_devices, ...]`, and `shape` is `[devices, ...]`."""
    local_shape = getattr(target, "shape", ())
    has_local_rows = local_shape[:1] == (jax.local_device_count(),)
    return has_local_rows and shape == (jax.device_count(), *local_shape[1:])


def _pmap_mesh() -> jax.sharding.Mesh:
    """Returns a mesh with one axis over all devices, ordered by process as the rows are."""
    processes = range(jax.process_count())
    devices = [device for process in processes for device in jax.local_devices(process)]
    return jax.sharding.Mesh(np.array(devices), "devices")
