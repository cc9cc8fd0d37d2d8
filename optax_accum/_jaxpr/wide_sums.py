"""Making a backward pass add up in float32 what JAX would add up in half precision.

The gradient of a weight that is used many times is a sum: over the tokens that look up one row of
a table, over the steps of a loop, or over the positions of a bias. JAX takes that sum in the
weight's dtype, and in bfloat16 a sum stops growing after about 256 equal parts. Here each such sum
is taken in float32, and rounded once.

**Preserved:** every type, and every value that does not depend on a cotangent. That includes the
forward pass which `jax.checkpoint` runs again. Kernels, solvers and `while` loops are not entered.

**On an unknown JAX** it raises, since a sum that was missed would be a wrong gradient.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from optax_accum._jaxpr import primitives, rewrite, walk
from optax_accum._jaxpr.control_flow import Scan
from optax_accum._jaxpr.dataflow import Analysis, Dependencies
from optax_accum._jaxpr.primitives import ADD_GRADIENTS, COND, REDUCE_SUM, SCAN, SCATTER_ADD
from optax_accum._jaxpr.walk import Function
from optax_accum._util import trees

# A sum of so few parts is about as exact as each of them.
_FEW_PARTS = 4
_SUMS = SCATTER_ADD, REDUCE_SUM, ADD_GRADIENTS, SCAN
_HOLDING_SUMS = SCAN, COND, primitives.JIT, primitives.SHARD_MAP
_TASK = "add up half-precision gradients in float32. A model in float32 is not affected."


def widen(backward: Function, arguments: Sequence[Dependencies]) -> Function:
    """Returns the jaxpr of a `backward` pass, with its half-precision sums taken in float32.

    A plain addition of at most `_FEW_PARTS` gradients stays as it is. `arguments` has a set for
    each argument of the pass, which is empty for all but the cotangents. It raises
    `NotImplementedError` if this JAX writes such a sum in a form that we do not know.
    """
    if not any(map(_has_half_result, walk.equations(backward))):
        return backward
    additions_of = functools.cache(_Additions)

    def change(equation: JaxprEqn, analysis: Analysis) -> JaxprEqn:
        if not any(analysis[x] and trees.is_half(x.aval) for x in equation.outvars):
            return equation
        primitives.check_understood(equation, _SUMS, _TASK)
        if SCATTER_ADD.matches(equation) or REDUCE_SUM.matches(equation):
            return rewrite.replace(equation, functools.partial(_wide_reduction, equation))
        if ADD_GRADIENTS.matches(equation):
            parts = additions_of(analysis.jaxpr).parts(equation.outvars[0])
            if len(parts) > _FEW_PARTS:
                return rewrite.replace(equation.replace(invars=parts), _wide_addition)
        if SCAN.matches(equation):
            scan = Scan.from_equation(rewrite.without_name_stack(equation))
            if totals := _running_totals(scan):
                return rewrite.replace(equation, functools.partial(_wide_scan, scan, totals))
        return equation

    return rewrite.rewrite(backward, change, _may_hold_sums, arguments)


def _has_half_result(equation: JaxprEqn) -> bool:
    """Whether some result of `equation` is float16 or bfloat16."""
    return any(trees.is_half(x.aval) for x in equation.outvars)


def _may_hold_sums(equation: JaxprEqn) -> bool:
    """Whether `equation` is a call, cond or scan with half-precision values inside it.

    It raises `NotImplementedError` if this JAX writes one of those in a form that we do not know.
    """
    if not any(map(_has_half_result, walk.with_nested(equation))):
        return False
    primitives.check_understood(equation, _HOLDING_SUMS, _TASK)
    if walk.is_call(equation) or COND.matches(equation) or SCAN.matches(equation):
        return True
    # JAX's other calls have no public function to make an example with, so they go by their form.
    bodies = walk.inner_functions(equation)
    return len(bodies) == 1 and walk.has_shapes_of(equation, bodies[0])


class _Additions:
    """The additions of gradients in one function. JAX adds many parts two at a time."""

    def __init__(self, jaxpr: Any) -> None:
        """Finds the additions of gradients in `jaxpr`, and those that only feed another."""
        atoms = [*(x for equation in jaxpr.eqns for x in equation.invars), *jaxpr.outvars]
        self.use_counts = collections.Counter(x for x in atoms if not walk.is_literal(x))
        self._by_result = {x.outvars[0]: x for x in jaxpr.eqns if ADD_GRADIENTS.matches(x)}
        operands = (x for equation in self._by_result.values() for x in equation.invars)
        self._partial_sums = {
            x
            for x in operands
            if not walk.is_literal(x) and x in self._by_result and self.use_counts[x] == 1
        }

    def parts(self, total: Any) -> list[Any]:
        """Returns all variables that are added up to give the variable `total`.

        It is empty if `total` is no sum, or only goes into another addition.
        """
        if total in self._partial_sums or total not in self._by_result:
            return []
        parts, waiting = [], list(self._by_result[total].invars)
        while waiting:
            x = waiting.pop()
            if not walk.is_literal(x) and x in self._partial_sums:
                waiting += self._by_result[x].invars
            else:
                parts.append(x)
        return parts[::-1]


def _wide_reduction(equation: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    """Evaluates a sum or a scatter-add in float32, and casts its result back."""
    wide = trees.widen(operands)
    if SCATTER_ADD.matches(equation):  # Its other parameters hold an addition in half precision.
        total = lax.scatter_add(*wide, **primitives.scatter_options(equation))
    else:
        (total,) = walk.bind_here(equation, wide)
    return [total.astype(operands[0].dtype)]


def _wide_addition(*parts: jax.Array) -> list[jax.Array]:
    """Adds up `parts` in float32, and casts the sum back. It is returned in a list."""
    return [functools.reduce(jnp.add, trees.widen(parts)).astype(parts[0].dtype)]


def _running_totals(scan: Scan) -> dict[int, list[Any]]:
    """Finds the half-precision entries of a scan's carry that its body only adds to.

    Returns a dict from the index of each in the carry to the variables that are added to it.
    """
    body = walk.jaxpr_of(scan.body)
    additions, totals = _Additions(body), {}
    _, old_carry, _ = scan.split_operands(body.invars)
    for index, (old, new) in enumerate(zip(old_carry, body.outvars)):
        if trees.is_half(old.aval) and not walk.is_literal(new):
            parts = additions.parts(new)
            has_no_other_use = additions.use_counts[old] == additions.use_counts[new] == 1
            if has_no_other_use and any(x is old for x in parts):
                totals[index] = [x for x in parts if x is not old]
    return totals


def _wide_scan(scan: Scan, totals: dict[int, list[Any]], *operands: jax.Array) -> list[jax.Array]:
    """Runs a scan with a float32 sum for each of its running `totals`, and rounds that once.

    The half-precision totals stay in the carry, unread, so the compiler drops them.
    """
    _, start, _ = scan.split_operands(operands)
    wanted = walk.jaxpr_of(scan.body).outvars, totals

    def run_body(arguments: list[Any], sums: dict[int, Any]) -> tuple[list[Any], dict[int, Any]]:
        values = walk.interpret(scan.body, arguments, walk.bind, results=jax.tree.leaves(wanted))
        results, parts = trees.unflatten_like(wanted, values)
        return results, {i: functools.reduce(jnp.add, trees.widen(parts[i]), sums[i]) for i in sums}

    results, sums = scan.rebuild(operands, run_body, {i: trees.widen(start[i]) for i in totals})
    return [sums[i].astype(x.dtype) if i in sums else x for i, x in enumerate(results)]
