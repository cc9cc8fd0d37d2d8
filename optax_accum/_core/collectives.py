"""Models whose backward pass crosses the devices that share a window.

There one device's gradient holds parts of the other devices' losses, so it cannot be weighted
afterwards. Each weight has to enter at the start of the backward pass, as the loss's cotangent.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from optax_accum._core import checks, devices, jaxprs
from optax_accum._core.trees import Tree

# These name an axis, but send nothing along it.
_LOCAL = ("axis_index", "pvary", "pbroadcast_invariant")
# The named scope of what the scaler does to find an overflow on any device.
FINITE_CHECK = "finite_check"


def crosses(backward: Callable[[Tree], Tree], loss: Tree, axes: devices.Axes) -> bool:
    """Whether the function from `jax.vjp` has a collective over any of `axes`."""
    return bool(axes) and any(
        _communicates(equation, axes)
        for equation in jaxprs.equations(jax.make_jaxpr(backward)(loss))
    )


def shares(factor: jax.Array, axes: devices.Axes) -> tuple[jax.Array, jax.Array]:
    """Splits each device's `factor` into a cotangent and a factor that all devices have in common.

    The largest cotangent is 1, as without collectives, so float16 keeps its headroom.
    """
    factor = lax.stop_gradient(jnp.where(checks.is_valid_weight(factor), factor, 0))
    largest = devices.largest(factor, axes)
    return factor / jnp.where(largest > 0, largest, 1), largest


def split_axes(params: Tree, state_scalar: jax.Array, axes: devices.Axes) -> list[devices.Axes]:
    """For each leaf, those of `axes` along which every device has only a shard of it.

    Along an axis where even the state's scalars differ, the devices hold copies, as under `pmap`.
    """
    copied = devices.varying_axes(state_scalar)
    return [
        tuple(axis for axis in axes if axis in devices.varying_axes(leaf) - copied)
        for leaf in jax.tree.leaves(params)
    ]


def check_elementwise(jaxpr: Any, axes: devices.Axes) -> None:
    """Refuses an optimizer that would take one shard of a gradient for the whole."""
    found = list(jaxprs.equations(jaxpr, outside=FINITE_CHECK))
    reduces = any(
        equation.primitive.name.startswith(("reduce_", "dot_general"))
        and any(x.aval.manual_axis_type.varying.intersection(axes) for x in equation.invars)
        for equation in found
    )
    if reduces and not any(_communicates(e, axes) and _carries_gradient(e) for e in found):
        raise ValueError(
            f"Some parameters are split over {axes}, so a norm in the optimizer, as in "
            "clip_by_global_norm, skip_spikes or track_norms, would cover one shard only. Use an "
            "elementwise optimizer, or split them along an axis that shard_map leaves to jit."
        )


def _carries_gradient(equation: JaxprEqn) -> bool:
    return "describe_call" not in str(equation.source_info.name_stack)


def _communicates(equation: JaxprEqn, axes: devices.Axes) -> bool:
    named = equation.params.get("axis_name", equation.params.get("axes", ()))
    return equation.primitive.name not in _LOCAL and not set(axes).isdisjoint(
        devices.as_axes(named)
    )
