"""The whole step of a model, on one device, data parallel and with FSDP."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks.accelerators import compilers
from benchmarks.hlo import Program
from benchmarks.measure import Json, optimizer, peak_bytes, size_in_bytes

# A layer has 64 MB. A TPU keeps smaller arrays on the chip, where they would not be counted.
STEPS, ROWS_PER_DEVICE, WIDTH, LAYERS = 8, 128, 4096, 8
LAYOUTS = {"one device": 1, "data parallel": 4, "FSDP": 4}

# A transformation, its step, and the microbatches that one call of the step takes.
Contender = tuple[Any, Callable[..., Any], int]


def summed_loss(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
    """A residual network between two projections, on rows of which some are padding."""

    def layer(x: jax.Array, w: jax.Array) -> tuple[jax.Array, None]:
        return x + jnp.tanh(x @ w), None

    x = batch["x"].astype(params["in"].dtype) @ params["in"]
    if isinstance(params["layers"], list):
        for w in params["layers"]:
            x, _ = layer(x, w)
    else:
        x, _ = jax.lax.scan(layer, x, params["layers"])
    errors = ((x @ params["out"]).astype(jnp.float32) - batch["x"]) ** 2
    return jnp.sum(errors.mean(1), where=batch["mask"]), batch["mask"].sum()


def mean_loss(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
    total, rows = summed_loss(params, batch)
    return total / rows, rows


def _microbatch(dtype: Any) -> Contender:
    tx = optimizer()

    def step(params: Any, state: Any, batch: Any) -> Any:
        def sums(params: Any, batch: Any) -> Any:
            grads, rows = jax.grad(summed_loss, has_aux=True)(params, batch)
            return optax.tree.cast(grads, jnp.float32), rows

        summed = optax.microbatch(sums, 1, len(batch["x"]) // STEPS)
        total, rows = summed(optax.tree.cast(params, dtype), batch)
        updates, state = tx.update(optax.tree.scale(1 / rows, total), state, params)
        return optax.apply_updates(params, updates), state

    return tx, step, STEPS


def _multisteps(dtype: Any) -> Contender:
    tx = optax.MultiSteps(optimizer(), STEPS)

    def step(params: Any, state: Any, batch: Any) -> Any:
        grads = jax.grad(lambda p: mean_loss(optax.tree.cast(p, dtype), batch)[0])(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return tx, step, 1


def _loop(tx: Any) -> Contender:
    def step(params: Any, state: Any, batch: Any) -> Any:
        (loss, rows), grads = oa.value_and_grad(mean_loss, state, has_aux=True)(params, batch)
        return oa.apply_gradients(tx, grads, state, params, weight=rows, value=loss)

    return tx, step, 1


def _fused(tx: Any) -> Contender:
    def step(params: Any, state: Any, batch: Any) -> Any:
        fused = oa.make_step(mean_loss, tx, microbatch_size=len(batch["x"]) // STEPS)
        return fused(params, state, batch)[:2]

    return tx, step, STEPS


def contenders() -> dict[str, Contender]:
    """The peers have no scaler even in float16, which can only favour them."""
    plain = oa.accumulate(optimizer(), STEPS)
    scaled = oa.accumulate(oa.dynamic_loss_scale(optimizer()), STEPS)
    return {
        "optax.microbatch": _microbatch(jnp.float32),
        "make_step": _fused(optimizer()),
        "make_step + accumulate": _fused(plain),
        "optax.microbatch, float16": _microbatch(jnp.float16),
        "make_step + scaler, float16": _fused(oa.dynamic_loss_scale(optimizer())),
        "make_step + accumulate + scaler, float16": _fused(scaled),
        "MultiSteps": _multisteps(jnp.float32),
        "apply_gradients": _loop(plain),
        "MultiSteps, float16": _multisteps(jnp.float16),
        "apply_gradients + scaler, float16": _loop(scaled),
    }


def abstract_params(mesh: Any, scanned: bool, fsdp: bool) -> Any:
    def weight(*layers: int) -> Any:
        spec = [None] * len(layers) + ["data" if fsdp else None]
        shape = jax.ShapeDtypeStruct((*layers, WIDTH, WIDTH), jnp.float32)
        return compilers.abstract(shape, mesh, *spec)

    layers = weight(LAYERS) if scanned else [weight()] * LAYERS
    return {"in": weight(), "layers": layers, "out": weight()}


def compile_step(compiler: str, layout: str, scanned: bool, contender: Contender) -> Any:
    (tx, step, microbatches), mesh = contender, compilers.mesh(compiler, LAYOUTS[layout])
    params = abstract_params(mesh, scanned, layout == "FSDP")
    rows = microbatches * ROWS_PER_DEVICE * mesh.size
    batch = {
        "x": jax.ShapeDtypeStruct((rows, WIDTH), jnp.float32),
        "mask": jax.ShapeDtypeStruct((rows,), bool),
    }
    shardings = jax.tree.map(lambda x: x.sharding, params), oa.state_shardings(tx, params)
    jitted = jax.jit(
        step, in_shardings=(*shardings, None), out_shardings=shardings, donate_argnums=(0, 1)
    )
    state = jax.eval_shape(tx.init, params)
    return jitted.lower(params, state, compilers.abstract(batch, mesh, "data")).compile()


def count(compiled: Any, microbatches: int) -> Json:
    """One device's figures for a window, in units of all the parameters' bytes."""
    leaf = size_in_bytes(jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32))
    program, unit = Program(compiled.as_text()), (LAYERS + 2) * leaf
    calls = [False] * (STEPS // microbatches - 1) + [True]
    return {
        "memory": peak_bytes(compiled) / unit,
        "copied": sum(program.bytes_copied(leaf // 4, closing) for closing in calls) / unit,
        "collectives": sum(program.bytes_in_collectives(1024, closing) for closing in calls) / unit,
    }


def run(compiler: str, layout: str, scanned: bool) -> Json:
    return {
        name: count(compile_step(compiler, layout, scanned, contender), contender[2])
        for name, contender in contenders().items()
    }
