"""From a finished sum of gradients to the optimizer's step on their mean."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import shards
from optax_accum._state import order, reader
from optax_accum._state.reader import States
from optax_accum._state.states import Outcome, first_outcome
from optax_accum._transforms.call import Call
from optax_accum._transforms.pipeline import Pipeline, Verdict
from optax_accum._util import arithmetic, trees
from optax_accum._util.trees import Tree


class Sum(NamedTuple):
    """A window's scaled, weighted gradients, and whether it has `dropped` a microbatch."""

    total: Tree
    weight: jax.Array
    loss_scale: jax.Array
    dropped: jax.Array | bool = False


def check_optimizer(state: optax.OptState) -> None:
    """Refuses an optimizer that cannot step on a mean."""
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
) -> tuple[Verdict, Call]:
    """Whether there is a mean to step on, and a call that holds it, or else the sum.

    `lazily` computes the mean wherever it is read, for a sum that it cannot replace: one in
    bfloat16, or one that is no argument of the step, which a GPU's compiler would keep beside it.
    """
    (total, weight, scale, dropped), inside = summed, States(state)
    # If every microbatch was dropped, the scaler gets 0 / 0, and so skips and backs off.
    stepping = closing & ((weight > 0) | (dropped & bool(inside.scalers)))
    keywords = call.extra_args | ({"weight": weight} if inside.weight_schedules else {})
    call = Call(None, call.params, keywords, call.applies, is_mean=True, dropped=dropped)
    # Out here the division fuses with the sum and is done in place. In the gate it would cost
    # a temporary the size of the parameters. Dividing an open window by 1 changes no bit.
    weight, scale = (jnp.where(stepping, x, 1) for x in (weight, scale))
    if lazily:  # A CPU would store a quotient that is read twice, but computes a product again.
        times = arithmetic.multiply
        call = call.computing(lambda x: times(times(trees.widen(x), 1 / scale), 1 / weight), total)
    else:
        call = call._replace(grads=arithmetic.divide(total, weight, scale))
    return Verdict(
        stepping, first_outcome((closing, Outcome.EMPTY), otherwise=Outcome.ACCUMULATING)
    ), call


def step(
    optimizer: Pipeline,
    call: Call,
    state: optax.OptState,
    verdict: Verdict,
    common: jax.Array,
    split: Axes = (),
) -> tuple[Tree, optax.OptState, jax.Array]:
    """As `Pipeline.run`, but a mean whose NaNs or infinities would reach an update is skipped.

    Args:
        optimizer: What to run.
        call: The one from `divide`.
        state: The optimizer's.
        verdict: The one from `divide`.
        common: Any scalar of the window. Its type shows on which devices a state is the same.
        split: The axes of `accumulate` along which a device has only a shard of some parameter.
    """
    if split:
        shards.check_optimizer(lambda: step(optimizer, call, state, verdict, common), split)
    scaler = States(state).leading_scaler
    if scaler and not optimizer.stages:  # It is behind a foreign wrapper, and unscales its input.
        call = call._replace(grads=arithmetic.multiply(call.grads, scaler.current_scale))
    if scaler or optimizer.skips_nonfinite:
        return optimizer.run(call, state, verdict)
    # Where the optimizer may replace a NaN itself, its results are checked in place of its input.
    use = optimizer.gradient_use(call, state)
    call = call._replace(guarded=use.filtered_state if use.filtered else None)
    if checked := trees.leaves_outside(use.frozen | use.filtered, call.grads):
        bad = collectives.any_device(
            ~trees.all_finite(checked), array_types.shard_axes(checked, common)
        )
        verdict = verdict.then(Verdict(~bad, Outcome.NONFINITE))
    return optimizer.run(call, state, verdict)
