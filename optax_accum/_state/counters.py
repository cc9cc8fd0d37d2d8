"""Counters that never wrap around, and an exact sum of weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from optax_accum._util.checks import INT32_MAX

_WORD = 2**32


def new_counter() -> jax.Array:
    """Returns an int32 zero. Each field needs an array of its own, or donation fails."""
    return jnp.zeros((), jnp.int32)


def increment(counter: jax.Array, amount: ArrayLike = 1) -> jax.Array:
    """Returns `counter` plus a boolean or a non-negative int. It stops at the largest int32."""
    return counter + jnp.minimum(jnp.asarray(amount).astype(jnp.int32), INT32_MAX - counter)


class Tally(NamedTuple):
    """A sum of weights whose whole part is exact to 2**64 without 64-bit mode.

    Read it on the host with `int()` or `float()`. Under jit, `Metrics.flat()` has it as a float.
    """

    high: jax.Array
    low: jax.Array
    fraction: jax.Array

    def __int__(self) -> int:
        """Returns the whole part, exactly."""
        return int(self.high) * _WORD + int(self.low)

    def __float__(self) -> float:
        """Returns the sum with its fraction, rounded to a Python float."""
        return int(self) + float(self.fraction)


def empty_tally(dtype: DTypeLike) -> Tally:
    """Returns a `Tally` of 0, whose fraction has this `dtype`."""
    return Tally(jnp.zeros((), jnp.uint32), jnp.zeros((), jnp.uint32), jnp.zeros((), dtype))


def add_to_tally(tally: Tally, weight: jax.Array) -> Tally:
    """Returns `tally` plus a scalar `weight`: a finite, non-negative int32 or float.

    The whole part stops at 2**64 - 1.
    """
    if weight.dtype == jnp.int32:
        high, low, fraction = jnp.uint32(0), weight.astype(jnp.uint32), tally.fraction
    else:
        high, low, fraction = _words(weight)
        high, fraction = high.astype(jnp.uint32), tally.fraction + fraction
    unit = fraction >= 1
    partial = tally.low + low
    low = partial + unit.astype(jnp.uint32)
    carry = ((partial < tally.low) | (low < partial)).astype(jnp.uint32)
    largest = jnp.uint32(_WORD - 1)
    full = (high > largest - tally.high) | (carry > largest - tally.high - high)
    return Tally(
        high=jnp.where(full, largest, tally.high + high + carry),
        low=jnp.where(full, largest, low),
        fraction=jnp.where(unit, fraction - 1, fraction),
    )


class Digits(NamedTuple):
    """A sum of weights in parts that are too small to round or wrap when more are added.

    The sum is `high * 2**32 + middle * 2**16 + low + fraction`.
    """

    high: jax.Array
    middle: jax.Array
    low: jax.Array
    fraction: jax.Array

    @classmethod
    def from_weights(cls, weights: jax.Array, dtype: DTypeLike) -> "Digits":
        """Returns the exact sum of an array of finite, non-negative `weights`.

        `dtype` is that of the two floating-point parts, `high` and `fraction`.
        """
        if weights.dtype == jnp.int32:
            high, low, fraction = jnp.zeros((), dtype), weights, jnp.zeros((), dtype)
        else:
            high, low, fraction = _words(weights.astype(dtype))
        middle, low = (x.sum(dtype=jnp.int32) for x in (low >> 16, low & 0xFFFF))
        return cls(high.sum(), middle, low, fraction.sum())


def add_digits(tally: Tally, digits: Digits) -> Tally:
    """Returns `tally` plus `high * 2**32 + middle * 2**16 + low + fraction` of `digits`."""
    high, middle, low, fraction = digits
    for part in (high * float(_WORD), middle.astype(high.dtype) * 2**16, low, fraction):
        tally = add_to_tally(tally, part)
    return tally


def _words(weight: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `(high, low, fraction)` such that `weight == high * 2**32 + low + fraction`."""
    whole = jnp.floor(weight)
    high = jnp.floor(whole / float(_WORD))
    return high, (whole - high * float(_WORD)).astype(jnp.uint32), weight - whole


def as_float(tally: Tally, dtype: DTypeLike) -> jax.Array:
    """Returns the value of `tally` as a scalar of `dtype`, rounded. It works under jit."""
    high, low, fraction = (jnp.asarray(x).astype(dtype) for x in tally)
    return high * float(_WORD) + low + fraction
