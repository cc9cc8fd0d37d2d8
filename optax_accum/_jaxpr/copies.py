"""Which results of a function are mere copies of its arguments, or of each other.

`nnx.scan` and `nnx.remat` return every variable of a model, whether or not it has changed.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.control_flow import Scan
from optax_accum._jaxpr.traced import Traced
from optax_accum._jaxpr.walk import Function
from optax_accum._util import trees
from optax_accum._util.trees import Tree


class Origin:
    """A value is `source` with its axes in this `order`. Equal origins mean equal values."""

    def __init__(self, source: Hashable, order: Sequence[int]) -> None:
        """Takes the variable that a value is a copy of, and the permutation of its axes."""
        self.source, self.order = source, tuple(order)

    def __eq__(self, other: object) -> bool:
        """Whether `other` has the same source and order, and so the same value."""
        return isinstance(other, Origin) and vars(self) == vars(other)

    def transposed(self, order: Sequence[int]) -> "Origin":
        """Returns the origin of this value after a transpose by `order`."""
        return Origin(self.source, [self.order[axis] for axis in order])


def argument_origins(traced: Traced) -> tuple[Tree, ...]:
    """Returns the function's arguments with an `Origin` for each leaf: that leaf itself."""
    return trees.unflatten_like(
        traced.argument_types, map(_own_origin, traced.function.jaxpr.invars)
    )


def result_origins(traced: Traced) -> Tree:
    """Returns the function's result with an `Origin` for each leaf: the value that it is a copy of.

    A leaf that equals one from `argument_origins` is that argument, unchanged.
    """
    return trees.unflatten_like(traced.result_types, _origins(traced.function))


def _own_origin(atom: Any) -> Origin:
    """Returns the origin of a variable or a literal that is no copy of another.

    Two literals have different origins, even if their values are equal.
    """
    source = id(atom) if walk.is_literal(atom) else atom
    return Origin(source, range(getattr(atom.aval, "ndim", 0)))


def _origins(function: Function) -> list[Origin]:
    """Returns for each result of `function` the variable that it is a copy of, or else itself."""
    jaxpr = walk.jaxpr_of(function)
    arguments = [*map(_own_origin, jaxpr.invars)]
    constants = [*map(_own_origin, jaxpr.constvars)]
    return walk.interpret(jaxpr, arguments, _follow, literal=_own_origin, constants=constants)


def _follow(equation: JaxprEqn, operands: list[Origin]) -> list[Origin]:
    """Returns the origins of an equation's results, from those of its `operands`.

    It looks through copies, transposes, the stacked outputs of scans, and calls other than
    `shard_map`. Any other result is its own origin.
    """
    results = [*map(_own_origin, equation.outvars)]
    if primitives.COPIES.matches(equation):
        return operands[: len(results)]
    if primitives.TRANSPOSE.matches(equation):
        return [operands[0].transposed(equation.params["permutation"])]
    if primitives.SCAN.matches(equation):
        scan = Scan.from_equation(equation)
        _, _, slice_variables = scan.split_operands(walk.jaxpr_of(scan.body).invars)
        _, _, sliced_origins = scan.split_operands(operands)
        sliced = dict(zip(slice_variables, sliced_origins))
        _, stacked_outputs = scan.split_results(list(enumerate(_origins(scan.body))))
        for index, inner in stacked_outputs:
            if inner.source in sliced:
                # The stack has the axis of the iterations first, and then those of the slice.
                order = [0, *(axis + 1 for axis in inner.order)]
                results[index] = sliced[inner.source].transposed(order)
    elif walk.is_call(equation) and not primitives.SHARD_MAP.matches(equation):
        (body,) = walk.inner_functions(equation)
        origin_of_argument = dict(zip(walk.jaxpr_of(body).invars, operands))
        for index, inner in enumerate(_origins(body)):
            if inner.source in origin_of_argument:
                results[index] = origin_of_argument[inner.source].transposed(inner.order)
    return results
