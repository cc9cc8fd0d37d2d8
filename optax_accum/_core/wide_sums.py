"""Making a backward pass add up in float32 what JAX would add up in half precision.

The gradient of a weight that is used many times is a sum: over the tokens that look up one row of
a table, over the steps of a loop, or over the positions of a bias. JAX takes that sum in the
weight's dtype, and in bfloat16 a sum stops growing after about 256 equal parts. Here each such sum
is taken in float32, and rounded once. No type changes, and the forward pass is left alone.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import jaxprs, trees
from optax_accum._core.jaxprs import Labels

_SUMS = ("scatter-add", "reduce_sum")
# A sum of so few parts is about as exact as each of them.
_FEW = 4


def widened(jaxpr: Any, labels: Sequence[Labels]) -> Any:
    """`jaxpr` is a backward pass. Its cotangents have a label, and its residuals have none."""
    return jaxprs.rewrite(jaxpr, labels, _widened) if _has_half(jaxpr) else jaxpr


def _has_half(jaxpr: Any) -> bool:
    return any(trees.is_half(x.aval) for eqn in jaxprs.equations(jaxpr) for x in eqn.outvars)


def _widened(jaxpr: Any, labels: dict[Any, Labels]) -> list[Any]:
    chains = _Chains(jaxpr)
    equations = []
    for equation in jaxpr.eqns:
        name, results = equation.primitive.name, equation.outvars
        # Under `jax.checkpoint` the forward pass runs again in here, and has no label.
        if not any(labels.get(x) and trees.is_half(x.aval) for x in results):
            pass
        elif name in _SUMS:
            equation = jaxprs.replaced(equation, functools.partial(_sum, equation))
        elif name == "add_any" and len(parts := chains.parts(results[0])) > _FEW:
            equation = jaxprs.replaced(equation.replace(invars=parts), _add_all)
        elif name == "scan" and (totals := _running_totals(equation)):
            equation = jaxprs.replaced(equation, functools.partial(_scan, equation, totals))
        equations.append(equation)
    return equations


class _Chains:
    """The additions of a function whose results only go into another addition."""

    def __init__(self, jaxpr: Any) -> None:
        atoms = [*(x for eqn in jaxpr.eqns for x in eqn.invars), *jaxpr.outvars]
        self.uses = collections.Counter(x for x in atoms if not jaxprs.is_literal(x))
        self.additions = {x.outvars[0]: x for x in jaxpr.eqns if x.primitive.name == "add_any"}
        operands = (x for eqn in self.additions.values() for x in eqn.invars)
        self.inner = {x for x in operands if not jaxprs.is_literal(x) and self.uses[x] == 1}

    def parts(self, total: Any) -> list[Any]:
        """All that is added up to give `total`, unless that is only a part of another sum."""
        if total in self.inner or total not in self.additions:
            return []
        found, waiting = [], list(self.additions[total].invars)
        while waiting:
            x = waiting.pop()
            if not jaxprs.is_literal(x) and x in self.inner and x in self.additions:
                waiting += self.additions[x].invars
            else:
                found.append(x)
        return found[::-1]


def _sum(equation: Any, *operands: jax.Array) -> list[jax.Array]:
    wide, params = trees.widen(operands), equation.params
    if equation.primitive.name == "scatter-add":  # Its parameters hold an addition in half.
        names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
        total = lax.scatter_add(*wide, **{name: params[name] for name in names})
    else:
        total = equation.primitive.bind(*wide, **params)
    return [total.astype(operands[0].dtype)]


def _add_all(*parts: jax.Array) -> list[jax.Array]:
    return [functools.reduce(jnp.add, trees.widen(parts)).astype(parts[0].dtype)]


def _running_totals(equation: Any) -> dict[int, list[Any]]:
    """By their places in a scan's carry: those that are only added to, and what is added."""
    (body,), where = jaxprs.inner_functions(equation), jaxprs.Scan.of(equation)
    chains, found = _Chains(body), {}
    for place, (old, new) in enumerate(zip(body.invars[where.carry], body.outvars)):
        if trees.is_half(old.aval) and not jaxprs.is_literal(new):
            parts = chains.parts(new)
            if chains.uses[old] == chains.uses[new] == 1 and any(x is old for x in parts):
                found[place] = [x for x in parts if x is not old]
    return found


def _scan(equation: Any, totals: dict[int, list[Any]], *operands: jax.Array) -> list[jax.Array]:
    where, params = jaxprs.Scan.of(equation), equation.params
    body, start = params["jaxpr"], operands[where.carry]

    def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        narrow = [start[i] if i in totals else x for i, x in enumerate(carry)]
        wanted = [totals.get(i, x) for i, x in enumerate(body.jaxpr.outvars)]
        found = jaxprs.values_in(body, [*operands[where.constants], *narrow, *sliced], wanted)
        for i in totals:
            found[i] = functools.reduce(jnp.add, trees.widen(found[i]), carry[i])
        return found[: where.carried], found[where.carried :]

    wide = [trees.widen(x) if i in totals else x for i, x in enumerate(start)]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, wide, list(operands[where.sliced]), **options)
    return [x.astype(start[i].dtype) if i in totals else x for i, x in enumerate(carry)] + stacked
