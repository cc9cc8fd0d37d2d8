"""The usual loss: one weighted mean."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from optax_accum._core import checks, collectives, devices
from optax_accum._core.trees import Tree
from optax_accum._step.batching.plan import Part
from optax_accum._step.loop import Loop, Output
from optax_accum._step.objectives.base import Model, Objective, Prepared
from optax_accum._transforms.accumulate.books import Microbatch
from optax_accum._transforms.accumulate.window import Window


class HasTerms(Exception):
    """The loss turned out to be a dict, which shows only when it is traced."""


class OneLoss(Objective):
    def read(self, value: Tree, weight: Tree) -> Output:
        if isinstance(value, Mapping) or isinstance(weight, Mapping):
            raise HasTerms
        loss = checks.as_scalar("loss", value, "Reduce it over the microbatch.")
        devices.check_own_loss(loss, self.axes)
        return Output(loss, checks.as_weight(weight))

    def prepare(self, cast: Model, full: Model, loop: Loop, window: Window) -> Prepared:
        rules = window.rules

        def seed(out: Output, _: Part, crosses: bool) -> tuple[Microbatch, jax.Array | float]:
            micro = rules.describe(out.weight, out.value)
            if not crosses:
                return micro, 1.0
            factor = jnp.where(micro.weight > 0, rules.factor(micro.weight), 0)
            share, common = collectives.shares(factor, rules.axes)
            return micro._replace(factor=common), share

        return Prepared(seed)
