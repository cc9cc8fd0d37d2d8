"""Comparing what the loss gives for a few rows when they are cut in two ways."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import devices, trees
from optax_accum._jaxpr import arithmetic
from optax_accum._jaxpr.traced import Traced

# How far a loss may move, as a share of its size, by the precision of the model's products.
_TOLERANCES = {"float32": 2.0**-15, "tensorfloat32": 2.0**-10, "bfloat16": 2.0**-8}
# A single value is not averaged over positions, and so rounds by this much more.
_SINGLE = 8
# A mean loss below this may be the difference of larger numbers, and have their rounding.
_SMALL_LOSS = 0.1
# Fractional counts are added up in other groups.
_COUNTS = 1e-4
# So many samples are tried to find one that has a loss.
CANDIDATES = 8


class Sample(NamedTuple):
    """Of one small microbatch. Those of rows that are apart add up to that of the rows together.

    Attributes:
        totals: Each term's loss times its count, and each feature that is summed.
        sizes: For each of those, the size that its rounding is in proportion to.
        counts: Each term's weight.
        values: The floats that have an entry for each row.
    """

    totals: list[jax.Array]
    sizes: list[jax.Array]
    counts: list[jax.Array]
    values: list[jax.Array]

    @classmethod
    def of(
        cls, terms: list[Any], counts: list[Any], sums: list[Any], values: list[Any]
    ) -> "Sample":
        """`terms` has a mean and its weight for each."""
        totals = [trees.keep_if(count > 0, mean * count) for mean, count in terms]
        sizes = [abs(x) + _SMALL_LOSS * count for x, (_, count) in zip(totals, terms)]
        sums, values = trees.widen((sums, values))
        return cls([*totals, *sums], [*sizes, *(_SINGLE * abs(x) for x in sums)], counts, values)


class Sampler(NamedTuple):
    """`run` gives a microbatch's `Sample`, and `weigh` its weights, unless those need the model.

    If it `has_features`, a loss is computed from the values later, and may read any of them.
    """

    run: Callable[[Any], Sample]
    weigh: Callable[[Any], jax.Array] | None
    tolerance: jax.Array
    has_features: bool

    def choose(self, candidate: Callable[[jax.Array], Any], axes: devices.Axes) -> jax.Array:
        """The number of the first microbatch with weight on some device. Others show no fault."""
        if not (weigh := self.weigh):
            return jnp.int32(0)
        numbers = jnp.arange(CANDIDATES, dtype=jnp.int32)
        counts = lax.map(lambda number: (weigh(candidate(number)) > 0).any(), numbers)
        return numbers[devices.anywhere(counts, axes).argmax()]

    def differ(self, a: Sample, b: Sample) -> jax.Array:
        """Whether they do by more than rounding. A NaN in both shows nothing."""

        def beyond(x: jax.Array, y: jax.Array, size: jax.Array) -> jax.Array:
            finite, other = jnp.isfinite(x), jnp.isfinite(y)
            gap, size = (
                trees.squared_norm(trees.keep_if(finite & other, z)) for z in (x - y, size)
            )
            return (finite != other).any() | (gap > self.tolerance**2 * size)

        found = [*map(beyond, a.totals, b.totals, b.sizes), *map(counts_differ, a.counts, b.counts)]
        found += [beyond(x, y, _SINGLE * y) for x, y in zip(a.values, b.values)]
        return jnp.array(found, bool).any()


def counts_differ(a: jax.Array, b: jax.Array) -> jax.Array:
    return (abs(a - b) > _COUNTS * b if trees.is_inexact(b) else a != b).any()


def tolerance(model: Traced) -> jax.Array:
    """For a traced model. A GPU rounds float32 products to TF32, and a TPU to bfloat16."""
    bits = arithmetic.fewest_mantissa_bits(model)
    own = _TOLERANCES["float32" if bits > 10 else "tensorfloat32" if bits > 7 else "bfloat16"]
    return lax.platform_dependent(
        cpu=lambda: jnp.float32(own),
        tpu=lambda: jnp.float32(_TOLERANCES["bfloat16"]),
        default=lambda: jnp.float32(max(own, _TOLERANCES["tensorfloat32"])),
    )
