"""What the demo measures, in float32."""

from typing import Any

import jax
import numpy as np
import optax

import optax_accum as oa
from optax_accum.demo._model import loss_fn
from optax_accum.demo._text import microbatches
from optax_accum.demo._train import ROWS_PER_DEVICE, WINDOW

_loss = jax.jit(loss_fn)
_grad = jax.jit(jax.grad(loss_fn, has_aux=True))


def mean_loss(params: optax.Params, rows: np.ndarray) -> float:
    losses, tokens = zip(*(_loss(params, batch) for batch in microbatches(rows, 16)))
    return float(np.average(losses, weights=tokens))


def gradient_errors(params: optax.Params, rows: np.ndarray, sum_dtype: str) -> dict[str, float]:
    """How far each accumulator's gradient is from the full batch's, over one window."""
    window = microbatches(rows[: WINDOW * ROWS_PER_DEVICE], ROWS_PER_DEVICE)
    full, _ = _grad(params, np.concatenate(window))
    accumulators: dict[str, Any] = {
        "optax_accum": oa.accumulate(optax.identity(), len(window), dtype=sum_dtype),
        "optax.MultiSteps": optax.MultiSteps(optax.identity(), len(window)),
    }
    errors = {}
    for name, tx in accumulators.items():
        state, update = tx.init(params), jax.jit(tx.update)
        for batch in window:
            grads, tokens = _grad(params, batch)
            mean, state = update(grads, state, weight=tokens)
        errors[name] = float(optax.tree.norm(optax.tree.sub(mean, full)) / optax.tree.norm(full))
    return errors
