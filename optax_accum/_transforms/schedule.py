"""A schedule whose clock is the weight trained on, and a check that it has an effect.

Adam, Lion and Adafactor divide by the size of their input, so a factor before them has no effect.
Nothing in a state shows that. So `check_factor_has_effect` lets the optimizer take a few steps on
stand-ins with one entry for each parameter, while the schedule gives factors that we choose.

A clip after the schedule also ignores a large factor, and yet is correct. It is told apart in two
ways: it passes a tiny factor on, and while it clips, it ignores a sudden change too.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_accum._jaxpr.traced import Traced
from optax_accum._state import order, reader
from optax_accum._state.counters import add_to_tally, as_float, empty_tally
from optax_accum._state.states import WeightScheduleState
from optax_accum._util import checks, trees
from optax_accum._util.trees import Tree


class FixedFactor(NamedTuple):
    """Takes the place of the schedule's state during the check, and dictates its `factor`."""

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
            state.applied_weight, trees.zeros_unless(checks.is_valid_weight(weight), weight)
        )
        factor = jnp.asarray(schedule(as_float(state.applied_weight, float)))
        updates = jax.tree.map(lambda x: x * factor.astype(jnp.result_type(x)), updates)
        return updates, WeightScheduleState(clock._replace(fraction=clock.fraction.astype("f4")))

    return optax.GradientTransformationExtraArgs(init, update)


# RAdam begins to divide in its sixth step.
_STEPS = 8

_TINY = 1e-6

# The factor in each step of each run.
_RUNS = {
    "large": [1.0] * _STEPS,
    "large, halved": [0.5] * _STEPS,
    "large, with a drop": [1.0] * (_STEPS - 1) + [0.25],
    "tiny": [_TINY] * _STEPS,
    "tiny, halved": [_TINY / 2] * _STEPS,
}


def check_factor_has_effect(tx: optax.GradientTransformation, grads: Tree, state: Tree) -> None:
    """Raises `ValueError` if `tx` cancels the factor of a `scale_by_weight_schedule` inside it.

    Args:
        tx: The optimizer, which need not have such a schedule.
        grads: A gradient or the parameters. Only the tree structure and the ranks are read.
        state: The state of `tx`, which shows whether anything follows the schedule.
    """
    if not order.has_transformation_after_weight_schedule(state):
        return
    leaves, structure = jax.tree.flatten(grads)
    if _undoes_factor(tx, structure, tuple(map(np.ndim, leaves))):
        raise ValueError(
            "`scale_by_weight_schedule` comes before an optimizer that undoes its scaling, as "
            "Adam, Lion and Adafactor do, for some or all of the parameters. Chain it last, as "
            "in chain(adamw(1.0), the_schedule)."
        )


@functools.lru_cache(maxsize=16)
def _undoes_factor(tx: optax.GradientTransformation, structure: Any, ranks: tuple[int]) -> bool:
    """Whether `tx` cancels the schedule's factor, for parameters of this tree structure and ranks.

    It is false if the optimizer cannot be tried on stand-ins.
    """
    stand_ins = structure.unflatten(np.ones((1,) * rank, np.float32) for rank in ranks)
    # JAX's traces and meshes belong to a thread, so a new one computes real values in any context.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            responses = thread.submit(_responses, tx, stand_ins).result()
        except Exception:  # It needs real shapes, keywords or devices, so nothing is known.
            return False
    if responses is None:
        return False

    def is_unchanged(run: str, other: str, tolerance: float) -> np.ndarray:
        return abs(responses[other] - responses[run]) < tolerance * abs(responses[run])

    ignores_large = is_unchanged("large", "large, halved", 0.1)
    ignores_tiny = is_unchanged("tiny", "tiny, halved", 0.1)
    follows_a_drop = ~is_unchanged("large", "large, with a drop", 0.01)
    return bool((ignores_large & (ignores_tiny | follows_a_drop)).any())


def _responses(tx: optax.GradientTransformation, params: Tree) -> dict[str, np.ndarray] | None:
    """Measures how the optimizer's last update responds to the factors of each of the `_RUNS`.

    Each run is made twice: once with its factors in place of those of `scale_by_weight_schedule`,
    and once with their negatives. The difference of the two updates leaves out whatever does not
    pass through the schedule.

    Returns:
        For the name of each run, that difference as a `[leaves]` array. `None` if the optimizer has
        side effects, since it must then not be run.
    """
    update, kinds = optax.with_extra_args_support(tx).update, (WeightScheduleState, FixedFactor)

    def with_factor(factor: jax.Array, state: Tree) -> Tree:
        return reader.map_outermost(lambda _: FixedFactor(factor), kinds, state)

    def step(state: Tree, factor: jax.Array) -> tuple[Tree, jax.Array]:
        updates, state = update(params, with_factor(factor, state), params, weight=1, value=1.0)
        return state, jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(updates)])

    def last_update(factors: jax.Array) -> jax.Array:
        return jax.lax.scan(step, with_factor(factors[0], tx.init(params)), factors)[1][-1]

    params = jax.tree.map(jnp.asarray, params)
    factors = np.array([*_RUNS.values()], np.float32)
    traced = Traced.from_function(last_update, factors[0])
    if traced.has_effects:
        return None
    run = jax.jit(traced)
    return {name: np.asarray(run(x) - run(-x)) for name, x in zip(_RUNS, factors)}
