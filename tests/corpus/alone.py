"""What the step makes of one form of a recipe, with no help from `check_loss`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import optax_accum as oa
from corpus import truth
from corpus.recipe import Recipe, parameters
from optax_accum._jaxpr import rewrite, walk
from optax_accum._jaxpr.traced import Traced

# The state of this optimizer is the gradient.
_KEEP = optax.trace(0.0)


def verdict(recipe: Recipe, wrong: bool) -> str:
    """ "right", "right but slow", "rejected" or "wrong", against the whole batch in float64."""
    keywords = recipe.keywords(wrong)
    keywords |= {"key": truth.same_for_each_row()} if "key" in keywords else {}
    try:
        grads, m = run(recipe.make(wrong), recipe.batch(), **keywords)
    except (TypeError, ValueError):
        return "rejected"
    if m.outcome != oa.Outcome.APPLIED:
        return "rejected"
    whole = truth.whole(recipe, wrong)
    if np.linalg.norm(np.asarray(ravel_pytree(grads)[0]) - whole) > 1e-4 * np.linalg.norm(whole):
        return "wrong"
    return "right but slow" if m.reason else "right"


def run(loss_fn: Any, batch: Any, key: Any = None, reduction: str = "mean", **options: Any) -> Any:
    """The gradient and the metrics. Without buckets, 8 rows are split as 3, 3 and 2."""
    options = options if "buckets" in options else options | {"microbatch_size": 3}
    options |= {"aux_reduction": "concat"} if options.get("has_aux") else {}
    tx, params = oa.accumulate(_KEEP, 1, reduction=reduction), parameters()
    step = jax.jit(oa.make_step(loss_fn, tx, **options))
    _, state, m = step(params, tx.init(params), batch, key=key)
    return oa.inner_state(state).trace, m


def has_false_alarm(recipe: Recipe, precision: str) -> bool:
    """For the right form."""
    keywords, batch = recipe.keywords(False), recipe.batch()
    keywords |= {"compute_dtype": jnp.bfloat16} if precision == "bfloat16" else {}
    loss_fn = recipe.make(False)
    if precision == "tensorfloat32":
        loss_fn = _with_rounded_products(loss_fn)
    return bool(run(loss_fn, batch, **keywords)[1].reason)


def _with_rounded_products(loss_fn: Any) -> Any:
    """Rounds the operands of each product of matrices to the 10 bits of TF32."""

    def product(equation: Any, *operands: Any) -> list[Any]:
        rounded = [jax.lax.reduce_precision(x, 8, 10) if x.dtype == "f4" else x for x in operands]
        return walk.bind(equation, rounded)

    def change(equation: Any, _: Any) -> Any:
        if equation.primitive.name != "dot_general":
            return equation
        return rewrite.replace(equation, lambda *x: product(equation, *x))

    def rounding(*args: Any, **keywords: Any) -> Any:
        traced = Traced.from_function(lambda x, y: function(*x, **y), args, keywords)
        rounded = rewrite.rewrite(traced.function, change, enters=lambda _: True)
        return traced.with_function(rounded)(args, keywords)

    function = getattr(loss_fn, "encode", loss_fn)
    return rounding if function is loss_fn else dataclasses.replace(loss_fn, encode=rounding)
