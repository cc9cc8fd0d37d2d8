"""Replacing some equations of a function, and leaving all others exactly as they are.

Nothing is traced again but the replacements. An equation that is not replaced keeps its parameters,
effects, context and name stack. A function in which nothing is replaced stays the same object, by
which JAX's caches know it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from optax_accum._jaxpr import control_flow, walk
from optax_accum._jaxpr.dataflow import Analysis, Dataflow, Dependencies
from optax_accum._jaxpr.walk import Function


def rewrite(
    function: Function,
    change: Callable[[JaxprEqn, Analysis], JaxprEqn],
    enters: Callable[[JaxprEqn], bool],
    arguments: Sequence[Dependencies] = (),
) -> Function:
    """Returns `function` with `change(equation, analysis)` in the place of each equation.

    Args:
        function: The function.
        change: Returns the equation, or its replacement from `replace`. The analysis is that of the
            function which holds the equation, whose inner functions are rewritten already.
        enters: Whether to rewrite the inner functions of an equation.
        arguments: The dependencies of the function's arguments. If there are any, `enters` must
            accept only calls, conditionals and scans.
    """
    jaxpr = walk.jaxpr_of(function)
    analysis = Dataflow().analyze(jaxpr, arguments) if any(arguments) else Analysis(jaxpr, {})

    def rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
        if not (walk.inner_functions(equation) and enters(equation)):
            return change(equation, analysis)
        exposed = expand(equation) if walk.hides_its_body(equation) else equation
        rewrite_body = functools.partial(
            rewrite, change=change, enters=enters, arguments=analysis.body_inputs(exposed)
        )
        rewritten = walk.inside(exposed, lambda: walk.with_inner_functions(exposed, rewrite_body))
        return change(equation if rewritten is exposed else rewritten, analysis)

    equations = [rewrite_equation(equation) for equation in jaxpr.eqns]
    if all(map(operator.is_, equations, jaxpr.eqns)):
        return function
    jaxpr = jaxpr.replace(eqns=equations)
    return jaxpr if function is walk.jaxpr_of(function) else function.replace(jaxpr=jaxpr)


def replace(equation: JaxprEqn, function: Callable[..., Sequence[Any]]) -> JaxprEqn:
    """Returns an equation that calls `function` on the same operands, in the same context.

    The function must keep the equation's effects and the types of its results, and close over no
    array.
    """
    with walk.context_of(equation):
        body = jax.make_jaxpr(lambda *x: function(*x))(*(x.aval for x in equation.invars))
    return control_flow.as_call(equation, body)


def without_name_stack(equation: JaxprEqn) -> JaxprEqn:
    """Returns the equation for use inside its own replacement, which has its name stack already."""
    no_names = source_info_util.new_name_stack()
    return equation.replace(source_info=equation.source_info.replace(name_stack=no_names))


def expand(equation: JaxprEqn) -> JaxprEqn:
    """Returns a plain call of what JAX would lower an equation to that hides its body.

    The call has the same values, but no custom derivative. So it suits a function that has been
    differentiated already, or never will be.
    """

    def lowered(*operands: Any) -> list[Any]:
        return list(equation.primitive.to_lojax(*operands, **equation.params))

    return replace(equation, lowered)
