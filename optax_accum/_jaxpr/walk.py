"""The one way to walk a jaxpr: into the functions inside an equation, and along its equations.

A *function* here is a `Jaxpr` or a `ClosedJaxpr`, which later releases of JAX have merged.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from optax_accum._jaxpr import primitives

Function: TypeAlias = Any
# From an equation and the values of its operands to the values of its results.
Step: TypeAlias = Callable[[JaxprEqn, list[Any]], Sequence[Any]]
Result = TypeVar("Result")


def jaxpr_of(function: Function) -> Any:
    """Returns the plain `Jaxpr` of a function, which may be a `ClosedJaxpr`."""
    return getattr(function, "jaxpr", function)


def is_literal(atom: object) -> bool:
    """Whether an operand of an equation is a constant, and not a variable."""
    return isinstance(atom, core.Literal)


def result_type(equation: JaxprEqn) -> Any:
    """Returns the shape, dtype and sharding of the equation's first result."""
    return equation.outvars[0].aval


def is_ref(atom: Any) -> bool:
    """Whether a variable is a mutable array, as `jax.new_ref` makes."""
    return isinstance(atom.aval, jax.ref.AbstractRef)


def has_side_effects(equation: JaxprEqn) -> bool:
    """Whether `equation` has an effect other than the use of a named axis."""
    return not all(map(primitives.is_axis_effect, equation.effects))


def inner_functions(equation: JaxprEqn) -> list[Function]:
    """Returns the jaxprs among the equation's parameters, such as the body of a scan."""
    return list(_functions_in(tuple(equation.params.values())))


def hides_its_body(equation: JaxprEqn) -> bool:
    """Whether the equation is a high-level primitive, which JAX expands only when it lowers it.

    With `JAX_REMAT3` or `JAX_CUSTOM_VJP3`, a checkpoint or a custom derivative is such a primitive.
    Its body lies inside an object, where `inner_functions` can read it but `with_inner_functions`
    cannot replace it. `rewrite.expand` makes it a plain call.
    """
    return any(map(_is_high_level, equation.params.values()))


def is_call(equation: JaxprEqn) -> bool:
    """Whether the equation runs one inner function once, on its own operands."""
    kinds = primitives.PLAIN_CALLS, primitives.CUSTOM_JVP, primitives.CUSTOM_VJP
    if not (bodies := inner_functions(equation)):
        return False
    if primitives.JIT.matches(equation) or primitives.SHARD_MAP.matches(equation):
        return True
    if len(bodies) > 1 or not (hides_its_body(equation) or any(x.matches(equation) for x in kinds)):
        return False
    return has_shapes_of(equation, bodies[0])


def has_shapes_of(equation: JaxprEqn, body: Function) -> bool:
    """Whether the equation's operands and results have the shapes of those of `body`."""
    jaxpr = jaxpr_of(body)
    return _shapes(jaxpr.invars, jaxpr.outvars) == _shapes(equation.invars, equation.outvars)


def equations(function: Function) -> Iterator[JaxprEqn]:
    """Yields every equation of a function, however deeply it is nested."""
    for equation in jaxpr_of(function).eqns:
        yield from with_nested(equation)


def with_nested(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields `equation`, and then all equations inside it, however deeply they are nested."""
    yield equation
    for inner in inner_functions(equation):
        yield from equations(inner)


def map_params(change: Callable[[Any], Any], param: Any) -> Any:
    """Applies `change` to a parameter or, if that is a tuple or a NamedTuple, to its entries."""
    if not isinstance(param, tuple):
        return change(param)
    entries = [map_params(change, entry) for entry in param]
    if all(map(operator.is_, entries, param)):
        return param
    return param._make(entries) if hasattr(param, "_make") else tuple(entries)


def with_inner_functions(equation: JaxprEqn, change: Callable[[Function], Function]) -> JaxprEqn:
    """Returns `equation` with `change(inner)` in the place of each of its inner functions.

    If none has changed, the same object is returned.
    """

    def change_function(param: Any) -> Any:
        return change(param) if is_function(param) else param

    params = {name: map_params(change_function, x) for name, x in equation.params.items()}
    is_same = all(map(operator.is_, params.values(), equation.params.values()))
    return equation if is_same else equation.replace(params=params)


def is_function(param: object) -> bool:
    """Whether a parameter of an equation is a jaxpr, open or closed."""
    return isinstance(param, core.Jaxpr | core.ClosedJaxpr)


def in_form_of(original: Function, closed: Function) -> Function:
    """Returns the newly traced function `closed`, as a bare `Jaxpr` if `original` is one.

    `closed` must have no constants.
    """
    return closed.jaxpr if jaxpr_of(original) is original else closed


def input_values(function: Function, arguments: Sequence[Any]) -> dict[Any, Any]:
    """Returns a dict from each constant and argument variable of `function` to its value."""
    jaxpr, constants = jaxpr_of(function), getattr(function, "consts", ())
    return dict(zip(jaxpr.constvars, constants)) | dict(zip(jaxpr.invars, arguments, strict=True))


def run(function: Function, arguments: Sequence[Any]) -> list[Any]:
    """Evaluates `function` unchanged on its flat `arguments`, and returns its flat results."""
    return jax.core.eval_jaxpr(jaxpr_of(function), getattr(function, "consts", []), *arguments)


def interpret(
    function: Function,
    arguments: Sequence[Any],
    step: Step,
    *,
    results: Sequence[Any] | None = None,
    literal: Callable[[Any], Any] = operator.attrgetter("val"),
    constants: Sequence[Any] = (),
) -> list[Any]:
    """Evaluates a function with `step(equation, operands)` in the place of each equation.

    Args:
        function: The function.
        arguments: A value for each of its arguments.
        step: What evaluates one equation. `bind` evaluates it as it is.
        results: The variables whose values are returned. By default, the function's results.
        literal: What gives a literal its value.
        constants: Other values for the function's constants.
    """
    jaxpr, values = jaxpr_of(function), input_values(function, arguments)
    values.update(zip(jaxpr.constvars, constants))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [literal(x) if is_literal(x) else values[x] for x in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, step(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars if results is None else results)


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """Returns a context with the name stack, source line, mesh and settings of `equation`."""
    source = equation.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with (
        source_info_util.user_context(source.traceback, name_stack=name_stack),
        equation.ctx.manager,
    ):
        yield


def bind(equation: JaxprEqn, operands: Sequence[Any], **changed_params: Any) -> list[Any]:
    """Evaluates one equation on `operands` in its own context, with any parameters changed."""
    with context_of(equation):
        return bind_here(equation, operands, **changed_params)


def bind_here(equation: JaxprEqn, operands: Sequence[Any], **changed_params: Any) -> list[Any]:
    """Evaluates one equation in the context that the caller has set."""
    primitive = equation.primitive
    params = primitive.get_bind_params(equation.params | changed_params)
    results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


def inside(equation: JaxprEqn, action: Callable[..., Result], *types: Any) -> Result:
    """Calls `action` where the equation's inner functions were traced, to trace new ones there.

    The body of a `shard_map` has axis names in scope and may track what varies along them.
    `equation.ctx` restores neither, so an empty map with the same settings is traced around
    `action`. That gets the `types` of some replicated arrays, as they would be in the body.
    """
    with context_of(equation):
        if not primitives.SHARD_MAP.matches(equation):
            return action(*types)
        results: list[Result] = []
        mapped = jax.shard_map(
            lambda *arrays: results.append(action(*map(jax.typeof, arrays))),
            mesh=equation.params["mesh"],
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            axis_names=equation.params["newly_manual_axes"],
            check_vma=equation.params["check_vma"],
        )
        jax.make_jaxpr(mapped)(*types)
        return results[0]


def _is_high_level(param: object) -> bool:
    """Whether `param` is one of JAX's high-level primitives, which hides functions inside."""
    return hasattr(param, "expand") and hasattr(param, "params")


def _functions_in(param: Any) -> Iterator[Function]:
    """Yields the jaxprs in one parameter of an equation, also inside tuples and wrappers."""
    if is_function(param):
        yield param
    elif isinstance(param, tuple):
        for entry in param:
            yield from _functions_in(entry)
    elif isinstance(param, jax.stages.Traced):
        yield param.jaxpr
    elif _is_high_level(param):
        yield from _functions_in(tuple(param.params.values()))


def _shapes(*groups: Sequence[Any]) -> list[list[Any]]:
    """Returns the shape of each variable in each of these groups, or `None` if it has none."""
    return [[getattr(atom.aval, "shape", None) for atom in atoms] for atoms in groups]
