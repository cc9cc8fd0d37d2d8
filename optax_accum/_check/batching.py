"""Testing whether trimming, packing or sharing prefixes changes the gradient, and why.

The step makes the same comparison in `_batching/verify.py`, on a sample of the rows. Here it covers
all rows and the whole gradient, under buckets that are chosen to expose a fault.

If packing changes the gradient, the cause is found by moving each sequence within its own row:

    placement       tokens         segment_ids
    first           7 8 9          1 1 1
    after zeros     0 0 0 7 8 9    0 0 0 1 1 1
    after a copy    7 8 9 7 8 9    0 0 0 1 1 1

If the last two give different gradients, the model reads across segments. If only the first
differs, the model depends on the columns or on the width.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching import sequences, trimming
from optax_accum._batching.batch_arrays import named_leaves
from optax_accum._batching.buckets import Buckets, Grid, Spans, measure
from optax_accum._batching.sequences import Sequences
from optax_accum._check.causes import Cause, describe_failure, percent
from optax_accum._check.probe import Measurement
from optax_accum._check.subject import Placement, Subject, one_sequence_per_row
from optax_accum._check.trial import Trial
from optax_accum._jaxpr import random_samples
from optax_accum._jaxpr.traced import Traced
from optax_accum._state.reasons import Reason
from optax_accum._util import trees
from optax_accum._util.trees import Tree

__tracebackhide__ = True  # pytest then shows the message alone.

_LABELS_FIX = "count a label only where segment_ids[:, 1:] equals segment_ids[:, :-1] and is not 0"
_SHORT_LENGTHS = "`lengths` cuts content"
_SHORT_LENGTHS_FIX = (
    "let `lengths` cover the prompt and the end token too, and the tokens before any shift of the "
    "labels. For padding on the left, let it return a mask, as in tokens != 0."
)
_SHARING_CAUSE = Cause(
    "a row's values change when its prefix is shared",
    "Attention may not reach all ancestors, or reach other branches. A window may count columns. "
    "A convolution or a recurrence cannot reach a prefix. A mask by segment_ids drops the label "
    "after each node of the tree.",
    "use attention_mask(segment_ids, prefix_ids) and `positions`, and mask no label by its "
    "segment: the step drops those that cross rows. For a model with other layers that mix "
    "positions, leave `prefix` out.",
)


def narrower_batches(buckets: Buckets, batch: Tree) -> list[Tree]:
    """Returns `batch` trimmed to its narrowest bucket, by one column, and to half its width.

    The list is empty if `buckets` never move a token to another column.
    """
    may_move_tokens = (
        buckets.trim or buckets.pack or _grid_and_spans(buckets, batch)[1].mask is not None
    )
    if not may_move_tokens:
        return []
    widths = _trimming_widths(buckets, batch)
    full_width = widths[-1]
    return [_trim(buckets, batch, width) for width in (widths[0], full_width - 1, full_width // 2)]


def buckets_for_packing(buckets: Buckets, batch: Tree, shares_prefixes: bool) -> Buckets:
    """Returns unchecked buckets that put one packed row into each microbatch.

    That row is wide enough for the two shortest sequences of `batch` to share it.
    """
    grid, spans = _grid_and_spans(buckets, batch)
    assert grid
    lengths = np.ravel(spans.lengths)
    two_shortest = np.sort(lengths[lengths > 0])[:2]
    width = max(buckets.widths[-1], grid.columns)
    if two_shortest.sum() > width:
        width *= 2
    return dataclasses.replace(
        buckets, widths=[width], max_tokens=1, check=False, prefix=shares_prefixes
    )


def buckets_for_trimming(
    buckets: Buckets, batch: Tree, loss_supports: Callable[[Tree], bool]
) -> Buckets | None:
    """Returns unchecked buckets that trim each row by itself, or `None` if no row is short enough.

    One width is the narrowest of `buckets` that some row fits. Another is exactly some row's
    length, since a length that is one too small does harm only there. That second width is used
    only if `loss_supports` returns true for the batch that is trimmed to it.
    """
    _, spans = _grid_and_spans(buckets, batch)
    lengths = np.asarray(spans.for_whole_rows().lengths)
    *narrow_widths, full_width = _trimming_widths(buckets, batch)
    fitting_widths = [width for width in narrow_widths if (lengths <= width).any()]
    widths = fitting_widths[:1]

    if exact_widths := {int(length) for length in lengths if 2 <= length < full_width}:
        # A model with strides may need a round width, so the roundest length is tried.
        common_divisor = math.gcd(*buckets.widths)
        roundest = min(exact_widths, key=lambda width: (-math.gcd(width, common_divisor), width))
        if loss_supports(_trim(buckets, batch, roundest)):
            widths.append(roundest)
    trial_buckets = dataclasses.replace(
        buckets, widths=[*widths, full_width], max_tokens=1, check=False
    )
    return trial_buckets if widths else None


def describe_dropped_content(buckets: Buckets, batch: Tree, reads: list[bool]) -> str | None:
    """Returns a sentence on a leaf of which `lengths` seems to drop some tokens, or `None`.

    That is an array of integers or booleans which holds anything but its padding value outside
    `lengths`. A correct batch may look like that too. `reads` says for each leaf of `batch` whether
    the loss reads it, and the other leaves are ignored.
    """
    grid, spans = _grid_and_spans(buckets, batch)
    if grid is None:
        return None
    pool = Sequences.from_batch(batch, grid, spans)
    is_outside = np.asarray(~pool.is_real & (pool.lengths > 0)[:, None])
    for name, leaf, is_read in zip(named_leaves(batch), pool.arrays, reads):
        if not is_read or not sequences.can_be_padded(leaf) or trees.is_inexact(leaf):
            continue
        values = np.asarray(leaf)
        is_padding = values == np.asarray(sequences.padding_in_batch(leaf, pool.is_real))
        has_content_outside = not is_padding[is_outside[:, -leaf.shape[1] :]].all()
        # Position numbers, and a value that is repeated along each row, are no tokens.
        increments = np.diff(values.astype(np.int64), axis=1)
        is_numbering = values.dtype != bool and np.isin(increments, (0, 1)).all()
        if has_content_outside and not is_numbering:
            return f"{name} holds more than padding outside the rows' lengths."
    return None


def dropped_content_warning(dropped_content: str) -> str:
    """Returns the warning for a sentence of `describe_dropped_content`, if no trial has failed."""
    return f"{dropped_content} If the model needs that, {_SHORT_LENGTHS}: {_SHORT_LENGTHS_FIX}"


def check_random_samples(whole: Traced, fewer_rows: Traced, narrower: Traced) -> None:
    """Raises `AssertionError` if the loss takes one random sample for each packed row.

    All sequences in a packed row would share such a sample. Its shape changes with the number of
    rows but not with the width. The arguments are the loss, traced on the whole batch, on fewer
    rows, and on fewer columns.
    """
    shapes = map(random_samples.sample_shapes, (whole, fewer_rows, narrower))
    for shape, shape_for_fewer_rows, shape_for_narrower in zip(*shapes):
        if shape != shape_for_fewer_rows and shape == shape_for_narrower:
            raise Cause(
                "a random number for each packed row",
                "All rows that share a packed row get the same one.",
                "sample it before the step and put it into the batch, which repeats it over each "
                "row's positions. Or sample one for each column, and index those by segment_ids.",
            ).as_error(
                f"The loss samples an array of the shape {shape}, which has no axis of positions."
            )


def check_trimmed(trial: Trial, dropped_content: str | None) -> None:
    """Raises `AssertionError` if trimming changes the weight or the gradient in `trial`.

    If `describe_dropped_content` has returned `dropped_content`, the error blames `lengths`.
    """
    if dropped_content and (trial.weight_differs() or trial.gradient_differs()):
        cause = Cause(_SHORT_LENGTHS, dropped_content, _SHORT_LENGTHS_FIX)
        raise cause.as_error(describe_failure(trial))
    if trial.weight_differs():
        raise Cause(
            "the weight changes with the width",
            "It counts padding too, or `lengths` leaves out something that it counts.",
            "count only what is not padding, or count rows. Read no size from a trimmed axis.",
        ).as_error("The step does not trim this batch, because that would change its weight.")
    if trial.gradient_differs():
        raise Cause(
            "a row's gradient depends on the width",
            "The model may read the padding, or take a size from the width: for a mean, the scale "
            "of noise, a chunk, or an expert's capacity. Or `lengths` is too small.",
            "mask the padding in attention, pooling, norms and every part of the loss. Take "
            "positions from the mask, and sizes from a count or a constant.",
        ).as_error(describe_failure(trial))


def check_packed(trial: Trial, subject: Subject) -> None:
    """Raises `AssertionError` if packing changes the gradient or the weight in `trial`.

    The weight of a `whole_batch` may change, since it has no part in the gradient.
    """
    if trial.weight_differs() and not subject.is_whole_batch:
        raise Cause(
            "the weight changes when rows are packed",
            "A label may cross a border between rows, or the weight may count packed rows.",
            f"{_LABELS_FIX}. For any loss but a mean over tokens, use oa.whole_batch.",
        ).as_error("The step does not pack this batch, because that would change its weight.")
    if trial.gradient_differs():
        raise _find_packing_cause(trial, subject).as_error(describe_failure(trial))


def check_shared_prefixes(trial: Trial) -> None:
    """Raises `AssertionError` if a `trial` with shared prefixes fails.

    The error blames the sharing, so packing without `prefix` must have passed before.
    """
    if trial.gradient_differs():
        raise _SHARING_CAUSE.as_error(describe_failure(trial))


def check_step_reason(reason: Reason, has_totals: bool) -> None:
    """Raises `AssertionError` if the step's own check objects, though all trials have passed.

    Args:
        reason: What the step reports with the user's buckets. Only `Reason.NONE` passes.
        has_totals: Whether the loss returns a total over its microbatch, which rules out sharing.
    """
    if reason == Reason.WRONG_LENGTHS:
        detail = "The loss's weight counts a label that lies outside them."
        cause = Cause(_SHORT_LENGTHS, detail, _SHORT_LENGTHS_FIX)
        raise cause.as_error("The step rejects this batch.")
    if reason == Reason.UNSHARED and has_totals:
        raise Cause(
            "`encode` returns a total over its microbatch",
            "A summed feature, a sum or mean in `aux`, model state that follows the rows, or a "
            "weight that the model computes would count a shared position once.",
            "return a value for each position, and add those up in `loss`.",
        ).as_error("The gradient is right, but the step shares no prefix.")
    if reason == Reason.UNSHARED:
        symptom = "The step shares no prefix, since a sample of the rows changes."
        raise _SHARING_CAUSE.as_error(symptom)
    if reason != Reason.NONE:
        symptom, _, fix = str(reason).partition(": ")
        raise Cause("the step's own check fails", "", fix).as_error(f"{symptom}.")


def check_padding_features(
    trial: Trial, subject: Subject, dropped_content: str | None
) -> str | None:
    """Returns a warning if a `whole_batch` has another gradient on the padded rows, or `None`.

    Such a difference is no fault of the step, which closes gaps and gives padding the feature 0.
    But if `describe_dropped_content` has returned `dropped_content` too, this raises
    `AssertionError`. `trial` is a trial with packed rows.
    """
    if not subject.is_whole_batch:
        return None
    as_given = _measure_at(trial, subject, "as given")
    if as_given is None:
        return None
    error = trial.distance(as_given, trial.reference)
    if error <= trial.tolerance:
        return None
    symptom = f"On the padded rows as they are, the gradient is {percent(error)} off the step's."
    if dropped_content:
        raise Cause(_SHORT_LENGTHS, dropped_content, _SHORT_LENGTHS_FIX).as_error(symptom)
    return (
        f"{symptom} Packing closes gaps, and gives a feature of 0 to padding, to a label that is "
        "padding, and to a row's first token as a label. Your loss reads such a feature, or a row "
        "has a gap. A feature with one column less counts as one for each label, so return all "
        "columns if you need a row's last position."
    )


def _find_packing_cause(trial: Trial, subject: Subject) -> Cause:
    """Returns why a `trial` with packed rows has failed, by moving each sequence to the right."""
    after_zeros = _measure_at(trial, subject, "after zeros")
    after_copy = _measure_at(trial, subject, "after a copy")
    threshold = min(trial.tolerance, trial.error / 4)
    # These two have their sequences at the same columns, so they round nearly alike.
    if after_zeros and after_copy and trial.distance(after_zeros, after_copy) > threshold / 16:
        return Cause(
            "a row's gradient depends on the tokens before it",
            "Attention, a convolution, a recurrence or a label may cross the border between two "
            "rows, or the rows may share an expert's capacity.",
            f"let each position see only those with its own segment_ids, and {_LABELS_FIX}.",
        )
    if after_zeros and trial.distance(after_zeros, trial.reference) > threshold:
        return Cause(
            "a row's gradient depends on its columns, or on the width",
            "The model may take positions from arange(width), split a row into chunks by column, "
            "or take a size from the width.",
            "number positions and chunks by `positions`, and take no size from the width.",
        )
    return Cause(
        "a row's gradient changes when it shares a packed row",
        "The loss may take a mean or a running count along the packed row, or read its padding.",
        "for any loss but a mean over tokens, use oa.whole_batch, whose `loss` sees the padded "
        "batch. Mask positions by segment_ids != 0, and number them by `positions`.",
    )


def _measure_at(trial: Trial, subject: Subject, placement: Placement) -> Measurement | None:
    """Returns the measurement of the trial's whole batch, with each sequence at `placement`.

    It returns `None` if the loss does not support such rows, or if the gradient is not finite.
    """
    assert subject.packed_loss_fn and isinstance(trial.split, Buckets)
    buckets = dataclasses.replace(trial.split, prefix=subject.takes_prefix_ids)
    loss_fn = one_sequence_per_row(subject.packed_loss_fn, buckets, subject.min_width, placement)
    moved_subject = dataclasses.replace(subject, loss_fn=loss_fn)
    if moved_subject.try_trace(jax.tree.map(jnp.asarray, trial.batch)) is None:
        return None
    measurement = trial.probe.with_subject(moved_subject).measure(trial.batch, trial.num_rows)
    return measurement if measurement.is_finite else None


def _grid_and_spans(buckets: Buckets, batch: Tree) -> tuple[Grid | None, Spans]:
    """Returns the shape of the batch's positions, and where each sequence's real ones lie.

    The shape is `None` if the user trims the batch with a function of their own.
    """
    grid = None if buckets.trim else Grid.from_batch(buckets, batch)
    return grid, measure(buckets, batch, grid)


def _trimming_widths(buckets: Buckets, batch: Tree) -> list[int]:
    """Returns the rising widths to which the step may trim `batch`. The last removes nothing."""
    grid, _ = _grid_and_spans(buckets, batch)
    return [shape.width for shape in trimming.shapes_for(buckets, grid, batch)]


def _trim(buckets: Buckets, batch: Tree, width: int) -> Tree:
    """Returns all rows of `batch`, trimmed to `width` columns as the step would trim them."""
    grid, _ = _grid_and_spans(buckets, batch)
    return trimming.trim(buckets, grid, batch, width)
