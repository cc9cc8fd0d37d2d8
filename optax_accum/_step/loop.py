"""The loop over a batch's microbatches."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import devices
from optax_accum._core.control import conform
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree
from optax_accum._step.objective import Output
from optax_accum._step.reductions import Stacked

Carry = TypeVar("Carry")


def scan_microbatches(
    visit: Callable[[Carry, Tree, jax.Array, Tree], tuple[Carry, Output]],
    carry: Carry,
    stacks: list[Tree],
    model_state: Tree,
    axes: Axes,
) -> tuple[Carry, Tree, list[Stacked]]:
    """Calls `visit(carry, rows, index, model_state)` on every microbatch of `stacks`.

    `visit` gives a weight of 0 to a microbatch that does not count, whose model state is dropped.

    Returns:
        The carry, this device's model state, and each stack's auxiliary values and weights.
    """

    def body(carried: tuple[Carry, Tree], inputs: tuple[Tree, jax.Array]) -> tuple[Tree, Stacked]:
        carry, out = visit(carried[0], *inputs, carried[1])
        model_state = jax.tree.map(
            lambda new, old: lax.select(out.weight > 0, conform(new, old), old),
            out.model_state,
            carried[1],
        )
        return (carry, model_state), Stacked(out.aux, out.weight)

    carried, outputs, start = (carry, devices.vary(model_state, axes)), [], 0
    for stack in stacks:
        stop = start + len(jax.tree.leaves(stack)[0])
        carried, output = lax.scan(body, carried, (stack, jnp.arange(start, stop, dtype=jnp.int32)))
        outputs.append(output)
        start = stop
    return *carried, outputs
