"""Giving a batch's gradient to the optimizer, with a window of `accumulate` or without one."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_accum._devices.array_types import Axes, match_type, zeros_of_type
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
    """The result of one attempt at an update.

    Attributes:
        params: The new values of the parameters that the optimizer updates.
        state: The optimizer's new state.
        metrics: What can be read from that state and from the loss.
        summary: All else that the batch gave.
    """

    params: Tree
    state: optax.OptState
    metrics: Metrics
    summary: Summary


@dataclasses.dataclass(frozen=True, eq=False)
class Updater:
    """One call of a step: the loss, its options and arguments, and the optimizer's `keywords`.

    Its methods take the parameters and the state separately, since a replay runs them again on
    others.
    """

    loss_fn: LossFn
    options: Options
    arguments: Arguments
    keywords: Keywords

    def with_optimizer(self, optimizer: Pipeline, params: Tree, state: optax.OptState) -> Update:
        """Returns one update by an `optimizer` that does not begin with `accumulate`."""
        summing = Summing(trees.working_dtype(params))
        scaler = States(state).leading_scaler
        scale = jnp.array(scaler.current_scale if scaler else 1, summing.dtype)
        total, summary, _ = self._gradient(summing, params, Start(scale))
        counted = summary.counts.sums
        record = LastCall(jnp.int32(0), counted.loss_sum, counted.loss_weight, counted.weight)

        def update(summed: mean.Sum, call: Call, state: Tree) -> Tree:
            decision, call = mean.divide(summed, jnp.array(True), call, state, lazily=True)
            return mean.update_if_finite(optimizer, call, state, decision, summed.loss_scale)

        summed = mean.Sum(total, counted.weight, scale)
        call = self._call(params, summary, record.mean_loss())
        new_params, state, outcome = self._on_mesh(
            update, (summed, call, state), like=(params, state, record.outcome)
        )
        params = _undo_assignments(outcome, summary, new_params, params)
        scaler = States(state).leading_scaler
        overflowed = (outcome == Outcome.NONFINITE) & (scaler.skipped if scaler else False)
        described = describe(state, record._replace(outcome=outcome), overflowed)
        return Update(params, state, described, summary)

    def with_window(
        self, rules: WindowRules, first: AccumulateState, params: Tree, state: AccumulateState
    ) -> Update:
        """Adds the batch to the window of `accumulate` in `state`, and closes that.

        `first` is the state before any replay. The lifetime counters start from it, so that data
        which is run again counts once. A loss with terms or a `whole_batch` cannot join an open
        window: that raises `ValueError`, or under jit rejects the batch.
        """
        totals = Window.from_state(rules, first).state.totals
        window = Window.from_state(rules, state)
        window = window.replace(state=window.state._replace(totals=totals))
        floats = parameters.trained(trees.only_floats(params))
        total = window.total
        if total is not None:
            total = parameters.select_differentiated(total, floats)
        start = Start(
            loss_scale=state.window.loss_scale,
            total=total,
            is_open=window.state.window.total_weight > 0,
            number=totals.total_micro_batches,
        )
        abstract_call = Call(jax.eval_shape(lambda: floats), params, self.keywords)
        summing = rules.summing_for(abstract_call, state)
        total, summary, split_axes = self._gradient(summing, params, start)
        _check_not_open(summary.form, first)

        # A batch that cannot join the open window leaves it open. Any other rejection discards it.
        is_blocked = summary.reason == Reason.OPEN_WINDOW
        is_rejected = reasons.rejects(summary.reason)
        rejected = jnp.where(is_rejected, summary.counts.microbatches, 0)
        window = window.discarded_if(is_rejected & ~is_blocked).with_rejected(rejected)
        counts = summary.counts._replace(microbatches=summary.counts.microbatches - rejected)
        total = parameters.with_integer_zeros(total, sums.layout_of(state).shapes(floats), params)
        window = window.with_microbatches(counts, total).replace(
            is_reduced=True, split_axes=split_axes
        )

        call = self._call(params, summary, window.mean_loss)
        new_params, state = self._on_mesh(
            Window.close_if, (window, ~is_blocked, call), like=(params, state)
        )
        described = metrics(state)
        params = _undo_assignments(described.outcome, summary, new_params, params)
        described = described.replace(loss=jnp.where(is_blocked, jnp.nan, described.loss))
        return Update(params, state, described, summary)

    def _gradient(self, summing: Summing, params: Tree, start: Start) -> tuple[Tree, Summary, Axes]:
        """Runs `batch_gradient` with these values for the parameters that the optimizer updates.

        Returns the gradient sum, the batch's summary, and the axes along which that sum is split.
        """
        arguments = self.arguments._replace(params=parameters.merge(self.arguments.params, params))
        return batch_gradient(self.loss_fn, self.options, summing, arguments, start)

    def _call(self, params: Tree, summary: Summary, loss: jax.Array) -> Call:
        """Returns the optimizer's `Call`, still without a gradient, with `loss` as its `value`.

        As in plain NNX, the update is added to what the loss has assigned to a parameter.
        """
        if summary.assigned is not None:
            params = jax.tree.map(match_type, parameters.merge(params, summary.assigned), params)
        return Call(None, params, self.keywords | {"value": loss}, applies=True)

    def _on_mesh(self, function: Callable[..., Tree], given: Tree, like: Tree) -> Tree:
        """Returns `function(*given)`.

        Under `data_axis` on a mesh with Explicit axes, it runs with those as Auto, and its result
        is then sharded as the tree `like` is. Otherwise `like` is not read.
        """
        data_axis = DataAxis.find(self.options, self.arguments)
        return data_axis.left_to_compiler(function, given, like) if data_axis else function(*given)


def _undo_assignments(outcome: jax.Array, summary: Summary, new: Tree, old: Tree) -> Tree:
    """Returns the `new` parameters, without the assignments of a batch that is skipped."""

    def undo(new: jax.Array, old: jax.Array, assigned: jax.Array | None) -> jax.Array:
        return new if assigned is None else jnp.where(outcome == Outcome.APPLIED, new, old)

    return new if summary.assigned is None else jax.tree.map(undo, new, old, summary.assigned)


def with_replays(
    attempt: Callable[[Tree, Tree], Update], params: Tree, state: optax.OptState, max_replays: int
) -> Update:
    """Runs `attempt(params, state)`, and up to `max_replays` more times while it overflows.

    Each overflow lowers the loss scale in the state. It stops early once the scale is at its floor.
    """

    def needs_attempt(update: Update) -> jax.Array:
        (scaler,) = States(update.state).scalers
        precision, replays = update.metrics.precision, update.metrics.replays
        assert precision and replays is not None
        can_help = precision.skipped & (scaler.floor_streak == 0)
        is_first = replays < 0
        return is_first | (can_help & (replays < max_replays))

    def with_count(update: Update, replays: Tree) -> Update:
        return update._replace(metrics=update.metrics.replace(replays=replays))

    def body(old: Update) -> Update:
        assert old.metrics.replays is not None
        new = with_count(jitted(old.params, old.state), old.metrics.replays + 1)
        return jax.tree.map(match_type, new, old)

    jitted = jax.jit(attempt)  # Its cache lets one trace serve both `eval_shape` and the loop.
    types = jitted.eval_shape(params, state)
    first = jax.tree.map(match_type, Update(params, state, *zeros_of_type(types[2:])), types)
    update = lax.while_loop(needs_attempt, body, with_count(first, jnp.int32(-1)))
    if not isinstance(state, AccumulateState):
        return update
    # The loop may carry each device's own part, but what comes out is the same on all of them.
    may_be_open = types.summary.form is not Form.MEAN
    return update._replace(
        state=sums.layout_of(update.state).same_everywhere(types.state, may_be_open)
    )


def _check_not_open(form: Form, state: AccumulateState) -> None:
    """Raises `ValueError` if a loss of this `form` would have to join an open window.

    Under jit the window's weight is not known, and the batch is rejected instead.
    """
    weight = state.window.total_weight
    if form is not Form.MEAN and not checks.is_traced(weight) and float(weight) > 0:
        raise ValueError(
            f"`tx.update` left an open window, but {form.value} needs its batch to be the whole "
            "window. Close the window first, with optax_accum.flush."
        )
