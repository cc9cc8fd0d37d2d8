"""Which named axes of devices an equation or a function uses."""

import numbers
from collections.abc import Hashable
from typing import Any

from jax.extend.core import JaxprEqn

from optax_accum._devices import array_types
from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.dataflow import Dataflow, Dependencies, union
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import checks
from optax_accum._util.trees import Tree

_ROWS, _DEVICE = "rows", "device"


def named_axes(equation: JaxprEqn) -> set[Hashable]:
    """Returns the device axes that `equation` itself names, whatever the functions inside it do.

    JAX records most of them twice, as a parameter and as an effect. Either is enough here.
    """
    params = equation.params
    in_params = array_types.as_axes(params.get("axis_name", params.get("axes", ())))
    # An integer in "axes" is an axis of an array, as in a plain sum.
    names = {name for name in in_params if not isinstance(name, numbers.Integral)}
    if equation.effects and not walk.inner_functions(equation):
        effects: Any = filter(primitives.is_axis_effect, equation.effects)
        names.update(effect.name for effect in effects)
    return names


def free_axes(equation: JaxprEqn, only_sending: bool = False) -> set[Hashable]:
    """Returns the axes of enclosing maps that `equation`, or any equation inside it, names.

    The axes of a `shard_map` inside the equation are left out. With `only_sending`, so is an axis
    along which no value is sent, as in `lax.axis_index`.
    """
    inner_axes = {
        axis
        for body in walk.inner_functions(equation)
        for inner in walk.jaxpr_of(body).eqns
        for axis in free_axes(inner, only_sending)
    }
    inner_axes -= set(equation.params.get("newly_manual_axes", ()))
    is_local = primitives.AXIS_INDEX.matches(equation) or primitives.MARK_VARYING.matches(equation)
    return inner_axes if only_sending and is_local else inner_axes | named_axes(equation)


def communicates(equation: JaxprEqn, axes: Axes) -> bool:
    """Whether the equation, or any inside it, sends values along one of `axes`."""
    return not free_axes(equation, only_sending=True).isdisjoint(axes)


def axes_used_by(traced: Traced, only_sending: bool = False) -> Axes:
    """Returns the sorted axes of enclosing maps that any equation of the function names.

    With `only_sending`, it returns only those along which values are sent.
    """
    equations = walk.jaxpr_of(traced.function).eqns
    return tuple(sorted({x for eqn in equations for x in free_axes(eqn, only_sending)}, key=str))


def depends_on_device(traced: Traced, axes: Axes, *is_row: Tree) -> bool:
    """Whether a row might give another result on another of the devices along `axes`.

    It might if the function asks where it runs, sends values of its rows to other devices, or
    closes over an array that is not known to be the same on all of them.

    Args:
        traced: The function.
        axes: The axes of the enclosing map.
        *is_row: For each argument, a prefix tree of booleans that says which leaves hold rows.
    """

    def rule(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        inherited = union(operands)
        sends_rows = _ROWS in inherited and communicates(equation, axes)
        reads_its_index = primitives.AXIS_INDEX.matches(equation)
        return inherited | {_DEVICE} if reads_its_index or sends_rows else inherited

    def may_differ(constant: object) -> bool:
        return checks.is_traced(constant) and array_types.may_differ(constant, axes)

    inputs = [frozenset([_ROWS] if True in x else []) for x in traced.named_inputs(*is_row)]
    constants = [frozenset([_DEVICE] if may_differ(x) else []) for x in traced.function.consts]
    analysis = Dataflow(rule).analyze(traced.function, inputs, constants)
    return _DEVICE in union(analysis.results)
