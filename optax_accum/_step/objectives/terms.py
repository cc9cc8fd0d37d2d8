"""A loss that is a sum of weighted means, each over a count of its own.

With W the total of a term's weights, a microbatch adds `weight / W` of that term's gradient. So the
totals are counted first. Then one backward pass serves all terms, with those shares as cotangents.
"""

import jax
import jax.numpy as jnp

from optax_accum._core import devices, trees
from optax_accum._core.trees import Tree
from optax_accum._step.batching.plan import Part
from optax_accum._step.loop import over_microbatches
from optax_accum._step.loss import Loss
from optax_accum._step.objectives.prepared import Prepared, Seed
from optax_accum._step.results import Output
from optax_accum._transforms.accumulate.counts import Microbatch
from optax_accum._transforms.accumulate.rules import Rules


def prepare(loss: Loss, rules: Rules, floats: Tree) -> Prepared:
    totals = _count(loss, floats, rules)
    whole = totals.sum()

    def seed(out: Output, _: Part) -> Seed:
        assert out.counts is not None
        names, weights = sorted(out.value), out.counts.astype(rules.dtype)
        present = (weights > 0) & (totals > 0)
        shares = trees.keep_if(present, rules.factor(weights) / jnp.where(present, totals, 1))
        losses = jnp.stack([out.value[name].astype(rules.dtype) for name in names])
        value = trees.keep_if(present, shares * losses).sum()
        # The largest cotangent is 1, as for one loss, so float16 keeps its range.
        largest = jax.lax.stop_gradient(shares.max())
        largest = devices.largest(largest, loss.options.axes) if loss.crosses else largest
        cotangents = shares / jnp.where(largest > 0, largest, 1)
        micro = Microbatch(out.weight, whole * value, parts=out.counts, factor=whole * largest)
        return Seed(micro, dict(zip(names, cotangents)), dict(zip(names, ~present)))

    return Prepared(seed)


def _count(loss: Loss, floats: Tree, rules: Rules) -> jax.Array:
    """Each term's total weight. The model runs only if the weights depend on it."""

    def visit(_: None, part: Part, changing: Tree) -> tuple[None, Output]:
        counts, weight, state = loss.only(
            lambda out: (out.counts, out.weight, out.model_state), floats, part, changing
        )
        # The window will reject this microbatch along its axes, if its weight is bad on any device.
        accepted = ~devices.anywhere(weight < 0, rules.axes)
        counts, weight = trees.keep_if(accepted, (counts.astype(rules.dtype), weight))
        return None, Output(counts, weight, model_state=state)

    counts = over_microbatches(loss, visit, None)[1].value
    return jax.lax.stop_gradient(devices.total(counts.sum(0), loss.options.axes))
