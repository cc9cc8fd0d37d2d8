"""`Traced`: a function as a jaxpr, in the form in which other folders hold and call one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax.extend.core import JaxprEqn

from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.dataflow import Dataflow, Dependencies, Rule, inherit, union
from optax_accum._jaxpr.walk import Function
from optax_accum._util import trees
from optax_accum._util.trees import Tree

# The dependency of a value that comes from a layer of a model, or from the host.
COSTLY = "costly"


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function that has been traced for one type of arguments.

    Attributes:
        function: Its jaxpr, with the arrays that it closes over. Only this folder reads it.
        argument_types: The type of each leaf of its arguments, as a tuple of trees.
        result_types: Its result, with a `jax.ShapeDtypeStruct` for each leaf.
    """

    function: Function
    argument_types: tuple[Tree, ...]
    result_types: Tree

    @classmethod
    def from_function(cls, function: Callable[..., Tree], *arguments: Tree) -> Self:
        """Traces `function` on these `arguments`, which may be arrays or their types."""
        # A new function each time, or JAX's cache would keep the tracers that it closes over.
        closed, types = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
        argument_types = trees.unflatten_like(arguments, closed.in_avals)
        flat_types = map(_with_mesh, jax.tree.leaves(types), closed.out_avals)
        return cls(closed, argument_types, trees.unflatten_like(types, flat_types))

    def __call__(self, *arguments: Tree) -> Tree:
        """Evaluates the jaxpr on `arguments` of the traced types, and returns its results."""
        results = walk.run(self.function, jax.tree.leaves(arguments))
        return trees.unflatten_like(self.result_types, results)

    def with_function(self, function: Function) -> Self:
        """Returns this trace with a rewritten jaxpr of the same type."""
        return dataclasses.replace(self, function=function)

    @property
    def has_effects(self) -> bool:
        """Whether it has an effect, such as a callback, a write to a ref or a collective."""
        return bool(self.function.effects)

    @property
    def has_mutable_arrays(self) -> bool:
        """Whether it closes over a mutable array, or makes one."""
        made = (x for equation in walk.equations(self.function) for x in equation.outvars)
        return any(map(walk.is_ref, [*self.function.jaxpr.constvars, *made]))

    def call_for(self, select: Callable[[Tree], Tree], *arguments: Tree) -> Tree:
        """Returns `select(self(*arguments))`, and evaluates only the equations which that needs.

        This is for a pass beside the real one. So it writes only to copies of the mutable arrays
        that the function closes over.
        """
        jaxpr = self.function.jaxpr
        indices = select(trees.unflatten_like(self.result_types, range(len(jaxpr.outvars))))
        wanted = [jaxpr.outvars[index] for index in jax.tree.leaves(indices)]
        values = walk.input_values(self.function, jax.tree.leaves(arguments))
        return trees.unflatten_like(indices, _evaluate(jaxpr, values, jaxpr.eqns, wanted))

    def dependencies(self, *arguments: Tree, costly: bool = False) -> Tree:
        """Returns for each leaf of the result the set of the named arguments that it depends on.

        Args:
            *arguments: A name for each argument, or a tree of names that is a prefix of it.
            costly: Whether a value that comes from a layer of a model also depends on `COSTLY`.
        """
        rule: Rule = _mark_costly if costly else inherit
        analysis = Dataflow(rule).analyze(self.function, self.named_inputs(*arguments))
        return trees.unflatten_like(self.result_types, analysis.results)

    def named_inputs(self, *arguments: Tree) -> list[Dependencies]:
        """Returns for each leaf of the arguments a set with its name in these prefix trees."""
        names = jax.tree.broadcast(arguments, self.argument_types)
        return [frozenset([name]) for name in jax.tree.leaves(names)]

    def closure_converted(self, hoist_marks: bool = False) -> tuple[Self, list[Any]]:
        """Returns a function of `(captured, *arguments)` that closes over nothing, and `captured`.

        Args:
            hoist_marks: Whether an array that `shard_map` marks as varying is captured after that
                mark, and not before. The mark's gradient is an all-reduce, which then happens
                outside the function too.
        """
        jaxpr, equations = self.function.jaxpr, self.function.jaxpr.eqns
        variables, captured = list(jaxpr.constvars), list(self.function.consts)
        if hoist_marks:
            on_constants = _on_constants_alone(jaxpr)
            marks = [x for x in on_constants if primitives.MARK_VARYING.matches(x)]
            marked = [variable for equation in marks for variable in equation.outvars]
            captured += _evaluate(jaxpr, dict(zip(variables, captured)), on_constants, marked)
            variables += marked
            others = [x for x in equations if not any(x is mark for mark in marks)]
            equations = _needed_for(jaxpr.outvars, others, keep_effects=True)
        converted = _with_parts(jaxpr, [*variables, *jaxpr.invars], equations, jaxpr.outvars)
        argument_types = [x.aval for x in variables], *self.argument_types
        return type(self)(converted, argument_types, self.result_types), captured


def _with_mesh(struct: jax.ShapeDtypeStruct, aval: Any) -> jax.ShapeDtypeStruct:
    """Returns the type of a result, with its mesh if it varies by device.

    JAX leaves the mesh out if that has an Auto axis, and then rejects its own type.
    """
    is_varying = isinstance(aval, jax.core.ShapedArray) and aval.manual_axis_type.varying
    return struct.update(sharding=aval.sharding) if is_varying else struct


def _mark_costly(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
    """The dataflow rule that adds `COSTLY` to the results of a layer, such as a matmul."""
    inherited = union(operands)
    return inherited | {COSTLY} if primitives.COSTLY.matches(equation) else inherited


def _on_constants_alone(jaxpr: Any) -> list[JaxprEqn]:
    """Returns the equations that have no effect, and depend on no argument of `jaxpr`."""
    constants, equations = set(jaxpr.constvars), []
    for equation in jaxpr.eqns:
        is_constant = all(walk.is_literal(x) or x in constants for x in equation.invars)
        if is_constant and not equation.effects:
            constants.update(equation.outvars)
            equations.append(equation)
    return equations


def _needed_for(
    results: Sequence[Any], equations: Sequence[JaxprEqn], keep_effects: bool = False
) -> list[JaxprEqn]:
    """Returns the equations that `results` depend on, in their order.

    They include any that may write to a mutable array which those read. With `keep_effects`, every
    equation that has an effect is kept too.
    """
    live, needed = {x for x in results if not walk.is_literal(x)}, []
    for equation in reversed(equations):
        outputs = [*equation.outvars, *filter(walk.is_ref, equation.invars)]
        if not live.isdisjoint(outputs) or (keep_effects and equation.effects):
            live.update(x for x in equation.invars if not walk.is_literal(x))
            needed.append(equation)
    return needed[::-1]


def _evaluate(
    jaxpr: Any, values: dict[Any, Any], equations: Sequence[JaxprEqn], results: Sequence[Any]
) -> list[Any]:
    """Computes `results` from the `values` of some variables, by the `equations` it needs."""
    equations = _needed_for(results, equations)
    atoms = [*(x for equation in equations for x in equation.invars), *results]
    inputs = list(dict.fromkeys(x for x in atoms if not walk.is_literal(x) and x in values))
    arguments = [jax.new_ref(values[x][...]) if walk.is_ref(x) else values[x] for x in inputs]
    return walk.run(_with_parts(jaxpr, inputs, equations, results), arguments)


def _with_parts(
    jaxpr: Any, inputs: Sequence[Any], equations: Sequence[JaxprEqn], results: Sequence[Any]
) -> Any:
    """Returns a copy of `jaxpr` with these inputs, equations and results, and no constants."""
    debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return jaxpr.replace(
        constvars=[], invars=inputs, outvars=results, eqns=equations, debug_info=debug_info
    )
