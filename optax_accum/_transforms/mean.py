"""From a finished sum of gradients to the optimizer's update on their mean.

    mean = total / loss_scale / weight
    update if the window closes, has weight, and its mean is finite

`accumulate` and the fused step both end here.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import sharded_optimizer
from optax_accum._state import order, reader
from optax_accum._state.reader import States
from optax_accum._state.states import Outcome, first_outcome
from optax_accum._transforms.call import Call
from optax_accum._transforms.optimizer import Optimizer
from optax_accum._transforms.pipeline import Decision, Pipeline
from optax_accum._util import arithmetic, trees
from optax_accum._util.trees import Tree


class Sum(NamedTuple):
    """The gradients of a window.

    Attributes:
        total: The sum of `loss_scale * weight * gradient` over its microbatches.
        weight: The sum of their weights.
        loss_scale: The scale of all of them.
        dropped_microbatch: Whether `drop_nonfinite` has left one out.
    """

    total: Tree
    weight: jax.Array
    loss_scale: jax.Array
    dropped_microbatch: jax.Array | bool = False


def check_optimizer(state: optax.OptState) -> None:
    """Raises `ValueError` if the optimizer behind `state` cannot be given a window's mean."""
    if any(scaler is not States(state).leading_scaler for scaler in States(state).scalers):
        raise ValueError(
            "`dynamic_loss_scale` must come first, or what precedes it could hide an overflow. "
            "Write dynamic_loss_scale(everything_else), and put only `accumulate` around that."
        )
    if reader.has_private_aggregate(state):
        raise ValueError(
            "DP-SGD clips per-example gradients, which a window no longer has. Chain "
            "differentially_private_aggregate(clip, 0.0, key) before `accumulate` to clip "
            "them, and put optax.add_noise inside it, so that noise is added once an update."
        )
    order.check_order(state)


def divide(
    summed: Sum, closing: jax.Array, call: Call, state: optax.OptState, lazily: bool = False
) -> tuple[Decision, Call]:
    """Returns whether there is a mean to update on, and a call that holds it, or else the sum.

    Args:
        summed: The window.
        closing: Whether this call closes it.
        call: Gives the parameters and the keywords. Its gradient is not read.
        state: The state of the optimizer that gets the mean.
        lazily: Computes the mean wherever it is read, for a sum that it cannot overwrite. That is
            one in bfloat16, or one that is no argument of the step, which a GPU's compiler would
            keep beside the mean.
    """
    inner = States(state)
    # If every microbatch was dropped, the scaler gets 0 / 0, and so skips and backs off.
    has_mean = closing & ((summed.weight > 0) | (summed.dropped_microbatch & bool(inner.scalers)))
    # Out here the division fuses with the sum and is done in place. In the gate it would cost
    # a temporary the size of the parameters. Dividing an open window by 1 changes no bit.
    weight = jnp.where(has_mean, summed.weight, 1)
    scale = jnp.where(has_mean, summed.loss_scale, 1)

    def to_mean(total: Tree) -> Tree:
        # A CPU would store a quotient that is read twice, but computes a product again.
        return arithmetic.multiply(arithmetic.multiply(trees.widen(total), 1 / scale), 1 / weight)

    call = Call(
        buffer=summed.total if lazily else arithmetic.divide(summed.total, weight, scale),
        params=call.params,
        extra_args=call.extra_args | ({"weight": summed.weight} if inner.weight_schedules else {}),
        applies=call.applies,
        is_unscaled=True,
        dropped_microbatch=summed.dropped_microbatch,
        to_gradient=to_mean if lazily else None,
    )
    skip_outcome = first_outcome((closing, Outcome.EMPTY), otherwise=Outcome.ACCUMULATING)
    return Decision(has_mean, skip_outcome), call


def update_if_finite(
    optimizer: Pipeline,
    call: Call,
    state: optax.OptState,
    decision: Decision,
    window_scalar: jax.Array,
    split_axes: Axes = (),
    zeroes_updates: bool = True,
) -> tuple[Tree, optax.OptState, jax.Array]:
    """Runs `optimizer` on a mean, unless a NaN or an infinity in it would reach the update.

    With `split_axes`, it raises `ValueError` for an optimizer that would be wrong on shards.

    Args:
        optimizer: What to run.
        call: The call with the mean, from `divide`.
        state: The optimizer's state.
        decision: Whether there is a mean at all, from `divide`.
        window_scalar: Any scalar of the window. Its type shows which devices share a state.
        split_axes: The axes of `accumulate` along which a device has only a shard of a parameter.
        zeroes_updates: As in `update_if`.

    Returns:
        The updates or the new parameters, the new state, and the outcome.
    """
    if split_axes:
        sharded_optimizer.check_optimizer(
            lambda: update_if_finite(optimizer, call, state, decision, window_scalar), split_axes
        )
    scaler = States(state).leading_scaler
    if scaler and not optimizer.stages:  # It is behind a foreign wrapper, and unscales its input.
        call = call.with_grads(arithmetic.multiply(call.grads, scaler.current_scale))
    if not (scaler or optimizer.skips_nonfinite):
        use = optimizer.gradient_use(call, state)
        if use.filtered and isinstance(optimizer.end, Optimizer):
            # It may replace a NaN itself, so its results are checked in place of those leaves.
            optimizer = Pipeline(optimizer.stages, optimizer.end.guarding(use.filtered_state))
        if checked := trees.leaves_outside(use.frozen | use.filtered, call.grads):
            shard_axes = array_types.shard_axes(checked, window_scalar)
            is_nonfinite = collectives.any_device(~trees.all_finite(checked), shard_axes)
            decision = decision.and_then(Decision(~is_nonfinite, Outcome.NONFINITE))
    return optimizer.update(call, state, decision, zeroes_updates)
