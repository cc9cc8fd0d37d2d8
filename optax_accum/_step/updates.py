"""Handing a batch's gradient to the optimizer, with a window of `accumulate` or without one."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._state import reasons, sums
from optax_accum._state.metrics import Metrics, describe, metrics
from optax_accum._state.reader import States
from optax_accum._state.reasons import Reason
from optax_accum._state.states import AccumulateState, LastCall, Outcome
from optax_accum._step.data_axis import DataAxis
from optax_accum._step.gradient import Start, Summary, batch_gradient
from optax_accum._step.model import Arguments, Form
from optax_accum._step.options import Options
from optax_accum._step.whole_batch import LossFn
from optax_accum._transforms import mean
from optax_accum._transforms.call import Call, Keywords
from optax_accum._transforms.pipeline import Pipeline
from optax_accum._transforms.summing import Summing
from optax_accum._transforms.window import Window, WindowRules
from optax_accum._util import checks, parameters, trees
from optax_accum._util.trees import Tree


class Update(NamedTuple):
    """The new values of the parameters that the optimizer moves, and all else that a call gives."""

    params: Tree
    state: optax.OptState
    metrics: Metrics
    summary: Summary


@dataclasses.dataclass(frozen=True, eq=False)
class Updater:
    """One call of a step. Its methods take the parameters that move, and the optimizer's state."""

    loss_fn: LossFn
    options: Options
    arguments: Arguments
    keywords: Keywords

    def with_optimizer(self, optimizer: Pipeline, params: Tree, state: optax.OptState) -> Update:
        summing, scaler = Summing(trees.working_dtype(params)), States(state).leading_scaler
        scale = jnp.array(scaler.current_scale if scaler else 1, summing.dtype)
        total, summary, _ = self._gradient(summing, params, Start(scale))
        found = summary.counts.sums
        last = LastCall(jnp.int32(0), found.loss_sum, found.loss_weight, found.weight)

        def update(summed: mean.Sum, call: Call, state: Tree) -> Tree:
            decision, call = mean.divide(summed, jnp.array(True), call, state, lazily=True)
            return mean.update_if_finite(optimizer, call, state, decision, summed.loss_scale)

        given = (
            mean.Sum(total, found.weight, scale),
            self._call(params, summary, last.mean_loss()),
            state,
        )
        new_params, state, outcome = self._on_mesh(update, given, (params, state, last.outcome))
        params = _undo_assignments(outcome, summary, new_params, params)
        scaler = States(state).leading_scaler
        skipped = (outcome == Outcome.NONFINITE) & (scaler.skipped if scaler else False)
        return Update(
            params, state, describe(state, last._replace(outcome=outcome), skipped), summary
        )

    def with_window(
        self, rules: WindowRules, first: AccumulateState, params: Tree, state: AccumulateState
    ) -> Update:
        """`first` is the state before any replay, so that data which is run again counts once."""
        window, totals = (
            Window.from_state(rules, state),
            Window.from_state(rules, first).state.totals,
        )
        window = window.replace(state=window.state._replace(totals=totals))
        floats = parameters.trained(trees.only_floats(params))
        start = Start(
            loss_scale=state.window.loss_scale,
            total=None
            if window.total is None
            else parameters.select_differentiated(window.total, floats),
            is_open=window.state.window.total_weight > 0,
            number=totals.total_micro_batches,
        )
        like = jax.eval_shape(lambda: floats)
        summing = rules.summing_for(Call(like, params, self.keywords), state)
        total, summary, split = self._gradient(summing, params, start)
        _check_not_open(summary.form, first)
        blocked, rejected = summary.reason == Reason.OPEN_WINDOW, reasons.rejects(summary.reason)
        counts, refused = summary.counts, jnp.where(rejected, summary.counts.microbatches, 0)
        window = window.discarded_if(rejected & ~blocked).with_rejected(refused)
        window = window.with_microbatches(
            counts._replace(microbatches=counts.microbatches - refused),
            parameters.with_integer_zeros(total, sums.layout_of(state).shapes(floats), params),
        )
        window = window.replace(is_reduced=True, split_axes=split)
        given = window, ~blocked, self._call(params, summary, window.mean_loss)
        new_params, state = self._on_mesh(Window.close_if, given, (params, state))
        m = metrics(state)
        params = _undo_assignments(m.outcome, summary, new_params, params)
        return Update(params, state, m.replace(loss=jnp.where(blocked, jnp.nan, m.loss)), summary)

    def _gradient(self, summing: Summing, params: Tree, start: Start) -> Tree:
        arguments = self.arguments._replace(params=parameters.merge(self.arguments.params, params))
        return batch_gradient(self.loss_fn, self.options, summing, arguments, start)

    def _call(self, params: Tree, summary: Summary, loss: jax.Array) -> Call:
        """As in plain NNX, the update is added to what the loss has assigned to a parameter."""
        if summary.assigned is not None:
            params = jax.tree.map(match_type, parameters.merge(params, summary.assigned), params)
        return Call(None, params, self.keywords | {"value": loss}, applies=True)

    def _on_mesh(self, function: Callable[..., Tree], given: Tree, like: Tree) -> Tree:
        data_axis = DataAxis.find(self.options, self.arguments)
        return data_axis.left_to_compiler(function, given, like) if data_axis else function(*given)


def _undo_assignments(outcome: jax.Array, summary: Summary, new: Tree, old: Tree) -> Tree:
    """The `new` parameters, without what the loss has assigned unless the update was applied."""

    def undo(new: jax.Array, old: jax.Array, assigned: jax.Array | None) -> jax.Array:
        return new if assigned is None else jnp.where(outcome == Outcome.APPLIED, new, old)

    return new if summary.assigned is None else jax.tree.map(undo, new, old, summary.assigned)


def with_replays(
    attempt: Callable[[Tree, Tree], Update], params: Tree, state: optax.OptState, most: int
) -> Update:
    """Makes attempts until one does not overflow, or the scale can go no lower."""

    def again(update: Update) -> jax.Array:
        (scaler,), m = States(update.state).scalers, update.metrics
        assert m.precision and m.replays is not None
        can_help = m.precision.skipped & (scaler.floor_streak == 0)
        return (m.replays < 0) | (can_help & (m.replays < most))

    def counted(update: Update, replays: Tree) -> Update:
        return update._replace(metrics=update.metrics.replace(replays=replays))

    def body(old: Update) -> Update:
        assert old.metrics.replays is not None
        new = counted(traced(old.params, old.state), old.metrics.replays + 1)
        return jax.tree.map(match_type, new, old)

    traced = jax.jit(attempt)  # Its cache lets one trace serve both `eval_shape` and the loop.
    types = traced.eval_shape(params, state)
    first = jax.tree.map(match_type, Update(params, state, *zeros_of_type(types[2:])), types)
    update = lax.while_loop(again, body, counted(first, jnp.int32(-1)))
    if not isinstance(state, AccumulateState):
        return update
    # The loop may carry each device's own part, but what comes out is the same on all of them.
    may_be_open = types.summary.form is not Form.MEAN
    return update._replace(
        state=sums.layout_of(update.state).same_everywhere(types.state, may_be_open)
    )


def _check_not_open(form: Form, state: AccumulateState) -> None:
    weight = state.window.total_weight
    if form is not Form.MEAN and not checks.is_traced(weight) and float(weight) > 0:
        raise ValueError(
            f"`tx.update` left an open window, but {form.value} needs its batch to be the whole "
            "window. Close the window first, with optax_accum.flush."
        )
