"""Running a window again, at a lower scale, after it overflowed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core.control import conform, zeros
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, Outcome
from optax_accum._step.loss import Form
from optax_accum._step.window_run import Run
from optax_accum._transforms.accumulate import sums
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.accumulate.window import Window


def check_can_replay(rules: Rules, state: AccumulateState) -> None:
    if not States(state.inner_state).leading_scaler:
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
) -> tuple[Run, jax.Array]:
    """Runs the window until it no longer overflows, or the scale can go no lower."""
    first_window = Window.open(rules, start.state)

    def again(carry: tuple[Run, jax.Array]) -> jax.Array:
        run, replays = carry
        scaler = States(run.state.inner_state).leading_scaler
        assert scaler is not None
        overflowed = (run.state.last_call.outcome == Outcome.NONFINITE) & scaler.skipped
        return (replays < 0) | (overflowed & (scaler.floor_streak == 0) & (replays < max_replays))

    @jax.jit
    def attempt(run: Run) -> Run:
        return run_window(Window.open(rules, run.state).counting_from(first_window), run)

    def body(carry: tuple[Run, jax.Array]) -> tuple[Run, jax.Array]:
        run, replays = carry
        return jax.tree.map(conform, attempt(Run(run.params, run.state)), run), replays + 1

    types = attempt.eval_shape(start)
    first = jax.tree.map(conform, Run(start.params, start.state, *zeros(types[2:])), types)
    run, replays = lax.while_loop(again, body, (first, jnp.int32(-1)))
    # The loop may carry each device's own part, but what comes out is the same on all of them.
    may_be_open = types.form.content is not Form.MEAN
    state = sums.of(run.state).same_everywhere(types.state, may_be_open)
    return run._replace(state=state), replays
