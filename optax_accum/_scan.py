"""Scanning a loss over microbatches, into the open window."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum import _axes, _collectives, _jaxprs, _overwritten, _trees
from optax_accum._accumulator import Accumulator
from optax_accum._control import conform
from optax_accum._gradients import scale_loss
from optax_accum._loss_fn import Loss
from optax_accum._states import AccumulateState
from optax_accum._trees import Tree


def scan_microbatches(
    accumulator: Accumulator,
    loss: Loss,
    params: Tree,
    whole_params: Tree,
    state: AccumulateState,
    total: Tree,
    stacks: list[Tree],
    model_state: Tree,
) -> tuple[AccumulateState, Tree, Tree, list[tuple[Tree, jax.Array]], bool]:
    """Adds every microbatch of `stacks` to the window and to its sum, `total`.

    Returns:
        The state, the sum, the model state, each stack's auxiliary values and weights, and whether
        the backward pass crosses devices.
    """
    # Cleared once, out here: a compiler lifts an all-reduce only out of a loop that just adds.
    total = _trees.keep_if(state.window.microbatches > 0, total)
    params, total, model_state = _axes.vary((params, total, model_state), accumulator.axes)
    axes, crossing, shapes = accumulator.axes, [], jax.eval_shape(lambda: total)

    def add_microbatch(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (books, total, model_state), (microbatch, index) = carry, inputs

        def scaled(params: Tree) -> tuple[jax.Array, Any]:
            value, rest = loss(params, microbatch, index, model_state)
            return scale_loss(value, state), (value, *rest)

        scaled = _jaxprs.with_safe_means(scaled) if axes else scaled
        out, backward, (value, weight, aux, new_model_state) = jax.vjp(scaled, params, has_aux=True)
        micro, cotangent = accumulator.describe(weight, value), jnp.ones_like(out)
        if _collectives.crosses(backward, out, axes):
            crossing.append(True)
            share, common = _collectives.shares(
                jnp.where(weight > 0, accumulator.factor(weight), 0), axes
            )
            micro, cotangent = micro._replace(common_factor=common), conform(share, out)
            if state.noise is not None:
                warnings.warn(
                    "The model's collectives mix the devices' gradients, so they are not the "
                    "independent samples that track_noise needs. Leave it out, or use sharded jit.",
                    stacklevel=2,
                )
        grads = _trees.with_zeros(backward(cotangent)[0], shapes, whole_params)
        books, grads, verdict = accumulator.admit(books, grads, micro)
        model_state = jax.tree.map(
            lambda new, old: lax.select(verdict.counts, conform(new, old), old),
            new_model_state,
            model_state,
        )
        weight = jnp.where(verdict.counts, micro.weight.astype(accumulator.dtype), 0)
        return (books, _overwritten.combine(total, grads), model_state), (aux, weight)

    carry, outputs, start = (state._replace(inner_state=None), total, model_state), [], 0
    for stack in stacks:
        stop = start + len(jax.tree.leaves(stack)[0])
        indices = jnp.arange(start, stop, dtype=jnp.int32)
        carry, output = lax.scan(add_microbatch, carry, (stack, indices))
        outputs.append(output)
        start = stop
    books, total, model_state = carry
    return books._replace(inner_state=state.inner_state), total, model_state, outputs, any(crossing)
