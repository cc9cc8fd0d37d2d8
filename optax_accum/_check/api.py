"""`check_loss`: the public function."""

import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_accum._batching.buckets import Buckets
from optax_accum._check import casting
from optax_accum._check.checker import Checker
from optax_accum._check.report import Line, LossCheck
from optax_accum._check.subject import Subject
from optax_accum._step.model import Arguments
from optax_accum._step.options import Options
from optax_accum._step.signatures import fitted
from optax_accum._step.whole_batch import LossFn
from optax_accum._transforms.gradients import Mask
from optax_accum._util import checks
from optax_accum._util.trees import Tree

__tracebackhide__ = True  # pytest then shows the message alone.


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

    It compares the gradient of the whole batch with the one that `make_step` adds up from
    microbatches, by running the step's own code. A loop of your own combines them by the same
    weights. It compares again with rows that it has shortened, with an empty microbatch, and with
    trimmed or packed rows if you pass `buckets`. For those it has the step's tolerances, and
    otherwise it measures the rounding. Call it outside `jit`. It changes no argument.

    Args:
        loss_fn: As in `make_step`.
        params: The parameters, or an NNX module.
        batch: A few real rows, such as 8, whose gradient fits in memory at once.
        *args: What the step gets after the batch.
        has_aux: As in `make_step`. The values are not checked.
        reduction: That of `accumulate`: whether the loss is a `"mean"` or a `"sum"`.
        buckets: As in `make_step`.
        key: What the step gets. In the check, every row draws the same random numbers.
        model_state: What the step gets.
        compute_dtype: As in `make_step`. The comparisons are made without it if the loss allows,
            and it is checked that no small leaf spoils the gradient by being cast.
        keep_float32: As in `make_step`.
        wrt: For an NNX module, what its optimizer trains. By default, every `nnx.Param`.

    Returns:
        A report to print. Its `error` is the largest relative error of the gradient, and its
        `tolerance` is the largest that rounding could have hidden.

    Raises:
        AssertionError: With the size of the error, its cause and the fix. Also if the batch can
            show nothing, as when it has one row, or its gradient is zero.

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
    options = Options(
        has_aux=has_aux,
        reduction=reduction,
        compute_dtype=compute_dtype,
        keep_float32=keep_float32,
    )
    loss_fn = fitted(loss_fn, Options(buckets=buckets))
    leaves = jax.tree.leaves((params, batch, args))
    if any(checks.is_traced(x) or isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
        raise TypeError("check_loss reads its arguments' values. Pass real arrays, outside jit.")
    subject = Subject.of(loss_fn, options, Arguments(params, None, args, key, model_state), wrt)
    batch = jax.tree.map(jnp.asarray, batch)
    subject = subject.for_packing(buckets, batch) if buckets and buckets.pack else subject
    subject.trace(batch)
    uncast = subject.with_options(compute_dtype=None)
    check = Checker(uncast if uncast.trace_if_taken(batch) else subject, batch, buckets)
    lines = tuple(Line(trial.name, trial.error) for trial in check.trials())
    if check.subject.options.compute_dtype != options.compute_dtype:
        check.notes.append(casting.check(check.given, subject))
    for message in (*check.doubts, *check.gaps):
        warnings.warn(message, stacklevel=2)
    return LossCheck(lines, check.given.tolerance, (*check.notes, *check.gaps), tuple(check.doubts))
