"""The one way to rebuild a scan, and the one way to rebuild a call or a conditional.

Both keep the equation's parameters, context and name stack, and give it another body.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import closed_call_p, jit_p
from jax.sharding import PartitionSpec

from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.walk import Function
from optax_accum._util.trees import Tree

# The parameters of a `jit` equation that have an entry for each operand, and for each result.
_FOR_EACH_OPERAND = "in_shardings", "in_layouts", "donated_invars"
_FOR_EACH_RESULT = "out_shardings", "out_layouts"


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan equation, and where its operands and results lie.

    The operands are the constants, the carry, and the arrays of which each iteration gets a slice.
    The results are the carry and the stacked outputs. The body has the same order.
    """

    equation: JaxprEqn
    constant_count: int
    carry_count: int

    @classmethod
    def from_equation(cls, equation: JaxprEqn) -> Self:
        """Returns the layout of a scan `equation`.

        JAX's releases record it differently, so it is read from the ranks of the operands and
        results.
        """
        body = walk.jaxpr_of(equation.params["jaxpr"])

        def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner))

        carry_count = count_unstacked(equation.outvars, body.outvars)
        constant_count = count_unstacked(equation.invars, body.invars) - carry_count
        return cls(equation, constant_count, carry_count)

    @property
    def body(self) -> Function:
        """The function that each iteration runs."""
        return self.equation.params["jaxpr"]

    def split_operands(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Splits a list with an entry for each operand into constants, carry and sliced arrays."""
        start, end = self.constant_count, self.constant_count + self.carry_count
        return list(operands[:start]), list(operands[start:end]), list(operands[end:])

    def split_results(self, results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Splits a list with an entry for each result into the carry and the stacked outputs."""
        return list(results[: self.carry_count]), list(results[self.carry_count :])

    def rebuild(
        self,
        operands: Sequence[Any],
        run_body: Callable[[list[Any], Tree], tuple[Sequence[Any], Tree]],
        extra_carry: Tree = None,
    ) -> tuple[list[Any], Tree]:
        """Runs the scan with `run_body(arguments, extra_carry) -> (results, extra_carry)`.

        Returns:
            The results of the equation, and the last `extra_carry`.
        """
        constants, first_carry, sliced = self.split_operands(operands)

        def iteration(carried: tuple[list[Any], Tree], slices: list[Any]) -> Tree:
            carry, extra = carried
            results, extra = run_body([*constants, *carry, *slices], extra)
            carry, outputs = self.split_results(results)
            return (carry, extra), outputs

        options = {name: self.equation.params[name] for name in primitives.SCAN_PARAMS}
        with walk.context_of(self.equation):
            start = first_carry, extra_carry
            (carry, extra_carry), stacked = lax.scan(iteration, start, sliced, **options)
        return [*carry, *stacked], extra_carry


def split_while_operands(
    equation: JaxprEqn, operands: Sequence[Any]
) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a list with an entry for each operand of a `while` equation into three.

    They are the constants of its condition, the constants of its body, and the carry.
    """
    start = equation.params["cond_nconsts"]
    end = start + equation.params["body_nconsts"]
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])


def can_rebuild_call(equation: JaxprEqn) -> bool:
    """Whether `rebuild_call` can give `equation` another body and more operands.

    It can for a `jit`, a `shard_map`, a conditional or a plain call. A custom derivative has rules
    for its own arguments, so it can take no more.
    """
    kinds = primitives.JIT, primitives.SHARD_MAP, primitives.COND, primitives.PLAIN_CALLS
    return any(kind.matches(equation) for kind in kinds)


def rebuild_call(
    equation: JaxprEqn,
    operands: Sequence[Any],
    run_body: Callable[[Function, list[Any], list[Any]], Sequence[Any]],
    scalars: Sequence[jax.Array],
) -> list[Any]:
    """Runs a call or a conditional with `run_body(body, arguments, scalars)` for each body.

    `run_body` must keep the types of the results, and close over no array. The `scalars` that it
    needs are passed in as further operands.
    """

    def retrace(body: Function) -> Function:
        def trace(*scalar_types: Any) -> Function:
            types = [x.aval for x in walk.jaxpr_of(body).invars]
            function = jax.make_jaxpr(lambda *arguments: run_body(body, *arguments))
            return walk.in_form_of(body, function(types, list(scalar_types)))

        return walk.inside(equation, trace, *map(jax.typeof, scalars))

    params = walk.with_inner_functions(equation, retrace).params
    for name, entry in _entries_for_a_scalar(equation).items():
        params = params | {name: (*params[name], *[entry] * len(scalars))}
    return walk.bind(equation, [*operands, *scalars], **params)


def as_call(equation: JaxprEqn, body: Function) -> JaxprEqn:
    """Returns an equation that calls `body` on the same operands, and does nothing else."""
    if not body.jaxpr.is_high:
        return equation.replace(primitive=closed_call_p, params={"call_jaxpr": body})
    # In JAX 0.10, a plain call cannot hold a high-level primitive.
    with walk.context_of(equation):
        params = _plain_jit_params() | {"jaxpr": body, "name": "call"}
    params |= {name: params[name] * len(equation.invars) for name in _FOR_EACH_OPERAND}
    params |= {name: params[name] * len(equation.outvars) for name in _FOR_EACH_RESULT}
    return equation.replace(primitive=jit_p, params=params)


def _plain_jit_params() -> dict[str, Any]:
    """Returns the parameters of a `jax.jit` with no options, one operand and one result."""
    with jax.disable_jit(False):
        return jax.make_jaxpr(jax.jit(lax.neg))(0.0).eqns[0].params


def _entries_for_a_scalar(equation: JaxprEqn) -> dict[str, Any]:
    """Returns what a call's per-operand parameters need for one more scalar operand.

    The keys are the names of those parameters, such as "in_specs".
    """
    if primitives.SHARD_MAP.matches(equation):
        return {"in_specs": PartitionSpec()}
    if primitives.JIT.matches(equation):
        defaults = _plain_jit_params()
        return {name: defaults[name][0] for name in _FOR_EACH_OPERAND}
    return {"prevent_cse": False} if isinstance(equation.params.get("prevent_cse"), tuple) else {}
