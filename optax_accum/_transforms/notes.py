"""What one wrapper tells another, beyond the keywords that users pass.

A note travels around the state of the wrapper that it is for. Optax's combinators hand each link
its own state, so no other link sees it. The receiver returns its state inside the note, since a
conditional on the way needs equal structures, and the sender takes it out.
"""

import jax
import optax
from flax import struct

from optax_accum._core import nesting
from optax_accum._core.devices import Axes
from optax_accum._core.states import AccumulateState, LossScaleState


class ClosedWindow(struct.PyTreeNode):
    """From `accumulate` to its scaler: the gradient is a window's mean, and is already unscaled.

    Attributes:
        state: The scaler's state.
        dropped: Whether the window went on without a microbatch that overflowed.
        split: The axes along which each device has only a shard of the gradient.
    """

    state: LossScaleState
    dropped: jax.Array
    split: Axes = struct.field(pytree_node=False)


class Delivery(struct.PyTreeNode):
    """To `accumulate`, from `flush` or from a scaler around it: how to take this call.

    Attributes:
        state: Its state, or another note around that.
        present: False if the gradient is not to count as a microbatch.
        bare: Whether there is no gradient at all, but only zeros.
        guarded: Whether a window whose sum overflows must be skipped.
    """

    state: "AccumulateState | Delivery"
    present: jax.Array
    bare: bool = struct.field(pytree_node=False, default=False)
    guarded: bool = struct.field(pytree_node=False, default=False)


def deliver(state: optax.OptState, present: jax.Array, **facts: bool) -> optax.OptState:
    """Puts a `Delivery` around each `accumulate` in `state`."""
    return nesting.map_outermost(
        lambda node: Delivery(node, present, **facts), (AccumulateState, Delivery), state
    )


def remove(kind: type[ClosedWindow | Delivery], state: optax.OptState) -> optax.OptState:
    return nesting.map_outermost(lambda note: note.state, kind, state)
