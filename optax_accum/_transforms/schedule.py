"""A schedule whose clock is the weight trained on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_accum._core import checks, trees
from optax_accum._core.counters import add_to_tally, as_float, empty_tally
from optax_accum._core.states import WeightScheduleState


class FixedFactor(NamedTuple):
    """Takes the place of the state while `schedule_probe.py` tries an optimizer."""

    factor: jax.Array


def scale_by_weight_schedule(
    schedule: Callable[[jax.Array], ArrayLike],
) -> optax.GradientTransformationExtraArgs:
    """Like `optax.scale_by_schedule`, but its clock is the weight of all earlier applied updates.

    Inside `accumulate` it is told each window's weight, and a skipped window does not count.
    Alone, it reads `weight=` from each call of `update`. The clock is a counter that is exact to
    2**64. A window's weight is exact up to 2**24, and rounded to `accumulate`'s dtype above that.

    Args:
        schedule: A function of that weight, which it gets as a float. Write a large number of
            tokens as a float too, as in `optax.linear_schedule(1e-3, 0.0, 1e13)`.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> by_tokens = oa.scale_by_weight_schedule(optax.linear_schedule(1.0, 0.0, 400))
        >>> tx = oa.accumulate(optax.chain(optax.sgd(1.0), by_tokens), accumulation_steps=1)
        >>> state = tx.init(jnp.zeros(()))
        >>> for tokens in [100, 200, 50]:
        ...     update, state = tx.update(1.0, state, weight=tokens)
        ...     print(update)
        -1.0
        -0.75
        -0.25
    """
    if not callable(schedule):
        raise TypeError(f"schedule={schedule!r} is no function. For a constant, use optax.scale.")
    try:
        jax.eval_shape(schedule, jax.ShapeDtypeStruct((), jnp.float32))
    except OverflowError as error:
        raise ValueError(
            "The schedule holds an int that is too large for JAX. Write it as a float, as in 1e13."
        ) from error

    def init(params: optax.Params) -> WeightScheduleState:
        return WeightScheduleState(empty_tally(jnp.float32))

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        if isinstance(state, FixedFactor):
            return optax.tree.scale(state.factor, updates), state
        assert isinstance(state, WeightScheduleState)
        if extra_args.get("weight") is None:
            raise TypeError(
                "scale_by_weight_schedule has no weight to count. Put it inside `accumulate`, or "
                "if there is none, pass weight= to `update`."
            )
        weight = checks.as_weight(extra_args["weight"])
        weight = weight if weight.dtype == jnp.int32 else weight.astype(float)
        clock = add_to_tally(
            state.applied_weight, trees.keep_if(checks.is_valid_weight(weight), weight)
        )
        factor = jnp.asarray(schedule(as_float(state.applied_weight, float)))
        updates = jax.tree.map(lambda x: x * factor.astype(jnp.result_type(x)), updates)
        return updates, WeightScheduleState(clock._replace(fraction=clock.fraction.astype("f4")))

    return optax.GradientTransformationExtraArgs(init, update)
