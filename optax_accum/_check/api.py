"""The public function `check_loss`, and the report that it returns."""

import dataclasses
import warnings
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_accum._batching.buckets import Buckets
from optax_accum._check.causes import check_cast, percent
from optax_accum._check.checker import MAX_EXACT_TOLERANCE, Checker
from optax_accum._check.subject import Subject
from optax_accum._step.loss_checks import adapt_loss
from optax_accum._step.model import Arguments
from optax_accum._step.options import Options
from optax_accum._step.whole_batch import LossFn
from optax_accum._transforms.gradients import Mask
from optax_accum._util import checks
from optax_accum._util.trees import Tree

__tracebackhide__ = True  # pytest then shows the message alone.


class Line(NamedTuple):
    """One line of the report: a trial that has passed.

    Attributes:
        name: The batch and how it was split, in words.
        error: The relative error of the accumulated gradient.
    """

    name: str
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class LossCheck:
    """The report that `check_loss` returns if no trial fails. It is meant to be printed.

    Attributes:
        lines: One entry for each trial.
        tolerance: The largest relative error that rounding could hide, on the batch as given.
        notes: Sentences on how the loss was compared, and on what could not be tried.
        doubts: Sentences on what looks wrong, though no trial has failed.
    """

    lines: tuple[Line, ...]
    tolerance: float
    notes: tuple[str, ...]
    doubts: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        """Returns the largest relative error of the gradient in any trial."""
        return max(line.error for line in self.lines)

    def __repr__(self) -> str:
        """Returns the report as text: the doubts, a headline, each trial's error, and the notes."""
        if self.doubts:
            headline = "Apart from that, no trial showed a fault."
        elif self.tolerance <= MAX_EXACT_TOLERANCE:
            headline = "The loss accumulates exactly."
        else:
            headline = "No fault stood out of the rounding."
        return "\n".join(
            [
                *self.doubts,
                f"{headline} Its gradient is the whole batch's to within:",
                *(f"  {line.error:.1e}  for {line.name}" for line in self.lines),
                f"Rounding could hide an error of up to {percent(self.tolerance)}.",
                *self.notes,
            ]
        )


def check_loss(
    loss_fn: LossFn,
    params: Tree,
    batch: Tree,
    *args: Tree,
    has_aux: bool = False,
    reduction: Literal["mean", "sum"] = "mean",
    buckets: Buckets | None = None,
    key: jax.Array | None = None,
    model_state: Tree = None,
    compute_dtype: DTypeLike | None = None,
    keep_float32: Mask = False,
    wrt: Any = None,
) -> LossCheck:
    """Raises `AssertionError` unless accumulating this loss gives the whole batch's gradient.

    The check compares the gradient of the whole batch with the one that `make_step` adds up from
    microbatches, by running the step's own code. The result also holds for a loop of your own,
    which combines microbatches by the same weights. The check repeats the comparison with rows that
    it has shortened, with an empty microbatch, and with trimmed or packed rows if you pass
    `buckets`. For trimmed and packed rows it uses the step's tolerances, and otherwise it measures
    the rounding. Call it outside `jit`. It changes no argument.

    It gives a warning, and passes, for what looks wrong although no comparison failed, and for what
    it could not test. The report repeats both.

    Args:
        loss_fn: The loss, as in `make_step`.
        params: The parameters, or an NNX module.
        batch: A few real rows, such as 8, whose gradient fits in memory at once.
        *args: The arguments that the step gets after the batch.
        has_aux: As in `make_step`. The auxiliary values are not checked.
        reduction: Whether the loss is a `"mean"` or a `"sum"`, as in `accumulate`.
        buckets: As in `make_step`.
        key: The key that the step gets. In the check, every row gets the same random numbers.
        model_state: The model state that the step gets.
        compute_dtype: As in `make_step`. The comparisons run without the cast if the loss allows
            that. A further test shows whether casting some small leaf spoils the gradient.
        keep_float32: As in `make_step`.
        wrt: For an NNX module, the variables that its optimizer trains. The default is every
            `nnx.Param`.

    Returns:
        A report to print. Its `error` is the largest relative error of the gradient, and its
        `tolerance` is the largest error that rounding could have hidden.

    Raises:
        AssertionError: If the gradients differ. The message gives the size of the error, its cause
            and the fix. It is also raised if the batch can show nothing, as when the batch has one
            row or its gradient is zero.

    Example:
        >>> import jax.numpy as jnp, optax_accum as oa
        >>> rows = jnp.array([[3, 0, 0], [1, 2, 0], [4, 5, 6], [7, 8, 9]])
        >>> mean = lambda p, x: jnp.mean(p * x, where=x != 0)
        >>> oa.check_loss(lambda p, x: (mean(p, x), (x != 0).sum()), 1.0, rows).error < 1e-6
        True
        >>> oa.check_loss(lambda p, x: (mean(p, x), len(x)), 1.0, rows)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: The gradient is 15% off the whole batch's, ...
        Cause: the weight counts something other than what the loss averages over. ...
    """
    options = Options.from_arguments(locals(), buckets=None)  # Each trial chooses its own split.
    loss_fn = adapt_loss(loss_fn, Options(buckets=buckets))
    leaves = jax.tree.leaves((params, batch, args))
    if any(checks.is_traced(x) or isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
        raise TypeError("check_loss reads its arguments' values. Pass real arrays, outside jit.")
    arguments = Arguments(params, None, args, key, model_state)
    subject = Subject.from_loss(loss_fn, options, arguments, wrt)
    batch = jax.tree.map(jnp.asarray, batch)
    if buckets and buckets.pack:
        subject = subject.for_packing(buckets, batch)
    subject.trace(batch)  # A loss that fails on the whole batch raises its own error here.

    # Rounding hides small errors, so the trials leave out the cast if the loss runs without it.
    uncast = subject.without_cast()
    checker = Checker(uncast if uncast.try_trace(batch) else subject, batch, buckets)
    lines = tuple(Line(trial.name, trial.error) for trial in checker.run_trials())
    if checker.subject.options.compute_dtype != options.compute_dtype:
        checker.notes.append(check_cast(checker.first_trial, subject))

    for message in (*checker.doubts, *checker.untested):
        warnings.warn(message, stacklevel=2)
    notes = (*checker.notes, *checker.untested)
    return LossCheck(lines, checker.first_trial.tolerance, notes, tuple(checker.doubts))
