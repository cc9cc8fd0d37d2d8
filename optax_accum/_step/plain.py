"""A `tx` without `accumulate`. Its window lasts for one call of the step, and is never stored."""

import jax
import jax.numpy as jnp
import optax

from optax_accum._core import reader, trees
from optax_accum._core.partition import Partition
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState
from optax_accum._metrics import Metrics
from optax_accum._transforms import unrounded
from optax_accum._transforms.accumulate.accumulator import Accumulator
from optax_accum._transforms.accumulate.api import accumulate
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.pipeline import Pipeline

APART = (
    "The step runs under pmap or shard_map over {}, and each device would train by itself. Wrap "
    "the optimizer in accumulate(optimizer, 1, axis_name=...), or use jit with data_axis."
)
OUTERMOST = (
    "`accumulate` must be the outermost wrapper of tx, with its own `update`, as in "
    "accumulate(dynamic_loss_scale(chain_or_partition), accumulation_steps)."
)


def open_window(
    tx: optax.GradientTransformation, parts: Partition, state: optax.OptState
) -> tuple[Rules, AccumulateState]:
    """What `accumulate(tx, 1)` would have for this call, around the state of `tx`."""
    _check(state)
    params = parts.floats
    unrounded.warn_of_parameters(params, state)
    end = Pipeline.of(accumulate(tx, 1, dtype=trees.working_dtype(params))).end
    assert isinstance(end, Accumulator)
    return end.rules, end.around(state, trees.on_device(params))


def without_window(m: Metrics) -> Metrics:
    """Leaves out the lifetime counts, which would be those of one call."""
    assert m.total_rejected is not None
    # Nothing else would be left to tell of a microbatch that was rejected for its weight.
    loss = jnp.where(m.total_rejected > 0, jnp.nan, m.loss)
    counters = "window accumulation lifetime_weight total_rejected total_dropped"
    return m.replace(loss=loss, **dict.fromkeys(counters.split()))


def _check(state: optax.OptState) -> None:
    if States(state).accumulators:
        raise TypeError(
            f"The state holds an `accumulate`, but tx does not begin with one. {OUTERMOST} To go "
            "on without it, move the run with optax_accum.carry_over(state, tx.init(params))."
        )
    if reader.outermost(state, optax.MultiStepsState):
        raise TypeError(
            "tx holds optax.MultiSteps, which would average whole batches without their weights. "
            "make_step accumulates by itself, so pass it the optimizer that MultiSteps wraps."
        )
    if axes := jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(APART.format(axes))
