"""Whether packing changes the gradient, and if it does, why."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._check import causes
from optax_accum._check.apart import Before, apart
from optax_accum._check.probe import Measured
from optax_accum._check.report import Cause
from optax_accum._check.subject import Subject
from optax_accum._check.trial import Trial
from optax_accum._core.trees import Tree
from optax_accum._step.batching import spans
from optax_accum._step.batching.buckets import Buckets, lead_and_columns

__tracebackhide__ = True

_LABELS = "count a label only where segment_ids[:, 1:] equals segment_ids[:, :-1] and is not 0"
_MEANS = (
    "For a mean of the rows' means, put one over each row's count into the batch, and weight the "
    "positions by it."
)


def exposing(buckets: Buckets, batch: Tree) -> Buckets:
    """With one packed row in a microbatch, which is wide enough for two sequences to share it."""
    lengths = np.ravel(spans.measure(buckets, jax.tree.map(jnp.asarray, batch)).lengths)
    width = max(buckets.widths[-1], lead_and_columns(buckets, batch)[1])
    shares = np.sort(lengths[lengths > 0])[:2].sum() <= width
    return dataclasses.replace(buckets, widths=[width * (1 if shares else 2)], max_tokens=1)


def dropped_tokens(buckets: Buckets, batch: Tree) -> tuple[list[str], list[str]]:
    """The leaves of tokens that are not one padding value before the rows' spans, and after them.

    The loss only ever sees the spans, so no gradient can show that one is too short.
    """
    starts, lengths, _ = jax.device_get(spans.measure(buckets, jax.tree.map(jnp.asarray, batch)))
    columns = np.arange(lead_and_columns(buckets, batch)[1])
    places = columns - (0 * lengths if starts is None else starts)[..., None]
    tokens = {
        f"batch{jax.tree_util.keystr(path)}": x
        for path, x in jax.tree.leaves_with_path(batch)
        # A leaf that is the same in every row numbers the columns.
        if x.shape == places.shape and jnp.issubdtype(x.dtype, jnp.integer) and (x != x[:1]).any()
    }
    before, after = (
        [name for name, x in tokens.items() if len(np.unique(x[outside])) > 1]
        for outside in (places < 0, places >= lengths[..., None])
    )
    return before, after


def check(trial: Trial, subject: Subject) -> None:
    if any(run.reason for run in trial.runs):
        raise Cause(
            "a label crosses a border between rows, or the weight counts packed rows",
            "The weight of packed rows is not the sum of their own weights.",
            f"{_LABELS}. Padding is all zeros there, so tell it by its segment of 0. {_MEANS}",
        ).error("The step does not pack this batch, because that would change its weight.")
    if trial.gradient_differs():
        raise _cause(trial, subject).error(causes.finding(trial))


def _cause(trial: Trial, subject: Subject) -> Cause:
    """Each row is moved to the right, once past zeros and once past tokens of another segment."""

    def moved(before: Before) -> Measured | None:
        assert subject.packed and isinstance(trial.cut, Buckets)
        other = dataclasses.replace(subject, function=apart(subject.packed, trial.cut, before))
        if other.trace_if_taken(jax.tree.map(jnp.asarray, trial.batch)) is None:
            return None
        found = trial.probe.of(other)(trial.batch, len(trial.whole.size))
        return found if found.is_finite else None

    # A model that cannot take the wider rows has a table that it reads by the column.
    zeros, copy = moved("zeros"), moved("a copy")
    least = min(trial.tolerance, trial.error / 4)
    if zeros and copy and trial.distance(zeros, copy) > least / 16:
        return Cause(
            "attention or a label crosses a border between rows",
            "A row's gradient changes with the tokens that stand before it in another segment.",
            "let attention, convolutions and recurrences see only positions with equal "
            f"segment_ids, and {_LABELS}.",
        )
    if not zeros or trial.distance(zeros, trial.whole) > least:
        return Cause(
            "the model ignores `positions`",
            "A row's gradient changes with the column at which it begins, or with the width.",
            "take position embeddings from `positions`, and not from arange(width).",
        )
    return Cause(
        "the loss takes a packed row for one row",
        "It takes a mean or a running count along the packed row, or reads the zeros that fill it.",
        "mask positions by segment_ids != 0, and number them by `positions`, not by a cumsum. "
        f"{_MEANS} For another loss on whole sequences, use oa.whole_batch.",
    )
