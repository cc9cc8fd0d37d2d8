"""How far a window's mean gradient is from that in float64, when its sum is stored in bfloat16.

The gradients are the demo model's, for one paragraph each, after 100 updates.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import optax_accum as oa
from benchmarks.bfloat16 import tasks
from benchmarks.measure import optimizer

WINDOWS, TRIALS = (2, 8, 32, 128, 512, 2048), 5


def _gradients() -> tuple[np.ndarray, np.ndarray]:
    task, rng = tasks.demo(), np.random.default_rng(0)
    step = jax.jit(oa.make_step(task.loss_fn, optimizer(), microbatch_size=16))
    run = (params := task.init(0)), optimizer().init(params)
    for _ in range(100):
        run = step(*run, rng.choice(task.rows, 16))[:2]

    def of_row(row: jax.Array) -> Any:
        grads, tokens = jax.grad(task.loss_fn, has_aux=True)(run[0], row[None])
        return ravel_pytree(grads)[0], tokens

    return jax.device_get(jax.lax.map(of_row, jnp.asarray(task.rows)))


@jax.jit
def _means(grads: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    tx = oa.accumulate(optax.identity(), dtype=jnp.bfloat16)

    def add(carry: Any, given: Any) -> Any:
        (state, nearest), (grad, weight) = carry, given
        nearest = jax.lax.reduce_precision(nearest + weight * grad, 8, 7)
        return (tx.update(grad, state, weight=weight, flush=False)[1], nearest), None

    state, nearest = jax.lax.scan(add, (tx.init(grads[0]), 0 * grads[0]), (grads, weights))[0]
    return oa.flush(tx, state)[0], nearest / weights.sum()


def _errors(grads: np.ndarray, weights: np.ndarray, *others: np.ndarray) -> list[float]:
    exact = np.average(grads, 0, np.float64(weights))
    estimates = *map(np.float64, jax.device_get(_means(grads, weights))), *others
    return [np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in estimates]


def run() -> Iterator[list[str]]:
    (grads, weights), rng = _gradients(), np.random.default_rng(0)
    whole = np.average(grads, 0, np.float64(weights))
    ways = "stochastic rounding", "rounded to nearest"
    yield ["window", *ways, "the choice of rows", *(f"equal gradients, {way}" for way in ways)]
    for window in WINDOWS:
        trials = []
        for rows in rng.integers(len(grads), size=(TRIALS, window)):
            sampled, equal = ((grads[x], weights[x]) for x in (rows, np.full(window, rows[0])))
            trials.append(_errors(*sampled, whole) + _errors(*equal))
        yield [str(window), *(f"{x:.2%}" for x in np.mean(trials, 0))]
