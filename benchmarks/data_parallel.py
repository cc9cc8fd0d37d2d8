"""The ways to train on many devices, as steps `(params, state, batch) -> (params, state)`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

import optax_accum as oa
from benchmarks.measure import optimizer


class Model(NamedTuple):
    """`summed_loss(params, batch, pin)` applies `pin` to its activations."""

    summed_loss: Callable[..., tuple[jax.Array, jax.Array]]
    dtype: Any


def pinned(x: jax.Array) -> jax.Array:
    """Without this, the compiler's FSDP may move the activations in place of the parameters."""
    explicit = jax.typeof(x).sharding.mesh.explicit_axes
    return (jax.sharding.reshard if explicit else lax.with_sharding_constraint)(x, jax.P("data"))


def mlp_loss(params: Any, batch: Any, pin: Callable[..., Any]) -> tuple[jax.Array, jax.Array]:
    def block(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        return pin(x + pin(jax.nn.gelu(x @ w["up"])) @ w["down"]), None

    x, _ = lax.scan(block, pin(batch["x"].astype(params["up"].dtype)), params)
    return jnp.sum((x.astype(jnp.float32) ** 2).mean(1), where=batch["mask"]), batch["mask"].sum()


def mlp_shapes(width: int, layers: int = 8) -> Any:
    shapes = {"up": (layers, width, 4 * width), "down": (layers, 4 * width, width)}
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def _sums(model: Model, pin: Callable[..., Any], size: int, params: Any, batch: Any) -> Any:
    def one(params: Any, rows: Any) -> Any:
        grads, count = jax.grad(model.summed_loss, has_aux=True)(params, rows, pin)
        return optax.tree.cast(grads, jnp.float32), count

    return optax.microbatch(one, 1, size)(params, batch)


def _updating(sums: Callable[..., Any]) -> Callable[..., Any]:
    def step(params: Any, state: Any, batch: Any) -> Any:
        total, count = sums(params, batch)
        updates, state = optimizer().update(optax.tree.scale(1 / count, total), state, params)
        return optax.apply_updates(params, updates), state

    return step


def microbatch(model: Model, size: int, mesh: Any, specs: Any) -> Callable[..., Any]:
    return _updating(lambda p, x: _sums(model, pinned, size, optax.tree.cast(p, model.dtype), x))


def by_hand(model: Model, size: int, mesh: Any, specs: Any) -> Callable[..., Any]:
    """A `shard_map` with one gather and one sum. It needs a model that pins nothing."""

    def gather(x: jax.Array, spec: Any) -> jax.Array:
        x = x.astype(model.dtype)
        return lax.all_gather(x, "data", axis=[*spec].index("data"), tiled=True) if spec else x

    def add(x: jax.Array, spec: Any) -> jax.Array:
        if not spec:
            return lax.psum(x, "data")
        return lax.psum_scatter(x, "data", scatter_dimension=[*spec].index("data"), tiled=True)

    def local(params: Any, rows: Any) -> Any:
        whole = jax.tree.map(gather, params, specs)
        total, count = _sums(model, lambda x: x, size // mesh.size, whole, rows)
        return jax.tree.map(add, total, specs), lax.psum(count, "data")

    places = {"in_specs": (specs, jax.P("data")), "out_specs": (specs, jax.P())}
    return _updating(jax.shard_map(local, mesh=mesh, check_vma=False, **places))


def ours(model: Model, size: int, mesh: Any, specs: Any) -> Callable[..., Any]:
    def loss_fn(params: Any, rows: Any) -> tuple[jax.Array, jax.Array]:
        total, count = model.summed_loss(params, rows, pinned)
        return total / count, count

    options = {"microbatch_size": size, "data_axis": "data", "compute_dtype": model.dtype}
    step = oa.make_step(loss_fn, optimizer(), **options)
    return lambda *arguments: step(*arguments)[:2]


# For each, how to make its step, and whether the parameters and the optimizer's state are split.
CONTENDERS = {
    "optax.microbatch": (microbatch, False),
    "shard_map by hand": (by_hand, False),
    "make_step with data_axis": (ours, False),
    "optax.microbatch, FSDP": (microbatch, True),
    "shard_map by hand, split": (by_hand, True),
    "make_step with data_axis, split": (ours, True),
}


def compile_step(name: str, model: Model, size: int, mesh: Any, shapes: Any, batch: Any) -> Any:
    """For abstract parameters and an abstract batch. `size` counts the rows of all devices."""

    def on(tree: Any, *spec: Any) -> Any:
        return jax.tree.map(
            lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P(*spec))), tree
        )

    build, split = CONTENDERS[name]
    params = oa.shard_parameters(shapes, mesh, "data") if split else on(shapes)
    placed = jax.tree.map(lambda x: x.sharding, params), oa.state_shardings(optimizer(), params)
    step = build(model, size, mesh, jax.tree.map(lambda x: x.sharding.spec, params))
    step = jax.jit(step, in_shardings=(*placed, None), out_shardings=placed, donate_argnums=(0, 1))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = step.trace(params, jax.eval_shape(optimizer().init, shapes), on(batch, "data"))
    platform = mesh.devices.flat[0].platform.replace("gpu", "cuda")
    return traced.lower(lowering_platforms=(platform,)).compile()
