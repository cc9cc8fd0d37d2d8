"""Reading and amending a traced function."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from optax_accum._core.trees import Tree, with_leaves


def equations(jaxpr: Any, outside: str | None = None) -> Iterator[Any]:
    """Every equation, however nested, but for those in the named scope `outside`."""
    for equation in jaxpr.eqns:
        if outside is None or outside not in str(equation.source_info.name_stack):
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from equations(inner, outside)


def with_safe_means(fun: Callable[..., Tree]) -> Callable[..., Tree]:
    """`fun` with a gradient of 0 where it divides 0 by a scalar 0.

    An empty `(x * mask).sum() / mask.sum()` has a NaN gradient even under a cotangent of 0. Where
    its backward pass is shared with other losses, that NaN cannot be masked afterwards. A scalar
    0 / 0 keeps its value. An array's, as in `mask / mask.sum()`, becomes 0, since the backward pass
    multiplies by it.
    """

    def safe(*args: Tree) -> Tree:
        jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
        amended = _amend(jaxpr)
        results = jax.core.eval_jaxpr(amended, jaxpr.consts, *jax.tree.leaves(args))
        return with_leaves(shapes, map(jnp.asarray, results))

    return safe


@jax.jit
def _safe_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    empty = (a == 0) & (b == 0)
    return jnp.where(empty, 0 if a.ndim else jnp.nan, a / jnp.where(empty, 1, b))


def _amend(node: Any) -> Any:
    """Amends a jaxpr, or a parameter of an equation. What needs no change keeps its identity."""
    if isinstance(node, core.Jaxpr):
        amended = [_amend_equation(equation) for equation in node.eqns]
        return node if _same(amended, node.eqns) else node.replace(eqns=amended)
    if isinstance(node, core.ClosedJaxpr):  # Only before JAX 0.11 is this a class of its own.
        inner = _amend(node.jaxpr)
        return node if inner is node.jaxpr else node.replace(jaxpr=inner)
    if type(node) is tuple:
        parts = tuple(map(_amend, node))
        return node if _same(parts, node) else parts
    return node


def _amend_equation(equation: Any) -> core.JaxprEqn:
    if equation.primitive.name == "div":
        result, divisor = equation.outvars[0].aval, equation.invars[1]
        if divisor.aval.shape or isinstance(divisor, core.Literal) or result.dtype.kind not in "fV":
            return equation
        (call,) = jax.make_jaxpr(_safe_divide)(*(x.aval for x in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    if equation.primitive.name == "shard_map":  # Its types belong to another mesh.
        return equation
    params = {name: _amend(value) for name, value in equation.params.items()}
    unchanged = _same(params.values(), equation.params.values())
    return equation if unchanged else equation.replace(params=params)


def _same(new: Iterable[object], old: Iterable[object]) -> bool:
    return all(a is b for a, b in zip(new, old))
