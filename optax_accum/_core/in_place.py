"""Running a backward pass so that it adds its gradients straight into their sums.

JAX stacks the gradients of scanned layers, and builds a table's by adding rows to zeros. Either is
a whole copy. Here each gradient is read backwards, as a sum of parts, and each part is added as it
is computed: a layer at a time, a row at a time, or whole. Every equation still gives all its
results, so no other use of one can be lost. The compiler drops those that are no longer needed.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_accum._core import jaxprs
from optax_accum._core.backward import Backward
from optax_accum._core.hashing import Block


class Sink(NamedTuple):
    """How one gradient enters its sum.

    Attributes:
        add: From a block of the sum, the same block of the gradient, and its place: the new block.
        weighted: What `add` adds for a gradient. With `None`, each element can be added only once.
        takes_rows: Whether a lookup's rows may be scattered into the sum.
    """

    add: Callable[[jax.Array, jax.Array, Block | None], jax.Array]
    weighted: Callable[[jax.Array], jax.Array] | None
    takes_rows: bool


class _Place(NamedTuple):
    """Where a value goes: to which sum, along which of its axes, and where on the other axes."""

    leaf: int
    sink: Sink
    axes: tuple[int, ...]
    start: dict[int, jax.Array]

    @property
    def is_whole(self) -> bool:
        return not self.start and self.axes == tuple(sorted(self.axes))

    def add(self, total: jax.Array, x: jax.Array) -> jax.Array:
        if self.is_whole:
            return self.sink.add(total, x, None)
        x = jnp.expand_dims(jnp.transpose(x, np.argsort(self.axes).tolist()), tuple(self.start))
        start = tuple(self.start.get(axis, np.int32(0)) for axis in range(total.ndim))
        old = lax.dynamic_slice(total, start, x.shape, allow_negative_indices=False)
        new = self.sink.add(old, x, Block(total.shape, start))
        return lax.dynamic_update_slice(total, new, start, allow_negative_indices=False)


_Places: TypeAlias = dict[Any, list[_Place]]


def may_help(backward: Backward) -> bool:
    return any(map(_builds_a_copy, backward.jaxpr.eqns))


def add(
    totals: Sequence[jax.Array], sinks: Sequence[Sink], backward: Backward, cotangents: Any
) -> list[jax.Array]:
    """The flat sums, each with its leaf of `backward(cotangents)` added."""
    places = [[_Place(i, sinks[i], tuple(range(x.ndim)), {})] for i, x in enumerate(totals)]
    arguments = jax.tree.leaves((backward.residuals, cotangents))
    return [*_run(backward.jaxpr, arguments, places, dict(enumerate(totals)))[1].values()]


def _run(
    function: Any, arguments: list[Any], places: list[list[_Place]], totals: dict[int, jax.Array]
) -> tuple[list[Any], dict[int, jax.Array]]:
    """A function's results, and the sums with each result added at its `places`."""
    function, totals = _without_calls(function, arguments), dict(totals)
    jaxpr = getattr(function, "jaxpr", function)
    whole, in_pieces, literals = _parts(jaxpr, places)

    def add_whole(value: Any, places: Sequence[_Place]) -> None:
        for place in places:
            totals[place.leaf] = place.add(totals[place.leaf], value)

    def step(equation: Any, operands: list[Any]) -> list[Any]:
        wanted = [in_pieces.get(x, []) for x in equation.outvars]
        if any(wanted) and equation.primitive.name == "scan":
            results, new = _scan(equation, operands, wanted, totals)
            totals.update(new)
        else:
            results = jaxprs.bind(equation, operands)
            for place in wanted[0] if any(wanted) else ():
                totals[place.leaf] = _scatter(equation, operands, place.sink, totals[place.leaf])
        for variable, value in zip(equation.outvars, results):
            add_whole(value, whole.get(variable, ()))
        return results

    for literal, place in literals:
        add_whole(literal.val, [place])
    for variable, value in jaxprs.bound(function, arguments).items():
        add_whole(value, whole.get(variable, ()))
    return jaxprs.interpret(function, arguments, step), totals


def _parts(jaxpr: Any, places: list[list[_Place]]) -> tuple[_Places, _Places, list[Any]]:
    """The results as sums: of whole variables, of those that come in pieces, and of literals."""
    makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
    leading = _leading_to_pieces(jaxpr)
    whole, in_pieces = (collections.defaultdict[Any, list[_Place]](list) for _ in range(2))
    literals = []
    waiting = [(x, place) for x, own in zip(jaxpr.outvars, places) for place in own]
    while waiting:
        x, place = waiting.pop()
        if place.sink.weighted and _is_zero(x, makers):
            continue
        if jaxprs.is_literal(x):
            literals.append((x, place))
            continue
        name = makers[x].primitive.name if x in leading else None
        if name == "scan":
            in_pieces[x].append(place)
        elif name == "scatter-add" and place.is_whole and place.sink.takes_rows:
            in_pieces[x].append(place)
            waiting.append((makers[x].invars[0], place))
        elif name == "convert_element_type" or (name == "add_any" and place.sink.weighted):
            waiting += [(operand, place) for operand in makers[x].invars]
        elif name == "transpose":
            axes = (place.axes[n] for n in np.argsort(makers[x].params["permutation"]))
            waiting.append((makers[x].invars[0], place._replace(axes=tuple(axes))))
        else:
            whole[x].append(place)
    return whole, in_pieces, literals


def _leading_to_pieces(jaxpr: Any) -> set[Any]:
    """The stacks and the scattered tables, and what is only a sum, cast or transpose of some."""
    found: set[Any] = set()
    for equation in jaxpr.eqns:
        name, results = equation.primitive.name, equation.outvars
        operands = [x for x in equation.invars if not jaxprs.is_literal(x)]
        if name == "scan" and equation.params["length"]:
            found.update(filter(_is_real, results[jaxprs.Scan.of(equation).carried :]))
        elif name == "scatter-add" or (
            name in ("add_any", "convert_element_type", "transpose") and found & {*operands}
        ):
            found.update(filter(_is_real, results))
    return found


def _is_real(variable: Any) -> bool:
    """A cast to anything narrower, such as float8, is meant to change the gradient."""
    dtype: Any = getattr(variable.aval, "dtype", bool)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _is_zero(x: Any, makers: dict[Any, Any]) -> bool:
    fills = "broadcast_in_dim", "convert_element_type", "pvary", "reshard"
    while not jaxprs.is_literal(x) and x in makers and makers[x].primitive.name in fills:
        x = makers[x].invars[0]
    return jaxprs.is_literal(x) and not x.aval.shape and bool(x.val == 0)


def _scatter(equation: Any, operands: list[Any], sink: Sink, total: jax.Array) -> jax.Array:
    assert sink.weighted
    names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
    options = {name: equation.params[name] for name in names}
    return lax.scatter_add(total, operands[1], sink.weighted(operands[2]), **options)


def _scan(
    equation: Any, operands: list[Any], places: list[list[_Place]], totals: dict[int, jax.Array]
) -> tuple[list[Any], dict[int, jax.Array]]:
    """The same scan, which also carries the sums that its stacked results go to."""
    where, params = jaxprs.Scan.of(equation), equation.params
    first, stride = (params["length"] - 1, -1) if params["reverse"] else (0, 1)

    def step(carried: tuple[Any, ...], sliced: list[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        index, carry, sums = carried
        slices = [
            [x._replace(axes=x.axes[1:], start=x.start | {x.axes[0]: index}) for x in own]
            for own in places
        ]
        arguments = [*operands[where.constants], *carry, *sliced]
        results, sums = _run(params["jaxpr"], arguments, slices, sums)
        return (index + stride, results[: where.carried], sums), results[where.carried :]

    sums = {x.leaf: totals[x.leaf] for own in places for x in own}
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    with equation.ctx.manager:
        start = np.int32(first), operands[where.carry], sums
        (_, carry, sums), stacked = lax.scan(step, start, operands[where.sliced], **options)
    return [*carry, *stacked], sums


def _without_calls(function: Any, arguments: list[Any]) -> Any:
    """The same function, with the bodies in place of the calls that hide a scan or a scatter."""

    def hides(equation: Any) -> bool:
        return equation.primitive.name == "jit" and _builds_a_copy(equation)

    def step(equation: Any, operands: list[Any]) -> list[Any]:
        if hides(equation):
            return jaxprs.interpret(equation.params["jaxpr"], operands, step)
        return jaxprs.bind(equation, operands)

    if not any(map(hides, function.eqns)):
        return function
    return jax.make_jaxpr(functools.partial(jaxprs.interpret, function, step=step))(arguments)


def _builds_a_copy(equation: Any) -> bool:
    if equation.primitive.name == "jit":
        return any(map(_builds_a_copy, equation.params["jaxpr"].eqns))
    return equation.primitive.name in ("scan", "scatter-add")
