"""How time, memory and compile time grow."""

import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks import transformer
from benchmarks.measure import Json, compile_donating, optimizer, quartiles, race
from benchmarks.optimizer_step import looped, microbatches, random_tree
from benchmarks.whole_step import fused, random_batch


def with_parameters(leaf_counts: tuple[int, ...], rounds: int) -> Json:
    """The optimizer step. Sizes run one after the other, since they do not fit side by side."""
    results = {}
    for leaves in leaf_counts:
        params = random_tree(0, leaves)
        ours = looped(oa.accumulate(optimizer(), 8), params, microbatches(leaves, 8), True)
        results[optax.tree.size(params)] = race({"apply_gradients": ours}, params, rounds)
    return results


def with_microbatches(size: transformer.Size, counts: tuple[int, ...], rounds: int) -> Json:
    """The whole step, on microbatches of 2x64 tokens."""
    params, results = transformer.init(size, scanned=True), {}
    for steps in counts:
        jax.clear_caches()
        ours = fused(params, random_batch(2 * steps, 64, size.vocabulary), steps)
        results[steps] = race({"make_step": ours}, params, rounds)
    return results


def with_leaves(counts: tuple[int, ...]) -> Json:
    """Seconds to trace and compile the optimizer step, on leaves of 32x32."""
    results = {}
    for leaves in counts:
        params, data = random_tree(0, leaves, 32), microbatches(leaves, 8, 32)
        peers = {
            "MultiSteps": optax.MultiSteps(optimizer(), 8),
            "apply_gradients": oa.accumulate(optimizer(), 8),
            "apply_gradients + scaler + norms": oa.accumulate(
                oa.dynamic_loss_scale(oa.track_norms(optimizer())), 8
            ),
            "apply_gradients, scaler around": oa.dynamic_loss_scale(oa.accumulate(optimizer(), 8)),
            "apply_gradients + drop_nonfinite": oa.accumulate(optimizer(), 8, drop_nonfinite=True),
        }
        results[leaves] = {}
        for name, tx in peers.items():
            jax.clear_caches()
            results[leaves][name] = looped(tx, params, data, name != "MultiSteps").extra
    return results


def step_with_leaves(counts: tuple[int, ...]) -> Json:
    """Seconds to trace and compile a whole step, for a chain of layers of 32x32."""

    def loss_fn(params: list[jax.Array], x: jax.Array) -> tuple[jax.Array, int]:
        for w in params:
            x = jnp.tanh(x.astype(w.dtype) @ w)
        return x.astype(jnp.float32).mean(), len(x)

    def scaled_half(params: list[jax.Array], x: jax.Array) -> jax.Array:
        return 1024 * loss_fn(optax.tree.cast(params, jnp.float16), x)[0]

    def with_optax(grad: Any, tx: optax.GradientTransformation) -> tuple[Any, Any]:
        def step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any]:
            updates, state = tx.update(grad(params, x), state, params)
            return optax.apply_updates(params, updates), state

        return step, tx

    ours = oa.accumulate(oa.dynamic_loss_scale(optimizer()), 4)
    mean = optax.microbatching.AccumulationType.MEAN
    peers = {
        "Optax, float32, no microbatches": with_optax(
            jax.grad(lambda *args: loss_fn(*args)[0]), optimizer()
        ),
        "Optax, float16, microbatch + apply_if_finite": with_optax(
            optax.microbatch(jax.grad(scaled_half), 1, 4, mean),
            optax.apply_if_finite(optax.chain(optax.scale(1 / 1024), optimizer()), 100),
        ),
        "make_step + scaler": (oa.make_step(loss_fn, ours), ours),
    }
    results: Json = {}
    for leaves in counts:
        params = [jax.ShapeDtypeStruct((32, 32), jnp.float32)] * leaves
        results[leaves] = {}
        for name, (step, tx) in peers.items():
            state = jax.eval_shape(tx.init, params)
            jax.clear_caches()
            start = time.perf_counter()
            compile_donating(step, params, state, jnp.ones((16, 32)))
            results[leaves][name] = {"compile_seconds": time.perf_counter() - start}
    return results


def import_time(rounds: int) -> Json:
    """Seconds to import each package in a new process, in turns."""

    def seconds(name: str) -> float:
        code = f"from time import perf_counter as now; t = now(); import {name}; print(now() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code]))

    pairs = [(seconds("optax"), seconds("optax_accum")) for _ in range(rounds + 1)][1:]
    figures = {
        "import optax, seconds": [a for a, _ in pairs],
        "import optax_accum, seconds": [b for _, b in pairs],
        "ratio": [b / a for a, b in pairs],
    }
    return {"figures": {name: quartiles(values) for name, values in figures.items()}}
