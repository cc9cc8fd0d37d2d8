"""One pass over a batch's microbatches, with the model's state going from each to the next."""

from collections.abc import Callable

import jax
from jax import lax

from optax_accum._core import devices
from optax_accum._core.control import conform
from optax_accum._core.trees import Tree
from optax_accum._step.batching.plan import Carry, Part
from optax_accum._step.loss import Loss
from optax_accum._step.results import Output


def over_microbatches(
    loss: Loss,
    visit: Callable[[Carry, Part, Tree], tuple[Carry, Output]],
    carry: Carry,
    beside: Tree = None,
) -> tuple[Carry, Output]:
    """Calls `visit(carry, part, changing)` on every microbatch. Every pass starts alike.

    `visit` gives a weight of 0 to a microbatch that does not count, whose model state is dropped.
    The outputs are collected as `Plan.loop` says, with this device's last model state.
    """

    def body(carried: tuple[Carry, Tree], part: Part) -> tuple[Tree, Output]:
        carry, out = visit(carried[0], part, carried[1])
        state = jax.tree.map(
            lambda new, old: lax.select(out.weight > 0, conform(new, old), old),
            out.model_state,
            carried[1],
        )
        return (carry, state), out._replace(model_state=None, counts=None)

    start = devices.vary(loss.changing, loss.options.axes)
    (carry, model_state), outputs = loss.plan.loop(body, (carry, start), beside)
    return carry, outputs._replace(model_state=model_state)
