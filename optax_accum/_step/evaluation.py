"""`make_eval_step` and `make_map`, which run the fused step's loop forward only, and `Evaluation`.

Users' pickles name this module and the class `Evaluation`.
"""

from collections.abc import Callable
from typing import Literal, Protocol, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import DTypeLike

from optax_accum._batching.buckets import Buckets
from optax_accum._batching.plan import Microbatch, tagged_leaves, untagged
from optax_accum._devices import array_types, collectives
from optax_accum._state import reasons
from optax_accum._state.metrics import Term
from optax_accum._state.reasons import Reason
from optax_accum._step import reductions
from optax_accum._step.data_axis import DataAxis, behind_a_barrier
from optax_accum._step.loss import Loss
from optax_accum._step.loss_checks import adapt_loss
from optax_accum._step.model import Arguments, Form
from optax_accum._step.objectives import features
from optax_accum._step.options import Options
from optax_accum._step.results import Output, as_term
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._transforms.gradients import Mask, cast_parameters
from optax_accum._util import parameters, trees
from optax_accum._util.trees import Tree


class Evaluation(struct.PyTreeNode):
    """The result of one batch, or of several that were merged.

    Attributes:
        loss: The weighted mean loss; NaN if there was no weight.
        weight: The total weight.
        aux: The reduced auxiliary values.
        terms: If the loss has terms, the `.loss` and `.weight` of each.
        remainders: For each leaf of those four, what rounding has taken from it so far.
        kinds: For each leaf, its reduction.
        reason: 0, or why a batch was rejected, or not split as asked, as a `Reason`.
    """

    loss: jax.Array
    weight: jax.Array
    aux: Tree
    terms: dict[str, Term] | None
    remainders: tuple[jax.Array | None, ...] = struct.field(repr=False)
    kinds: tuple[str, ...] = struct.field(pytree_node=False, repr=False)
    reason: jax.Array | int = 0

    def merge(self, other: "Evaluation") -> Self:
        """Returns the result of both batches together. `a + b` and `sum(results)` do the same.

        It raises `ValueError` if the two have different `aux` or terms.
        """
        if self.weight.ndim:  # The results of `pmap`, which are the same on each device.
            return jax.vmap(type(self).merge)(self, other)
        ours, theirs = ((x.loss, x.weight, x.aux, x.terms) for x in (self, other))
        if self.kinds != other.kinds or not trees.same_structure(ours, theirs):
            raise ValueError(
                "These results have different aux or terms. Merge those of one eval step."
            )
        leaves = map(jax.tree.leaves, (self._weights(), other._weights(), self.kinds, ours, theirs))
        parts = zip(*leaves, self.remainders, other.remainders)
        values, remainders = zip(*(_merge_leaves(*part) for part in parts))
        loss, weight, aux, terms = trees.unflatten_like(ours, values)
        loss = reductions.sum_of(terms) if terms else loss
        reason = reasons.first(self.reason, other.reason)
        return type(self)(loss, weight, aux, terms, remainders, self.kinds, reason)

    def _weights(self) -> Tree:
        """Returns the weight behind each leaf of `(loss, weight, aux, terms)`, in order."""
        terms = {name: (x.weight, x.weight) for name, x in (self.terms or {}).items()}
        return jax.tree.map(lambda _: self.weight, (self.loss, self.weight, self.aux)), terms

    def __add__(self, other: "Evaluation") -> Self:
        """Returns `self.merge(other)`."""
        return self.merge(other) if isinstance(other, Evaluation) else NotImplemented

    def __radd__(self, other: int) -> Self:
        """Returns this result for `0 + self`, so that Python's `sum` works."""
        return self if other == 0 else NotImplemented


def _merge_leaves(
    a_weight: jax.Array,
    b_weight: jax.Array,
    kind: str,
    a: jax.Array,
    b: jax.Array,
    a_rest: jax.Array | None,
    b_rest: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """Merges the leaves `a` and `b` of two results, by the reduction `kind`.

    Each comes with its batch's weight, and with the rounding error that it has lost so far, or
    `None`. The merged leaf and its rounding error are returned.
    """
    if kind == "concat" and a.ndim == b.ndim:  # Zeros pad the narrower, as they do for buckets.
        widest = [max(pair) for pair in zip(a.shape[1:], b.shape[1:])]

        def padded(x: jax.Array) -> jax.Array:
            missing = [(0, wanted - given) for wanted, given in zip(widest, x.shape[1:])]
            return jnp.pad(x, [(0, 0), *missing])

        return jnp.concatenate([padded(a), padded(b)]), None
    if a.shape != b.shape:
        raise ValueError(
            f"A value of aux has the shapes {a.shape} and {b.shape} in these results, so it has no "
            f"{kind!r}. Reduce it over the positions in your loss, or use 'concat' for it."
        )
    if kind in ("max", "min"):
        return (jnp.maximum if kind == "max" else jnp.minimum)(a, b), None
    if a_rest is None or b_rest is None:
        return a + b, None
    if kind == "sum":
        return _compensated_add(a, b, a_rest + b_rest)
    share = b_weight / (a_weight + b_weight)
    merged = _compensated_add(a, (b - a) * share, a_rest + (b_rest - a_rest) * share)
    # The mean of a batch without weight is NaN, and takes no part.
    return optax.tree.where(
        a_weight != 0, optax.tree.where(b_weight != 0, merged, (a, a_rest)), (b, b_rest)
    )


def _compensated_add(a: jax.Array, b: jax.Array, rest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `a + b + rest`, and the rounding error of that sum. This is compensated summation."""
    total = a + b
    from_b = total - a
    rest = jnp.where(jnp.isfinite(total), (a - (total - from_b)) + (b - from_b) + rest, 0)
    return total + rest, rest - ((total + rest) - total)


class EvalStep(Protocol):
    """The type of the function that `make_eval_step` returns."""

    def __call__(
        self,
        params: Tree,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: Tree = None,
    ) -> Evaluation:
        """Evaluates the loss on `batch` with no gradient, and returns the result."""


def make_eval_step(
    loss_fn: LossFn,
    *,
    microbatch_size: int | None = None,
    buckets: Buckets | None = None,
    has_aux: bool = False,
    aux_reduction: Tree = None,
    reduction: Literal["mean", "sum"] = "mean",
    compute_dtype: DTypeLike | None = None,
    keep_float32: Mask = False,
    axis_name: str | tuple[str, ...] | None = None,
    data_axis: str | tuple[str, ...] | None = None,
) -> EvalStep:
    """Makes `evaluate(params, batch, *args) -> result`, for you to jit.

    It runs the loss of `make_step` on each microbatch, with no gradient. The result has the
    weighted mean `loss`, the total `weight`, `aux` and `terms`. A microbatch of zero weight takes
    no part, and one with a negative or non-finite weight gets the batch rejected. `reason` then
    says so, every result is NaN, and an integer in `aux` is the lowest of its type.

    The results of several batches add up exactly, with `a.merge(b)`, `a + b` or `sum(results)`.
    That includes a batch that is all padding, whose own loss is NaN. A `whole_batch` loss sees one
    batch at a time, so its sum is the weighted mean of the batches' losses.

    `evaluate` takes `key=` and `model_state=` as the training step does. Every microbatch gets the
    same model state, and the new one that the loss returns is dropped.

    Args:
        loss_fn: As in `make_step`.
        microbatch_size: The rows in a microbatch; under `pmap` or `shard_map`, on one device. By
            default the batch is not split.
        buckets: As in `make_step`.
        has_aux: As in `make_step`.
        aux_reduction: As in `make_step`.
        reduction: Whether your loss is a `"mean"` over its weight or a `"sum"`.
        compute_dtype: What to cast the parameters to, such as the `compute_dtype` of the scaler
            that you train with. By default they are not cast. Of an NNX module, every float32
            `nnx.Param` is cast, frozen or not.
        keep_float32: As in `value_and_grad`.
        axis_name: The axis of `pmap` or `shard_map` that splits the batch. Every device gets the
            result of the whole batch.
        data_axis: As in `make_step`.

    Example:
        >>> import jax, jax.numpy as jnp, optax_accum as oa
        >>> evaluate = jax.jit(oa.make_eval_step(lambda p, x: (jnp.mean(p * x), len(x))))
        >>> result = sum(evaluate(1.0, x) for x in [jnp.array([1.0]), jnp.array([4.0, 5.0, 6.0])])
        >>> print(result.loss, result.weight)
        4.0 4.0
    """
    options = Options.from_arguments(locals(), axes=array_types.as_axes(axis_name))
    loss_fn = adapt_loss(loss_fn, options)

    def evaluate(
        params: Tree,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: Tree = None,
    ) -> Evaluation:
        out, reason = _forward(loss_fn, options, Arguments(params, batch, args, key, model_state))
        result = out.value, out.weight, untagged(out.aux), out.terms
        result = reductions.invalid_if(reasons.rejects(reason), result)
        loss, weight, aux, terms = result
        # The reduction of each leaf of `result`, by which `Evaluation.merge` joins two batches.
        kinds = ["mean", "sum", *(x.kind for x in tagged_leaves(out.aux))]
        kinds += ["mean", "sum"] * len(out.terms or ())
        remainders = (
            jnp.zeros_like(x) if kind in ("sum", "mean") and trees.is_inexact(x) else None
            for x, kind in zip(jax.tree.leaves(result), kinds)
        )
        return Evaluation(loss, weight, aux, terms, tuple(remainders), tuple(kinds), reason)

    return evaluate


def make_map(
    fn: Callable[..., Tree],
    *,
    microbatch_size: int | None = None,
    buckets: Buckets | None = None,
    compute_dtype: DTypeLike | None = None,
    keep_float32: Mask = False,
    data_axis: str | tuple[str, ...] | None = None,
) -> Callable[..., Tree]:
    """Makes `mapped(params, batch, *args) -> values`, a forward pass for you to jit.

    It equals `fn(params, batch, *args)`, but runs in microbatches, as `make_eval_step` does. The
    values come back in the batch's own rows and columns, so they can go into the next batch. What
    is trimmed or packed away has zeros.

    It makes those of the step's checks that need no weight. If `fn` reads the padding of a packed
    row, every value is NaN, or the lowest integer of its type. `check_loss` on your loss names the
    cause.

    Args:
        fn: It is called as the loss of `make_step` is, also with `key=` if you pass one. It returns
            a tree of arrays with an entry for each row. Under packing, each has an entry for each
            position, or one for each label. The `encode` of a `whole_batch` can serve.
        microbatch_size: As in `make_eval_step`.
        buckets: As in `make_step`.
        compute_dtype: As in `make_eval_step`.
        keep_float32: As in `value_and_grad`.
        data_axis: As in `make_step`.

    Example:
        >>> import jax, jax.numpy as jnp, optax_accum as oa
        >>> packing = oa.Buckets(lambda x: x != 0, widths=[4], max_tokens=4, pack=True)
        >>> fn = lambda p, x, segment_ids, positions: p * x + positions
        >>> print(jax.jit(oa.make_map(fn, buckets=packing))(10, jnp.array([[1, 2, 0], [0, 3, 4]])))
        [[10 21  0]
         [ 0 30 41]]
    """
    if isinstance(fn, WholeBatch):
        raise TypeError("make_map takes a function that returns only values, and no whole_batch.")
    options = Options.from_arguments(locals(), has_only_values=True)
    function = adapt_loss(fn, options)

    def mapped(params: Tree, batch: Tree, *args: Tree, key: jax.Array | None = None) -> Tree:
        out, reason = _forward(function, options, Arguments(params, batch, args, key, None))
        return reductions.invalid_if(reasons.rejects(reason), untagged(out.aux))

    return mapped


def _forward(loss_fn: LossFn, options: Options, arguments: Arguments) -> tuple[Output, jax.Array]:
    """Runs all microbatches forward. Returns the whole batch's output, and its `Reason`."""

    def on_a_device(options: Options, arguments: Arguments, model: Tree) -> tuple[None, Tree]:
        loss = Loss(loss_fn, options, arguments._replace(params=model))
        is_whole_batch = loss.model.form is Form.WHOLE_BATCH
        out, valid = features.evaluate(loss, arguments.params) if is_whole_batch else _means(loss)
        invalid = reasons.reason_if(
            collectives.any_device(~valid, options.axes), Reason.INVALID_WEIGHT
        )
        return None, (out, reasons.first(invalid, loss.reason))

    if options.axes:  # As in training, so that a term of the parameters alone is a device's own.
        local_params = array_types.mark_varying(parameters.castable(arguments.params), options.axes)
        arguments = arguments._replace(params=parameters.merge(arguments.params, local_params))
    model = cast_parameters(arguments.params, options.compute_dtype, options.keep_float32)
    if data_axis := DataAxis.find(options, arguments):
        return data_axis.map(on_a_device, options, arguments, behind_a_barrier(model))[1]
    return on_a_device(options, arguments, model)[1]


def _means(loss: Loss) -> tuple[Output, jax.Array]:
    """Returns the whole batch's output for a loss that is one mean, or has terms.

    The second result says whether the weights of this device's microbatches are all valid.
    """

    def visit(_: None, microbatch: Microbatch, state: Tree) -> tuple[None, Output]:
        out = loss.model(microbatch, state).output
        terms = out.terms or {"": as_term(out.value, out.weight, loss.model.options.reduction)}
        weight = trees.zeros_unless(microbatch.is_real, total_weight(terms))
        return None, Output(~out.is_valid, weight, out.aux, state, terms)

    def total_weight(terms: dict[str, Term]) -> jax.Array:
        return jnp.stack([term.weight for term in terms.values()]).sum()

    axes = loss.model.options.axes
    _, out = loss.loop(visit, None)
    assert out.terms
    terms = reductions.reduce_terms(out.terms, out.weight, axes)
    aux = reductions.reduce_aux(out.aux, out.weight, axes)
    named = terms if loss.model.form is Form.TERMS else None
    return Output(reductions.sum_of(terms), total_weight(terms), aux, terms=named), ~out.value.any()
