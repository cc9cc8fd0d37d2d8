"""The whole step of a transformer, forward and backward passes included."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.dynamic_scale import DynamicScale

import optax_accum as oa
from benchmarks import transformer
from benchmarks.measure import Contender, Json, compile_donating, optimizer, race
from benchmarks.optimizer_step import aggregated, two_programs
from benchmarks.transformer import PAD, mean_loss, summed_loss


def random_batch(rows: int, length: int, vocabulary: int) -> jax.Array:
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, vocabulary, (rows, length + 1))
    lengths = rng.integers(length // 8, length + 1, (rows, 1))
    return jnp.asarray(np.where(np.arange(length + 1) <= lengths, tokens, PAD))


def one_call(step: Any, init: Any, params: Any, batch: jax.Array) -> Contender:
    start = time.perf_counter()
    program = compile_donating(step, params, jax.eval_shape(init, params), batch)
    extra = {"compile_seconds": time.perf_counter() - start}
    return Contender(lambda p, s: program(p, s, batch)[:2], init, [program], extra)


def call_each(step: Any, init: Any, params: Any, parts: list[jax.Array]) -> Contender:
    """One program for each shape of microbatch. `step` also gets the window's mean weight."""
    state = jax.eval_shape(init, params)
    share = jnp.float32(np.mean([(part[:, 1:] != PAD).sum() for part in parts]))
    shapes = {part.shape: part for part in parts}
    programs = {s: compile_donating(step, params, state, x, share) for s, x in shapes.items()}

    def window(params: Any, state: Any) -> tuple[Any, Any]:
        for part in parts:
            params, state = programs[part.shape](params, state, part, share)
        return params, state

    return Contender(window, init, list(programs.values()))


def peer_loop(tx: Any, params: Any, parts: list[jax.Array]) -> Contender:
    def step(params: Any, state: Any, rows: jax.Array, share: jax.Array) -> tuple[Any, Any]:
        grads = jax.grad(lambda p: summed_loss(p, rows)[0] / share)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return call_each(step, tx.init, params, parts)


def flax_scaled_loop(params: Any, parts: list[jax.Array]) -> Contender:
    tx = optax.MultiSteps(optimizer(), len(parts))

    def step(params: Any, carried: Any, rows: jax.Array, share: jax.Array) -> tuple[Any, Any]:
        state, scale = carried
        grad_fn = scale.value_and_grad(lambda p: summed_loss(p, rows)[0] / share)
        scale, finite, _, grads = grad_fn(params)
        updates, new_state = tx.update(grads, state, params)
        new = optax.apply_updates(params, updates), new_state
        params, state = optax.tree.where(finite, new, (params, state))
        return params, (state, scale)

    def init(params: Any) -> Any:
        return tx.init(params), DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(1024))

    return call_each(step, init, params, parts)


def our_loop(params: Any, parts: list[jax.Array]) -> Contender:
    tx = oa.accumulate(optimizer(), len(parts))

    def step(params: Any, state: Any, rows: jax.Array, _: jax.Array) -> tuple[Any, Any]:
        (loss, tokens), grads = oa.value_and_grad(mean_loss, state, has_aux=True)(params, rows)
        return oa.apply_gradients(tx, grads, state, params, weight=tokens, value=loss)

    return call_each(step, tx.init, params, parts)


def fused(params: Any, batch: jax.Array, steps: int, scaled: bool = False) -> Contender:
    inner = oa.dynamic_loss_scale(optimizer(), compute_dtype=jnp.float32) if scaled else optimizer()
    tx = oa.accumulate(inner, steps)
    return one_call(oa.make_step(mean_loss, tx), tx.init, params, batch)


def summed_in_one_call(
    params: Any, batch: jax.Array, steps: int, by_hand: bool, loss: Any = summed_loss
) -> Contender:
    """`optax.microbatch` or a hand-written scan, on a summed loss that is divided once."""
    tx, grad_fn = optimizer(), jax.grad(loss, has_aux=True)

    def scan(params: Any, batch: jax.Array) -> Any:
        def add(total: Any, rows: jax.Array) -> tuple[Any, None]:
            return optax.tree.add(total, grad_fn(params, rows)), None

        zeros = optax.tree.zeros_like(params), jnp.int32(0)
        return jax.lax.scan(add, zeros, batch.reshape(steps, -1, batch.shape[1]))[0]

    sums = (
        scan if by_hand else optax.microbatch(grad_fn, 1, len(jax.tree.leaves(batch)[0]) // steps)
    )

    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
        total, tokens = sums(params, batch)
        updates, state = tx.update(optax.tree.scale(1 / tokens, total), state, params)
        return optax.apply_updates(params, updates), state

    return one_call(step, tx.init, params, batch)


def run(
    size: transformer.Size, scanned: bool, rows: int, rounds: int, all_peers: bool, steps: int = 8
) -> Json:
    params, batch = transformer.init(size, scanned), random_batch(steps * rows, 64, size.vocabulary)
    parts = list(jnp.split(batch, steps))
    contenders = {
        "MultiSteps": peer_loop(optax.MultiSteps(optimizer(), steps), params, parts),
        "optax.microbatch": summed_in_one_call(params, batch, steps, by_hand=False),
        "apply_gradients": our_loop(params, parts),
        "make_step": fused(params, batch, steps),
    }
    if all_peers:
        data = [(part, jnp.sum(part[:, 1:] != PAD, dtype=jnp.float32)) for part in parts]
        grad_fn = jax.grad(lambda p, x: mean_loss(p, x)[0])
        contenders |= {
            "aggregating": peer_loop(aggregated(steps), params, parts),
            "MultiSteps + DynamicScale": flax_scaled_loop(params, parts),
            "two programs": two_programs(params, data, grad_fn),
            "hand-written scan": summed_in_one_call(params, batch, steps, by_hand=True),
            "make_step + scaler": fused(params, batch, steps, scaled=True),
        }
    return {"parameters": optax.tree.size(params), "contenders": race(contenders, params, rounds)}
