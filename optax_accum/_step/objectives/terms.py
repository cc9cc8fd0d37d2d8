"""A loss that is a sum of weighted means, each over a count of its own.

With W the total of a term's weights, a microbatch adds `weight / W` of that term's gradient. So the
totals are counted first. Then one backward pass serves all terms, with those shares as cotangents.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from optax_accum._core import checks, devices, trees
from optax_accum._core.trees import Tree
from optax_accum._step.batching.plan import Part
from optax_accum._step.loop import Loop, Output
from optax_accum._step.objectives.base import Model, Objective, Prepared
from optax_accum._transforms.accumulate.books import Microbatch
from optax_accum._transforms.accumulate.window import Window


class Terms(Objective):
    whole_window = "a loss with terms"

    def read(self, value: Tree, weight: Tree) -> Output:
        _check_names(value, weight)
        losses = as_losses(value)
        weights = {name: checks.as_weight(weight[name], f"weight[{name!r}]") for name in losses}
        for loss in losses.values():
            devices.check_own_loss(loss, self.axes)
        # A count stays an integer, so that the lifetime total is exact.
        counts = not any(map(trees.is_inexact, weights.values()))
        every = jnp.stack([x.astype(int if counts else float) for x in weights.values()])
        total = jnp.where(checks.is_valid_weight(every).all(), every.sum(), -1)
        terms = {name: self.as_term(losses[name], weights[name]) for name in losses}
        return Output(losses, total, terms=terms)

    def prepare(self, cast: Model, full: Model, loop: Loop, window: Window) -> Prepared:
        rules = window.rules
        totals = self._count(cast.build(cast.trained), loop, rules.dtype)
        whole = totals.sum()

        def seed(out: Output, _: Part, crosses: bool) -> tuple[Microbatch, Tree]:
            names, weights = sorted(out.value), _weights(out, rules.dtype)
            present = (weights > 0) & (totals > 0)
            shares = trees.keep_if(present, rules.factor(weights) / jnp.where(present, totals, 1))
            losses = jnp.stack([out.value[name].astype(rules.dtype) for name in names])
            loss = trees.keep_if(present, shares * losses).sum()
            # The largest cotangent is 1, as for one loss, so float16 keeps its range.
            largest = jax.lax.stop_gradient(shares.max())
            largest = devices.largest(largest, self.axes) if crosses else largest
            cotangents = shares / jnp.where(largest > 0, largest, 1)
            micro = Microbatch(out.weight, whole * loss, factor=whole * largest)
            return micro, dict(zip(names, cotangents))

        return Prepared(seed)

    def _count(self, model: Tree, loop: Loop, dtype: jax.typing.DTypeLike) -> jax.Array:
        """Each term's total weight. Unless the weights depend on it, the model is dead code."""

        def visit(_: None, part: Part, model_state: Tree) -> tuple[None, Output]:
            out = self.microbatch(model, part, model_state)
            # The window will reject this microbatch on all devices, if its weight is bad on one.
            accepted = ~devices.anywhere(out.weight < 0, self.axes)
            keep = functools.partial(trees.keep_if, accepted)
            return None, Output(keep(_weights(out, dtype)), keep(out.weight), None, out.model_state)

        return jax.lax.stop_gradient(
            devices.total(loop.run(visit, None)[1].value.sum(0), self.axes)
        )


def as_losses(losses: Mapping[str, Tree]) -> dict[str, jax.Array]:
    if not losses or not all(isinstance(name, str) for name in losses):
        raise ValueError(f"The terms are {list(losses)}. Return one or more, named by strings.")
    for name, loss in losses.items():
        checks.as_scalar(f"loss[{name!r}]", loss, "Reduce it over the rows.")
        if not trees.is_inexact(loss):
            raise TypeError(f"loss[{name!r}] is not a float. Return it where the loss goes.")
    return {name: jnp.asarray(loss) for name, loss in losses.items()}


def _weights(out: Output, dtype: jax.typing.DTypeLike) -> jax.Array:
    assert out.terms
    return jnp.stack([out.terms[name].weight.astype(dtype) for name in sorted(out.terms)])


def _check_names(losses: Tree, weights: Tree) -> None:
    def names(x: Tree) -> str:
        return f"has the keys {sorted(map(str, x))}" if isinstance(x, Mapping) else "is no dict"

    both = isinstance(losses, Mapping) and isinstance(weights, Mapping)
    if not both or losses.keys() != weights.keys():
        raise ValueError(
            f"The loss {names(losses)}, but the weight {names(weights)}. Return two dicts with the "
            "same keys, so that each term has its own weight."
        )
