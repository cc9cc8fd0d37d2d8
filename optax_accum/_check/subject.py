"""The `Subject` is the loss under test, in a form that takes any number of padded rows.

A loss for packed rows cannot read the padded batch, so its gradient on the whole batch needs a
definition. The reference gives that loss each sequence in a packed row of its own:

    padded batch       tokens       segment_ids    positions
    7 8 9 0            7 8 9 0      1 1 1 0        0 1 2 0
    0 0 4 5      ->    4 5 0 0      1 1 0 0        0 1 0 0

`one_sequence_per_row` wraps a loss in this way. It can also put the sequences at other columns,
which shows why a loss changes when rows are packed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp

from optax_accum._batching import sequences
from optax_accum._batching.batch_arrays import count_rows, reshape
from optax_accum._batching.buckets import Buckets, Grid, measure
from optax_accum._batching.plan import Microbatch, PackedRows, Usage
from optax_accum._batching.sequences import Sequences, Slots
from optax_accum._devices.array_types import with_auto_axes
from optax_accum._jaxpr.traced import Traced
from optax_accum._step.loss import Loss, usage_of
from optax_accum._step.model import Arguments, TracedModel
from optax_accum._step.options import Options
from optax_accum._step.results import Output, checked_results
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._transforms.gradients import cast_floats
from optax_accum._util import boxes, trees
from optax_accum._util.parameters import FloatPartition
from optax_accum._util.randomness import is_key
from optax_accum._util.trees import Tree

# JAX, a library or an assertion raises one of these for a shape that it does not support.
SHAPE_ERRORS = (
    TypeError,
    ValueError,
    IndexError,
    AssertionError,
    NotImplementedError,
    ZeroDivisionError,
)

# A sequence lies at the start of its row, after zeros, after a copy of itself, or as in the batch.
Placement: TypeAlias = Literal["first", "after zeros", "after a copy", "as given"]


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """The loss under test, together with all its arguments but the batch.

    Attributes:
        loss_fn: The loss as a pure function of padded rows. Its `aux` is empty.
        options: The options of the step, without a microbatch size or buckets.
        arguments: The arguments of the loss, with `None` for the batch.
        packed_loss_fn: The user's loss if it takes packed rows, and else `None`. `loss_fn` then
            calls it with one sequence in each row.
        min_width: The width to which `loss_fn` pads those rows, or 0 to keep the batch's width.
        takes_prefix_ids: Whether `packed_loss_fn` needs the keyword `prefix_ids`.
    """

    loss_fn: LossFn
    options: Options
    arguments: Arguments
    packed_loss_fn: LossFn | None = None
    min_width: int = 0
    takes_prefix_ids: bool = False

    @classmethod
    def from_loss(cls, loss_fn: LossFn, options: Options, arguments: Arguments, wrt: Any) -> Self:
        """Returns the subject for the user's `loss_fn`, with its `aux` emptied.

        If `arguments.params` is an NNX module, the loss becomes a pure function, whose parameters
        are the variables that `wrt` selects. For other parameters, a `wrt` raises `TypeError`.
        """
        loss_fn = _with_empty_aux(loss_fn, options.has_aux, arguments.model_state is not None)
        if not boxes.is_nnx(arguments.params, "Module"):
            if wrt is not None:
                raise TypeError("wrt= is for an NNX module. Pass frozen weights after the batch.")
            return cls(loss_fn, options, arguments)
        from optax_accum._step import modules

        parts = modules.ModuleParts(arguments.params, modules.nnx.Param if wrt is None else wrt)
        pure_loss = modules.functional(loss_fn, parts, options.has_aux, arguments.key is not None)
        pure_arguments = parts.arguments(None, arguments.args, arguments.key, arguments.model_state)
        return cls(pure_loss, options, pure_arguments)

    @property
    def is_whole_batch(self) -> bool:
        """Returns whether the loss was made by `whole_batch`."""
        return isinstance(self.loss_fn, WholeBatch)

    def without_cast(self) -> Self:
        """Returns the same subject with no `compute_dtype`."""
        options = dataclasses.replace(self.options, compute_dtype=None)
        return dataclasses.replace(self, options=options)

    def for_packing(self, buckets: Buckets, batch: Tree) -> "Subject":
        """Returns a subject that takes padded rows, given that this one takes packed rows.

        The rows keep the width of `batch` if the loss supports it. Otherwise they are padded to the
        largest width of `buckets`.
        """

        def padded_to(min_width: int) -> "Subject":
            """Returns the subject whose packed rows have at least `min_width` columns."""
            return dataclasses.replace(
                self,
                loss_fn=one_sequence_per_row(self.loss_fn, buckets, min_width),
                packed_loss_fn=self.loss_fn,
                min_width=min_width,
                takes_prefix_ids=buckets.prefix,
            )

        at_batch_width = padded_to(0)
        return at_batch_width if at_batch_width.try_trace(batch) else padded_to(buckets.widths[-1])

    def usage(self, batch: Tree, buckets: Buckets) -> Usage:
        """Returns what a step with `buckets` learns by tracing the loss on `batch`.

        That includes which leaves of the batch the loss reads, and whether rows may share a prefix.
        """
        unchecked_buckets = dataclasses.replace(buckets, check=False)
        options = dataclasses.replace(self.options, buckets=unchecked_buckets)
        usages = []

        def record_usage(float_params: Tree, rows: Tree) -> None:
            """Appends the `Usage` to `usages`, since `eval_shape` can return only arrays."""
            model = self._model(self.packed_loss_fn or self.loss_fn, options, float_params, rows)
            usages.append(usage_of(model))

        jax.eval_shape(record_usage, FloatPartition.split(self.arguments.params).floats, batch)
        return usages[0]

    def trace(self, rows: Tree) -> Traced:
        """Returns the forward pass, traced for one microbatch of `rows`, which may be abstract.

        The traced function maps `(float_params, rows)` to `(losses, weights)`. Both are dicts by
        the name of the term, and a loss without terms has the name "". Any error in tracing the
        forward or the backward pass is raised.
        """

        def forward(float_params: Tree, rows: Tree) -> Tree:
            """Returns the dicts of the losses and of their weights."""
            model = self._model(self.loss_fn, self.options, float_params, rows)
            microbatch = Microbatch(rows, jnp.int32(0), count_rows(rows))
            out = model.only(lambda out: Output(out.value, None, terms=out.terms), microbatch, {})
            if out.terms is None:
                return {"": out.value}, {"": out.weight}
            return out.value, {name: term.weight for name, term in out.terms.items()}

        float_params = FloatPartition.split(self.arguments.params).floats
        return Traced.from_function(forward, float_params, rows)

    def try_trace(self, rows: Tree) -> Traced | None:
        """Returns `trace(rows)`, or `None` if tracing raises one of the `SHAPE_ERRORS`.

        Call `trace` on the whole batch first, so that this hides no other fault of the loss.
        """
        try:
            return self.trace(rows)
        except SHAPE_ERRORS:
            return None

    def _model(
        self, loss_fn: LossFn, options: Options, float_params: Tree, rows: Tree
    ) -> TracedModel:
        """Returns `loss_fn` as the step traces it on `rows`, after casting `float_params`."""
        cast_params = cast_floats(float_params, options.compute_dtype, options.keep_float32)
        return Loss(loss_fn, options, self.arguments._replace(batch=rows), cast_params).model


def abstract_batch(batch: Tree, num_rows: int) -> Tree:
    """Returns a `ShapeDtypeStruct` of `[num_rows, ...]` for each `[rows, ...]` leaf of `batch`."""

    def resize(x: Any) -> jax.ShapeDtypeStruct:
        """Returns the type of one leaf with `num_rows` rows. It keeps an Explicit sharding."""
        array_type = jax.typeof(x)
        sharding = array_type.sharding if array_type.sharding.mesh.explicit_axes else None
        return jax.ShapeDtypeStruct((num_rows, *x.shape[1:]), array_type.dtype, sharding=sharding)

    return jax.tree.map(resize, batch)


def one_sequence_per_row(
    loss_fn: LossFn, buckets: Buckets, min_width: int = 0, placement: Placement = "first"
) -> LossFn:
    """Returns a loss of padded rows, which gives `loss_fn` each sequence in its own packed row.

    Args:
        loss_fn: The loss for packed rows.
        buckets: Its buckets, whose `lengths` say where the sequences are.
        min_width: The packed rows are padded to this width, for a model that supports no other.
        placement: Where each sequence lies in its row. The other columns have the segment 0. For a
            `whole_batch` their features become 0, except with "as given", which keeps them as plain
            JAX on the padded batch would.
    """
    whole_batch = loss_fn if isinstance(loss_fn, WholeBatch) else None
    drops_padding = bool(whole_batch and "sum" not in jax.tree.leaves(whole_batch.reduction))
    as_given = placement == "as given"

    def on_padded_rows(params: Tree, rows: Tree, /, *args: Tree, **keywords: Any) -> Tree:
        """Returns the results of the loss, or of its `encode`, for a microbatch of padded rows."""
        grid = Grid.from_batch(buckets, rows)
        pool = Sequences.from_batch(rows, grid, measure(buckets, rows, grid))
        pool = _call_with_auto_axes(Sequences.with_gaps_closed, pool, like=pool.lengths)
        width = max(min_width, grid.columns)
        packed = _pack_singly(pool, rows, width, buckets.prefix, as_given, drops_padding)
        if placement in ("after zeros", "after a copy"):
            packed = _shift_right(packed, after_a_copy=placement == "after a copy")
        results = _microbatch_fn(loss_fn)(params, packed.rows, *args, **keywords | packed.keywords)
        if not whole_batch:
            return results

        def unpack(feature: jax.Array, reduction: str) -> jax.Array:
            """Returns a "concat" feature in the batch's layout, and any other one unchanged.

            The shape goes from `[sequences, packed_width, ...]` to `[*grid.lead, columns, ...]`.
            A feature for labels has one column less in both.
            """
            if reduction != "concat":
                return feature
            num_rows, packed_width = packed.positions.shape
            missing = sequences.missing_columns("A feature", feature, num_rows, packed_width)
            shift = packed_width - width
            feature = feature[:, shift:][:, : grid.columns - missing]
            if not as_given:
                feature = _call_with_auto_axes(
                    lambda pool, x: pool.to_columns(x, None), pool, feature, like=pool.lengths
                )
            row_axes = jax.typeof(feature).sharding.spec[0]
            lead_axes = (row_axes, *[None] * len(grid.lead[1:]))
            return reshape(feature, 1, grid.lead, lead_axes)

        has_state = "model_state" in keywords
        features, weight, *rest = checked_results(results, whole_batch, True, has_state)
        reductions = boxes.per_leaf_values("reduction", whole_batch.reduction, features)
        unpacked = map(unpack, jax.tree.leaves(features), reductions)
        features = trees.unflatten_like(features, unpacked)
        if weight is None:
            weight = pool.lengths.sum()
        return features, weight, *rest

    return _replace_microbatch_fn(loss_fn, on_padded_rows)


def _pack_singly(
    pool: Sequences,
    rows: Tree,
    width: int,
    has_prefix_ids: bool,
    as_given: bool,
    drops_padding: bool,
) -> PackedRows:
    """Returns packed rows of the shape `[sequences, width, ...]`, with one sequence in each.

    Args:
        pool: The sequences, with their gaps closed.
        rows: The padded rows, whose tree structure the result gets.
        width: The number of columns, which is at least that of `pool`.
        has_prefix_ids: Whether the result needs `prefix_ids`. They are all 0.
        as_given: Whether all values stay at their columns, those of the padding included. Otherwise
            each sequence starts at column 0 and has no gaps.
        drops_padding: As in `sequences.padding_values`.
    """

    def gather(pool: Sequences) -> tuple[list[jax.Array], Slots, jax.Array]:
        """Returns the packed arrays, their slots, and a `[sequences, width]` mask of what stays."""
        columns = jnp.arange(width, dtype=jnp.int32)
        if as_given:
            is_real = jnp.pad(pool.is_real, ((0, 0), (0, width - pool.width)))
        else:
            is_real = columns < pool.lengths[:, None]
        segment_ids = is_real.astype(jnp.int32)
        zeros = 0 * segment_ids  # Adding these broadcasts an index to `[sequences, width]`.
        sequence_ids = jnp.arange(len(segment_ids), dtype=jnp.int32)[:, None] + zeros
        positions = (segment_ids.cumsum(1, jnp.int32) - 1) * segment_ids
        slots = Slots(sequence_ids, positions, segment_ids)
        if not as_given:
            return pool.gather(slots), slots, is_real
        source_columns = jnp.minimum(columns, pool.width - 1) + zeros
        arrays = pool.gather_columns(sequence_ids, source_columns, source_columns)
        return arrays, slots, is_real | (columns < pool.width)

    arrays, slots, is_kept = _call_with_auto_axes(gather, pool, like=pool.lengths)
    paddings = sequences.padding_values(pool, drops_padding)
    arrays = [sequences.with_padding(x, is_kept, padding) for x, padding in zip(arrays, paddings)]
    prefix_ids = 0 * slots.segment if has_prefix_ids else None
    return PackedRows(trees.unflatten_like(rows, arrays), slots.segment, slots.position, prefix_ids)


def _shift_right(packed: PackedRows, after_a_copy: bool) -> PackedRows:
    """Returns `[rows, 2 * width, ...]` packed rows, whose right half is `packed`.

    The left half has the segment 0. It holds a copy of the row if `after_a_copy`, and else zeros.
    """
    width = packed.positions.shape[1]

    def prepend(x: jax.Array, copies: bool) -> jax.Array:
        """Returns `x` after `width` new columns. They copy `x` if `copies` or if it holds keys."""
        # An array of labels has one column less, so its last column is repeated.
        left = x[:, jnp.minimum(jnp.arange(width), x.shape[1] - 1)]
        if not (copies or is_key(x)):
            left = jnp.zeros_like(left)
        return jnp.concatenate([left, x], axis=1)

    rows = jax.tree.map(lambda x: prepend(x, after_a_copy), packed.rows)
    keywords = {name: prepend(x, False) for name, x in packed.keywords.items()}
    return PackedRows(rows, **keywords)


def _call_with_auto_axes(function: Callable[..., Tree], *args: Tree, like: jax.Array) -> Tree:
    """Returns `function(*args)`, with any Explicit mesh axes made Auto so that it can index rows.

    The rows of each result are then sharded as the vector `like` is.
    """
    sharding = jax.typeof(like).sharding
    return with_auto_axes(function, sharding.mesh, sharding)(*args)


def _with_empty_aux(loss_fn: LossFn, has_aux: bool, has_state: bool) -> LossFn:
    """Returns a loss that gives `()` in place of the `aux` of `loss_fn`, if it has one.

    The `aux` has no part in the gradient, and keeping it would require its reductions.
    """

    def drop_aux(*args: Any, **keywords: Any) -> Tree:
        """Returns `(loss, weight)`, followed by an empty `aux` and the model state if present."""
        results = _microbatch_fn(loss_fn)(*args, **keywords)
        results = checked_results(results, loss_fn, has_aux, has_state)
        returns_aux = len(results) > 2 + has_state
        return (*results[:2], (), *results[3:]) if returns_aux else results

    return _replace_microbatch_fn(loss_fn, drop_aux)


def _microbatch_fn(loss_fn: LossFn) -> Callable[..., Tree]:
    """Returns what runs on each microbatch: the `encode` of a `whole_batch`, or else `loss_fn`."""
    return loss_fn.encode if isinstance(loss_fn, WholeBatch) else loss_fn


def _replace_microbatch_fn(loss_fn: LossFn, function: Callable[..., Tree]) -> LossFn:
    """Returns a loss of the same kind as `loss_fn`, which runs `function` on each microbatch."""
    if isinstance(loss_fn, WholeBatch):
        return dataclasses.replace(loss_fn, encode=function)
    return function
