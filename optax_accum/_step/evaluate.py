"""Evaluation: the fused step's loop, forward only."""

import functools
from typing import Literal, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.typing import DTypeLike

from optax_accum._core import checks, devices, partition, trees
from optax_accum._core.trees import Tree
from optax_accum._gradients import Mask, cast_parameters
from optax_accum._metrics import Term
from optax_accum._step import reductions
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.batching.plan import Part, tagged_leaves, untagged
from optax_accum._step.loop import over_microbatches
from optax_accum._step.loss import Form, Given, Loss, check_takes_segments
from optax_accum._step.objectives import features
from optax_accum._step.options import Options
from optax_accum._step.replicas import Replicas
from optax_accum._step.results import Output, as_term
from optax_accum._step.whole_batch import LossFn


class Evaluation(struct.PyTreeNode):
    """The result of one batch, or of several that were merged.

    Attributes:
        loss: The weighted mean loss; NaN if there was no weight.
        weight: The total weight.
        aux: The reduced auxiliary values.
        terms: If the loss has terms, the `.loss` and `.weight` of each.
        remainders: For each leaf of those four, what rounding has taken from it so far.
        kinds: For each leaf, its reduction.
    """

    loss: jax.Array
    weight: jax.Array
    aux: Tree
    terms: dict[str, Term] | None
    remainders: tuple[jax.Array | None, ...] = struct.field(repr=False)
    kinds: tuple[str, ...] = struct.field(pytree_node=False, repr=False)

    def merge(self, other: "Evaluation") -> Self:
        """The result of both batches together. `a + b` and `sum(results)` do the same."""
        if self.weight.ndim:  # The results of `pmap`, which are the same on each device.
            return jax.vmap(type(self).merge)(self, other)
        ours, theirs = ((x.loss, x.weight, x.aux, x.terms) for x in (self, other))
        if self.kinds != other.kinds or not trees.same_structure(ours, theirs):
            raise ValueError(
                "These results have different aux or terms. Merge those of one eval step."
            )
        leaves = map(jax.tree.leaves, (self._weights(), other._weights(), self.kinds, ours, theirs))
        parts = zip(*leaves, self.remainders, other.remainders)
        values, remainders = zip(*(_merge(*part) for part in parts))
        loss, weight, aux, terms = trees.with_leaves(ours, values)
        loss = reductions.sum_of(terms) if terms else loss
        return self.replace(loss=loss, weight=weight, aux=aux, terms=terms, remainders=remainders)

    def _weights(self) -> Tree:
        """The weight behind each leaf."""
        terms = {name: (x.weight, x.weight) for name, x in (self.terms or {}).items()}
        return jax.tree.map(lambda _: self.weight, (self.loss, self.weight, self.aux)), terms

    def __add__(self, other: "Evaluation") -> Self:
        return self.merge(other) if isinstance(other, Evaluation) else NotImplemented

    def __radd__(self, other: int) -> Self:
        return self if other == 0 else NotImplemented  # `sum` starts from 0.


class EvalStep(Protocol):
    """What `make_eval_step` returns."""

    def __call__(
        self,
        params: Tree,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: Tree = None,
    ) -> Evaluation: ...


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
    no part, and one with a negative or non-finite weight makes every result NaN. An integer
    in `aux` is then the lowest of its type.

    The results of several batches add up exactly, with `a.merge(b)`, `a + b` or `sum(results)`.
    That includes a batch that is all padding, whose own loss is NaN. A `whole_batch` loss sees one
    batch at a time, so its sum is the weighted mean of the batches' losses.

    `evaluate` takes `key=` and `model_state=` as the training step does. Every microbatch gets the
    same model state, and the new one that the loss returns is dropped.

    Args:
        loss_fn: As in `make_step`.
        microbatch_size: The rows in a microbatch; under `pmap` or `shard_map`, on one device. By
            default the batch is not cut.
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
    options = Options.of(locals(), axes=devices.as_axes(axis_name))
    check_takes_segments(loss_fn, options)
    axes, dtype = options.axes, options.compute_dtype

    def evaluate(
        params: Tree,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: Tree = None,
    ) -> Evaluation:
        if axes:  # As in training, so that a term of the parameters alone is this device's own.
            params = partition.merge(params, devices.vary(partition.castable(params), axes))
        model = params if dtype is None else cast_parameters(params, dtype, keep_float32)

        def run(options: Options, rows: Tree, shared: Tree) -> Output:
            params, model, *rest = shared
            loss = Loss(loss_fn, options, Given(rows, *rest), lambda _: model)
            return (
                features.evaluate(loss, params) if loss.form is Form.WHOLE_BATCH else _means(loss)
            )

        rest = args, key, model_state
        if replicas := Replicas.find(options.data_axis, (params, batch)):
            each = functools.partial(run, options.of_a_replica(replicas))
            out = replicas.run(each, batch, (params, replicas.gather(model), *rest))
        else:
            out = run(options, batch, (params, model, *rest))
        spoilt = functools.partial(_spoilt_if, jnp.isnan(out.weight))
        result = out.value, out.weight, untagged(out.aux), out.terms
        loss, weight, aux, terms = result = jax.tree.map(spoilt, result)
        kinds = ["mean", "sum", *(x.kind for x in tagged_leaves(out.aux))]
        kinds += ["mean", "sum"] * len(out.terms or ())
        remainders = (
            jnp.zeros_like(x) if kind in ("sum", "mean") and trees.is_inexact(x) else None
            for x, kind in zip(jax.tree.leaves(result), kinds)
        )
        return Evaluation(loss, weight, aux, terms, tuple(remainders), tuple(kinds))

    return evaluate


def _means(loss: Loss) -> Output:
    """As `features.evaluate`, for one mean or for terms."""

    def visit(_: None, part: Part, changing: Tree) -> tuple[None, Output]:
        out = loss(None, part, changing).output
        terms = out.terms or {"": as_term(out.value, out.weight, loss.options.reduction)}
        invalid = ~checks.is_valid_weight(out.weight)
        return None, Output(invalid, total_weight(terms), out.aux, changing, terms)

    def total_weight(terms: dict[str, Term]) -> jax.Array:
        return jnp.stack([term.weight for term in terms.values()]).sum()

    axes, (_, out) = loss.options.axes, over_microbatches(loss, visit, None)
    assert out.terms
    terms = reductions.reduce_terms(out.terms, out.weight, axes)
    aux = reductions.reduce_aux(out.aux, out.weight, axes)
    named = terms if loss.form is Form.TERMS else None
    weight = jnp.where(devices.anywhere(out.value.any(), axes), jnp.nan, total_weight(terms))
    return Output(reductions.sum_of(terms), weight, aux, terms=named)


def _spoilt_if(rejected: jax.Array, x: jax.Array) -> jax.Array:
    if trees.is_inexact(x):
        return jnp.where(rejected, jnp.nan, x)
    return jnp.where(rejected, np.array(x.dtype != bool and jnp.iinfo(x.dtype).min, x.dtype), x)


def _merge(
    a_weight: jax.Array,
    b_weight: jax.Array,
    kind: str,
    a: jax.Array,
    b: jax.Array,
    a_rest: jax.Array | None,
    b_rest: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    if kind == "concat" and a.ndim == b.ndim:  # Zeros fill the narrower, as they do for buckets.
        size = [max(pair) for pair in zip(a.shape[1:], b.shape[1:])]
        pads = ([(0, 0), *((0, n - m) for n, m in zip(size, x.shape[1:]))] for x in (a, b))
        return jnp.concatenate([*map(jnp.pad, (a, b), pads)]), None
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
        return _add(a, b, a_rest + b_rest)
    share = b_weight / (a_weight + b_weight)
    merged = _add(a, (b - a) * share, a_rest + (b_rest - a_rest) * share)
    # The mean of a batch without weight is NaN, and takes no part.
    return optax.tree.where(
        a_weight != 0, optax.tree.where(b_weight != 0, merged, (a, a_rest)), (b, b_rest)
    )


def _add(a: jax.Array, b: jax.Array, rest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`a + b + rest`, and what rounding took from it. Over many batches, that would add up."""
    total = a + b
    from_b = total - a
    rest = jnp.where(jnp.isfinite(total), (a - (total - from_b)) + (b - from_b) + rest, 0)
    return total + rest, rest - ((total + rest) - total)
