"""The losses that are one weighted mean or several, and the types that all forms of loss share."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optax_accum._batching.plan import Microbatch
from optax_accum._devices import collectives
from optax_accum._state.metrics import Term
from optax_accum._step.loss import Loss
from optax_accum._step.model import TracedModel
from optax_accum._step.results import Output
from optax_accum._transforms.summing import Counts, Summing, Weighting, split_factor
from optax_accum._util import trees
from optax_accum._util.trees import Tree


class Seed(NamedTuple):
    """The start of one microbatch's backward pass.

    Attributes:
        weighting: How its gradient enters the sum.
        cotangent: That of the loss's value, without the loss scale.
        empty: If the pass serves several losses, a flag for each that must add nothing.
    """

    weighting: Weighting
    cotangent: Tree
    empty: Tree = None


class RunningSum(NamedTuple):
    """What this device's gradient is added to.

    Attributes:
        total: The sum so far.
        is_blocked: Whether that holds microbatches which this loss cannot join. Nothing is added.
        loss_scale: What the loss is multiplied by.
        number: How many microbatches the run has had, which seeds the rounding of a bfloat16 sum.
    """

    total: Tree
    is_blocked: jax.Array
    loss_scale: jax.Array
    number: jax.Array | int


class Accumulated(NamedTuple):
    """The result of one loop over the microbatches.

    Attributes:
        total: The sum of the gradients.
        counts: The weight, the loss and the number of the microbatches.
        outputs: Their collected outputs. `value` says for each whether its weight was invalid.
        memory: What the `SeedFn` has carried from each to the next.
    """

    total: Tree
    counts: Counts
    outputs: Output
    memory: Tree


class Result(NamedTuple):
    """A batch's gradient, and what belongs to the whole batch and to no microbatch.

    Attributes:
        accumulated: The last loop's result.
        crosses: Whether a backward pass outside the model's crosses devices.
        aux: Auxiliary values of the whole batch.
        terms: Terms of the whole batch.
    """

    accumulated: Accumulated
    crosses: bool = False
    aux: Tree = None
    terms: dict[str, Term] | None = None


# (memory, the output of a microbatch's forward pass, that microbatch) -> (memory, its seed)
SeedFn: TypeAlias = Callable[[Tree, Output, Microbatch], tuple[Tree, Seed]]
# (seed, total, memory) -> the result of running every microbatch forward and backward
AddAll: TypeAlias = Callable[[SeedFn, Tree, Tree], Accumulated]


def one_mean(model: TracedModel, summing: Summing, add_all: AddAll, running: RunningSum) -> Result:
    """Adds each microbatch's gradient times its weight, for a loss that is one weighted mean.

    `add_all` runs the loop over the microbatches, and `running` has the sum to start from.
    """

    def seed(_: None, out: Output, microbatch: Microbatch) -> tuple[None, Seed]:
        weighting = summing.weighting(out.weight, out.value)
        if not model.crosses:
            return None, Seed(weighting, jnp.ones((), summing.dtype))
        factor = trees.zeros_unless(weighting.is_needed, weighting.factor)
        share, common = split_factor(factor, model.options.axes)
        return None, Seed(weighting._replace(factor=common, is_empty=False), share, share == 0)

    return Result(add_all(seed, running.total, None))


def several_means(loss: Loss, summing: Summing, add_all: AddAll, running: RunningSum) -> Result:
    """Adds each microbatch's gradient, for a loss that is a sum of several weighted means.

    With W the total of a term's weights, a microbatch adds `weight / W` of that term's gradient. So
    the totals are counted first. Then one backward pass serves all terms, with those shares as its
    cotangents. `add_all` and `running` are as in `one_mean`.
    """
    totals = _total_weights(loss, summing)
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
        if loss.model.crosses:
            largest = collectives.pmax(largest, loss.model.options.axes)
        cotangents = shares / jnp.where(largest > 0, largest, 1)
        weighting = Weighting(
            out.weight, window_weight * largest, window_weight * value, parts=out.counts
        )
        return None, Seed(weighting, dict(zip(names, cotangents)), dict(zip(names, ~has_weight)))

    return Result(add_all(seed, running.total, None))


def _total_weights(loss: Loss, summing: Summing) -> jax.Array:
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
