"""Noticing that a compiled function throws a result away. JAX asks each operation what it needs."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from optax_accum._core.trees import Tree, with_leaves


def refuse_to_drop(result: Tree, report: Tree, message: str) -> tuple[Tree, Tree]:
    """Returns both. Compiling fails with `message` if `report` is used and `result` is not."""
    count, leaves = len(jax.tree.leaves(result)), jax.tree.leaves((result, report))
    return with_leaves((result, report), _watch.bind(*leaves, count=count, message=message))


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # JAX 0.12 passes one more list before it.
    count = equation.params["count"]
    if any(used) and count and not any(used[:count]):
        raise TypeError(equation.params["message"])
    invars, outvars = (
        [x for x, kept in zip(atoms, used) if kept] for atoms in (equation.invars, equation.outvars)
    )
    params = equation.params | {"count": sum(used[:count])}
    return used, equation.replace(invars=invars, outvars=outvars, params=params) if invars else None


_watch = Primitive("refuse_to_drop")
_watch.multiple_results = True
_watch.def_impl(lambda *x, **_: x)
_watch.def_abstract_eval(lambda *x, **_: x)
mlir.register_lowering(_watch, lambda _, *x, **__: x)
partial_eval.dce_rules[_watch] = _prune
# Under `vmap` or a derivative it steps aside.
batching.primitive_batchers[_watch] = lambda x, axes, **_: (x, axes)
ad.primitive_jvps[_watch] = lambda x, tangents, **_: (x, tangents)
