"""Whether trimming, packing or sharing changes the gradient, and what the trials show of the cause.

This is the step's own comparison, from `_batching/verify.py`, on all rows and the whole gradient.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching import plan, sequences, trimming
from optax_accum._batching.buckets import Buckets
from optax_accum._batching.lengths import Grid, Spans, measure
from optax_accum._batching.sequences import Sequences
from optax_accum._check import causes
from optax_accum._check.apart import Place, apart
from optax_accum._check.probe import Measured
from optax_accum._check.report import Cause, percent
from optax_accum._check.subject import Subject
from optax_accum._check.trial import Trial
from optax_accum._jaxpr import draws
from optax_accum._jaxpr.traced import Traced
from optax_accum._state.reasons import Reason
from optax_accum._util import trees
from optax_accum._util.trees import Tree

__tracebackhide__ = True

_LABELS = "count a label only where segment_ids[:, 1:] equals segment_ids[:, :-1] and is not 0"
_COVER = (
    "let `lengths` cover the prompt and the end token too, and the tokens before any shift of the "
    "labels. For padding on the left, let it return a mask, as in tokens != 0."
)
_CUTS_CONTENT = "`lengths` cuts content"


def grid_and_spans(buckets: Buckets, batch: Tree) -> tuple[Grid | None, Spans]:
    grid = None if buckets.trim else Grid.from_batch(buckets, batch)
    return grid, measure(buckets, batch, grid)


def listed_widths(buckets: Buckets, batch: Tree) -> list[int]:
    """Returns the widths that trimming would use for this batch. The last one cuts nothing."""
    grid = grid_and_spans(buckets, batch)[0]
    return [shape.width for shape in trimming.shapes_for(buckets, grid, batch)]


def trimmed(buckets: Buckets, batch: Tree, width: int) -> Tree:
    return trimming.trim(buckets, grid_and_spans(buckets, batch)[0], batch, width)


def content_outside(buckets: Buckets, batch: Tree, reads: list[bool]) -> str | None:
    """Returns a sentence on an array that looks as if `lengths` dropped some of its tokens.

    That is an array of integers or booleans which the model reads, and which holds anything but
    its padding value outside `lengths`. A correct batch may look like that too.
    """
    grid, spans = grid_and_spans(buckets, batch)
    if grid is None:
        return None
    pool = Sequences.from_batch(batch, grid, spans)
    is_outside = np.asarray(~pool.is_real & (pool.lengths > 0)[:, None])
    for name, x, is_read in zip(plan.named_leaves(batch), pool.arrays, reads):
        if not is_read or not sequences.can_be_padded(x) or trees.is_inexact(x):
            continue
        values, outside = np.asarray(x), is_outside[:, -x.shape[1] :]
        is_padding = values == np.asarray(sequences.own_padding(x, pool.is_real))
        # Position numbers, and a value that is repeated along each row, are no tokens.
        is_numbering = np.isin(np.diff(values.astype(np.int64), axis=1), (0, 1)).all()
        if not is_padding[outside].all() and (values.dtype == bool or not is_numbering):
            return f"{name} holds more than padding outside the rows' lengths."
    return None


def looks_wrong(content: str) -> str:
    """Returns the warning for `content_outside`, where no gradient has shown a fault."""
    return f"{content} If the model needs that, {_CUTS_CONTENT}: {_COVER}"


def check_draws(whole: Traced, fewer_rows: Traced, narrower: Traced | None) -> None:
    """Raises for random numbers of which a packed row gets as many as a row by itself."""
    shapes = (draws.sample_shapes(x) for x in (whole, fewer_rows, narrower or whole))
    for shape, of_fewer, of_narrower in zip(*shapes) if narrower else ():
        if shape != of_fewer and shape == of_narrower:
            raise Cause(
                "a random number for each packed row",
                "All rows that share a packed row get the same one.",
                "draw it before the step and put it into the batch, which repeats it over each "
                "row's positions. Or draw one for each column, and index those by segment_ids.",
            ).error(
                f"The loss draws an array of the shape {shape}, which has no axis of positions."
            )


def for_packing(buckets: Buckets, batch: Tree, shares: bool) -> Buckets:
    """Returns unchecked buckets with one packed row a microbatch, which two sequences can share."""
    grid, spans = grid_and_spans(buckets, batch)
    assert grid
    lengths, width = np.ravel(spans.lengths), max(buckets.widths[-1], grid.columns)
    width *= 1 if np.sort(lengths[lengths > 0])[:2].sum() <= width else 2
    return dataclasses.replace(buckets, widths=[width], max_tokens=1, check=False, prefix=shares)


def for_trimming(buckets: Buckets, batch: Tree, takes: Callable[[Tree], bool]) -> Buckets | None:
    """Returns unchecked buckets that trim each row by itself, or `None` if no row is short enough.

    One width is the narrowest that a row fits. Another is exactly some row's length, since a length
    that is one too small does harm only there.
    """
    lengths = np.asarray(grid_and_spans(buckets, batch)[1].of_rows().lengths)
    *narrow, full = listed_widths(buckets, batch)
    narrowest = [width for width in narrow if (lengths <= width).any()][:1]
    # A model with strides may need a round width, so the roundest length is tried.
    grain = math.gcd(*buckets.widths)
    exact = sorted(
        {int(n) for n in lengths if 2 <= n < full}, key=lambda n: (-math.gcd(n, grain), n)
    )
    widths = narrowest + [n for n in exact[:1] if takes(trimmed(buckets, batch, n))]
    exposing = dataclasses.replace(buckets, widths=[*widths, full], max_tokens=1, check=False)
    return exposing if widths else None


def check_trimmed(trial: Trial, content: str | None) -> None:
    """`content` is what `content_outside` has found."""
    if content and (trial.weight_differs() or trial.gradient_differs()):
        raise Cause(_CUTS_CONTENT, content, _COVER).error(causes.finding(trial))
    if trial.weight_differs():
        raise Cause(
            "the weight changes with the width",
            "It counts padding too, or `lengths` cuts something that it counts.",
            "count only what is not padding, or count rows. Read no size from a trimmed axis.",
        ).error("The step does not trim this batch, because that would change its weight.")
    if trial.gradient_differs():
        raise Cause(
            "a row's gradient depends on the width",
            "The model may read the padding, or take a size from the width: for a mean, the scale "
            "of noise, a chunk, or an expert's capacity. Or `lengths` is too small.",
            "mask the padding in attention, pooling, norms and every part of the loss. Take "
            "positions from the mask, and sizes from a count or a constant.",
        ).error(causes.finding(trial))


def check_packed(trial: Trial, subject: Subject) -> None:
    if trial.weight_differs() and not subject.is_whole_batch:
        raise Cause(
            "the weight changes when rows are packed",
            "A label may cross a border between rows, or the weight may count packed rows.",
            f"{_LABELS}. For any loss but a mean over tokens, use oa.whole_batch.",
        ).error("The step does not pack this batch, because that would change its weight.")
    if trial.gradient_differs():
        raise _cause_in_packing(trial, subject).error(causes.finding(trial))


def check_shared(trial: Trial) -> None:
    """Packing without `prefix` has passed."""
    if trial.gradient_differs():
        raise _SHARING.error(causes.finding(trial))


def check_reason(reason: Reason, has_totals: bool) -> None:
    """Raises for what the step's own check has found, where the trials above have not."""
    if reason == Reason.WRONG_LENGTHS:
        detail = "The loss's weight counts a label that lies outside them."
        raise Cause(_CUTS_CONTENT, detail, _COVER).error("The step rejects this batch.")
    if reason == Reason.UNSHARED and has_totals:
        raise Cause(
            "`encode` returns a total over its microbatch",
            "A summed feature, a sum or mean in `aux`, model state that follows the rows, or a "
            "weight that the model computes would count a shared position once.",
            "return a value for each position, and add those up in `loss`.",
        ).error("The gradient is right, but the step shares no prefix.")
    if reason == Reason.UNSHARED:
        raise _SHARING.error("The step shares no prefix, since a sample of the rows changes.")
    if reason != Reason.NONE:
        finding, _, fix = str(reason).partition(": ")
        raise Cause("the step's own check fails", "", fix).error(f"{finding}.")


_SHARING = Cause(
    "a row's values change when its prefix is shared",
    "Attention may not reach all ancestors, or reach other branches. A window may count columns. "
    "A convolution or a recurrence cannot reach a prefix. A mask by segment_ids drops the label "
    "after each node of the tree.",
    "use attention_mask(segment_ids, prefix_ids) and `positions`, and mask no label by its "
    "segment: the step drops those that cross rows. For a model with other layers that mix "
    "positions, leave `prefix` out.",
)


def reads_padding(trial: Trial, subject: Subject, content: str | None) -> str | None:
    """Returns a warning if a `whole_batch` has another gradient on the padded rows as they are.

    That is no fault of the step, which closes gaps and gives padding the feature 0. It raises if
    `content_outside` has found `content` too.
    """
    given = _placed(trial, subject, "as given") if subject.is_whole_batch else None
    if given is None or (gap := trial.distance(given, trial.whole)) <= trial.tolerance:
        return None
    finding = f"On the padded rows as they are, the gradient is {percent(gap)} off the step's."
    if content:
        raise Cause(_CUTS_CONTENT, content, _COVER).error(finding)
    return (
        f"{finding} Packing closes gaps, and gives a feature of 0 to padding, to a label that is "
        "padding, and to a row's first token as a label. Your loss reads such a feature, or a row "
        "has a gap. A feature with one column less counts as one for each label, so return all "
        "columns if you need a row's last position."
    )


def _placed(trial: Trial, subject: Subject, place: Place) -> Measured | None:
    """Returns the whole batch's gradient with each sequence at that place, if there is one."""
    assert subject.packed and isinstance(trial.cut, Buckets)
    buckets = dataclasses.replace(trial.cut, prefix=subject.takes_prefix_ids)
    other = dataclasses.replace(
        subject, function=apart(subject.packed, buckets, subject.least_width, place)
    )
    if other.trace_if_taken(jax.tree.map(jnp.asarray, trial.batch)) is None:
        return None
    measured = trial.probe.of(other)(trial.batch, trial.rows)
    return measured if measured.is_finite else None


def _cause_in_packing(trial: Trial, subject: Subject) -> Cause:
    """Each row is moved to the right, once past zeros and once past tokens of another segment."""
    zeros, copy = _placed(trial, subject, "after zeros"), _placed(trial, subject, "after a copy")
    least = min(trial.tolerance, trial.error / 4)
    if zeros and copy and trial.distance(zeros, copy) > least / 16:
        return Cause(
            "a row's gradient depends on the tokens before it",
            "Attention, a convolution, a recurrence or a label may cross the border between two "
            "rows, or the rows may share an expert's capacity.",
            f"let each position see only those with its own segment_ids, and {_LABELS}.",
        )
    if zeros and trial.distance(zeros, trial.whole) > least:
        return Cause(
            "a row's gradient depends on its columns, or on the width",
            "The model may take positions from arange(width), cut a row into chunks by column, or "
            "take a size from the width.",
            "number positions and chunks by `positions`, and take no size from the width.",
        )
    return Cause(
        "a row's gradient changes when it shares a packed row",
        "The loss may take a mean or a running count along the packed row, or read what fills it.",
        "for any loss but a mean over tokens, use oa.whole_batch, whose `loss` sees the padded "
        "batch. Mask positions by segment_ids != 0, and number them by `positions`.",
    )
