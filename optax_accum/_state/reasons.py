"""Why a step rejected a batch, or did not trim or pack it. A `History` stores these names."""

import enum
import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Reason(enum.IntEnum):
    """Why a call of a step did not do what was asked. Printing one gives the cause and the fix.

    On the device it is an int32. The first that applies is given.

    Attributes:
        NONE: The call did what was asked.
        INVALID_WEIGHT: The batch was rejected, because a weight was negative or not finite.
        OPEN_WINDOW: The batch was rejected, because its loss cannot join an open window.
        WRONG_LENGTHS: The batch was rejected, because packing would drop a label that has weight.
        FILLING_COUNTS: The batch was rejected, because the empty part of a packed row matters.
        LABEL_AFTER_GAP: The batch was rejected, because padding inside a row preceded a label. Only
            a `History` of an earlier release has this, since packing now closes such gaps.
        UNTRIMMED: Rows were not trimmed, since that changed a result.
        UNPACKED: Each row was computed by itself, since packing changed a result.
        UNSHARED: Rows were packed, but their common prefixes were not shared.

    Example:
        >>> import optax_accum as oa
        >>> print(oa.Reason(0))
        The call did what was asked.
    """

    NONE = 0
    INVALID_WEIGHT = 1
    OPEN_WINDOW = 2
    WRONG_LENGTHS = 3
    FILLING_COUNTS = 4
    LABEL_AFTER_GAP = 5
    UNTRIMMED = 6
    UNPACKED = 7
    UNSHARED = 8

    def __str__(self) -> str:
        """Returns a sentence with the cause and the fix."""
        return _SENTENCES[self]

    def __format__(self, spec: str) -> str:
        """Formats that sentence, where an `IntEnum` would format its number."""
        return format(str(self), spec)


_SENTENCES = {
    Reason.NONE: "The call did what was asked.",
    Reason.INVALID_WEIGHT: (
        "The batch was rejected, because the loss gave a microbatch a negative, NaN or infinite "
        "weight: return a count, or 0 for padding."
    ),
    Reason.OPEN_WINDOW: (
        "The batch was rejected, because `tx.update` has added microbatches, and a loss with terms "
        "or a whole_batch cannot join them: call optax_accum.flush first."
    ),
    Reason.WRONG_LENGTHS: (
        "The batch was rejected, because the loss counts a label outside what `lengths` gives, "
        "which packing would drop: cover every label, the end token too, with a mask if padding is "
        "on the left."
    ),
    Reason.FILLING_COUNTS: (
        "The batch was rejected, because the loss reads or counts the empty end of a packed row: "
        "leave out the positions whose segment_ids are 0."
    ),
    Reason.LABEL_AFTER_GAP: (
        "The batch was rejected, because an answer followed padding inside its row: run it again "
        "with this release, which closes such gaps."
    ),
    Reason.UNTRIMMED: (
        "Rows were not trimmed, since that changed the weight or a sample of the rows: mask the "
        "padding, let `lengths` cover every token, and call check_loss to find the cause."
    ),
    Reason.UNPACKED: (
        "Each row was computed by itself, since packing changed the weight or a sample of the "
        "rows: keep rows apart with segment_ids, use whole_batch for any loss but a mean over "
        "tokens, and call check_loss to see whether the update is right."
    ),
    Reason.UNSHARED: (
        "No prefix was shared, since that changed a sample of the rows, or `encode` returns a sum "
        "or a mean that would count a shared position once: pass prefix_ids to attention_mask, "
        "return a value for each position, mask no label by its segment, and call check_loss to "
        "find the cause."
    ),
}


def reason_if(condition: ArrayLike, reason: Reason) -> jax.Array:
    """Returns `reason` if `condition` holds and else `Reason.NONE`, as an int32."""
    return jnp.where(condition, jnp.int32(reason), jnp.int32(Reason.NONE))


def first(*reasons: ArrayLike) -> jax.Array:
    """Returns the lowest of these reasons that is not `NONE`, or `NONE` if all are.

    So a rejection comes before a loss of speed.
    """
    return functools.reduce(
        lambda a, b: jnp.where((a == 0) | (b == 0), a + b, jnp.minimum(a, b)),
        (jnp.asarray(x, jnp.int32) for x in reasons),
    )


def rejects(reason: ArrayLike) -> jax.Array:
    """Whether this `Reason` means that the batch was rejected, and not only computed slowly."""
    return jnp.greater(reason, 0) & jnp.less(reason, int(Reason.UNTRIMMED))
