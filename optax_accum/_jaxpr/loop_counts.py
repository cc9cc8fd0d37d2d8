"""The length of a loop that follows each device's own data, as the loop of `map_where` does.

Inside a map that leaves other axes to the compiler, the compiler may put a collective into the
loop. If the devices then make different numbers of iterations, they wait for each other forever.
So there a loop gets its length from `safe_count`, which is the same on all devices:

- By default it is the most iterations that any data could need. That takes no communication.
- `agree` turns it into the largest count of any device, wherever all devices are sure to arrive.
  Inside a conditional or a `while` loop they are not, and the all-reduce could itself hang.

**Preserved** by `agree`: every equation but our own, and every value, since the further iterations
have nothing to do.

**On an unknown JAX** it steps aside: in a call that it cannot enter, the default stays.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir

from optax_accum._devices import array_types
from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import primitives, rewrite, walk
from optax_accum._jaxpr.backward import map_functions
from optax_accum._jaxpr.traced import Traced
from optax_accum._jaxpr.walk import Function


def safe_count(count: jax.Array, max_count: int) -> jax.Array:
    """Returns a number of iterations with which no loop can hang, for a device that needs `count`.

    It is an integer scalar from `count` to `max_count`, which is the most that any data could need.
    """
    if array_types.is_local(count):
        return count
    # Which axes are mapped is decided when lowering, since `replica.py` traces on another mesh.
    return _SAFE_COUNT.bind(count, max_count=max_count, agreeing=())


def agree(traced: Traced, axes: Axes) -> Traced:
    """Returns `traced` with each `safe_count` that all devices reach made their largest count.

    All devices along `axes` must call the function alike. Any `Backward` among its results is
    rewritten too.
    """

    def change(equation: JaxprEqn, _: object) -> JaxprEqn:
        if equation.primitive is not _SAFE_COUNT:
            return equation
        return equation.replace(params=equation.params | {"agreeing": axes})

    def enters(equation: JaxprEqn) -> bool:
        is_certain = walk.is_call(equation) or primitives.SCAN.matches(equation)
        return is_certain and any(x.primitive is _SAFE_COUNT for x in walk.with_nested(equation))

    def rewritten(function: Function) -> Function:
        return rewrite.rewrite(function, change, enters)

    result_types = map_functions(rewritten, traced.result_types)
    return dataclasses.replace(
        traced, function=rewritten(traced.function), result_types=result_types
    )


def _lowered(count: jax.Array, *, max_count: int, agreeing: Axes) -> jax.Array:
    """Returns the number of iterations that a device runs, if its own rows need `count`.

    If the compiler may put collectives into the loop, all devices must agree. That is the largest
    count where they are known to reach this point together, along the `agreeing` axes, and else
    `max_count`.
    """
    mapped_axes = jax.sharding.get_abstract_mesh().manual_axes
    if not mapped_axes or array_types.is_local(count):
        return count
    if set(mapped_axes) <= set(agreeing):
        return lax.pmax(count, mapped_axes)
    return jnp.maximum(count, max_count)


def _batched(counts: Any, batch_axes: Any, **params: Any) -> tuple[jax.Array, int]:
    """The `vmap` rule of the primitive, which is elementwise. Returns the result and its axis."""
    return _SAFE_COUNT.bind(*counts, **params), batch_axes[0]


_SAFE_COUNT = Primitive("safe_count")
_SAFE_COUNT.def_impl(_lowered)
_SAFE_COUNT.def_abstract_eval(lambda count, **_: count)
mlir.register_lowering(_SAFE_COUNT, mlir.lower_fun(_lowered, multiple_results=False))
batching.primitive_batchers[_SAFE_COUNT] = _batched
