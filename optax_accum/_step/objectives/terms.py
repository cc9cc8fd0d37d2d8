"""A loss that is a sum of weighted means, each over a count of its own.

With W the total of a term's weights, a microbatch adds `weight / W` of that term's gradient. So the
totals are counted first. Then one backward pass serves all terms, with those shares as cotangents.
"""

import jax
import jax.numpy as jnp

from optax_accum._batching.plan import Microbatch
from optax_accum._devices import collectives
from optax_accum._step.loss import Loss
from optax_accum._step.objectives.objective import AddAll, Result, RunningSum, Seed
from optax_accum._step.results import Output
from optax_accum._transforms.summing import Summing, Weighting
from optax_accum._util import trees
from optax_accum._util.trees import Tree


def accumulate(loss: Loss, summing: Summing, add_all: AddAll, running: RunningSum) -> Result:
    """Adds each term's gradient, times the share of its total that the microbatch holds."""
    totals = _count(loss, summing)
    window_weight = totals.sum()

    def seed(_: None, out: Output, microbatch: Microbatch) -> tuple[None, Seed]:
        assert out.counts is not None
        names, weights = sorted(out.value), out.counts.astype(summing.dtype)
        has_weight = (weights > 0) & (totals > 0)
        shares = trees.zeros_unless(
            has_weight, summing.factor(weights) / jnp.where(has_weight, totals, 1)
        )
        losses = jnp.stack([out.value[name].astype(summing.dtype) for name in names])
        value = trees.zeros_unless(has_weight, shares * losses).sum()
        # The largest cotangent is 1, as for one loss, so float16 keeps its range.
        largest = jax.lax.stop_gradient(shares.max())
        largest = (
            collectives.pmax(largest, loss.model.options.axes) if loss.model.crosses else largest
        )
        cotangents = shares / jnp.where(largest > 0, largest, 1)
        weighting = Weighting(
            out.weight, window_weight * largest, window_weight * value, parts=out.counts
        )
        return None, Seed(weighting, dict(zip(names, cotangents)), dict(zip(names, ~has_weight)))

    return Result(add_all(seed, running.total, None))


def _count(loss: Loss, summing: Summing) -> jax.Array:
    """Returns `[terms]`: each term's total weight in the batch of all devices, sorted by name.

    The model runs only if the weights depend on it.
    """

    def visit(_: None, microbatch: Microbatch, state: Tree) -> tuple[None, Output]:
        out = loss.model.only(
            lambda out: Output(None, None, None, out.model_state), microbatch, state
        )
        return None, out._replace(value=out.exact_weight.astype(summing.dtype))

    counts = loss.loop(visit, None)[1].value
    return jax.lax.stop_gradient(collectives.psum(counts.sum(0), loss.model.options.axes))
