"""Noticing that a compiled function throws a result away.

JAX prunes a function by asking each equation which operands it needs for the results that are used.
It may ask several times, as it does for the carry of a scan, and only its last answer counts. So
our equation merely notes what is left of it, and raises when it is lowered.
"""

import itertools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from optax_accum._util.trees import Tree, unflatten_like


def raise_if_dropped(result: Tree, report: Tree, message: str) -> tuple[Tree, Tree]:
    """Returns `(result, report)` unchanged, but fails to compile if the result is thrown away.

    Compiling raises `TypeError(message)` if the compiled function needs a leaf of `report`, such as
    a step's metrics, and no leaf of `result`, such as its new parameters. Outside `jit` nothing is
    checked.
    """
    if not (result_count := len(jax.tree.leaves(result))):
        return result, report
    leaves = jax.tree.leaves((result, report))
    leaves = _WATCH.bind(*leaves, result_count=result_count, message=message)
    return unflatten_like((result, report), leaves)


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """The dead-code rule of the watching primitive: it keeps the operands whose results are `used`.

    It notes in `result_count` how many of the watched results are left.
    """
    equation = rest[-1]  # JAX 0.12 passes one more list before it.
    if not any(used):
        return used, None
    invars = list(itertools.compress(equation.invars, used))
    outvars = list(itertools.compress(equation.outvars, used))
    results_left = sum(used[: equation.params["result_count"]])
    params = equation.params | {"result_count": results_left}
    return used, equation.replace(invars=invars, outvars=outvars, params=params)


def _lower(_: object, *operands: Any, result_count: int, message: str) -> Any:
    """The lowering rule: an identity, which raises `TypeError(message)` if no result is left."""
    if not result_count:
        raise TypeError(message)
    return operands


_WATCH = Primitive("raise_if_dropped")
_WATCH.multiple_results = True
_WATCH.def_impl(lambda *x, **_: x)
_WATCH.def_abstract_eval(lambda *x, **_: x)
mlir.register_lowering(_WATCH, _lower)
partial_eval.dce_rules[_WATCH] = _prune
# Under `vmap` or a derivative it steps aside.
batching.primitive_batchers[_WATCH] = lambda x, axes, **_: (x, axes)
ad.primitive_jvps[_WATCH] = lambda x, tangents, **_: (x, tangents)
