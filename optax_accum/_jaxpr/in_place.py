"""Running a backward pass so that it adds its gradients straight into their sums.

JAX stacks the gradients of scanned layers, and builds a table's by adding rows to zeros. Either is
a whole copy. Here each gradient is read backwards, as a sum of parts, and each part is added as it
is computed: a layer at a time, a row at a time, or whole. For a table that is also the head:

    JAX:   total + (scatter_add(zeros, tokens, rows) + head_gradient.T)
    here:  scatter_add(total, tokens, rows) + head_gradient.T

**Preserved:** every equation is still evaluated once, in its order and context, and gives all its
results. So no effect and no other use of a result can be lost. The compiler drops what is no longer
needed. A `jit` is opened only if it holds a scan or a lookup, and sets no sharding or layout.

**On an unknown JAX** it steps aside: what it does not recognize is built whole, and then added.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.backward import Backward
from optax_accum._jaxpr.control_flow import Scan
from optax_accum._jaxpr.primitives import ADD_GRADIENTS, CAST, JIT, SCAN, SCATTER_ADD, TRANSPOSE
from optax_accum._jaxpr.walk import Function
from optax_accum._util.randomness import Block

# The sums of the gradients, by the numbers of their leaves.
_Totals: TypeAlias = dict[int, jax.Array]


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


class _Destination(NamedTuple):
    """Where a value is added.

    Attributes:
        leaf: The number of the sum.
        sink: How to add to that sum.
        axes: For each axis of the value, the axis of the sum along which it lies.
        start: For each other axis of the sum, the index of the layer.
    """

    leaf: int
    sink: Sink
    axes: tuple[int, ...]
    start: dict[int, jax.Array]

    @property
    def is_whole(self) -> bool:
        """Whether the value covers the whole sum, with its axes in the same order."""
        return not self.start and self.axes == tuple(sorted(self.axes))

    def at_layer(self, index: jax.Array) -> "_Destination":
        """Returns the destination of `value[index]`, if this is the destination of `value`."""
        return self._replace(axes=self.axes[1:], start=self.start | {self.axes[0]: index})

    def add(self, total: jax.Array, x: jax.Array) -> jax.Array:
        """Returns the sum `total` with the value `x` added at its place."""
        if self.is_whole:
            return self.sink.add(total, x, None)
        x = jnp.transpose(x, np.argsort(self.axes).tolist())
        x = jnp.expand_dims(x, tuple(self.start))
        start = tuple(self.start.get(axis, np.int32(0)) for axis in range(total.ndim))
        old = lax.dynamic_slice(total, start, x.shape, allow_negative_indices=False)
        new = self.sink.add(old, x, Block(total.shape, start))
        return lax.dynamic_update_slice(total, new, start, allow_negative_indices=False)


@dataclasses.dataclass
class _Parts:
    """A function's results as sums of parts, each with its destinations.

    Attributes:
        whole: The variables that are added as they are.
        in_pieces: The results of scans and scatters, which are added by layers or by rows.
        literals: Constants that are added.
    """

    whole: dict[Any, list[_Destination]]
    in_pieces: dict[Any, list[_Destination]]
    literals: list[tuple[Any, _Destination]]


def may_help(backward: Backward) -> bool:
    """Whether `add` could save memory on this backward pass.

    It could if the pass builds a stack of layers by a scan, or a table by a scatter.
    """
    return any(map(_builds_a_copy, backward.function.eqns))


def add(
    totals: Sequence[jax.Array], sinks: Sequence[Sink], backward: Backward, cotangents: Any
) -> list[jax.Array]:
    """Returns `totals`, each with its leaf of `backward(cotangents)` added as its sink says.

    `totals` and `sinks` have one entry for each leaf of the gradient.
    """
    destinations = [
        [_Destination(leaf, sinks[leaf], tuple(range(total.ndim)), {})]
        for leaf, total in enumerate(totals)
    ]
    arguments = backward.arguments(cotangents)
    _, new_totals = _run(backward.function, arguments, destinations, dict(enumerate(totals)))
    return list(new_totals.values())


def _run(
    function: Function,
    arguments: list[Any],
    destinations: list[list[_Destination]],
    totals: _Totals,
) -> tuple[list[Any], _Totals]:
    """Returns a function's results, and the sums with each result added at its destinations."""
    function = _with_calls_opened(function, arguments)
    totals = dict(totals)
    parts = _split_into_parts(walk.jaxpr_of(function), destinations)

    def add_whole(value: Any, destinations: Sequence[_Destination]) -> None:
        for destination in destinations:
            totals[destination.leaf] = destination.add(totals[destination.leaf], value)

    def step(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        piece_destinations = [parts.in_pieces.get(x, []) for x in equation.outvars]
        if any(piece_destinations) and SCAN.matches(equation):
            results, new_totals = _add_layers(equation, operands, piece_destinations, totals)
            totals.update(new_totals)
        else:
            results = walk.bind(equation, operands)
            # Only a scatter has any destination here.
            for leaf, sink, _, _ in itertools.chain(*piece_destinations):
                totals[leaf] = _add_rows(equation, operands, sink, totals[leaf])
        for variable, value in zip(equation.outvars, results):
            add_whole(value, parts.whole.get(variable, ()))
        return results

    for literal, destination in parts.literals:
        add_whole(literal.val, [destination])
    for variable, value in walk.input_values(function, arguments).items():
        add_whole(value, parts.whole.get(variable, ()))
    return walk.interpret(function, arguments, step), totals


def _split_into_parts(jaxpr: Any, destinations: list[list[_Destination]]) -> _Parts:
    """Follows each result of `jaxpr` back through additions, casts and transposes.

    Returns the parts that the results are sums of, each with the `destinations` of its result.
    """
    producers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
    divisible = _made_of_pieces(jaxpr)
    parts = _Parts(collections.defaultdict(list), collections.defaultdict(list), [])
    pending = [
        (result, destination)
        for result, of_result in zip(jaxpr.outvars, destinations)
        for destination in of_result
    ]
    while pending:
        value, destination = pending.pop()
        may_add_twice = destination.sink.weighted is not None
        if may_add_twice and _is_zero(value, producers):
            continue
        if walk.is_literal(value):
            parts.literals.append((value, destination))
            continue
        if value not in divisible:
            parts.whole[value].append(destination)
            continue

        producer = producers[value]
        if SCAN.matches(producer):
            parts.in_pieces[value].append(destination)
        elif SCATTER_ADD.matches(producer) and destination.is_whole and destination.sink.takes_rows:
            # The rows are added as pieces, and the table that they go into is one more part.
            parts.in_pieces[value].append(destination)
            pending.append((producer.invars[0], destination))
        elif CAST.matches(producer) or (ADD_GRADIENTS.matches(producer) and may_add_twice):
            pending += [(operand, destination) for operand in producer.invars]
        elif TRANSPOSE.matches(producer):
            inverse = np.argsort(producer.params["permutation"])
            axes = tuple(destination.axes[axis] for axis in inverse)
            pending.append((producer.invars[0], destination._replace(axes=axes)))
        else:
            parts.whole[value].append(destination)
    return parts


def _made_of_pieces(jaxpr: Any) -> set[Any]:
    """Returns the variables of `jaxpr` that could be added to a sum a layer or a row at a time.

    Those are the stacked outputs of scans, the results of scatters, and any sum, cast or transpose
    of them.
    """
    variables: set[Any] = set()
    for equation in jaxpr.eqns:
        results = equation.outvars
        if SCAN.matches(equation):
            stacks = Scan.from_equation(equation).split_results(results)[1]
            variables.update(filter(_is_real_float, stacks if equation.params["length"] else ()))
        elif SCATTER_ADD.matches(equation):
            variables.update(filter(_is_real_float, results))
        elif any(kind.matches(equation) for kind in (ADD_GRADIENTS, CAST, TRANSPOSE)):
            has_pieces = any(not walk.is_literal(x) and x in variables for x in equation.invars)
            variables.update(filter(_is_real_float, results if has_pieces else ()))
    return variables


def _is_real_float(variable: Any) -> bool:
    """Whether `variable` has a real floating-point dtype of at least 16 bits.

    A cast to anything narrower, such as float8, is meant to change the gradient.
    """
    dtype: Any = getattr(variable.aval, "dtype", bool)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _is_zero(x: Any, producers: dict[Any, JaxprEqn]) -> bool:
    """Whether `x` is a literal 0, or an array that is filled with one."""
    while not walk.is_literal(x) and x in producers and primitives.FILLS.matches(producers[x]):
        x = producers[x].invars[0]
    return walk.is_literal(x) and not x.aval.shape and bool(x.val == 0)


def _add_rows(equation: JaxprEqn, operands: list[Any], sink: Sink, total: jax.Array) -> jax.Array:
    """Returns `total` with the rows of a scatter-add equation weighted and added into it."""
    assert sink.weighted
    _, indices, rows = operands
    options = primitives.scatter_options(equation)
    with walk.context_of(equation):
        return lax.scatter_add(total, indices, sink.weighted(rows), **options)


def _add_layers(
    equation: JaxprEqn, operands: list[Any], destinations: list[list[_Destination]], totals: _Totals
) -> tuple[list[Any], _Totals]:
    """Runs a scan equation so that each iteration adds its slice of the outputs to the sums.

    `destinations` says, for each result of the scan, which sums it goes to. Returns all results as
    the equation would give them, and the sums that have changed. The compiler drops a stacked
    result that nothing else reads.
    """
    scan, params = Scan.from_equation(equation), equation.params
    first, stride = (params["length"] - 1, -1) if params["reverse"] else (0, 1)

    def run_body(arguments: list[Any], carried: tuple[jax.Array, _Totals]) -> tuple[Any, Any]:
        index, sums = carried
        layer_destinations = [
            [destination.at_layer(index) for destination in of_result] for of_result in destinations
        ]
        results, sums = _run(scan.body, arguments, layer_destinations, sums)
        return results, (index + stride, sums)

    sums = {
        destination.leaf: totals[destination.leaf]
        for of_result in destinations
        for destination in of_result
    }
    results, (_, sums) = scan.rebuild(operands, run_body, (np.int32(first), sums))
    return results, sums


def _with_calls_opened(function: Function, arguments: list[Any]) -> Function:
    """Returns `function` with each call inlined that hides a scan or a scatter."""

    def hides_a_copy(equation: JaxprEqn) -> bool:
        return _can_open(equation) and _builds_a_copy(equation)

    def step(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if not hides_a_copy(equation):
            return walk.bind(equation, operands)
        (body,) = walk.inner_functions(equation)
        with walk.context_of(equation):
            if not JIT.matches(equation):
                return walk.interpret(body, operands, step)
            with jax.named_scope(f"jit({equation.params['name']})"):  # As in a profile of the call.
                return walk.interpret(body, operands, step)

    if not any(map(hides_a_copy, walk.jaxpr_of(function).eqns)):
        return function
    return jax.make_jaxpr(functools.partial(walk.interpret, function, step=step))(arguments)


def _can_open(equation: JaxprEqn) -> bool:
    """Whether `equation` is a call that can be inlined, since it sets no sharding or layout."""
    if not JIT.matches(equation):
        return primitives.CLOSED_CALL.matches(equation)
    params = equation.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    is_placed = any(isinstance(x, jax.sharding.Sharding) for x in shardings)
    return not (is_placed or any(params["in_layouts"]) or any(params["out_layouts"]))


def _builds_a_copy(equation: JaxprEqn) -> bool:
    """Whether `equation` is a scan or a scatter-add, either of which builds a whole gradient.

    It looks inside calls that can be inlined, and no others.
    """
    if _can_open(equation):
        return any(map(_builds_a_copy, walk.jaxpr_of(walk.inner_functions(equation)[0]).eqns))
    return SCAN.matches(equation) or SCATTER_ADD.matches(equation)
