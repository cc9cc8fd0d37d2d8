"""Placing an optimizer's state on the mesh of its parameters."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_accum._devices import array_types, host_memory, placement
from optax_accum._state import sums
from optax_accum._state.reader import States
from optax_accum._state.states import WRAPPERS, AccumulateState
from optax_accum._util import checks, parameters, trees
from optax_accum._util.trees import Tree


def state_shardings(
    tx: optax.GradientTransformation, params: Tree, *, memory_kind: str | None = None
) -> Tree:
    """Returns a `NamedSharding` for each leaf of the state that `init_sharded` makes.

    Whatever mirrors a parameter, such as the gradient buffer or a moment, is sharded like it.
    Per-device sums are also split over their `axis_name`. All else is replicated.

    Args:
        tx: Any transformation.
        params: Arrays or `jax.ShapeDtypeStruct`s, each with a `NamedSharding` on the same mesh.
        memory_kind: As in `init_sharded`.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> mesh = jax.make_mesh((jax.device_count(),), ("fsdp",))
        >>> params = jax.device_put(jnp.ones(64), jax.NamedSharding(mesh, jax.P("fsdp")))
        >>> oa.state_shardings(oa.accumulate(optax.adam(1e-3), 8), params).buffer.spec
        P('fsdp',)
    """
    mesh = _mesh_of(params)
    mirrored = _mirrored_parameter(params)

    def spec(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        param = mirrored(path, leaf)
        return PartitionSpec() if param is None else param.sharding.spec

    shapes = States(jax.eval_shape(tx.init, params)).map_accumulators(
        lambda node: sums.layout_of(node).abstract() if sums.is_stored(node) else node
    )
    for axis in set(States(shapes).axes) - set(mesh.axis_names):
        raise ValueError(f"axis_name={axis!r} is not in the mesh. Use one of {mesh.axis_names}.")
    partition_specs = States(jax.tree.map_with_path(spec, shapes)).map_accumulators(
        lambda node: sums.layout_of(node).with_device_axis()
    )
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), partition_specs)
    return shardings if memory_kind is None else _with_memory_kind(shardings, shapes, memory_kind)


def _with_memory_kind(shardings: Tree, shapes: Tree, memory_kind: str) -> Tree:
    """Gives `memory_kind` to the arrays of the user's optimizer, but not to its scalars or ours.

    It raises `ValueError` for any kind but "device" and "pinned_host".
    """
    if memory_kind not in ("device", "pinned_host"):
        raise ValueError(f"memory_kind={memory_kind!r} is not supported. Pass 'pinned_host'.")

    def place(node: Any, shape: Any) -> Any:
        if isinstance(node, WRAPPERS):
            inner = _with_memory_kind(node.inner_state, shape.inner_state, memory_kind)
            return node._replace(inner_state=inner)
        return node.with_memory_kind(memory_kind) if shape.ndim else node

    return jax.tree.map(place, shardings, shapes, is_leaf=lambda node: isinstance(node, WRAPPERS))


def init_sharded(
    tx: optax.GradientTransformation, params: Tree, *, memory_kind: str | None = None
) -> optax.OptState:
    """Runs `tx.init` under jit, so that every leaf is created where `state_shardings` puts it.

    With `axis_name`, each device gets a gradient buffer of its own, as `shard_map` needs.

    Args:
        tx: Any transformation.
        params: Arrays, each with a `NamedSharding` on the same mesh.
        memory_kind: With `"pinned_host"`, the optimizer's arrays, such as Adam's moments, are kept
            in host memory and visit the device only for an update. Its scalars stay on the device.
            So do the counters and the gradient sum of our wrappers, which each microbatch needs.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> params = jax.device_put(jnp.ones(3), jax.NamedSharding(mesh, jax.P()))
        >>> state = oa.init_sharded(oa.accumulate(optax.adam(1e-3), 8, axis_name="data"), params)
        >>> state.buffer.shape == (jax.device_count(), 3)
        True
    """
    mesh, shardings = _mesh_of(params), state_shardings(tx, params, memory_kind=memory_kind)

    def spread(x: jax.Array, sharding: NamedSharding) -> jax.Array:
        parts = math.prod(mesh.shape[axis] for axis in array_types.as_axes(sharding.spec[0]))
        return jnp.broadcast_to(x[0], (parts, *x.shape[1:]))

    def init(params: Tree) -> optax.OptState:
        return States(tx.init(params)).map_accumulators(
            lambda node, placed: sums.layout_of(node).map_parts(spread, placed), shardings
        )

    return jax.jit(init, out_shardings=shardings)(params)


def state_specs(state: optax.OptState) -> Tree:
    """Returns the `in_specs` and `out_specs` with which a state crosses `shard_map`.

    The per-device sums of `accumulate(axis_name=...)` are split over that axis, and all else is
    replicated.

    Args:
        state: The state from `init_sharded`, or any tree that holds it.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.accumulate(optax.adam(1e-3), 8, axis_name="data")
        >>> specs = oa.state_specs(tx.init(jnp.ones(3)))
        >>> specs.buffer, specs.window.total_weight
        (P('data',), P())
    """

    def split(node: AccumulateState) -> AccumulateState:
        return sums.layout_of(node).map_parts(lambda _: PartitionSpec(node.axes.content))

    return States(jax.tree.map(lambda _: PartitionSpec(), state)).map_accumulators(split)


def keep_statistics_replicated(state: optax.OptState, params: Tree) -> optax.OptState:
    """Tells the compiler to return small statistics replicated, as `init_sharded` makes them.

    On an Auto mesh it would split Adafactor's factors like their parameter. The next call would
    then compile again, or fail if the step was compiled ahead of time. A leaf is small if it is no
    larger than some parameter without one of its axes. Larger ones are left to the compiler.
    """
    arrays = trees.arrays(params)
    mesh = placement.current_mesh(arrays)
    if mesh is None or mesh.size == 1 or not mesh.are_all_axes_auto:
        return state
    if any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape):
        return state
    mirrored = _mirrored_parameter(params)
    largest_statistic = max(
        (x.size // max(1, sorted([1, 1, *x.shape])[-2]) for x in arrays), default=0
    )

    def place(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        is_small = checks.is_traced(leaf) and 1 < leaf.size <= largest_statistic
        if not is_small or mirrored(path, leaf) is not None:
            return leaf
        replicated = NamedSharding(mesh, PartitionSpec())
        placed = jax.lax.with_sharding_constraint(host_memory.on_device(leaf), replicated)
        return host_memory.back_on_host(placed, leaf)

    return jax.tree.map_with_path(place, state)


def _mirrored_parameter(params: Tree) -> Callable[[jax.tree_util.KeyPath, Any], Any]:
    """Returns a function `find(path, leaf)` that gives the parameter for a leaf of a state.

    That parameter has the leaf's shape, and its own path is the end of the leaf's, as with a moment
    of Adam. `find` gives `None` if there is no such parameter.
    """
    by_path = dict(jax.tree.leaves_with_path(parameters.trained(params)))
    by_path |= dict(jax.tree.leaves_with_path(params))

    def find(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        candidates = (by_path.get(path[start:]) for start in range(len(path) + 1))
        return next((x for x in candidates if getattr(x, "shape", None) == leaf.shape), None)

    return find


def _mesh_of(params: Tree) -> jax.sharding.Mesh | jax.sharding.AbstractMesh:
    """Returns the one mesh that all parameters are on, or raises `ValueError`."""
    meshes = set()
    for path, leaf in jax.tree.leaves_with_path(params):
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is not on a mesh. Outside jit, place it with "
                "jax.device_put(params, jax.NamedSharding(mesh, spec))."
            )
        meshes.add(sharding.mesh)
    if len(meshes) != 1:
        raise ValueError(f"The parameters are on {len(meshes)} meshes. Place them all on one.")
    return meshes.pop()
