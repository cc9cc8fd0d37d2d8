"""Adding weighted gradients to a sum, and counting them. `accumulate` and the step share this.

    total += where(accepted and weight > 0, weight * grads, 0)

A `Weighting` gives the factor, and `Counts` has the scalars that add up beside the gradient. A sum
in bfloat16 is rounded stochastically after each addition.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import Axes, match_type
from optax_accum._jaxpr import in_place
from optax_accum._jaxpr.backward import Backward
from optax_accum._state.counters import Digits, new_counter
from optax_accum._state.sums import cast_to_sum_dtype
from optax_accum._util import arithmetic, bfloat16, checks, trees
from optax_accum._util.checks import is_traced
from optax_accum._util.randomness import Block, Stream
from optax_accum._util.trees import Tree


class Weighting(NamedTuple):
    """How one device's microbatch enters the sum.

    Attributes:
        weight: Its weight, in the caller's dtype.
        factor: What its gradient is multiplied by. With 0, the gradient is left out.
        loss_sum: Its loss times its weight, if a loss was given.
        parts: If the weight is a sum of several counts, those. Their sum may not fit an int32.
        is_empty: Whether the gradient is left out, whatever the factor.
        drops_nans: Whether NaNs in the gradient count as zeros, or `None` if they never do.
    """

    weight: jax.Array
    factor: jax.Array
    loss_sum: jax.Array | None
    parts: jax.Array | None = None
    is_empty: jax.Array | bool = False
    drops_nans: jax.Array | None = None

    @property
    def is_needed(self) -> jax.Array:
        """Whether the gradient enters the sum at all, as a boolean scalar."""
        return (self.factor > 0) & jnp.logical_not(self.is_empty)

    def applied_to(self, grads: Tree) -> Tree:
        """Returns the gradient times the factor, and without NaNs if those are to be dropped.

        It leaves no gradient out, and 0 times NaN is NaN. So the caller masks it by `is_needed`.
        """
        if (drops := self.drops_nans) is not None:
            grads = jax.tree.map(lambda x: _only_if(~(drops & jnp.isnan(x)), x), grads)
        return arithmetic.multiply(grads, self.factor)


class Sums(NamedTuple):
    """The scalars that add up over microbatches and devices.

    Attributes:
        weight: The weight.
        exact_weight: The same, without rounding.
        loss_sum: Each loss times its weight.
        loss_weight: The weight that came with a loss.
        squares: For the noise scale: each gradient's squared norm times its weight.
        samples: How many gradients that were.
    """

    weight: jax.Array
    exact_weight: Digits
    loss_sum: jax.Array
    loss_weight: jax.Array
    squares: jax.Array
    samples: jax.Array


class Counts(NamedTuple):
    """The scalars that describe some microbatches.

    Attributes:
        sums: What adds up over the microbatches and also over the devices.
        microbatches: How many were accepted. A microbatch spans all devices, so each has this
            number.
        dropped: How many of those `drop_nonfinite` left out.
    """

    sums: Sums
    microbatches: jax.Array
    dropped: jax.Array

    @classmethod
    def none(cls, dtype: DTypeLike) -> "Counts":
        """Returns the counts of no microbatch: zeros, with `dtype` for the floats."""
        number = jnp.zeros((), dtype)
        sums = Sums(
            number, Digits.from_weights(new_counter(), dtype), number, number, number, new_counter()
        )
        return cls(sums, new_counter(), new_counter())


class _Occasion(enum.IntEnum):
    """On each of these, a bfloat16 sum is rounded with random bits of its own."""

    MICROBATCH = 0
    OTHER = 1
    ALL_REDUCE = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Summing:
    """How gradients are added to a sum. A sum of `None` stands for zeros.

    `frozen` has the paths of the leaves that the optimizer ignores, for which no microbatch is
    dropped. The other fields are arguments of `accumulate`.

    Each method's `number` counts the run's microbatches, and seeds the rounding of a bfloat16 sum.
    """

    sum_dtype: np.dtype
    reduction: str = "mean"
    weighted: bool = True
    drop_nonfinite: bool = False
    track_noise: bool = False
    frozen: frozenset[jax.tree_util.KeyPath] = frozenset()

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the arithmetic: that of the sum, but at least float32."""
        return trees.at_least_float32(self.sum_dtype)

    @property
    def rounds(self) -> bool:
        """Whether the sum is stored in bfloat16, and so rounded stochastically."""
        return self.sum_dtype != self.dtype

    def weighting(self, weight: ArrayLike | None, loss: ArrayLike | None) -> Weighting:
        """Returns how a microbatch with this `weight` and `loss` enters the sum.

        The loss is one mean or one sum, as `reduction` says. It may be `None`.
        """
        weight = checks.as_weight(weight if self.weighted else 1)
        factor = self.factor(weight)
        loss_sum = None if loss is None else checks.as_loss(loss, self.dtype) * factor
        return Weighting(weight, factor, loss_sum, is_empty=~(weight > 0))

    def factor(self, weight: jax.Array) -> jax.Array:
        """Returns what turns the user's loss into a sum: `weight` for a mean, and 1 for a sum."""
        # With any arithmetic here, a GPU's compiler leaves the all-reduce inside the loop.
        return jnp.asarray(weight if self.reduction == "mean" else 1).astype(self.dtype)

    def zeros(self, like: Tree) -> Tree:
        """Returns an empty sum for gradients shaped `like` this tree."""
        return cast_to_sum_dtype(optax.tree.zeros_like(like), self.sum_dtype)

    def widened(self, grads: Tree) -> Tree:
        """Returns `grads` cast to the dtype of the arithmetic."""
        return trees.cast(grads, self.dtype)

    @jax.named_scope("accumulate")
    def add(
        self,
        total: Tree,
        grads: Tree,
        weighting: Weighting,
        *,
        accepted: jax.Array,
        loss_scale: jax.Array,
        number: ArrayLike,
        axes: Axes,
        drop_together: bool = True,
    ) -> tuple[Tree, Counts]:
        """Adds one microbatch's weighted gradient to this device's sum.

        Args:
            total: The sum so far.
            grads: The scaled gradient.
            weighting: Its weight and factor.
            accepted: If false, nothing is added or counted.
            loss_scale: The scale of `grads`, which `track_noise` has to remove.
            number: The microbatch's number in the run.
            axes: The axes of the devices that share the window.
            drop_together: Whether `drop_nonfinite` drops it on all devices if it overflows on one.

        Returns:
            The new sum, and this device's counts of that one microbatch.
        """
        weight, needed = weighting.weight.astype(self.dtype), weighting.is_needed
        grads = weighting.applied_to(self.widened(grads))
        dropped = jnp.array(False)
        if self.drop_nonfinite:
            is_finite = trees.all_finite(trees.leaves_outside(self.frozen, grads))
            overflowed = needed & ~_computed_once(is_finite)
            dropped = accepted & collectives.any_device(overflowed, axes if drop_together else ())
        square = jnp.zeros((), self.dtype)
        if self.track_noise:
            mean = arithmetic.divide(grads, jnp.where(weight > 0, weight, 1), loss_scale)
            square = weight * trees.squared_norm(arithmetic.without_fp8(mean), self.dtype)
        grads = jax.tree.map(functools.partial(_only_if, accepted & needed & ~dropped), grads)
        total = self._plus(total, grads, _Occasion.MICROBATCH, number, axes)
        return total, self._counts(weighting, accepted, dropped, square)

    @property
    def adds_in_place(self) -> bool:
        """Whether `add_in_place` may be used. Two options need the whole gradient."""
        return not (self.drop_nonfinite or self.track_noise)

    def add_in_place(
        self,
        total: Tree,
        backward: Backward,
        cotangents: Tree,
        weighting: Weighting,
        *,
        accepted: jax.Array,
        number: ArrayLike,
        axes: Axes,
    ) -> tuple[Tree, Counts]:
        """Like `add` for the gradient `backward(cotangents)`, but with less memory.

        The gradient of each scanned layer and of each lookup goes straight into its part of the
        sum.
        """
        adds = accepted & weighting.is_needed
        is_local = array_types.is_local(total)

        @jax.named_scope("accumulate")
        def weighted(x: jax.Array) -> jax.Array:
            return _only_if(adds, weighting.applied_to(self.widened(x)))

        def largest(old: jax.Array, x: jax.Array, _: Block | None) -> jax.Array:
            return jnp.maximum(old, _only_if(adds, self.widened(x)))

        @jax.named_scope("accumulate")
        def plus(bits: Stream | None, old: jax.Array, x: jax.Array, at: Block | None) -> jax.Array:
            new = bfloat16.widened(old) + weighted(x)
            return bfloat16.rounded(new, old, [bits._replace(block=at)]) if bits else new

        def sink(path: jax.tree_util.KeyPath, bits: Stream | None) -> in_place.Sink:
            if arithmetic.is_overwritten(path):
                return in_place.Sink(largest, None, False)
            # If the compiler splits anything, it would all-reduce a table for each lookup into it.
            add = functools.partial(plus, bits)
            return in_place.Sink(add, None if bits else weighted, is_local and not bits)

        paths = [path for path, _ in jax.tree.leaves_with_path(total)]
        leaves = jax.tree.leaves(total)
        streams: list[Any] = [None] * len(paths)
        if self.rounds:
            seed = _seed(_Occasion.MICROBATCH, number, axes)
            streams = bfloat16.random_streams(bfloat16.leaf_names(total), seed)
        leaves = in_place.add(leaves, [*map(sink, paths, streams)], backward, cotangents)
        counts = self._counts(weighting, accepted, jnp.array(False), jnp.zeros((), self.dtype))
        return trees.unflatten_like(total, leaves), counts

    def add_weighted(self, total: Tree, grads: Tree, number: ArrayLike, axes: Axes = ()) -> Tree:
        """Returns `total + grads`, for a gradient that is weighted and counted already."""
        return self._plus(total, self.widened(grads), _Occasion.OTHER, number, axes)

    def reduce_over_devices(
        self, total: Tree, combine: Callable[[Tree, list[int]], Tree], number: ArrayLike
    ) -> Tree:
        """Returns the all-reduced `total`, in the dtype of the sum.

        `combine(part, indices)` does the all-reduce, in float32, for a tree with only the leaves at
        these indices. A bfloat16 sum goes a part at a time, so that it is never whole in float32.
        """
        if not self.rounds:
            return combine(total, list(range(len(jax.tree.leaves(total)))))
        names, seed = bfloat16.leaf_names(total), _seed(_Occasion.ALL_REDUCE, number, ())

        def all_reduce(part: Tree, indices: list[int]) -> Tree:
            return self._rounded(combine(part, indices), [names[i] for i in indices], seed)

        return _part_by_part(all_reduce, total)

    def _counts(
        self, weighting: Weighting, accepted: jax.Array, dropped: jax.Array, square: jax.Array
    ) -> Counts:
        """Returns the counts of one microbatch, whose sums are 0 unless it enters the total.

        `square` is its gradient's squared norm times its weight, for the noise scale.
        """
        weight = weighting.weight.astype(self.dtype)
        parts = weighting.weight if weighting.parts is None else weighting.parts
        exact_weight = Digits.from_weights(parts, self.dtype)
        if weighting.loss_sum is None:
            loss_sum = loss_weight = jnp.zeros((), self.dtype)
        else:
            loss_sum, loss_weight = weighting.loss_sum, weight
        sums = Sums(weight, exact_weight, loss_sum, loss_weight, square, jnp.int32(1))
        sums = trees.zeros_unless(accepted & (weight > 0) & ~dropped, sums)
        return Counts(sums, accepted.astype(jnp.int32), dropped.astype(jnp.int32))

    def _plus(
        self, total: Tree, grads: Tree, occasion: _Occasion, number: ArrayLike, axes: Axes
    ) -> Tree:
        """Returns `total + grads` in the dtype of the sum, or `grads` alone if `total` is `None`.

        The other arguments seed its rounding.
        """
        total = grads if total is None else arithmetic.add(bfloat16.widened(total), grads)
        if not self.rounds:
            return total
        return self._rounded(total, bfloat16.leaf_names(total), _seed(occasion, number, axes))

    def _rounded(self, total: Tree, names: list[str], seed: jax.Array) -> Tree:
        """Rounds a float32 `total`, whose leaves have these `names`, to a bfloat16 sum."""
        like = jax.eval_shape(lambda: cast_to_sum_dtype(total, self.sum_dtype))
        return bfloat16.rounded(total, like, bfloat16.random_streams(names, seed))


def split_factor(factor: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """Splits each device's `factor` into a cotangent and a factor that all devices have in common.

    If a backward pass crosses the devices, one device's gradient holds parts of the others' losses,
    and cannot be weighted afterwards. So each weight enters at the start, as the loss's cotangent.
    The largest cotangent is 1, as without collectives, so float16 keeps its headroom.
    """
    factor = jax.lax.stop_gradient(jnp.where(checks.is_valid_weight(factor), factor, 0))
    largest = collectives.pmax(factor, axes)
    return factor / jnp.where(largest > 0, largest, 1), largest


def _only_if(condition: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `x` if `condition` holds and else zeros, in a form that keeps all-reduces movable."""
    # Not `zeros_unless`: an all-reduce is lifted out of a loop only past a constant zero. This one
    # is negative so that it is not shared with the model's.
    return jnp.where(condition, x, jnp.full_like(x, -0.0))


def _seed(occasion: _Occasion, number: ArrayLike, axes: Axes) -> jax.Array:
    """Returns the seed for rounding the sum on this `occasion`, microbatch `number` and device."""
    return bfloat16.combine_seeds(
        occasion, number, collectives.index_and_count(axes)[0] if axes else 0
    )


def _computed_once(flag: jax.Array) -> jax.Array:
    """Returns a boolean `flag` that comes from all leaves and goes to all, computed once.

    XLA's CPU compiler would repeat its computation in the kernel of each leaf, and so make the
    program quadratic. It keeps this conditional, which a GPU's compiler removes at no cost.
    """
    if not is_traced(flag):
        return flag
    return match_type(lax.cond(flag, lambda: True, lambda: False), flag)


def _part_by_part(function: Callable[[Tree, list[int]], Tree], tree: Tree, parts: int = 4) -> Tree:
    """Maps `function(part, indices)` over parts of `tree`, each after the last has finished.

    So their temporaries never exist together. The parts have about equal sizes. Each is `tree` with
    `None` for all leaves but those at its `indices`.
    """
    leaves = jax.tree.leaves(tree)
    starts = np.cumsum([0, *(x.size for x in leaves)])

    def part_of(index: int) -> int:
        return starts[index] * parts // (starts[-1] + 1)

    # This flag is always false. But it leaves a barrier with each part's results, and the next
    # part's inputs depend on it.
    never: Any = False
    for _, indices in itertools.groupby(range(len(leaves)), part_of):
        inputs = {i: trees.zeros_unless(jnp.logical_not(never), leaves[i]) for i in indices}
        part = trees.unflatten_like(tree, map(inputs.get, range(len(leaves))))
        results = dict(zip(inputs, jax.tree.leaves(function(part, list(inputs)))))
        # A barrier would make all its operands differ by device, if one of them does.
        replicated = {i: x for i, x in results.items() if not array_types.varying_axes(x)}
        replicated, never = lax.optimization_barrier((replicated, never))
        for index, result in (results | replicated).items():
            leaves[index] = result
    return trees.unflatten_like(tree, leaves)
