"""Our steps and their peers. All keep float32 parameters, and compute in half precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa
from benchmarks import optimizer_step
from benchmarks.gpu import model
from benchmarks.gpu.model import Batch
from benchmarks.measure import Contender, compile_donating, optimizer
from benchmarks.transformer import PAD
from benchmarks.whole_step import one_call

# The peers' fixed loss scale in float16, and our first one.
LOSS_SCALE = 1024.0


def microbatch(
    params: Any,
    batch: Batch,
    rows: int,
    summed_loss: Callable[..., Any] = model.summed_loss,
    dtype: Any = jnp.bfloat16,
) -> Contender:
    """Returns `optax.microbatch` with `rows` in each microbatch, on a loss that is a sum.

    In float16, it has a fixed loss scale and `optax.apply_if_finite`.
    """
    is_scaled = dtype == jnp.float16
    tx = optax.apply_if_finite(optimizer(), 100) if is_scaled else optimizer()
    scale = LOSS_SCALE if is_scaled else 1.0

    def step(params: Any, state: Any, batch: Batch) -> tuple[Any, Any]:
        count = jnp.sum(batch["labels"] != PAD)

        def share_of_loss(params: Any, part: Batch) -> jax.Array:
            return summed_loss(optax.tree.cast(params, dtype), part)[0] * (scale / count)

        grads = optax.microbatch(jax.grad(share_of_loss), 1, rows)(params, batch)
        updates, state = tx.update(optax.tree.scale(1 / scale, grads), state, params)
        return optax.apply_updates(params, updates), state

    return one_call(step, tx.init, params, jax.device_put(batch))


def fused(
    params: Any,
    batch: Batch,
    loss_fn: Any = model.mean_loss,
    dtype: Any = jnp.bfloat16,
    **options: Any,
) -> Contender:
    """Returns `make_step` with these `options`. In float16, it has our scaler.

    The contender's `extra["metrics"]` collects the metrics of each call.
    """
    tx = optimizer()
    if dtype == jnp.float16:
        tx = oa.dynamic_loss_scale(tx, oa.LossScaleConfig(init_scale=LOSS_SCALE))
    else:
        options["compute_dtype"] = dtype
    batch = jax.device_put(batch)
    contender = one_call(oa.make_step(loss_fn, tx, **options), tx.init, params, batch)
    metrics = contender.extra["metrics"] = []

    def window(params: Any, state: Any) -> tuple[Any, Any]:
        params, state, m = contender.programs[0](params, state, batch)
        metrics.append(m)
        return params, state

    contender.window = window
    return contender


def multi_steps(params: Any, batch: Batch, rows: int) -> Contender:
    """Returns a loop over `optax.MultiSteps`, with a loss that is weighted correctly."""
    parts = _split(batch, rows)
    tx = optax.MultiSteps(optimizer(), len(parts))
    mean_count = float((batch["labels"] != PAD).sum() / len(parts))

    def step(params: Any, state: Any, part: Batch) -> tuple[Any, Any]:
        grads = jax.grad(lambda p: model.summed_loss(_half(p), part)[0] / mean_count)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return _call_each(step, tx, params, parts)


def apply_gradients(params: Any, batch: Batch, rows: int) -> Contender:
    """Returns a loop over `accumulate`, with `apply_gradients`."""
    parts = _split(batch, rows)
    tx = oa.accumulate(optimizer(), len(parts))

    def step(params: Any, state: Any, part: Batch) -> tuple[Any, Any]:
        grads, count = jax.grad(lambda p: model.mean_loss(_half(p), part), has_aux=True)(params)
        return oa.apply_gradients(tx, grads, state, params, weight=count)

    return _call_each(step, tx, params, parts)


def two_programs(params: Any, batch: Batch, rows: int) -> Contender:
    """Returns a loop by hand, in which one program adds a gradient and another updates."""
    data = [(x, jnp.sum(x["labels"] != PAD, dtype=jnp.float32)) for x in _split(batch, rows)]
    grad_fn = jax.grad(lambda p, part: model.mean_loss(_half(p), part)[0])
    return optimizer_step.two_programs(params, data, grad_fn, tuned=True)


def _half(params: Any) -> Any:
    return optax.tree.cast(params, jnp.bfloat16)


def _split(batch: Batch, rows: int) -> list[Batch]:
    """Returns the microbatches of `rows` rows, on the device."""
    starts = np.arange(0, len(batch["tokens"]), rows)
    return jax.device_put([{name: x[i : i + rows] for name, x in batch.items()} for i in starts])


def _call_each(step: Callable[..., Any], tx: Any, params: Any, parts: list[Batch]) -> Contender:
    """Returns the contender that calls `step(params, state, part)` for each of `parts`."""
    program = compile_donating(step, params, jax.eval_shape(tx.init, params), parts[0])

    def window(params: Any, state: Any) -> tuple[Any, Any]:
        for part in parts:
            params, state = program(params, state, part)
        return params, state

    return Contender(window, tx.init, [program])
