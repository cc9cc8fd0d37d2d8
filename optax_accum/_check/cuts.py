"""Whether trimming or packing changes the gradient, and what the trials show of the cause."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._check import causes
from optax_accum._check.apart import Before, apart
from optax_accum._check.probe import Measured, Probe
from optax_accum._check.report import Cause
from optax_accum._check.subject import Subject
from optax_accum._check.trial import Trial
from optax_accum._core.reasons import Reason
from optax_accum._core.trees import Tree
from optax_accum._jaxpr import draws
from optax_accum._jaxpr.traced import Traced
from optax_accum._step.batching import content
from optax_accum._step.batching.buckets import Buckets, lead_and_columns, shapes_for, trim_of
from optax_accum._step.batching.spans import measure

__tracebackhide__ = True

_LABELS = "count a label only where segment_ids[:, 1:] equals segment_ids[:, :-1] and is not 0"


def check_lengths(buckets: Buckets, batch: Tree) -> None:
    """As the step does. Under packing no gradient can show a span that is too short."""
    found = measure(buckets, batch)
    if buckets.trim:
        lost = content.cut_off(shapes_for(buckets, batch), batch, found.lengths)
        cuts = {"The batch": lost}
    else:
        cuts = content.outside(buckets, batch, found)
    for name in (name for name, rows in cuts.items() if rows.any() and buckets.check):
        raise Cause(
            "`lengths` cuts content",
            "",
            "let `lengths` cover the prompt and the end token too, and the tokens before any shift "
            "of the labels. For padding on the left, let it return a mask, as in tokens != 0. "
            "If the loss ignores that content, overwrite it with padding, drop the array, or pass "
            "Buckets(check=False).",
        ).error(f"{name} holds more than padding outside the rows' lengths.")


def check_gaps(probe: Probe, buckets: Buckets, batch: Tree) -> None:
    """Likewise, for padding inside a row."""
    found = measure(buckets, batch)
    has_gaps = found.mask is not None and (found.mask.sum(-1) < found.lengths).any()
    if has_gaps and probe(batch, buckets).reason == Reason.LABEL_AFTER_GAP:
        raise Cause(
            "a label follows padding",
            "It is predicted from that padding, and not from the token before.",
            "pad the prompts on the left, so that each answer follows its prompt directly.",
        ).error("The step rejects this batch, which has padding inside a row.")


def check_draws(whole: Traced, fewer_rows: Traced, narrower: Traced | None) -> None:
    """Refuses random numbers of which a packed row gets as many as a row by itself."""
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


def for_packing(buckets: Buckets, batch: Tree) -> Buckets:
    """With one packed row in a microbatch, which is wide enough for two sequences to share it."""
    lengths = np.ravel(measure(buckets, batch).lengths)
    width = max(buckets.widths[-1], lead_and_columns(buckets, batch)[1])
    width *= 1 if np.sort(lengths[lengths > 0])[:2].sum() <= width else 2
    return dataclasses.replace(buckets, widths=[width], max_tokens=1, check=False)


def for_trimming(buckets: Buckets, batch: Tree, takes: Callable[[Tree], bool]) -> Buckets | None:
    """Buckets that trim each row by itself, or `None` if no row is short enough.

    One width is the narrowest that a row fits. Another is exactly some row's length, since a length
    that is one too small does harm only there.
    """
    lengths, shapes = (
        np.asarray(measure(buckets, batch).of_rows().lengths),
        shapes_for(buckets, batch),
    )
    full, grain = shapes[-1].width, math.gcd(*buckets.widths)
    narrowest = [x.width for x in shapes[:-1] if (lengths <= x.width).any()][:1]
    # A model with strides may need a round width, so the roundest length is tried.
    own = sorted({int(n) for n in lengths if 2 <= n < full}, key=lambda n: (-math.gcd(n, grain), n))
    widths = narrowest + [n for n in own[:1] if takes(trim_of(buckets)(batch, n))]
    exposing = dataclasses.replace(buckets, widths=[*widths, full], max_tokens=1, check=False)
    return exposing if widths else None


def check_trimmed(trial: Trial) -> None:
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
            "of noise, a chunk, or an expert's capacity.",
            "mask the padding in attention, pooling, norms and every part of the loss. Take "
            "positions from the mask, and sizes from a count or a constant.",
        ).error(causes.finding(trial))


def check_packed(trial: Trial, subject: Subject) -> None:
    if trial.weight_differs() and not subject.is_whole_batch:
        raise Cause(
            "the weight changes when rows are packed",
            "A label may cross a border between rows, or the weight may count packed rows.",
            f"{_LABELS}. To count rows, take segment_ids.max(1).sum().",
        ).error("The step does not pack this batch, because that would change its weight.")
    if trial.gradient_differs():
        raise _of_packing(trial, subject).error(causes.finding(trial))


def _of_packing(trial: Trial, subject: Subject) -> Cause:
    """Each row is moved to the right, once past zeros and once past tokens of another segment."""

    def moved(before: Before) -> Measured | None:
        assert subject.packed and isinstance(trial.cut, Buckets)
        other = dataclasses.replace(subject, function=apart(subject.packed, trial.cut, before))
        if other.trace_if_taken(jax.tree.map(jnp.asarray, trial.batch)) is None:
            return None
        found = trial.probe.of(other)(trial.batch, trial.rows)
        return found if found.is_finite else None

    zeros, copy = moved("zeros"), moved("a copy")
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
        "mask positions by segment_ids != 0, and number them by `positions`. For a mean of the "
        "rows' means, put one over each row's count into the batch, and weight the positions by "
        "it. For another loss on whole sequences, use oa.whole_batch.",
    )
