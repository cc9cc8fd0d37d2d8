"""Why a trial without buckets failed. A cause is named only if a further trial shows it."""

import dataclasses

import numpy as np
from scipy import optimize

from optax_accum._check.report import Cause, percent
from optax_accum._check.subject import Subject
from optax_accum._check.trial import Trial, take

_COUNT = (
    "return the very number that the loss divides by. For a mean over tokens, that counts the "
    "labels after their shift, with no prompt or padding, and has no floor. For a mean over rows, "
    "it is the number of rows. Or use oa.whole_batch, whose loss needs no weight."
)
_WEIGHT = "the weight counts something other than what the loss averages over"


def finding(trial: Trial) -> str:
    """What was measured."""
    if trial.has_nan:
        value = "loss" if trial.worst.is_finite else "gradient"
        return f"The {value} is NaN or infinite for {trial.name}, but the whole batch's is finite."
    return (
        f"The gradient is {percent(trial.error)} off the whole batch's, for {trial.name}. "
        f"Rounding explains about {percent(trial.noise)}."
    )


def of(trial: Trial, subject: Subject) -> Cause:
    if trial.worst.rejected:
        return Cause(_WEIGHT, "A microbatch's weight is negative or NaN.", _COUNT)
    if trial.has_nan:
        return Cause(
            "a NaN on an empty microbatch",
            "The loss has 0 / 0 or a root of 0 there, and its weight is not 0, so the NaN is kept.",
            "return the count that the loss divides by as the weight, with no floor under it. If "
            "the loss has other parts, divide by jnp.maximum(count, 1), and take no root of a sum.",
        )
    if subject.is_whole_batch:
        return Cause(
            "a feature is not what its reduction says",
            "Joined over microbatches, the features are not those of the whole batch.",
            "return one entry a row for 'concat', and plain sums over the rows for 'sum'. Take "
            "every mean, and compare rows, only in `loss`.",
        )
    if cause := _on_copies(trial, subject.options.reduction):
        return cause
    if _is_a_weighted_mean_of_rows(trial):
        detail = "With other weights than those that it returns, the loss accumulates exactly."
        return Cause(_WEIGHT, detail, _COUNT)
    return Cause(
        "the loss is not one mean over rows that are independent",
        "It may add means over different counts, or have a wrong weight. Or its rows may affect "
        "each other, as in BatchNorm, a statistic of the batch, or an expert's capacity."
        + " It also changes the model's state, which the next microbatch reads."
        * trial.worst.changes_state,
        "return several means as a dict of terms, with a dict of their counts. Compare rows in the "
        "`loss` of oa.whole_batch, or make each group of rows one row. Inside a model, use "
        "LayerNorm or frozen statistics. And see that the weight is what the loss divides by.",
    )


def _on_copies(trial: Trial, reduction: str) -> Cause | None:
    """Among copies of one row no weight can be wrong, so what is left depends on their number."""
    copies = dataclasses.replace(trial, batch=take(trial.batch, np.full(trial.rows, -1)))
    if not (copies.shows_something and copies.gradient_differs() and copies.worst.norm):
        return None
    ratio = copies.worst.norm / copies.whole.norm
    turned = copies.distance(copies.worst.scaled(1 / ratio), copies.whole)
    if turned > min(copies.tolerance, 0.1) or copies.worst.changes_state:
        return Cause(
            "a part of the loss depends on the number of rows",
            "Even on copies of one row, the gradient changes with the size of a microbatch. A "
            "penalty does that if it is added to a sum or divided by a count. So may a sum among "
            "means, state that microbatches hand on, or rows that are compared with each other.",
            "add a penalty to a mean as it is, and to a sum times the weight. Compare rows in the "
            "`loss` of oa.whole_batch.",
        )
    detail = f"On copies of one row, accumulating multiplies the gradient by {ratio:.3g}."
    if reduction == "mean" and ratio < 1:
        fix = (
            "divide it by the microbatch's own weight, not by a total that you pass in, nor by a "
            "floor such as maximum(weight, 1) that a fractional weight stays under. Or return the "
            "plain sum, and pass reduction='sum' to `accumulate` and to this check."
        )
        return Cause("a sum is taken for a mean", detail, fix)
    if reduction == "sum" and ratio > 1:
        fix = "return the sum, or leave reduction='sum' out, of `accumulate` and of this check."
        return Cause("a mean is taken for a sum", detail, fix)
    return None


def _is_a_weighted_mean_of_rows(trial: Trial) -> bool:
    """Whether some weight for each row explains the gradient of any batch made from these rows.

    Let `g[r]` be the gradient on copies of row `r`. If the loss is a mean with the weights `w`, a
    batch that holds row `r` `n[r]` times has the gradient `G` with `sum(n * w * (g - G)) = 0`. That
    is linear in `w`, so the weights are fitted to more random batches than there are rows.
    """

    def gradient_of(rows: np.ndarray) -> np.ndarray:
        return trial.probe(take(trial.batch, rows), trial.rows).gradient / trial.whole.norm

    size = trial.rows
    row_gradients = np.stack([gradient_of(np.full(size, row)) for row in range(size)])
    # A row without labels has no gradient of its own, and needs no weight.
    usable_rows = np.flatnonzero(np.isfinite(row_gradients).all(1) & row_gradients.any(1))
    if len(usable_rows) < 2:
        return False
    batches = np.random.default_rng(0).choice(usable_rows, (size + 2, size))
    multiplicities = (batches[:, :, None] == usable_rows).sum(1)  # [batches, usable rows]

    # For each batch, the Gram matrix of the vectors n[r] * (g[r] - G).
    grams = []
    for rows, counts in zip(batches, multiplicities):
        gaps = counts[:, None] * (row_gradients[usable_rows] - gradient_of(rows))
        grams.append(gaps @ gaps.T)
    if not np.isfinite(grams).all():
        return False

    # Least squares over weights that are not negative. The last equation asks for a sum of 1.
    eigenvalues, eigenvectors = np.linalg.eigh(sum(grams))
    equations = np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T
    equations = np.vstack([equations, np.ones(len(usable_rows))])
    weights, _ = optimize.nnls(equations, np.eye(len(equations))[-1])

    squared_errors = np.array([weights @ gram @ weights for gram in grams])
    allowed = min(trial.tolerance, trial.error / 4) * (multiplicities @ weights)
    return bool((squared_errors <= allowed**2).all())
