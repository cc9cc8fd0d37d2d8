"""Giving every row the same random numbers, so that a loss with dropout can be compared at all.

A key draws other numbers for a row in each microbatch that it may land in. So in the traced step,
each draw is replaced by fixed bits. They may differ along an array's axes, but not along those
whose size depends on how the batch is cut.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_accum._core import hashing, jaxprs

# Pairs of the rank of a draw, and an axis along which all draws of that rank are constant.
Shared: TypeAlias = frozenset[tuple[int, int]]

# A draw of one number a row is 0.4 of the way up its range: no rare event, and not a noise of zero.
_FIRST = np.uint32(0.4 * 2**32)


def shapes(closed: Any) -> list[tuple[int, ...]]:
    equations: Any = jaxprs.equations(closed.jaxpr)
    return [x.outvars[0].aval.shape for x in equations if x.primitive.name in _REPLACEMENTS]


def shared_axes(traces: Sequence[Any]) -> Shared:
    """From traces of one loss on microbatches of several shapes."""
    drawn = [shapes(closed) for closed in traces]

    def differs(rank: int, axis: int) -> bool:
        return len({frozenset(x[axis] for x in own if len(x) == rank) for own in drawn}) > 1

    ranks = {len(shape) for own in drawn for shape in own}
    return frozenset((rank, axis) for rank in ranks for axis in range(rank) if differs(rank, axis))


def fixed(closed: Any, shared: Shared | None = None) -> Any:
    """The same function, which reads no key. By default each draw is constant along all axes."""

    def draw(equation: Any, *operands: jax.Array) -> list[jax.Array]:
        x = _REPLACEMENTS[equation.primitive.name](equation, shared, *operands)
        sharding = equation.outvars[0].aval.sharding
        return [jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x]

    def replace(equation: Any) -> Any:
        if equation.primitive.name in _REPLACEMENTS:
            return jaxprs.replaced(equation, functools.partial(draw, equation))
        return equation

    # A sampler that rejects its draws in a loop might never accept a fixed one.
    return jaxprs.map_equations(replace, closed, skips=_is_sampler)


def _is_sampler(equation: Any) -> bool:
    return equation.params.get("name") in ("_poisson", "_binomial")


def _bits(equation: Any, shared: Shared | None, _: jax.Array) -> jax.Array:
    kind = equation.outvars[0].aval
    words = jnp.full(kind.shape, _FIRST)
    for axis in (
        axis for axis in range(kind.ndim) if shared is not None and (kind.ndim, axis) not in shared
    ):
        # No stride comes from a size, so that trimming an axis changes no bit that is left.
        stride = np.uint32(pow(int(hashing.GOLDEN), kind.ndim - axis, 2**32))
        words += lax.broadcasted_iota(jnp.uint32, kind.shape, axis) * stride
    spare = 32 - 8 * kind.dtype.itemsize
    return (words >> spare).astype(kind.dtype) if spare >= 0 else words.astype(kind.dtype) << -spare


def _gamma(equation: Any, _: Shared | None, key: jax.Array, mean: jax.Array) -> jax.Array:
    """This sampler draws its bits out of sight, so it gives its mean."""
    value = lax.log(mean) if equation.params["log_space"] else mean
    return jnp.broadcast_to(value, equation.outvars[0].aval.shape)


_REPLACEMENTS: dict[str, Any] = {"random_bits": _bits, "random_gamma": _gamma}
