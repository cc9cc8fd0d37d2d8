"""Checks of scalar arguments.

A traced value passes: it cannot be read, and `optax.inject_hyperparams` traces every number.
"""

import difflib
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from optax_accum._util import trees

INT32_MAX = 2**31 - 1

FLOATS = ("float16", "bfloat16", "float32", "float64")


def is_traced(value: object) -> bool:
    """Whether `value` is a JAX tracer, whose value is not known yet."""
    return isinstance(value, jax.core.Tracer)


def _is_scalar_of(value: Any, *kinds: type) -> bool:
    """Whether `value` has the shape `()` and a dtype of one of these abstract `kinds`."""
    dtype = getattr(value, "dtype", type(value))
    return np.shape(value) == () and any(jnp.issubdtype(dtype, kind) for kind in kinds)


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raises `ValueError` unless the argument `name` is an int from `minimum` to 2**31 - 1."""
    if is_traced(value):
        return
    if not (_is_scalar_of(value, jnp.integer) and minimum <= int(value) <= INT32_MAX):
        raise ValueError(
            f"{name}={value!r} is not a valid count. Pass an int from {minimum} to 2**31 - 1."
        )


def check_number(name: str, value: Any, above: float = 0.0, below: float = math.inf) -> None:
    """Raises `ValueError` unless the argument `name` is strictly between two bounds."""
    if is_traced(value):
        return
    if not (_is_scalar_of(value, jnp.integer, jnp.floating) and above < float(value) < below):
        limit = f" and below {below:g}" if below < math.inf else ""
        raise ValueError(
            f"{name}={value!r} is out of range. Pass a finite number above {above:g}{limit}."
        )


def check_scale(name: str, value: Any) -> None:
    """Raises `ValueError` unless the argument `name` is a loss scale that float32 can undo."""
    check_number(name, value)
    if not is_traced(value) and not 2.0**-126 <= float(value) <= 2.0**126:
        raise ValueError(
            f"{name}={value!r} would unscale every float32 gradient to zero or infinity. "
            "Pass a scale from 2**-126 to 2**126."
        )


def check_reduction(reduction: str) -> None:
    """Raises `ValueError` unless `reduction` is "mean" or "sum"."""
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction={reduction!r} is unknown. Pass 'mean' or 'sum'.")


def check_spelling(given: Collection[str], known: Collection[str]) -> None:
    """Raises `TypeError` if a `given` keyword looks like a misspelling of a `known` one.

    Optax ignores a keyword that nothing reads, so such a slip would go unnoticed.
    """
    for name in set(given) - set(known):
        for meant in difflib.get_close_matches(name, set(known) - set(given), 1, cutoff=0.8):
            raise TypeError(
                f"{name}= would be ignored. Pass {meant}=, if that is what you meant. If your "
                "optimizer takes it, give it a name that is less like that one."
            )


def as_dtype(name: str, value: Any, allowed: tuple[str, ...]) -> np.dtype:
    """Returns the argument `name` as a dtype, or raises unless its name is `allowed`."""
    # `optax.inject_hyperparams` calls `jnp.float16` as a schedule and passes on the result.
    value = value.dtype if isinstance(value, jax.Array) else value
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if value is None or dtype is None or dtype.name not in allowed:
        choices = " or ".join(f"jnp.{choice}" for choice in allowed)
        raise ValueError(
            f"{name}={getattr(value, '__name__', value)} is not supported. Pass {choices}."
        )
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{name}={dtype} needs 64-bit mode. Call jax.config.update('jax_enable_x64', True) "
            "at start-up, or pass jnp.float32."
        )
    return dtype


def as_scalar(name: str, value: Any, fix: str) -> jax.Array:
    """Returns the argument `name` as a real array of shape `()`, or raises.

    The error ends with the advice `fix`.
    """
    if not _is_scalar_of(value, jnp.integer, jnp.floating, jnp.bool_):
        problem = f"has shape {np.shape(value)}" if np.shape(value) else f"is {value!r}"
        raise ValueError(f"`{name}` must be a real scalar, but {problem}. {fix}")
    return jnp.asarray(value)


def as_flag(flush: ArrayLike) -> jax.Array:
    """Returns the keyword `flush` of `update` as a boolean scalar, or raises."""
    return as_scalar("flush", flush, "Pass one boolean.").astype(bool)


def as_loss(value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Returns the keyword `value` of `update` as a scalar of `dtype`, or raises."""
    return as_scalar("value", value, "Pass the unscaled loss.").astype(dtype)


def as_weight(weight: Any, name: str = "weight") -> jax.Array:
    """Returns a microbatch's weight as a scalar array, or raises if it is plainly invalid.

    Integers stay integers, and so stay exact. The value of a traced weight is not checked.
    """
    if isinstance(weight, int | np.integer) and abs(int(weight)) > INT32_MAX:
        weight = float(weight)
    array = as_scalar(name, weight, "Pass the microbatch's total, such as mask.sum().")
    if not is_traced(weight) and not 0 <= float(weight) < math.inf:
        raise ValueError(
            f"{name}={weight} is not a valid weight. Pass a finite count of tokens or samples, "
            "or 0 for a microbatch that is all padding."
        )
    if trees.is_half(array):
        raise TypeError(
            f"`{name}` is {array.dtype}, which rounds large counts (bfloat16 turns 4099 into "
            "4096). Sum the mask as integers or in float32, as in mask.sum(dtype=jnp.float32)."
        )
    return array


def is_valid_weight(weight: jax.Array) -> jax.Array:
    """Returns for each entry of `weight` whether it is finite and not negative."""
    return jnp.isfinite(weight) & (weight >= 0)
