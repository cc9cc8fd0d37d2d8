"""The usual loss: one weighted mean."""

import jax.numpy as jnp

from optax_accum._core import collectives
from optax_accum._step.batching.plan import Part
from optax_accum._step.loss import Loss
from optax_accum._step.objectives.prepared import Prepared, Seed
from optax_accum._step.results import Output
from optax_accum._transforms.accumulate.rules import Rules


def prepare(loss: Loss, rules: Rules) -> Prepared:
    def seed(out: Output, _: Part) -> Seed:
        micro = rules.describe(out.weight, out.value)
        if not loss.crosses:
            return Seed(micro, jnp.ones((), rules.dtype))
        factor = jnp.where(micro.weight > 0, rules.factor(micro.weight), 0)
        share, common = collectives.shares(factor, loss.options.axes)
        return Seed(micro._replace(factor=common), share, empty=share == 0)

    return Prepared(seed)
