"""What the step needs to know of a loss, whatever its form, and the usual form: one mean."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from optax_accum._core import trees
from optax_accum._core.trees import Tree
from optax_accum._metrics import Term
from optax_accum._step.batching.plan import Microbatch
from optax_accum._step.loss import Loss
from optax_accum._step.results import Output
from optax_accum._transforms.summing import Summing, Weighting, split_factor


class Seed(NamedTuple):
    """Where one microbatch's backward pass starts.

    Attributes:
        weighting: How its gradient enters the sum.
        cotangent: That of the loss's value, without the loss scale.
        empty: If the pass serves several losses, a flag for each that must add nothing.
    """

    weighting: Weighting
    cotangent: Tree
    empty: Tree = None


class Objective(NamedTuple):
    """What is learnt from the whole batch, before any microbatch is differentiated.

    Attributes:
        seed: Gives each microbatch its `Seed`.
        extras: Values for each row, which `seed` finds in its microbatch.
        gradient: A scaled, weighted gradient that belongs to no microbatch.
        crosses: Whether the backward pass that gave it crosses devices.
        aux: Auxiliary values of the whole batch.
        terms: Terms of the whole batch.
    """

    seed: Callable[[Output, Microbatch], Seed]
    extras: Tree = None
    gradient: Tree = None
    crosses: bool = False
    aux: Tree = None
    terms: dict[str, Term] | None = None


def one_mean(loss: Loss, summing: Summing) -> Objective:
    def seed(out: Output, _: Microbatch) -> Seed:
        weighting = summing.weighting(out.weight, out.value)
        if not loss.crosses:
            return Seed(weighting, jnp.ones((), summing.dtype))
        factor = trees.keep_if(weighting.is_needed, weighting.factor)
        share, common = split_factor(factor, loss.options.axes)
        return Seed(weighting._replace(factor=common, is_empty=False), share, empty=share == 0)

    return Objective(seed)
