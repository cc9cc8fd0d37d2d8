"""Parameters that `shard_map` splits over the axis of `accumulate`, so that a device has a shard.

An optimizer then sees a shard and takes it for the whole array. That is right only for what we list
here: work on each entry by itself, and whatever the optimizer itself combines over the devices.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_accum._core import collectives, devices, jaxprs
from optax_accum._core.devices import Axes
from optax_accum._core.jaxprs import Labels
from optax_accum._core.trees import Tree

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    complex conj convert_element_type copy cos cosh device_put digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max mesh_cast
    min mul ne neg nextafter not optimization_barrier or pow pvary real reduce_precision rem reshard
    round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
_ENTRY_BY_ENTRY = frozenset(_ELEMENTWISE.split())
# They move entries, but neither drop nor repeat any, as `optax.flatten` does.
_REARRANGING = frozenset(["concatenate", "reshape", "split", "squeeze", "transpose"])

# A value without a label is the same at every position and on every device, or is right as it is.
_SHARD = "shard"  # This device's part of a right array.
_PARTIAL = "partial"  # Computed from one shard, and right only once the devices combine theirs.
_PATTERN = "pattern"  # Made here with a shard's shape, such as noise, so each shard gets the same.
_WRONG = "wrong"

_FIX = "Use an elementwise optimizer, or split them along an axis that shard_map leaves to jit."


def split_axes(params: Tree, state_scalar: jax.Array, axes: Axes) -> list[Axes]:
    """For each leaf, those of `axes` along which every device has only a shard of it.

    Along an axis where even the state's scalars differ, the devices hold copies, as under `pmap`.
    """
    copied = devices.varying_axes(state_scalar)
    return [
        tuple(axis for axis in axes if axis in devices.varying_axes(leaf) - copied)
        for leaf in jax.tree.leaves(params)
    ]


def check_optimizer(step: Callable[[], Tree], axes: Axes) -> None:
    """Refuses a `step` unless we know that it gives the same on shards as on whole arrays."""
    try:
        closed = jax.make_jaxpr(step)()
    except (TypeError, ValueError) as error:
        error.add_note(
            f"Some parameters are split over {axes}, so the optimizer gets a shard of each. One "
            f"whose state is shaped by the whole array, as Adafactor's is, cannot take that. {_FIX}"
        )
        raise
    given = [
        frozenset([_SHARD] if devices.varying_axes(x).intersection(axes) else [])
        for x in closed.consts
    ]
    results = jaxprs.propagate(closed, [], functools.partial(_follow, axes=axes), given)
    if not jaxprs.union(results).isdisjoint([_PARTIAL, _WRONG]):
        causes = sorted({str(x[1]) for x in jaxprs.union(results) if isinstance(x, tuple)})
        raise ValueError(
            f"Some parameters are split over {axes}, so the optimizer's {', '.join(causes)} would "
            "cover one shard only, as the norm of clip_by_global_norm, skip_spikes or track_norms "
            f"would. {_FIX}"
        )


def _follow(equation: Any, operands: list[Labels], axes: Axes) -> Labels:
    name, labels = equation.primitive.name, jaxprs.union(operands)
    cause = ("cause", name)
    sizes = [getattr(x.aval, "size", 0) for x in (*equation.invars[:1], *equation.outvars[:1])]
    if _WRONG in labels:
        return labels
    if collectives.communicates(equation, axes):
        if _SHARD in labels and not name.startswith("all_gather"):  # It would mix different shards.
            return labels | {_WRONG, cause}
        return frozenset() if collectives.covers(equation, axes) else labels
    if name == "axis_index":  # An optimizer that asks where it runs was written for shards.
        return frozenset([_SHARD])
    if name == "add" and _PARTIAL not in labels and any(map(_is_offset, equation.invars, operands)):
        return labels - {_PATTERN}  # Each device moves a row of indices to its own part.
    if name in _ENTRY_BY_ENTRY | _REARRANGING or (
        name == "broadcast_in_dim" and sizes[0] == sizes[1]
    ):
        mixes = _SHARD in labels and not labels.isdisjoint([_PARTIAL, _PATTERN])
        return labels | {_WRONG} if mixes else labels
    if name == "dynamic_slice" and _SHARD not in operands[0] and _SHARD in labels:
        return operands[0] - {_PATTERN} | {_SHARD}  # A device takes its own part of a whole array.
    if _SHARD in labels:
        return labels - {_SHARD} | {_PARTIAL, cause}
    if _PARTIAL in labels or name == "broadcast_in_dim":
        return labels
    return frozenset([_PATTERN, cause] if max(sizes[-1:], default=0) > 1 else [])


def _is_offset(x: Any, labels: Labels) -> bool:
    return _SHARD in labels and not x.aval.shape and jnp.issubdtype(x.aval.dtype, jnp.integer)
