"""A loss that is a sum of weighted means, each over a count of its own.

With W the total of a term's weights, a microbatch adds `weight / W` of that term's gradient. So the
totals are counted first. Then one backward pass serves all terms, with those shares as cotangents.
"""

import jax
import jax.numpy as jnp

from optax_accum._core import devices, trees
from optax_accum._core.trees import Tree
from optax_accum._step.batching.plan import Microbatch
from optax_accum._step.loss import Loss
from optax_accum._step.objectives.objective import Objective, Seed
from optax_accum._step.results import Output
from optax_accum._transforms.summing import Summing, Weighting


def objective(loss: Loss, summing: Summing) -> Objective:
    totals = _count(loss, summing)
    whole = totals.sum()

    def seed(out: Output, _: Microbatch) -> Seed:
        assert out.counts is not None
        names, weights = sorted(out.value), out.counts.astype(summing.dtype)
        present = (weights > 0) & (totals > 0)
        shares = trees.keep_if(present, summing.factor(weights) / jnp.where(present, totals, 1))
        losses = jnp.stack([out.value[name].astype(summing.dtype) for name in names])
        value = trees.keep_if(present, shares * losses).sum()
        # The largest cotangent is 1, as for one loss, so float16 keeps its range.
        largest = jax.lax.stop_gradient(shares.max())
        largest = devices.largest(largest, loss.options.axes) if loss.crosses else largest
        cotangents = shares / jnp.where(largest > 0, largest, 1)
        weighting = Weighting(out.weight, whole * largest, whole * value, parts=out.counts)
        return Seed(weighting, dict(zip(names, cotangents)), dict(zip(names, ~present)))

    return Objective(seed)


def _count(loss: Loss, summing: Summing) -> jax.Array:
    """Each term's total weight. The model runs only if the weights depend on it."""

    def visit(_: None, microbatch: Microbatch, state: Tree) -> tuple[None, Output]:
        counts, weight, state = loss.only(
            lambda out: (out.counts, out.weight, out.model_state), microbatch, state
        )
        counts, weight = trees.keep_if(microbatch.is_real, (counts.astype(summing.dtype), weight))
        return None, Output(counts, weight, model_state=state)

    counts = loss.loop(visit, None)[1].value
    return jax.lax.stop_gradient(devices.total(counts.sum(0), loss.options.axes))
