"""The optimizer step alone: the gradients are given."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.experimental import aggregating

import optax_accum as oa
from benchmarks.measure import (
    Contender,
    Json,
    bandwidth,
    compile_donating,
    optimizer,
    race,
    size_in_bytes,
)


def random_tree(seed: int, leaves: int, side: int = 1024) -> dict[str, jax.Array]:
    keys = jax.random.split(jax.random.key(seed), leaves)
    return {f"w{i}": 0.02 * jax.random.normal(key, (side, side)) for i, key in enumerate(keys)}


def microbatches(leaves: int, steps: int, side: int = 1024) -> list[tuple[Any, jax.Array]]:
    """Two gradients in turn, with unequal weights."""
    grads = [random_tree(seed, leaves, side) for seed in (1, 2)]
    weights = np.random.default_rng(0).integers(1, 500, steps)
    return [(grads[i % 2], jnp.float32(weight)) for i, weight in enumerate(weights)]


def aggregated(steps: int) -> optax.GradientTransformation:
    return aggregating.process(
        optax.identity(), aggregating.accumulate_avg_updates(steps), optimizer()
    )


def looped(
    tx: Any, params: Any, data: list[tuple[Any, Any]], weighted: bool, apply: bool = True
) -> Contender:
    """One donating program, called for each microbatch.

    A peer that takes no weight has each gradient multiplied by its share of the window, which is
    known beforehand here. That product, and the one by the loss scale, fuse into its first pass.
    """
    mean_weight = np.mean([weight for _, weight in data])

    def step(params: Any, state: Any, grads: Any, weight: jax.Array) -> tuple[Any, Any]:
        if weighted:
            grads = optax.tree.scale(oa.scale_loss(1.0, state), grads)
            if apply:
                return oa.apply_gradients(tx, grads, state, params, weight=weight)
            updates, state = tx.update(grads, state, params, weight=weight)
        else:
            updates, state = tx.update(optax.tree.scale(weight / mean_weight, grads), state, params)
        return optax.apply_updates(params, updates), state

    start = time.perf_counter()
    program = compile_donating(step, params, jax.eval_shape(tx.init, params), *data[0])
    extra = {"compile_seconds": time.perf_counter() - start}

    def window(params: Any, state: Any) -> tuple[Any, Any]:
        for grads, weight in data:
            params, state = program(params, state, grads, weight)
        return params, state

    return Contender(window, tx.init, [program], extra)


def two_programs(
    params: Any, data: list[tuple[Any, Any]], grad_fn: Any = None, tuned: bool = False
) -> Contender:
    """The baseline: one program adds, another divides, applies and resets, and the host chooses.

    `tuned` is for a loop that knows the window's weight beforehand. It divides each weight by that,
    and has the first microbatch overwrite the sum, so that `apply` only reads it.
    """
    tx, total_weight = optimizer(), jnp.float32(sum(weight for _, weight in data))
    data = [(inputs, weight / total_weight if tuned else weight) for inputs, weight in data]

    def add(total: Any, params: Any, inputs: Any, weight: jax.Array, first: bool) -> Any:
        if tuned:
            total = jax.tree.map(lambda x: jnp.where(first, 0, x), total)
        grads = inputs if grad_fn is None else grad_fn(params, inputs)
        return optax.tree.add_scale(total, weight, grads)

    def apply(params: Any, state: Any, total: Any, weight: jax.Array) -> tuple[Any, Any]:
        mean = total if tuned else optax.tree.scale(1 / weight, total)
        updates, state = tx.update(mean, state, params)
        total = total if tuned else optax.tree.zeros_like(total)
        return optax.apply_updates(params, updates), (state, total)

    adder = compile_donating(add, params, params, *data[0], True, donate=(0,))
    state = jax.eval_shape(tx.init, params)
    applier = compile_donating(apply, params, state, params, total_weight, donate=(0, 1, 2))

    def window(params: Any, carried: Any) -> tuple[Any, Any]:
        state, total = carried
        for index, (inputs, weight) in enumerate(data):
            total = adder(total, params, inputs, weight, index == 0)
        return applier(params, state, total, total_weight)

    return Contender(window, lambda p: (tx.init(p), optax.tree.zeros_like(p)), [adder, applier])


def run(leaves: int, rounds: int, steps: int = 8) -> Json:
    params, data = random_tree(0, leaves), microbatches(leaves, steps)
    full = oa.dynamic_loss_scale(oa.track_norms(optimizer()))
    contenders = {
        "MultiSteps": looped(optax.MultiSteps(optimizer(), steps), params, data, False),
        "aggregating": looped(aggregated(steps), params, data, False),
        "two programs": two_programs(params, data),
        "two programs, tuned": two_programs(params, data, tuned=True),
        "tx.update": looped(oa.accumulate(optimizer(), steps), params, data, True, apply=False),
        "apply_gradients": looped(oa.accumulate(optimizer(), steps), params, data, True),
        "apply_gradients + scaler + norms": looped(oa.accumulate(full, steps), params, data, True),
    }
    results, speed = race(contenders, params, rounds), bandwidth(params)
    # The least traffic: copy the first gradient (2), add the others (3 each), then read the sum,
    # and read and write the parameters and two moments (7).
    traffic = (2 + 3 * (steps - 1) + 7) * size_in_bytes(params)
    return {
        "parameters": optax.tree.size(params),
        "bytes_per_second": speed,
        "bandwidth_limit_seconds": traffic / speed,
        "contenders": results,
    }
