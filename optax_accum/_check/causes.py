"""Finding why a trial without buckets has failed, or why a cast spoils the gradient.

The search runs further trials, each of which rules out some causes:

1. On copies of one row, all rows count alike, so a wrong weight does no harm. An error that remains
   comes from the number of rows. For example, a sum that is taken for a mean gives a quarter of
   the right gradient if 8 copies run in microbatches of 2.
2. If some other weight for each row explains all gradients, only the returned weight is wrong.
3. Otherwise the loss is not one mean over independent rows.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from optax_accum._check.subject import Subject
from optax_accum._check.trial import Trial, take_rows
from optax_accum._transforms.gradients import cast_parameters
from optax_accum._util import trees

__tracebackhide__ = True  # pytest then shows the message alone.

_WRONG_WEIGHT = "the weight counts something other than what the loss averages over"
_WRONG_WEIGHT_FIX = (
    "return the very number that the loss divides by. For a mean over tokens, that counts the "
    "labels after their shift, with no prompt or padding, and has no floor. For a mean over rows, "
    "it is the number of rows that count in that mean. Or use oa.whole_batch, whose loss needs no "
    "weight."
)
# The parameters that are vectors are blamed if rounding them gives more than this relative error,
_MIN_CAST_ERROR = 0.01
# and more than this many times the error of rounding all matrices.
_MIN_CAST_ERROR_RATIO = 3


class Cause(NamedTuple):
    """The explanation of a failure, as the user reads it.

    Attributes:
        title: A phrase that is fixed for each kind of fault, so that it can be searched for.
        detail: Sentences on what may be wrong in the loss. It may be empty.
        fix: What the user should change.
    """

    title: str
    detail: str
    fix: str

    def as_error(self, symptom: str) -> AssertionError:
        """Returns an error of three lines: the observed `symptom`, the cause, and the fix."""
        cause = f"Cause: {self.title}. {self.detail}".strip()
        return AssertionError(f"{symptom}\n{cause}\nFix: {self.fix}")


def inconclusive_error(reason: str, fix: str) -> AssertionError:
    """Returns the error for a batch on which no trial can tell a right loss from a wrong one."""
    return Cause(reason, "", fix).as_error("Nothing was shown, for or against this loss.")


def percent(fraction: float) -> str:
    """Returns `fraction` as text, such as "15%" for 0.153 and "0.07%" for 0.0007."""
    return f"{100 * fraction:,.0f}%" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def describe_failure(trial: Trial) -> str:
    """Returns the first line of the error for a failed `trial`, which says what was measured."""
    if trial.has_nonfinite_run:
        value = "loss" if trial.worst_run.is_finite else "gradient"
        return f"The {value} is NaN or infinite for {trial.name}, but the whole batch's is finite."
    return (
        f"The gradient is {percent(trial.error)} off the whole batch's, for {trial.name}. "
        f"Rounding explains about {percent(trial.noise)}."
    )


def check_gradient(trial: Trial, subject: Subject) -> None:
    """Raises `AssertionError` with the cause if this `trial` without buckets fails."""
    if trial.gradient_differs():
        raise _find_cause(trial, subject).as_error(describe_failure(trial))


def check_cast(trial: Trial, subject: Subject) -> str:
    """Returns a note on the error that the cast to `compute_dtype` causes in the gradient.

    It raises `AssertionError` if rounding the parameters with fewer than two axes, such as rotary
    frequencies, does far more harm than rounding all others. A bisection finds the leaf to name.

    Args:
        trial: A trial that runs without the cast.
        subject: The subject with the cast.
    """
    params = subject.arguments.params
    dtype = subject.options.compute_dtype
    cast_leaves = jax.tree.leaves(cast_parameters(params, dtype, subject.options.keep_float32))
    paths, leaves = zip(*jax.tree.leaves_with_path(params))
    cast_indices = [i for i, leaf in enumerate(leaves) if cast_leaves[i] is not leaf]
    vectors = [i for i in cast_indices if jnp.ndim(leaves[i]) < 2]
    matrices = [i for i in cast_indices if i not in vectors]

    def rounding_error(indices: list[int]) -> float:
        """Returns the gradient's relative error if the leaves at `indices` are cast and back."""
        rounded = list(leaves)
        for index in indices:
            rounded[index] = cast_leaves[index].astype(jnp.result_type(leaves[index]))
        rounded_params = trees.unflatten_like(params, rounded)
        measurement = trial.probe.measure(trial.batch, trial.num_rows, params=rounded_params)
        return trial.distance(measurement, trial.reference)

    vector_error = rounding_error(vectors) if vectors else 0
    if vector_error > _MIN_CAST_ERROR:
        matrix_error = rounding_error(matrices)
        if vector_error > _MIN_CAST_ERROR_RATIO * matrix_error:
            suspects = vectors
            while len(suspects) > 1:
                suspects = max(suspects[::2], suspects[1::2], key=rounding_error)
            name = f"params{jax.tree_util.keystr(paths[suspects[0]])}"
            raise Cause(
                "a leaf needs float32",
                f"Rounding {name} alone moves it by {percent(rounding_error(suspects))}, and "
                f"rounding all matrices by {percent(matrix_error)}.",
                f"mark {name}, and any like it, in keep_float32.",
            ).as_error(f"The cast to {dtype} spoils the gradient.")

    with_cast = trial.probe.with_subject(subject).measure(trial.batch, trial.num_rows)
    cast_error = trial.distance(with_cast, trial.reference)
    return f"That is without the cast. In {dtype}, the gradient is {percent(cast_error)} off."


def _find_cause(trial: Trial, subject: Subject) -> Cause:
    """Returns the most specific cause that further trials show for the failed `trial`."""
    if trial.worst_run.is_rejected:
        return Cause(_WRONG_WEIGHT, "A microbatch's weight is negative or NaN.", _WRONG_WEIGHT_FIX)
    if trial.has_nonfinite_run:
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
    if cause := _find_cause_on_copies(trial, subject.options.reduction):
        return cause
    if _is_weighted_mean_of_rows(trial):
        detail = "With other weights than those that it returns, the loss accumulates exactly."
        return Cause(_WRONG_WEIGHT, detail, _WRONG_WEIGHT_FIX)
    detail = (
        "It may add means over different counts, or have a wrong weight. Or its rows may affect "
        "each other, as in BatchNorm, a statistic of the batch, or an expert's capacity."
    )
    if trial.worst_run.changes_state:
        detail += " It also changes the model's state, which the next microbatch reads."
    return Cause(
        "the loss is not one mean over rows that are independent",
        detail,
        "return several means as a dict of terms, with a dict of their counts. Compare rows in the "
        "`loss` of oa.whole_batch, or make each group of rows one row. Inside a model, use "
        "LayerNorm or frozen statistics. And see that the weight is what the loss divides by.",
    )


def _find_cause_on_copies(trial: Trial, reduction: str) -> Cause | None:
    """Repeats `trial` on copies of its last row. Returns the cause that this shows, or `None`.

    A wrong weight does no harm among copies, so an error that remains depends on their number. If
    only the gradient's norm is wrong, the loss may not have the `reduction` that it is said to.
    """
    last_row_copies = take_rows(trial.batch, np.full(trial.num_rows, -1))
    on_copies = dataclasses.replace(trial, batch=last_row_copies)
    if not (on_copies.is_informative and on_copies.gradient_differs() and on_copies.worst_run.norm):
        return None
    run = on_copies.worst_run
    norm_ratio = run.norm / on_copies.reference.norm
    direction_error = on_copies.distance(run.scaled(1 / norm_ratio), on_copies.reference)
    if direction_error > min(on_copies.tolerance, 0.1) or run.changes_state:
        return Cause(
            "a part of the loss depends on the number of rows",
            "Even on copies of one row, the gradient changes with the size of a microbatch. A "
            "penalty does that if it is added to a sum or divided by a count. So may a sum among "
            "means, state that microbatches hand on, or rows that are compared with each other.",
            "add a penalty to a mean as it is, and to a sum times the weight. Compare rows in the "
            "`loss` of oa.whole_batch.",
        )
    detail = f"On copies of one row, accumulating multiplies the gradient by {norm_ratio:.3g}."
    if reduction == "mean" and norm_ratio < 1:
        fix = (
            "divide it by the microbatch's own weight, not by a total that you pass in, nor by a "
            "floor such as maximum(weight, 1) that a fractional weight stays under. Or return the "
            "plain sum, and pass reduction='sum' to `accumulate` and to this check."
        )
        return Cause("a sum is taken for a mean", detail, fix)
    if reduction == "sum" and norm_ratio > 1:
        fix = "return the sum, or leave reduction='sum' out, of `accumulate` and of this check."
        return Cause("a mean is taken for a sum", detail, fix)
    return None


def _is_weighted_mean_of_rows(trial: Trial) -> bool:
    """Returns whether some weight for each row explains the gradient of any batch of these rows.

    Let `g[r]` be the gradient on copies of row `r`. If the loss is a mean with the weights `w`, a
    batch that holds row `r` `n[r]` times has the gradient `G` with `sum(n * w * (g - G)) = 0`. That
    is linear in `w`, so the weights are fitted to more random batches than there are rows.
    """
    num_rows = trial.num_rows

    def gradient_on(indices: np.ndarray) -> np.ndarray:
        """Returns the `[sketch_size]` gradient on `[rows]` indices, over the reference's norm."""
        measurement = trial.probe.measure(take_rows(trial.batch, indices), num_rows)
        return measurement.gradient / trial.reference.norm

    row_gradients = np.stack([gradient_on(np.full(num_rows, row)) for row in range(num_rows)])
    # A row without labels has no gradient of its own, and needs no weight.
    usable_rows = np.flatnonzero(np.isfinite(row_gradients).all(1) & row_gradients.any(1))
    if len(usable_rows) < 2:
        return False
    batches = np.random.default_rng(0).choice(usable_rows, (num_rows + 2, num_rows))
    multiplicities = (batches[:, :, None] == usable_rows).sum(1)  # [batches, usable rows]

    # Each batch gives the Gram matrix of the vectors n[r] * (g[r] - G).
    grams = []
    for indices, counts in zip(batches, multiplicities):
        deviations = counts[:, None] * (row_gradients[usable_rows] - gradient_on(indices))
        grams.append(deviations @ deviations.T)
    if not np.isfinite(grams).all():
        return False

    # The fit is by non-negative least squares. The last equation asks for a sum of 1.
    eigenvalues, eigenvectors = np.linalg.eigh(sum(grams))
    equations = np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T
    equations = np.vstack([equations, np.ones(len(usable_rows))])
    targets = np.eye(len(equations))[-1]
    weights, _ = optimize.nnls(equations, targets)

    squared_errors = np.array([weights @ gram @ weights for gram in grams])
    allowed_errors = min(trial.tolerance, trial.error / 4) * (multiplicities @ weights)
    return bool((squared_errors <= allowed_errors**2).all())
