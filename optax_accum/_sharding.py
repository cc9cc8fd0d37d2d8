"""Placing a state on a mesh."""

import math

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_accum._core import devices, partition
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState
from optax_accum._core.trees import Tree
from optax_accum._transforms.accumulate import sums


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

    state = States(jax.eval_shape(tx.init, params)).map_accumulators(
        lambda node: sums.of(node).abstract() if sums.is_stored(node) else node
    )
    for axis in set(States(state).axes) - set(mesh.axis_names):
        raise ValueError(f"axis_name={axis!r} is not in the mesh. Use one of {mesh.axis_names}.")
    specs = States(jax.tree.map_with_path(spec, state)).map_accumulators(
        lambda node: sums.of(node).with_device_axis()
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
        parts = math.prod(mesh.shape[axis] for axis in devices.as_axes(sharding.spec[0]))
        return jnp.broadcast_to(x[0], (parts, *x.shape[1:]))

    def init(params: Tree) -> optax.OptState:
        return States(tx.init(params)).map_accumulators(
            lambda node, placed: sums.of(node).map_parts(spread, placed), shardings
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
        return sums.of(node).map_parts(lambda _: PartitionSpec(node.axes.content))

    return States(jax.tree.map(lambda _: PartitionSpec(), state)).map_accumulators(split)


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
