"""The wrong form of a recipe as a `whole_batch`: the same code, split where its model ends."""

from typing import Any

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import optax_accum as oa
from corpus import RECIPES, truth
from corpus.recipe import MODEL_HOOKS, Recipe, parameters

# The others are wrong through their buckets.
WRONG_THROUGH_THE_SPLIT = [name for name, x in RECIPES.items() if "buckets" not in x.keywords(True)]


def error(recipe: Recipe) -> float:
    """The relative error of the step's gradient, against `jax.grad` on the whole batch."""
    loss_fn, batch, params = recipe.make(True), recipe.batch(), parameters()
    keywords = {"key": truth.same_for_each_row()} if "key" in recipe.keywords(True) else {}

    def with_hook(hook: Any, params: Any, rows: Any, **keywords: Any) -> jax.Array:
        MODEL_HOOKS.append(hook)
        try:
            return loss_fn(params, rows, **keywords)[0]
        finally:
            MODEL_HOOKS.clear()

    def encode(params: Any, rows: Any, **keywords: Any) -> dict[int, jax.Array]:
        outputs = []
        with_hook(lambda run: outputs.append(run()) or outputs[-1], params, rows, **keywords)
        count = len(jax.tree.leaves(rows)[0])
        return {number: x.reshape(count, -1) for number, x in enumerate(outputs)}

    def loss(params: Any, features: dict[int, jax.Array], *, batch: Any) -> jax.Array:
        outputs = iter(features.values())
        return with_hook(
            lambda run: next(outputs).reshape(jax.eval_shape(run).shape), params, batch, **keywords
        )

    tx = optax.trace(0.0)  # Its state is the gradient.
    step = jax.jit(oa.make_step(oa.whole_batch(encode, loss), tx, microbatch_size=2))
    grads = ravel_pytree(step(params, tx.init(params), batch, **keywords)[1].trace)[0]
    wanted = ravel_pytree(jax.jit(jax.grad(lambda p: loss_fn(p, batch, **keywords)[0]))(params))[0]
    return float(np.linalg.norm(grads - wanted) / np.linalg.norm(wanted))
