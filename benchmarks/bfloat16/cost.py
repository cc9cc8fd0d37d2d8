"""The time to compile and to run a step with stochastic rounding, over that without it."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa
from benchmarks import transformer
from benchmarks.measure import compile_donating, optimizer, quartiles
from benchmarks.whole_step import random_batch

STEPS, ROUNDS = 8, 5


def _chain(params: Any, x: jax.Array) -> tuple[jax.Array, int]:
    for w in params:
        x = jnp.tanh(x @ w)
    return x.mean(dtype=jnp.float32), len(x)


def models() -> Iterator[tuple[str, Any, Any, Any]]:
    size = transformer.Size(4096, 512, 8)
    batch = random_batch(2 * STEPS, 64, size.vocabulary)
    for layers in ("scanned", "written out"):
        params = transformer.init(size, layers == "scanned")
        yield f"transformer, {layers}", transformer.mean_loss, params, batch
    x = jnp.ones((2 * STEPS, 32), jnp.bfloat16)
    yield "100 small leaves", _chain, [jnp.eye(32) for _ in range(100)], x


def optimizers() -> list[Any]:
    """Both get bfloat16 parameters. The first keeps its moments and its sum in float32."""
    rounding = oa.accumulate(oa.stochastic_rounding(optimizer()), STEPS, dtype=jnp.bfloat16)
    return [oa.accumulate(optimizer(), STEPS), rounding]


def _seconds(tx: Any, loss_fn: Any, params: Any, batch: Any) -> tuple[float, float]:
    with warnings.catch_warnings(action="ignore"):  # That small updates round away.
        run = jax.tree.map(jnp.copy, params), tx.init(params)
    jax.clear_caches()
    start = time.perf_counter()
    step = compile_donating(oa.make_step(loss_fn, tx), *run, batch)
    compiled = time.perf_counter()
    run = jax.block_until_ready(step(*run, batch))[:2]
    warm = time.perf_counter()
    jax.block_until_ready(step(*run, batch))
    return compiled - start, time.perf_counter() - warm


def run() -> Iterator[list[str]]:
    yield ["", "time to trace and compile", "time to run"]
    for name, loss_fn, params, batch in models():
        params, ratios = optax.tree.cast(params, jnp.bfloat16), []
        for order in ([1, -1] * ROUNDS)[:ROUNDS]:
            times = [_seconds(tx, loss_fn, params, batch) for tx in optimizers()[::order]][::order]
            ratios.append(np.divide(times[1], times[0]))
        spreads = map(quartiles, np.transpose(ratios))
        yield [name, *("{median:.2f} ({q1:.2f}-{q3:.2f})".format(**x) for x in spreads)]
