"""Whether two runs of a model on the same rows differ by more than rounding.

A loss is too blunt for that. In a new model, attention that leaks between rows moves the loss by
0.1%, which is less than bfloat16 rounds. It moves each position's log-probability by a fifth of
their spread, and a gradient by about as much. So those are compared.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._jaxpr import arithmetic
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import trees

# The relative difference of values that rounding may cause, by the precision of the model's matrix
# multiplications. In bfloat16, two runs of SmolLM2 that round differently all the way differ by up
# to 3% in their values, 10% in their gradients, and 0.6% in their losses.
TOLERANCES = {"float32": 2.0**-10, "tensorfloat32": 2.0**-6, "bfloat16": 2.0**-4}
# A gradient may differ by this many times as much, also in `check_loss`.
FOR_GRADIENTS = 2
# Rounding averages out in a total over positions, so its tolerance is this share of that.
FOR_TOTALS = 0.25
# Rows that lie at the same columns in both runs round nearly alike, and get this share of it.
_FOR_OTHER_ROWS = 0.25
# Values that are nearly all equal still round in proportion to their size, times this.
_LEAST_SPREAD = 2.0**-6
# Fractional weights are added up in other groups.
_FOR_WEIGHTS = 1e-4


class Sample(NamedTuple):
    """What a model gives on one small microbatch, with its random numbers held constant.

    Attributes:
        values: What it returns for each row, as floats.
        totals: Sums over the rows, such as the loss times its weight.
        sizes: For each total, the size that its rounding is in proportion to.
        gradient: A vector that is linear in the gradient of the totals, and may be empty.
    """

    values: list[jax.Array]
    totals: list[jax.Array]
    sizes: list[jax.Array]
    gradient: jax.Array

    @property
    def is_informative(self) -> jax.Array:
        """Whether a fault could show on this sample, as a boolean scalar.

        It could if the gradient is not all zeros. A sample without a gradient needs a value or a
        total that is not 0. So this is false for rows without labels or without an advantage.
        """
        compared = [self.gradient] if self.gradient.size else [*self.values, *self.totals]
        return jnp.array([(abs(x) > 0).any() for x in compared], bool).any()


def differ(
    trial: Sample, reference: Sample, tolerance: jax.Array, others: Sample | None = None
) -> jax.Array:
    """Returns a boolean scalar: whether two samples differ by more than rounding.

    Values are measured against their spread, totals against their `sizes`, and the gradient against
    its norm. A NaN in both shows nothing.

    Args:
        trial: Some rows, as they are trimmed or packed.
        reference: The same rows by themselves.
        tolerance: The relative difference that rounding may cause.
        others: Further rows that the trial holds. Their totals and gradient are added to the
            reference's first.
    """
    squared_size = trees.squared_norm(reference.gradient)
    if others:
        squared_size += _FOR_OTHER_ROWS**2 * trees.squared_norm(others.gradient)
        reference = Sample(reference.values, *jax.tree.map(jnp.add, reference[1:], others[1:]))

    def exceeds(x: jax.Array, y: jax.Array, squared_size: jax.Array) -> jax.Array:
        is_finite, is_other_finite = jnp.isfinite(x), jnp.isfinite(y)
        gap = trees.squared_norm(trees.zeros_unless(is_finite & is_other_finite, x - y))
        return (is_finite != is_other_finite).any() | (gap > tolerance**2 * squared_size)

    flags = [exceeds(x, y, _squared_spread(y)) for x, y in zip(trial.values, reference.values)]
    for x, y, size in zip(trial.totals, reference.totals, reference.sizes):
        flags.append(exceeds(x, y, FOR_TOTALS**2 * trees.squared_norm(_finite_part(size))))
    # A gradient that has overflowed, or is that of an empty term, says nothing about the split.
    gap = trees.squared_norm(trial.gradient - reference.gradient)
    flags.append(jnp.isfinite(gap) & (gap > (FOR_GRADIENTS * tolerance) ** 2 * squared_size))
    return jnp.array(flags, bool).any()


def weights_differ(weights: jax.Array, reference: jax.Array) -> jax.Array:
    """Whether any entry of `weights` differs from that of `reference`, as a boolean scalar.

    An integer reference must be met exactly, and a float to within 0.01% of itself. A NaN never
    differs.
    """
    if not trees.is_inexact(reference):
        return (weights != reference).any()
    return (abs(weights - reference) > _FOR_WEIGHTS * reference).any()


def tolerance_for(model: Traced) -> jax.Array:
    """Returns the relative difference that rounding may cause in the results of `model`.

    It is a float32 scalar, and follows the model's coarsest dtype and the platform. A GPU rounds
    the operands of a float32 multiplication to TF32, and a TPU to bfloat16.
    """
    bits = arithmetic.fewest_mantissa_bits(model)
    if bits > 10:
        on_a_cpu = TOLERANCES["float32"]
    elif bits > 7:  # Float16 has as many bits as TF32.
        on_a_cpu = TOLERANCES["tensorfloat32"]
    else:
        on_a_cpu = TOLERANCES["bfloat16"]
    return lax.platform_dependent(
        cpu=lambda: jnp.float32(on_a_cpu),
        tpu=lambda: jnp.float32(TOLERANCES["bfloat16"]),
        default=lambda: jnp.float32(max(on_a_cpu, TOLERANCES["tensorfloat32"])),
    )


def _squared_spread(values: jax.Array) -> jax.Array:
    """Returns the squared norm of the values around their mean. Zeros are masked, and left out."""
    values = _finite_part(values).astype(jnp.complex64 if jnp.iscomplexobj(values) else jnp.float32)
    count = jnp.maximum((values != 0).sum(dtype=jnp.float32), 1)
    mean = values.sum() / count.astype(values.dtype)
    spread = trees.squared_norm(trees.zeros_unless(values != 0, values - mean))
    # The spread of a few values may be small by chance.
    return spread + trees.squared_norm(values) * (_LEAST_SPREAD**2 + (2 / count) ** 2)


def _finite_part(x: jax.Array) -> jax.Array:
    """Returns `x` with zeros in place of NaNs and infinities."""
    return trees.zeros_unless(jnp.isfinite(x), x)
