"""Running a window again, at a lower scale, after it overflowed."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import nesting
from optax_accum._core.control import conform, zeros
from optax_accum._core.states import AccumulateState, Outcome
from optax_accum._core.trees import Tree
from optax_accum._transforms.accumulate import buffers
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.accumulate.window import Window


class Run(NamedTuple):
    """What goes into a window, and what comes out of it."""

    params: Tree
    state: AccumulateState
    model_state: Tree
    aux: Tree = None
    terms: Tree = None


def check_can_replay(rules: Rules, state: AccumulateState) -> None:
    if not nesting.leading_scaler(state):
        raise ValueError("max_replays has no scale to lower. Put `dynamic_loss_scale` inside tx.")
    if rules.drop_nonfinite:
        raise ValueError(
            "max_replays runs an overflowed microbatch again, and drop_nonfinite goes on without "
            "it. Choose one."
        )


def replay(
    run_window: Callable[[Window, Run], Run],
    rules: Rules,
    start: Run,
    max_replays: int,
    closes: bool,
) -> tuple[Run, jax.Array]:
    """Runs the window until it no longer overflows, or the scale can go no lower.

    `closes` says whether `run_window` always leaves the window closed.
    """
    first_window = Window.open(rules, start.state)

    def again(carry: tuple[Run, jax.Array]) -> jax.Array:
        run, replays = carry
        scaler = nesting.leading_scaler(run.state)
        assert scaler is not None
        overflowed = (run.state.last_call.outcome == Outcome.NONFINITE) & scaler.skipped
        return (replays < 0) | (overflowed & (scaler.floor_streak == 0) & (replays < max_replays))

    @jax.jit
    def attempt(run: Run) -> Run:
        return run_window(Window.open(rules, run.state).counting_from(first_window), run)

    def body(carry: tuple[Run, jax.Array]) -> tuple[Run, jax.Array]:
        run, replays = carry
        return jax.tree.map(conform, attempt(run._replace(aux=None, terms=None)), run), replays + 1

    types = attempt.eval_shape(start)
    first = jax.tree.map(
        conform, start._replace(aux=zeros(types.aux), terms=zeros(types.terms)), types
    )
    run, replays = lax.while_loop(again, body, (first, jnp.int32(-1)))
    # The loop may carry each device's own slot, but what comes out is the same on all of them.
    settle = buffers.cleared if closes else buffers.as_whole
    return run._replace(state=settle(run.state, types.state)), replays
