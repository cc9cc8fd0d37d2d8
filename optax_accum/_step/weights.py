"""Combining microbatches by what their loss is a mean over, where that is not their weight."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import devices, graphs, trees
from optax_accum._step.batching.plan import Microbatch, Plan
from optax_accum._step.divisors import Divisor
from optax_accum._step.results import Output
from optax_accum._step.trace import Inputs, Trace


@dataclasses.dataclass(frozen=True)
class Counter:
    """For the loss or each term, `needed` says that its divisor is known, and not its weight."""

    needed: tuple[bool, ...]
    packs: bool
    found: dict[Trace, list[Divisor | None]]

    @classmethod
    def of(cls, traces: list[Trace], packs: bool) -> Self | None:
        """`None` where the reported weights serve, so that a right loss costs nothing."""

        def is_needed(*pairs: tuple[Divisor | None, graphs.Node]) -> bool:
            known = [(x, weight) for x, weight in pairs if x and "model_state" not in weight.labels]
            if len(known) < len(pairs) or any(x.unit != known[0][0].unit for x, _ in known):
                return False
            numbers = [(x.total.number, weight.number) for x, weight in known]
            if all(a and b is not None for a, b in numbers):
                return len({b / a for a, b in numbers}) > 1  # type: ignore[operator]
            return not all(x.is_same_as(weight) for x, weight in known)

        found = [trace.divisors(packs) for trace in traces]
        divisors = {trace: [x for x, _ in pairs] for trace, pairs in zip(traces, found)}
        needed = tuple(map(is_needed, *found))
        return cls(needed, packs, divisors) if any(needed) else None

    def __call__(self, trace: Trace, inputs: Inputs, weights: jax.Array) -> jax.Array:
        """The terms' denominators, and their totals. Where not needed, both are the `weights`."""
        if trace not in self.found:
            self.found[trace] = [x for x, _ in trace.divisors(self.packs)]
        columns = [
            graphs.evaluate(divisor, jax.tree.leaves(inputs))
            if needed and divisor
            else [weight] * 2
            for needed, divisor, weight in zip(self.needed, self.found[trace], weights)
        ]
        found = jnp.array([[jnp.asarray(x, float).reshape(()) for x in pair] for pair in columns]).T
        return lax.stop_gradient(trees.keep_if(weights > 0, found))


def of_terms(out: Output) -> jax.Array:
    """The reported weight of the loss, or of each term."""
    return jnp.atleast_1d(out.exact_weight).astype(float)


def rates(
    plan: Plan, count: Callable[[Microbatch], tuple[jax.Array, jax.Array]], axes: devices.Axes
) -> jax.Array:
    """For each term, the batch's reported weight for one unit of its denominator; 0 without any.

    `count` gives a microbatch's weights, and what a `Counter` makes of them.
    """
    _, (weights, found) = plan.loop(lambda _, microbatch: (None, count(microbatch)), None)
    weight, total = devices.total((weights.sum(0), found[:, 1].sum(0)), axes)
    # That is the whole batch's denominator, if there is a floor under the count.
    total = jnp.maximum(total, devices.largest(found[:, 0].max(0), axes))
    return lax.stop_gradient(jnp.where(total > 0, weight / jnp.where(total > 0, total, 1), 0))
