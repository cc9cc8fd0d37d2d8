"""The fused step: one call is one window."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_accum import (
    _axes,
    _checks,
    _collectives,
    _control,
    _nesting,
    _overwritten,
    _reductions,
    _trees,
    _window,
)
from optax_accum._accumulator import Accumulator, store_sum, stored_sum
from optax_accum._gate import wrapper_of
from optax_accum._gradients import split_floats, to_compute_dtype
from optax_accum._loss_fn import adapt, check_keywords
from optax_accum._metrics import metrics
from optax_accum._scan import scan_microbatches
from optax_accum._split import split
from optax_accum._states import AccumulateState, Outcome
from optax_accum._trees import Tree


class _Run(NamedTuple):
    """What goes into a window, and what comes out of it."""

    params: Tree
    state: AccumulateState
    total: Tree
    model_state: Tree
    aux: Tree = None


def make_step(
    loss_fn: Callable[..., tuple[Any, ...]],
    tx: optax.GradientTransformation,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
    aux_reduction: Tree = "mean",
    keep_float32: Tree | Callable[[Tree], Tree] = False,
    max_replays: int = 0,
    direct_add: bool = True,
) -> Callable[..., tuple[Any, ...]]:
    """Makes `step(params, state, batch) -> (params, state, metrics)`, for you to jit.

    One call scans `batch` in microbatches and closes the window, whatever `accumulation_steps` and
    `target_weight` say. It uses the state and the rules of `tx.update`, so a run can move between
    the two, and a window that is open when the call begins is finished by it.

    `step` takes two more keywords, and passes any others to the inner optimizer:

    - `key`: `loss_fn` gets `key=`, a distinct one for each microbatch and device.
    - `model_state`: `loss_fn` gets `model_state=` and returns the new one last; so does `step`.
      It is left as it was by a microbatch of zero weight, and by a window that is not applied.

    Args:
        loss_fn: `loss_fn(params, microbatch)` returns `(loss, weight)`, or `(loss, weight, aux)`.
        tx: A transformation whose outermost wrapper is `accumulate`.
        microbatch_size: The rows in a microbatch; under `pmap` or `shard_map`, on one device. By
            default the batch is cut into `accumulation_steps` parts. Rows need not divide evenly.
        has_aux: Whether `loss_fn` returns `aux`. Its reduction is in `metrics.aux`.
        aux_reduction: `"mean"` (weighted), `"sum"` or `"max"`; or a tree of these that is a prefix
            of `aux`. Microbatches of zero weight take no part. A sum of 32-bit integers is a
            float, so that it cannot wrap.
        keep_float32: As in `value_and_grad`.
        max_replays: On overflow, how often to back off and run the window again in the same call.
            Each overflow counts in `total_skipped`, and the data counts once.
        direct_add: Has no effect, and is accepted so that programs which pass it keep working.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.accumulate(optax.sgd(1.0), accumulation_steps=2)
        >>> step = jax.jit(oa.make_step(lambda p, x: (jnp.mean(p * x), len(x)), tx))
        >>> params = jnp.zeros(())
        >>> params, state, m = step(params, tx.init(params), jnp.array([1.0, 2.0, 6.0]))
        >>> print(params, m.weight)
        -3.0 3.0
    """
    accumulator = wrapper_of(getattr(tx, "update", None))
    if not isinstance(accumulator, Accumulator):
        raise TypeError(
            "`make_step` needs `accumulate` as the outermost wrapper of tx. Move the rest inside "
            "it, as in accumulate(dynamic_loss_scale(chain_or_partition), accumulation_steps)."
        )
    steps = int(accumulator.steps) if isinstance(accumulator.steps, numbers.Integral) else None
    if microbatch_size is not None:
        _checks.check_count("microbatch_size", microbatch_size)
    elif steps is None:
        raise ValueError(
            "A schedule or a target_weight does not say how to cut a batch. Pass microbatch_size, "
            "or give `accumulate` an int for accumulation_steps."
        )
    reductions = _reductions.as_reductions(aux_reduction)
    _checks.check_count("max_replays", max_replays, minimum=0)
    axes = accumulator.axes

    def step(
        params: Tree,
        state: AccumulateState,
        batch: Tree,
        *,
        key: jax.Array | None = None,
        model_state: Tree = None,
        **extra_args: Any,
    ) -> tuple[Any, ...]:
        accumulator.check_state(state)
        check_keywords(loss_fn, extra_args)
        floats, rebuild = split_floats(params)
        shapes = state.gradient_shapes()
        like = _trees.with_zeros(_trees.trained(floats), shapes, params)
        _trees.check_gradients(like, shapes)
        moving = _trees.on_device(_trees.with_updates(params, like))
        split_over = _collectives.split_axes(
            _trees.trained(moving), state.window.total_weight, axes
        )
        stacks = split(jax.tree.map(jnp.asarray, batch), steps, microbatch_size)

        def run_window(run: _Run) -> _Run:
            compute = to_compute_dtype(split_floats(run.params)[0], run.state, keep_float32)
            loss = adapt(loss_fn, has_aux, key, axes, lambda p: rebuild(_with(compute, p)))
            state, total, model_state, outputs, crosses = scan_microbatches(
                accumulator,
                loss,
                _trees.trained(compute),
                run.params,
                run.state,
                run.total,
                stacks,
                run.model_state,
            )
            # Without a collective, parameters that differ by device can only be copies.
            own = split_over if crosses else None
            any_own = tuple(axis for axis in axes if any(axis in leaf for leaf in own or ()))
            total = _overwritten.over_devices(total, axes, own)
            params, total, state = accumulator.close(
                state,
                total,
                True,
                run.params,
                True,
                extra_args,
                apply=True,
                reduced=True,
                split=any_own,
            )
            own_weight = jnp.concatenate([weights for _, weights in outputs]).sum()
            model_state = jax.tree.map(
                lambda new, old: lax.select(state.last_call.outcome == Outcome.APPLIED, new, old),
                _reductions.merge_model_state(model_state, own_weight, axes),
                run.model_state,
            )
            aux = _reductions.reduce_aux(outputs, reductions, axes)
            return _Run(params, state, total, model_state, aux)

        run = _Run(moving, *_take_sum(state, like), jax.tree.map(jnp.asarray, model_state))
        if max_replays:
            _check_can_replay(accumulator, state)
            run, replays = _replay(run_window, run, max_replays, axes)
        else:
            run, replays = run_window(run), None
        owners = None if state.owners is None else _window.whole_sum_owner()
        state = store_sum(run.state._replace(buffer=state.buffer, owners=owners), run.total)
        params = jax.tree.map(lambda old, new: old if new is None else new, params, run.params)
        result = params, state, metrics(state).replace(aux=run.aux, replays=replays)
        return result if model_state is None else (*result, run.model_state)

    return step


def _with(params: Tree, trained: Tree) -> Tree:
    """`params` with its trained part replaced."""
    return params._replace(fast=trained) if isinstance(params, optax.LookaheadParams) else trained


def _take_sum(state: AccumulateState, floats: Tree) -> tuple[AccumulateState, Tree]:
    """Takes this device's sum out of the state."""
    if state.owners is not None:
        state, verdict = _window.admit(state, _window.Microbatch(jnp.int32(0), None, present=False))
        total = _trees.keep_if(verdict.keep, stored_sum(state))
    elif state.has_buffer:
        total = stored_sum(state)
    else:
        total = _zero_sum(state, floats)
    return state._replace(buffer=None, owners=None), total


def _zero_sum(state: AccumulateState, floats: Tree) -> Tree:
    return _trees.cast(
        optax.tree.zeros_like(_trees.on_device(_trees.trained(floats))), state.window.dtype.dtype
    )


def _check_can_replay(accumulator: Accumulator, state: AccumulateState) -> None:
    if not _nesting.leading_scaler(state):
        raise ValueError("max_replays has no scale to lower. Put `dynamic_loss_scale` inside tx.")
    if accumulator.drop_nonfinite:
        raise ValueError(
            "max_replays runs an overflowed microbatch again, and drop_nonfinite goes on without "
            "it. Choose one."
        )


def _replay(
    run_window: Callable[[_Run], _Run], start: _Run, max_replays: int, axes: _axes.Axes
) -> tuple[_Run, jax.Array]:
    """Runs the window until it no longer overflows, or the scale can go no lower."""

    def again(carry: tuple[_Run, jax.Array]) -> jax.Array:
        run, replays = carry
        scaler = _nesting.leading_scaler(run.state)
        assert scaler is not None
        overflowed = (run.state.last_call.outcome == Outcome.NONFINITE) & scaler.skipped
        return (replays < 0) | (overflowed & (scaler.floor_streak == 0) & (replays < max_replays))

    @jax.jit
    def attempt(run: _Run) -> _Run:
        run = run_window(run._replace(state=run.state._replace(totals=start.state.totals)))
        return run._replace(total=_axes.vary(run.total, axes))

    def body(carry: tuple[_Run, jax.Array]) -> tuple[_Run, jax.Array]:
        return attempt(carry[0]._replace(aux=None)), carry[1] + 1

    first = start._replace(total=_axes.vary(start.total, axes))
    first = first._replace(aux=_control.zeros(attempt.eval_shape(first).aux))
    run, replays = lax.while_loop(again, body, (first, jnp.int32(-1)))
    if axes:  # The loop carries each device's own sum, but the state goes out like the parameters.
        run = run._replace(total=_zero_sum(run.state, run.params))
    return run, replays
