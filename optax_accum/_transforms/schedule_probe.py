"""Finding out whether an optimizer undoes the factor of a `scale_by_weight_schedule` inside it.

Adam, Lion and Adafactor divide by the size of their input, so a factor before them has no effect.
Nothing in a state shows that. So the optimizer takes a few steps on stand-ins with one entry for
each parameter, while the schedule gives factors that we choose.

A clip after the schedule also ignores a large factor, and yet is correct. It is told apart in two
ways: it passes a tiny factor on, and while it clips, it ignores a sudden change too.
"""

import concurrent.futures
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_accum._core import reader
from optax_accum._core.states import WeightScheduleState
from optax_accum._core.trees import Tree
from optax_accum._jaxpr.traced import Traced
from optax_accum._transforms import order
from optax_accum._transforms.schedule import FixedFactor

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
    if not order.has_link_after_weight_schedule(state):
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
