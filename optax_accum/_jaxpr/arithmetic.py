"""What a function's arithmetic is like: how precise, and whether its gradient can be scaled."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from optax_accum._jaxpr import communication, primitives, walk
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import trees

_FLOAT32_MANTISSA_BITS = 23
_WIDE_RANGE = jnp.bfloat16, jnp.float32, jnp.float64
# JAX derives their gradients by transposing, so those are linear in the cotangent.
_LINEAR_IN_COTANGENT = (
    primitives.JIT,
    primitives.SHARD_MAP,
    primitives.COND,
    primitives.SCAN,
    primitives.WHILE,
    primitives.SCATTER_ADD,
    primitives.PLAIN_CALLS,
    primitives.CUSTOM_JVP,
)


def fewest_mantissa_bits(traced: Traced) -> int:
    """Returns the fewest mantissa bits of any value in the function, but at most float32's 23."""
    bits = [_FLOAT32_MANTISSA_BITS]
    for equation in walk.equations(traced.function):
        bits.append(equation.params.get("mantissa_bits", _FLOAT32_MANTISSA_BITS))
        types: list[Any] = [x.aval for x in equation.outvars]
        bits += [jnp.finfo(x.dtype).nmant for x in types if trees.is_half(x)]
    return min(bits)


def computing_dtypes(traced: Traced) -> set[np.dtype]:
    """Returns the dtypes in which the function adds and multiplies."""
    equations = filter(primitives.ARITHMETIC.matches, walk.equations(traced.function))
    return {np.dtype(walk.result_type(equation).dtype) for equation in equations}


def has_scalable_gradient(traced: Traced) -> bool:
    """Whether the gradient for any cotangent is known to be a multiple of the gradient for 1.

    That is not known in three cases:

    - A custom gradient may not be linear, and any call that we do not know may hide one.
    - In float16 the cotangent holds the loss scale, without which a gradient underflows.
    - A collective mixes devices whose cotangents may differ. So does a copy to the devices, whose
      gradient is an all-reduce.
    """

    def is_scalable(equation: JaxprEqn) -> bool:
        dtypes = [getattr(x.aval, "dtype", bool) for x in (*equation.invars, *equation.outvars)]
        if any(jnp.issubdtype(x, jnp.inexact) and x not in _WIDE_RANGE for x in dtypes):
            return False
        is_plain = not (walk.inner_functions(equation) or walk.hides_its_body(equation))
        return is_plain or any(kind.matches(equation) for kind in _LINEAR_IN_COTANGENT)

    is_local = not communication.axes_used_by(traced)
    return is_local and all(map(is_scalable, walk.equations(traced.function)))
