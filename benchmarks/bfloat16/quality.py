"""Held-out loss after training in float32, in plain bfloat16, and with stochastic rounding.

A seed sets the order of the rows, the random bits, and the first parameters unless those are
pretrained. The loss is always evaluated in float32.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa
from benchmarks.bfloat16.tasks import Task

WAYS, SEEDS = ("float32", "plain bfloat16", "stochastic rounding"), range(3)


def _optimizer(way: str, task: Task, rate: Any, seed: Any) -> Any:
    schedule = optax.warmup_constant_schedule(0.0, rate, task.updates // 10)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    if way != "stochastic rounding":
        return tx
    return oa.accumulate(oa.stochastic_rounding(tx, seed), 1, dtype=jnp.bfloat16)


def _step(way: str, task: Task) -> Callable[..., Any]:
    def summed(params: Any, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, tokens = task.loss_fn(params, rows)
        return loss * tokens, tokens

    def step(params: Any, state: Any, rows: jax.Array, rate: Any, seed: Any) -> Any:
        tx, size = _optimizer(way, task, rate, seed), task.microbatch_size
        if way == "stochastic rounding":
            return oa.make_step(task.loss_fn, tx, microbatch_size=size)(params, state, rows)[:2]
        total, tokens = optax.microbatch(jax.grad(summed, has_aux=True), 1, size)(params, rows)
        updates, state = tx.update(jax.tree.map(lambda x: x / tokens, total), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def run(task: Task) -> Iterator[list[str]]:
    steps = {way: _step(way, task) for way in WAYS}
    evaluate = jax.jit(lambda x: task.loss_fn(optax.tree.cast(x, jnp.float32), task.held_out)[0])

    def train(way: str, rate: float, seed: int) -> float:
        dtype = jnp.float32 if way == "float32" else jnp.bfloat16
        params = jax.tree.map(lambda x: jnp.array(x, dtype), task.init(seed))
        state, rng = _optimizer(way, task, rate, seed).init(params), np.random.default_rng(seed)
        for _ in range(task.updates):
            rows = rng.choice(task.rows, task.microbatches * task.microbatch_size, replace=False)
            params, state = steps[way](params, state, rows, rate, seed)
        return float(evaluate(params))

    yield ["learning rate", "seed", "before", *WAYS, "share of the gap closed"]
    for rate in task.rates:
        losses_by_seed = []
        for seed in SEEDS:
            losses_by_seed.append(
                [evaluate(task.init(seed)), *(train(way, rate, seed) for way in WAYS)]
            )
            yield _row(rate, str(seed), *losses_by_seed[-1])
        yield _row(rate, "mean", *np.mean(losses_by_seed, 0))


def _row(rate: float, seed: str, *losses: float) -> list[str]:
    _, full, plain, ours = losses
    return [
        f"{rate:g}",
        seed,
        *(f"{x:.4f}" for x in losses),
        f"{(plain - ours) / (plain - full):.1%}",
    ]
