"""Counters that never wrap."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from optax_accum._core import devices
from optax_accum._core.checks import INT32_MAX

_WORD = 2**32


def zero() -> jax.Array:
    """A new counter. Each field needs an array of its own, or donation fails."""
    return jnp.zeros((), jnp.int32)


def count(counter: jax.Array, amount: ArrayLike = 1) -> jax.Array:
    """Adds a boolean or a non-negative int, and stops at the largest int32."""
    return counter + jnp.minimum(jnp.asarray(amount).astype(jnp.int32), INT32_MAX - counter)


class Tally(NamedTuple):
    """A sum of weights whose whole part is exact to 2**64 without 64-bit mode.

    Read it on the host with `int()` or `float()`. Under jit, `Metrics.flat()` has it as a float.
    """

    high: jax.Array
    low: jax.Array
    fraction: jax.Array

    def __int__(self) -> int:
        return int(self.high) * _WORD + int(self.low)

    def __float__(self) -> float:
        return int(self) + float(self.fraction)


def empty_tally(dtype: DTypeLike) -> Tally:
    return Tally(jnp.zeros((), jnp.uint32), jnp.zeros((), jnp.uint32), jnp.zeros((), dtype))


def add_to_tally(tally: Tally, weight: jax.Array) -> Tally:
    """Adds a finite, non-negative int32 or float."""
    if weight.dtype == jnp.int32:
        high, low, fraction = jnp.uint32(0), weight.astype(jnp.uint32), tally.fraction
    else:
        whole = jnp.floor(weight)
        words = jnp.floor(whole / float(_WORD))
        high, low = words.astype(jnp.uint32), (whole - words * float(_WORD)).astype(jnp.uint32)
        fraction = tally.fraction + (weight - whole)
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


def halves(weights: jax.Array) -> jax.Array:
    """The sums of the upper and of the lower 16 bits of some int32. Sums of these do not wrap."""
    return jnp.stack(
        [(weights >> 16).sum(dtype=jnp.int32), (weights & 0xFFFF).sum(dtype=jnp.int32)]
    )


def add_halves(tally: Tally, parts: jax.Array) -> Tally:
    upper = parts[0].astype(tally.fraction.dtype) * 2**16
    return add_to_tally(add_to_tally(tally, upper), parts[1])


def add_tallies(tally: Tally, own: Tally, axes: devices.Axes) -> Tally:
    """Adds every device's `own`."""
    high, low, fraction = devices.total((own.high, halves(own.low), own.fraction), axes)
    tally = add_to_tally(tally, high.astype(fraction.dtype) * float(_WORD))
    return add_to_tally(add_halves(tally, low), fraction)


def as_float(tally: Tally, dtype: DTypeLike) -> jax.Array:
    high, low, fraction = (jnp.asarray(x).astype(dtype) for x in tally)
    return high * float(_WORD) + low + fraction
