"""Parameters that `shard_map` splits over the axis of `accumulate`, so that a device has a shard.

An optimizer then sees a shard and takes it for the whole array. That is right only for what we list
here: work on each entry by itself, and whatever the optimizer itself combines over the devices.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from optax_accum._devices import array_types
from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import communication, primitives
from optax_accum._jaxpr.dataflow import NOTHING, Dataflow, Dependencies, union
from optax_accum._jaxpr.traced import Traced
from optax_accum._util.trees import Tree

# A value without a dependency is the same everywhere, or is right as it is.
_SHARD = "shard"  # This device's part of a right array.

_PARTIAL = "partial"  # Computed from one shard, and right only once the devices combine theirs.

_PATTERN = "pattern"  # Made here with a shard's shape, such as noise, so each shard gets the same.

_WRONG = "wrong"


_FIX = "Use an elementwise optimizer, or split them along an axis that shard_map leaves to jit."


def check_optimizer(step: Callable[[], Tree], axes: Axes) -> None:
    """Raises `ValueError` unless `step` is known to give the same on shards as on whole arrays.

    `step()` runs the optimizer once, on arrays that it closes over. Those that vary along `axes`
    are shards.
    """
    try:
        function = Traced.from_function(step).function
    except (TypeError, ValueError) as error:
        error.add_note(
            f"Some parameters are split over {axes}, so the optimizer gets a shard of each. One "
            f"whose state is shaped by the whole array, as Adafactor's is, cannot take that. {_FIX}"
        )
        raise
    constants = [
        frozenset([_SHARD] if array_types.varying_axes(x).intersection(axes) else [])
        for x in function.consts
    ]
    dataflow = Dataflow(functools.partial(_rule, axes=axes))
    kinds = union(dataflow.analyze(function, [], constants).results)
    if not kinds.isdisjoint([_PARTIAL, _WRONG]):
        causes = sorted({str(x[1]) for x in kinds if isinstance(x, tuple)})
        raise ValueError(
            f"Some parameters are split over {axes}, so the optimizer's {', '.join(causes)} would "
            "cover one shard only, as the norm of clip_by_global_norm, skip_spikes or track_norms "
            f"would. {_FIX}"
        )


def _rule(equation: JaxprEqn, operands: list[Dependencies], axes: Axes) -> Dependencies:
    """The dataflow rule: what an equation's results are, if parameters are split over `axes`.

    They may be a shard of the whole result, a partial result, a fixed pattern, or plainly wrong.
    """
    kinds = union(operands)
    cause = "cause", primitives.name_of(equation)  # The error names the operation.
    has_shard = _SHARD in kinds
    if _WRONG in kinds:
        return kinds

    if communication.communicates(equation, axes):
        if has_shard and not primitives.ALL_GATHER.matches(equation):
            return kinds | {_WRONG, cause}  # It would mix different shards.
        return NOTHING if communication.named_axes(equation).issuperset(axes) else kinds
    if primitives.AXIS_INDEX.matches(equation):
        return frozenset([_SHARD])  # An optimizer that asks where it runs was written for shards.
    has_offset = any(map(_is_offset, equation.invars, operands))
    if primitives.ADD.matches(equation) and has_offset and _PARTIAL not in kinds:
        return kinds - {_PATTERN}  # Each device moves a row of indices to its own part.

    if _keeps_entries(equation):
        mixes = has_shard and not kinds.isdisjoint([_PARTIAL, _PATTERN])
        return kinds | {_WRONG} if mixes else kinds
    if primitives.DYNAMIC_SLICE.matches(equation) and has_shard and _SHARD not in operands[0]:
        return operands[0] - {_PATTERN} | {_SHARD}  # A device takes its own part of a whole array.
    if has_shard:
        return kinds - {_SHARD} | {_PARTIAL, cause}
    if _PARTIAL in kinds or primitives.BROADCAST.matches(equation):
        return kinds
    atoms = [*equation.invars[:1], *equation.outvars[:1]]
    makes_an_array = bool(atoms) and _size(atoms[-1]) > 1
    return frozenset([_PATTERN, cause] if makes_an_array else [])


def _keeps_entries(equation: JaxprEqn) -> bool:
    """Whether `equation` works on each entry by itself, or only moves the entries."""
    if primitives.BROADCAST.matches(equation):
        return _size(equation.invars[0]) == _size(equation.outvars[0])
    return primitives.ELEMENTWISE.matches(equation) or primitives.REARRANGING.matches(equation)


def _size(atom: Any) -> int:
    """Returns the number of entries in a variable or a literal, or 0 if it is no array."""
    return getattr(atom.aval, "size", 0)


def _is_offset(atom: Any, kinds: Dependencies) -> bool:
    """Whether `atom` is an integer scalar that differs by shard, such as where a shard starts."""
    is_scalar = _SHARD in kinds and not atom.aval.shape
    return is_scalar and jnp.issubdtype(atom.aval.dtype, jnp.integer)
