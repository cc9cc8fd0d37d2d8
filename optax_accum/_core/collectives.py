"""Models whose backward pass crosses the devices that share a window.

There one device's gradient holds parts of the other devices' losses, so it cannot be weighted
afterwards. Each weight has to enter at the start of the backward pass, as the loss's cotangent.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from optax_accum._core import checks, devices, jaxprs

# These name an axis, but send nothing along it.
_LOCAL = ("axis_index", "pvary", "pbroadcast_invariant")


def shares(factor: jax.Array, axes: devices.Axes) -> tuple[jax.Array, jax.Array]:
    """Splits each device's `factor` into a cotangent and a factor that all devices have in common.

    The largest cotangent is 1, as without collectives, so float16 keeps its headroom.
    """
    factor = lax.stop_gradient(jnp.where(checks.is_valid_weight(factor), factor, 0))
    largest = devices.largest(factor, axes)
    return factor / jnp.where(largest > 0, largest, 1), largest


def communicates(equation: JaxprEqn, axes: devices.Axes) -> bool:
    return equation.primitive.name not in _LOCAL and names(equation, axes)


def names(equation: JaxprEqn, axes: devices.Axes) -> bool:
    return not _named(equation).isdisjoint(axes)


def covers(equation: JaxprEqn, axes: devices.Axes) -> bool:
    return _named(equation).issuperset(axes)


def free_axes(jaxpr: Any, sending: bool = False) -> devices.Axes:
    """The axes of enclosing maps that a function names, or only those it is `sending` along."""
    found = set()
    for equation in jaxpr.eqns:
        inner = {axis for x in jaxprs.inner_functions(equation) for axis in free_axes(x, sending)}
        found |= inner - set(equation.params.get("newly_manual_axes", ()))
        if not (sending and equation.primitive.name in _LOCAL):
            found |= _named(equation)
    return tuple(sorted((x for x in found if not isinstance(x, numbers.Integral)), key=str))


def _named(equation: JaxprEqn) -> set[object]:
    return set(devices.as_axes(equation.params.get("axis_name", equation.params.get("axes", ()))))
