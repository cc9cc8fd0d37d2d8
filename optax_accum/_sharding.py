"""Placing a state on a mesh."""

import functools
import math

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_accum._core import devices, nesting, partition
from optax_accum._core.states import AccumulateState
from optax_accum._core.trees import Tree
from optax_accum._transforms.accumulate import buffers


def state_shardings(tx: optax.GradientTransformation, params: Tree) -> Tree:
    """Returns a `NamedSharding` for each leaf of the state that `init_sharded` makes.

    Whatever mirrors a parameter, such as the gradient buffer or a moment, is sharded like it.
    Per-device sums are also split over their `axis_name`. All else is replicated.

    Args:
        tx: Any transformation.
        params: Arrays or `jax.ShapeDtypeStruct`s, each with a `NamedSharding` on the same mesh.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> mesh = jax.make_mesh((jax.device_count(),), ("fsdp",))
        >>> params = jax.device_put(jnp.ones(64), jax.NamedSharding(mesh, jax.P("fsdp")))
        >>> oa.state_shardings(oa.accumulate(optax.adam(1e-3), 8), params).buffer.spec
        P('fsdp',)
    """
    mesh = _mesh_of(params)
    mirrored = dict(jax.tree.leaves_with_path(partition.trained(params)))
    mirrored |= dict(jax.tree.leaves_with_path(params))

    def spec(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        for start in range(len(path) + 1):
            param = mirrored.get(path[start:])
            if param is not None and param.shape == leaf.shape:
                return param.sharding.spec
        return PartitionSpec()

    state = nesting.map_outermost(
        lambda node: buffers.with_abstract_buffer(node) if buffers.has_buffer(node) else node,
        AccumulateState,
        jax.eval_shape(tx.init, params),
    )
    for axis in set(nesting.accumulation_axes(state)) - set(mesh.axis_names):
        raise ValueError(f"axis_name={axis!r} is not in the mesh. Use one of {mesh.axis_names}.")
    specs = nesting.map_outermost(
        buffers.with_slot_specs, AccumulateState, jax.tree.map_with_path(spec, state)
    )
    return jax.tree.map(lambda s: NamedSharding(mesh, s), specs)


def init_sharded(tx: optax.GradientTransformation, params: Tree) -> optax.OptState:
    """Runs `tx.init` under jit, so that every leaf is created where `state_shardings` puts it.

    With `axis_name`, each device gets a gradient buffer of its own, as `shard_map` needs.

    Args:
        tx: Any transformation.
        params: Arrays, each with a `NamedSharding` on the same mesh.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> params = jax.device_put(jnp.ones(3), jax.NamedSharding(mesh, jax.P()))
        >>> state = oa.init_sharded(oa.accumulate(optax.adam(1e-3), 8, axis_name="data"), params)
        >>> state.buffer.shape == (jax.device_count(), 3)
        True
    """
    mesh, shardings = _mesh_of(params), state_shardings(tx, params)

    def spread(x: jax.Array, sharding: NamedSharding) -> jax.Array:
        slots = math.prod(mesh.shape[axis] for axis in devices.as_axes(sharding.spec[0]))
        return jnp.broadcast_to(x[0], (slots, *x.shape[1:]))

    def init(params: Tree) -> optax.OptState:
        add_slots = functools.partial(buffers.map_slots, spread)
        return nesting.map_outermost(add_slots, AccumulateState, tx.init(params), shardings)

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

    def specs(node: object) -> Tree:
        replicated = jax.tree.map(lambda _: PartitionSpec(), node)
        if not isinstance(node, AccumulateState):
            return replicated
        return buffers.map_slots(lambda _: PartitionSpec(node.axes.content), replicated)

    return jax.tree.map(specs, state, is_leaf=lambda node: isinstance(node, AccumulateState))


def _mesh_of(params: Tree) -> jax.sharding.Mesh | jax.sharding.AbstractMesh:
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
