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


def exposing(buckets: Buckets, batch: Tree) -> Buckets:
    """With one packed row in a microbatch, which is wide enough for two sequences to share it."""
    lengths = np.ravel(spans.measure(buckets, jax.tree.map(jnp.asarray, batch)).lengths)
    width = max(buckets.widths[-1], lead_and_columns(buckets, batch)[1])
    shares = np.sort(lengths[lengths > 0])[:2].sum() <= width
    return dataclasses.replace(buckets, widths=[width * (1 if shares else 2)], max_tokens=1)


def check(trial: Trial, subject: Subject) -> None:
    if any(run.rejected for run in trial.runs):
        raise Cause(
            "a label crosses a border between rows",
            "The weight of packed rows is not the sum of their own weights.",
            f"{_LABELS}. Padding is all zeros there, so tell it by its segment of 0.",
        ).error("The step rejects this batch, because packing changes its weight.")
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
        "It takes a mean or a total along the packed row, or reads the zeros that fill it.",
        "average over positions, and mask them by segment_ids != 0. For a loss on whole sequences, "
        "return a value for each position from the `encode` of oa.whole_batch.",
    )
