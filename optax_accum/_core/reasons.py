"""Why a step rejected a batch, or took the plain way. A `History` stores these names."""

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
        WRONG_LENGTHS: The batch was rejected, because packing would drop some of its content.
        FILLING_COUNTS: The batch was rejected, because the empty part of a packed row matters.
        LABEL_AFTER_GAP: The batch was rejected, because padding inside a row precedes a label.
        UNTRIMMED: The update is right, but rows were not trimmed.
        UNPACKED: The update is right, but no two rows shared a packed row.
        UNSHARED: The update is right, but each answer was packed with its own copy of the prompt.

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
        return _SENTENCES[self]

    def __format__(self, spec: str) -> str:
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
        "The batch was rejected, because a row has tokens outside what `lengths` gives, which "
        "packing would drop: cover every token, with a mask if padding is on the left, or "
        "overwrite with padding what the loss ignores. check_loss names the array."
    ),
    Reason.FILLING_COUNTS: (
        "The batch was rejected, because the loss reads or counts the empty end of a packed row: "
        "leave out the positions whose segment_ids are 0."
    ),
    Reason.LABEL_AFTER_GAP: (
        "The batch was rejected, because an answer follows padding inside its row, and its first "
        "token would be predicted from that padding: pad the prompts on the left, and let the "
        "mask of `lengths` cover a real token that equals the padding."
    ),
    Reason.UNTRIMMED: (
        "The update is right, but rows were not trimmed, since that would have changed it: mask "
        "the padding, let `lengths` cover every token, and call check_loss to find the cause."
    ),
    Reason.UNPACKED: (
        "The update is right, but each row was computed by itself, since packing would have "
        "changed it: keep rows apart with segment_ids, and call check_loss to find the cause."
    ),
    Reason.UNSHARED: (
        "The update is right, but the prompt was computed for each answer, since sharing it would "
        "have changed the update: let `prefix` count only tokens that all answers share and that "
        "are no labels, pass prefix_ids to attention_mask, and call check_loss to find the cause."
    ),
}


def because(condition: ArrayLike, reason: Reason) -> jax.Array:
    return jnp.where(condition, jnp.int32(reason), jnp.int32(Reason.NONE))


def first(*reasons: ArrayLike) -> jax.Array:
    """The lowest that is not `NONE`, so that a rejection comes before a loss of speed."""
    return functools.reduce(
        lambda a, b: jnp.where((a == 0) | (b == 0), a + b, jnp.minimum(a, b)),
        (jnp.asarray(x, jnp.int32) for x in reasons),
    )


def rejects(reason: ArrayLike) -> jax.Array:
    return jnp.greater(reason, 0) & jnp.less(reason, int(Reason.UNTRIMMED))
