"""Moving a state between its per-device form and one that does not depend on the devices."""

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
from optax_accum.checkpoint import _pmap, _processes


def fold(tree: Tree) -> Tree:
    """Adds up the per-device sums of `accumulate(axis_name=...)`, for saving.

    The result is the state that the same `accumulate` without `axis_name` would have. If `tree`
    comes from `pmap`, every leaf whose replicas are equal also loses its leading axis. A tree
    without per-device sums is returned as it is. In a multi-process run, every process calls it.

    Args:
        tree: An optimizer state with all its devices' shares, or any tree that holds one.

    Raises:
        ValueError: If a share of an open window is missing, as after taking replica 0.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> from optax_accum.checkpoint import fold
        >>> tx = oa.accumulate(optax.sgd(0.1), 4, axis_name="data")
        >>> add = lambda grad: tx.update(grad, tx.init(0.0), weight=1)[1]
        >>> print(fold(jax.vmap(add, axis_name="data")(jnp.array([1.0, 3.0]))).buffer)
        4.0
    """
    sample = replicated_scalar(tree)

    def has_replicas(leaf: Any) -> bool:
        if sample is None or not isinstance(leaf, jax.Array | np.ndarray):
            return False
        return leaf.shape[: sample.ndim] == sample.shape and _devices(leaf) == _devices(sample)

    if _pmap.spans_processes(sample):
        tree = jax.tree.map(lambda x: _pmap.join(x) if has_replicas(x) else x, tree)
        sample = replicated_scalar(tree)

    def one_replica(leaf: Any) -> Any:
        if not has_replicas(leaf):
            return leaf
        first = leaf[(0,) * sample.ndim]
        same = (leaf == first) | ((leaf != leaf) & (first != first))
        return first if same.all() else leaf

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
    sample = replicated_scalar(like)

    def check(path: jax.tree_util.KeyPath, leaf: Any, target: Any, replicas: int = 0) -> None:
        if np.shape(leaf) not in (target.shape, target.shape[replicas:]):
            raise ValueError(
                f"{jax.tree_util.keystr(path) or 'The leaf'} has shape {np.shape(leaf)}, but "
                f"{target.shape} in `like`. Pass the state of the same model and optimizer."
            )

    def for_devices(node: AccumulateState, target: AccumulateState) -> AccumulateState:
        if (
            isinstance(sums.layout_of(target), sums.PerDeviceSum)
            and type(sums.layout_of(node)) is sums.SumLayout
        ):
            jax.tree.map_with_path(check, node.buffer, folded_like(target).buffer)
        return sums.layout_of(target).spread(node, _place)

    def place(path: jax.tree_util.KeyPath, leaf: Any, target: Any) -> Any:
        if not isinstance(target, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
            return leaf
        if _pmap.spans_processes(sample) and _pmap.has_all_rows(np.shape(leaf), target):
            leaf = _pmap.own_rows(leaf)
        check(path, leaf, target, np.ndim(sample))
        if isinstance(target, np.ndarray):
            return np.broadcast_to(leaf, target.shape).copy()
        return _place(leaf, target)

    return jax.tree.map_with_path(place, States(folded).map_accumulators(for_devices, like), like)


def folded_like(like: Tree) -> Tree:
    """`like` with the abstract buffers that `fold` would give it."""

    def drop_axes(leaf: Any, count: int) -> jax.ShapeDtypeStruct:
        sharding = _without_leading(sharding_of(leaf), count)
        return jax.ShapeDtypeStruct(leaf.shape[count:], leaf.dtype, sharding=sharding)

    return States(like).map_accumulators(lambda x: sums.layout_of(x).folded_like(drop_axes))


def replicated_scalar(tree: Tree) -> Any:
    """One of our scalars, if `pmap` has given it leading axes; else `None`."""
    for node in States(tree).accumulators:
        scalar = boxes.unbox(node.window.total_weight)
        if node.axes.content and scalar.ndim:
            return scalar
    return None


def sharding_of(target: object) -> Sharding | None:
    """`None` for what jit is still free to move, such as the result of an eager `init`."""
    if isinstance(target, jax.Array) and not target.committed:
        return None
    return getattr(target, "sharding", None)


def to_host(x: object) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def _place(leaf: Any, target: Any) -> jax.Array:
    sharding = sharding_of(target)
    if isinstance(leaf, jax.Array) and (leaf.shape, sharding_of(leaf)) == (target.shape, sharding):
        return leaf
    if _processes.is_global(leaf) and not _processes.is_global(target) and leaf.is_fully_replicated:
        leaf = leaf.addressable_data(0)
    if sharding is None:  # By way of the host, so that the result is as free to move as `target`.
        return jnp.broadcast_to(jax.device_get(leaf), target.shape)
    extra = len(target.shape) - np.ndim(leaf)
    leaf = jax.device_put(leaf, _without_leading(sharding, extra))
    if not extra:
        return leaf
    return jax.jit(functools.partial(jnp.broadcast_to, shape=target.shape), out_shardings=sharding)(
        leaf
    )


def _without_leading(sharding: Sharding | None, count: int) -> Sharding | None:
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec(*sharding.spec[count:]))
    return sharding


def _devices(leaf: object) -> int:
    return len(leaf.sharding.device_set) if isinstance(leaf, jax.Array) else 1
