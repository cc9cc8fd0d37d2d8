"""One pass over a batch's microbatches, with the model's state going from each to the next."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax

from optax_accum._core import devices
from optax_accum._core.control import conform
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree
from optax_accum._metrics import Term
from optax_accum._step.batching.plan import Carry, Part, Plan


class Output(NamedTuple):
    """What the user's function gives on one microbatch, or on all of them.

    Attributes:
        value: What is differentiated: the loss, a dict of losses, or tagged features.
        weight: The microbatch's weight.
        aux: The tagged auxiliary values, if any.
        model_state: The model's new state, if it has one.
        terms: Each term's mean loss and weight, if the loss has terms.
    """

    value: Tree
    weight: jax.Array
    aux: Tree = None
    model_state: Tree = None
    terms: dict[str, Term] | None = None


@dataclasses.dataclass(frozen=True)
class Loop:
    """Every pass starts from `model_state`. Unless it `advances`, so does every microbatch."""

    plan: Plan
    model_state: Tree
    axes: Axes
    advances: bool = True

    def run(
        self,
        visit: Callable[[Carry, Part, Tree], tuple[Carry, Output]],
        carry: Carry,
        beside: Tree = None,
    ) -> tuple[Carry, Output]:
        """Calls `visit(carry, part, model_state)` on every microbatch.

        `visit` gives a weight of 0 to a microbatch that does not count, whose model state is
        dropped. The outputs are collected as `Plan.loop` says, with this device's last model state.
        """

        def body(carried: tuple[Carry, Tree], part: Part) -> tuple[Tree, Output]:
            carry, state = carried
            carry, out = visit(carry, part, state if self.advances else self.model_state)
            if self.advances:
                state = jax.tree.map(
                    lambda new, old: lax.select(out.weight > 0, conform(new, old), old),
                    out.model_state,
                    state,
                )
            return (carry, state), out._replace(model_state=None)

        start = devices.vary(self.model_state, self.axes) if self.advances else None
        (carry, model_state), outputs = self.plan.loop(body, (carry, start), beside)
        return carry, outputs._replace(model_state=model_state)
