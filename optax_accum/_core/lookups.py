"""Adding the gradient of a table straight into its sum, a row for each lookup.

JAX builds that gradient by adding rows to a table of zeros. Here the backward pass runs with that
step put off. Whatever else needs the table gets it built then, so no use of it can be lost.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import jaxprs, trees
from optax_accum._core.backward import Backward
from optax_accum._core.trees import Tree

_OPTIONS = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"


class Lookup(NamedTuple):
    """The arguments of a `lax.scatter_add`, but for the table."""

    indices: jax.Array
    rows: jax.Array
    options: dict[str, Any]

    def add_to(self, table: jax.Array, weighted: Callable[[jax.Array], jax.Array]) -> jax.Array:
        rows = weighted(self.rows.astype(table.dtype))
        return lax.scatter_add(table, self.indices, rows, **self.options)


@dataclasses.dataclass(frozen=True)
class _Deferred:
    """The sum of some `dense` arrays and `lookups`. `build()` gives it as JAX would have."""

    build: Callable[[], Any]
    dense: tuple[Any, ...] = ()
    lookups: tuple[Lookup, ...] = ()


def backward_apart(backward: Backward, cotangents: Tree) -> tuple[Tree, list[tuple[Lookup, ...]]]:
    """The gradients without their lookups, or `None` where that is all; and each leaf's lookups."""
    arguments = jax.tree.leaves((backward.residuals, cotangents))
    grads, lookups = [], []
    for x in jaxprs.interpret(backward.jaxpr, arguments, _step):
        if isinstance(x, _Deferred) and x.lookups:
            grads.append(functools.reduce(jnp.add, trees.widen(x.dense)) if x.dense else None)
        else:
            grads.append(_built(x))
        lookups.append(x.lookups if isinstance(x, _Deferred) else ())
    return backward.structure.unflatten(grads), lookups


def has_any(backward: Backward) -> bool:
    return any(map(_looks_up, backward.jaxpr.eqns))


def _step(equation: Any, operands: list[Any]) -> list[Any]:
    def run() -> list[Any]:
        return jaxprs.bind(equation, [*map(_built, operands)])

    name, build = equation.primitive.name, functools.cache(lambda: run()[0])
    if name == "jit" and _looks_up(equation):
        return jaxprs.interpret(equation.params["jaxpr"], operands, _step)
    if not equation.outvars or not jnp.issubdtype(_dtype(equation), jnp.floating):
        return run()
    first = operands[0] if operands and isinstance(operands[0], _Deferred) else None
    if name in ("broadcast_in_dim", "reshard", "pvary") and _is_zero(equation, first):
        return [_Deferred(build)]
    if name == "convert_element_type" and first:
        return [dataclasses.replace(first, build=build)]
    if name == "scatter-add" and first:
        options = {x: equation.params[x] for x in _OPTIONS}
        lookup = Lookup(_built(operands[1]), _built(operands[2]), options)
        return [_Deferred(build, first.dense, (*first.lookups, lookup))]
    if name == "add_any" and any(isinstance(x, _Deferred) for x in operands):
        a, b = (x if isinstance(x, _Deferred) else _Deferred(build, (x,)) for x in operands)
        return [_Deferred(build, a.dense + b.dense, a.lookups + b.lookups)]
    return run()


def _built(x: Any) -> Any:
    return x.build() if isinstance(x, _Deferred) else x


def _dtype(equation: Any) -> Any:
    return getattr(equation.outvars[0].aval, "dtype", bool)


def _is_zero(equation: Any, deferred: _Deferred | None) -> bool:
    if deferred:
        return not (deferred.dense or deferred.lookups)
    return jaxprs.is_literal(x := equation.invars[0]) and not x.aval.shape and bool(x.val == 0)


def _looks_up(equation: Any) -> bool:
    if equation.primitive.name == "jit":
        return any(map(_looks_up, equation.params["jaxpr"].eqns))
    return equation.primitive.name == "scatter-add"
