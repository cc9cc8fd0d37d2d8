"""The window of `accumulate`: the rules for when it is full, and opening and closing it.

    window = Window.from_state(rules, state)
    window = window.with_microbatches(counts, new_total)
    updates, state = window.close_if(rules.is_full(...), call)

`tx.update` adds one microbatch in between, and the fused step all those of a batch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.typing import ArrayLike

from optax_accum._devices import collectives
from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr.optimizers import GradientUse
from optax_accum._state import sums
from optax_accum._state.counters import add_digits, increment, new_counter
from optax_accum._state.noise import average_in
from optax_accum._state.reader import States
from optax_accum._state.states import AccumulateState, Outcome, WeightedAccumulationState
from optax_accum._transforms import mean
from optax_accum._transforms.call import Call
from optax_accum._transforms.gate import Gated, update_if
from optax_accum._transforms.pipeline import ALWAYS_UPDATE, Decision, Pipeline, check_state
from optax_accum._transforms.summing import Counts, Summing
from optax_accum._util import arithmetic, checks, trees
from optax_accum._util.trees import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class WindowRules:
    """The checked arguments of `accumulate`, and the rules that follow from them.

    Any number here may be traced, since `optax.inject_hyperparams` traces them all.
    """

    inner: Pipeline
    steps: int | Callable[[jax.Array], ArrayLike] | None
    target_weight: float | Callable[[jax.Array], ArrayLike] | None
    summing: Summing
    loss_scale: float
    axes: Axes
    noise_decay: float

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the arithmetic and of the counted weights: float32 or float64."""
        return self.summing.dtype

    @property
    def needs_buffer(self) -> bool:
        """Whether a window may last more than one call, so that its sum is stored."""
        return callable(self.steps) or isinstance(self.steps, jax.Array) or self.steps != 1

    def gradient_use(self, call: Call, state: AccumulateState) -> GradientUse:
        """Returns which leaves of the gradient the inner optimizer ignores or filters.

        `call` may be that of any microbatch, and `state` is that of `accumulate`.
        """
        keywords = {"weight": 1, "value": 0.0} | call.extra_args
        keywords.pop("flush", None)
        return self.inner.gradient_use(
            Call(call.buffer, call.params, keywords, to_gradient=call.to_gradient),
            state.inner_state,
        )

    def summing_for(self, call: Call, state: AccumulateState) -> Summing:
        """Returns `summing`, told which leaves are frozen if it has `drop_nonfinite`.

        A NaN in a frozen leaf then drops no microbatch.
        """
        if not self.summing.drop_nonfinite:
            return self.summing
        return dataclasses.replace(self.summing, frozen=self.gradient_use(call, state).frozen)

    def is_full(self, window: WeightedAccumulationState, total_updates: jax.Array) -> jax.Array:
        """Whether `window` has reached `accumulation_steps` or `target_weight`.

        Either may be a schedule, which is evaluated at `total_updates`.
        """
        full = jnp.array(False)
        if self.steps is not None:
            full |= window.microbatches >= self.steps_in_force(total_updates)
        if self.target_weight is not None:
            rule = self.target_weight
            target = rule(total_updates) if callable(rule) else rule
            has_reached_target = window.total_weight >= jnp.asarray(target, self.dtype)
            full |= has_reached_target & (window.total_weight > 0)
        return full

    def steps_in_force(self, total_updates: jax.Array) -> jax.Array:
        """Returns how many microbatches fill a window now, or 0 if `steps` is `None`.

        A schedule's value is rounded, and counts as 1 if it is less.
        """
        if self.steps is None:
            return new_counter()
        steps = jnp.round(self.steps(total_updates)) if callable(self.steps) else self.steps
        return jnp.maximum(jnp.asarray(steps).astype(jnp.int32), 1)

    def next_scale(self, inner_state: optax.OptState) -> jax.Array:
        """Returns the loss scale of the next window: the scaler's, or the fixed one."""
        scaler = States(inner_state).leading_scaler
        return jnp.array(scaler.current_scale if scaler else self.loss_scale, self.dtype)

    def check_state(self, state: AccumulateState) -> None:
        """Raises unless `state` is one device's state of an `accumulate` like this one."""
        check_state("accumulate", state, AccumulateState)
        made_with = (state.window.dtype.dtype, state.axes.content, state.noise is not None)
        if made_with != (self.summing.sum_dtype, self.axes, self.summing.track_noise):
            raise ValueError(
                "This state was made with another dtype, axis_name or track_noise. Call `init` "
                "again, and move the run to it with optax_accum.carry_over. To move between "
                "devices, use optax_accum.checkpoint.fold and spread."
            )
        if state.window.total_weight.ndim:
            raise ValueError(
                "This state has a leading axis of devices. Call `update` and `flush` inside the "
                "pmap, or take the axis off with optax_accum.checkpoint.fold."
            )

    def check_inner(self, inner_state: optax.OptState) -> None:
        """Raises `ValueError` if the wrapped optimizer does not suit `accumulate`."""
        mean.check_optimizer(inner_state)
        scalers = States(inner_state).scalers
        if scalers and not checks.is_traced(self.loss_scale) and self.loss_scale != 1:
            raise ValueError(
                f"loss_scale={self.loss_scale} and `dynamic_loss_scale` both set the scale. Leave "
                "loss_scale out, and pass LossScaleConfig(init_scale=...) to the scaler."
            )


class _InnerResult(NamedTuple):
    """The optimizer's new state, the outcome, and with `track_noise` the mean's squared norm."""

    state: optax.OptState
    outcome: Any
    squared_norm: Any


class Window(struct.PyTreeNode):
    """An open window, as one device sees it.

    Attributes:
        rules: The arguments of `accumulate`.
        state: Its state, whose counts cover all devices. Its buffer is out of date.
        total: The scaled, weighted sum of the gradients. `None` stands for zeros.
        is_reduced: Whether `total` covers all devices, as after a fused step, or only this one.
        split_axes: If so, the axes along which a device holds only a shard of some leaf of it.
    """

    rules: WindowRules = struct.field(pytree_node=False)
    state: AccumulateState
    total: Tree
    is_reduced: bool = struct.field(pytree_node=False, default=False)
    split_axes: Axes = struct.field(pytree_node=False, default=())

    @classmethod
    def from_state(
        cls, rules: WindowRules, state: AccumulateState, is_adding: jax.Array | bool = True
    ) -> Self:
        """Returns the window in `state`, with this device's part of its sum.

        If any device's part has been lost, the window is discarded, and its microbatches count as
        rejected. An empty window's stale sum is cleared if `is_adding`.
        """
        stored, counts_here, is_lost = sums.layout_of(state).read()
        # A sum that has lost a device's part cannot be finished.
        state = cls(rules, state, None).discarded_if(is_lost).state
        is_kept = jnp.where(state.window.microbatches > 0, counts_here, jnp.logical_not(is_adding))
        return cls(rules, state, trees.zeros_unless(is_kept, stored))

    @property
    def mean_loss(self) -> jax.Array:
        """The weighted mean loss of the window so far, or NaN if no loss was given."""
        return self.state.last_call.mean_loss()

    def discarded_if(self, condition: jax.Array) -> Self:
        """Returns the window with its counts cleared if `condition` holds. `total` is not touched.

        Its microbatches then count as rejected. What is left of a closed window is cleared too.
        """
        state = self.state
        is_open = (state.window.microbatches > 0) & ~condition

        def cleared(record: Tree, *fields: str) -> Tree:
            values = {name: trees.zeros_unless(is_open, getattr(record, name)) for name in fields}
            return record._replace(**values)

        emptied = state._replace(
            window=cleared(state.window, "total_weight", "microbatches"),
            dropped_in_window=is_open & state.dropped_in_window,
            noise=state.noise and cleared(state.noise, "weighted_squares", "samples"),
            last_call=cleared(state.last_call, "loss_sum", "loss_weight"),
        )
        lost = jnp.where(condition, state.window.microbatches, 0)
        return self.replace(state=emptied).with_rejected(lost)

    def with_rejected(self, microbatches: jax.Array) -> Self:
        """Returns the window with so many more `microbatches` counted in `total_rejected`."""
        totals = self.state.totals
        totals = totals._replace(total_rejected=increment(totals.total_rejected, microbatches))
        return self.replace(state=self.state._replace(totals=totals))

    def with_microbatches(self, counts: Counts, total: Tree) -> Self:
        """Returns the window after more microbatches.

        `counts` describes them, on all devices. `total` is the new sum, which includes them.
        """
        state, added = self.state, counts.sums
        window, totals, noise, call = state.window, state.totals, state.noise, state.last_call
        if noise:
            noise = noise._replace(
                weighted_squares=noise.weighted_squares + added.squares,
                samples=increment(noise.samples, added.samples),
            )
        state = state._replace(
            window=window._replace(
                total_weight=window.total_weight + added.weight,
                microbatches=increment(window.microbatches, counts.microbatches),
            ),
            dropped_in_window=state.dropped_in_window | (counts.dropped > 0),
            totals=totals._replace(
                total_micro_batches=increment(totals.total_micro_batches, counts.microbatches),
                total_dropped=increment(totals.total_dropped, counts.dropped),
                lifetime_weight=add_digits(totals.lifetime_weight, added.exact_weight),
            ),
            noise=noise,
            last_call=call._replace(
                loss_sum=call.loss_sum + added.loss_sum,
                loss_weight=call.loss_weight + added.loss_weight,
            ),
        )
        return self.replace(state=state, total=total)

    @jax.named_scope("close_window")
    def close_if(self, closing: jax.Array, call: Call) -> tuple[Tree, AccumulateState]:
        """If `closing`, runs the inner optimizer on the mean gradient and empties the window.

        `call` gives the parameters and the keywords. Returned are the updates or the new
        parameters, and the state of `accumulate`, with the sum stored in it.
        """
        state, window = self.state, self.state.window
        summed = mean.Sum(
            self.total, window.total_weight, window.loss_scale, state.dropped_in_window
        )
        lazily = self.rules.summing.rounds
        decision, call = mean.divide(summed, closing, call, state.inner_state, lazily)
        if self.is_reduced:  # Nearly every such call closes, so the optimizer's own gate will do.
            result, inner = self._update(call, state.inner_state, decision)
            buffer = call.buffer
        else:
            result, buffer, inner = self._reduce_and_update(call, decision)
        layout = sums.layout_of(self._emptied_if(closing, inner))
        return result, layout.write(buffer, whole=self.is_reduced)

    def _reduce_and_update(self, call: Call, decision: Decision) -> Gated:
        """All-reduces the mean in `call` and runs the optimizer, if the `decision` says so.

        Most calls only add a microbatch. This gate spares them the all-reduce, the search for NaNs
        and the inner wrappers. The `state` of the result is an `_InnerResult`.
        """
        state, rules = self.state, self.rules
        # One mask by the outcome serves both gates. Inner windows may each have their own outcome.
        masks_here = not (call.applies or States(state.inner_state).accumulators)

        def all_reduce(part: Tree, _: list[int]) -> Tree:
            return collectives.all_reduce_gradients(part, rules.axes)

        def update(call: Call, old: _InnerResult) -> tuple[Tree, _InnerResult]:
            if rules.axes:
                number = state.totals.total_micro_batches
                reduced = rules.summing.reduce_over_devices(call.buffer, all_reduce, number)
                call = call._replace(buffer=reduced)
            return self._update(call, old.state, ALWAYS_UPDATE, zeroes_updates=not masks_here)

        no_norm = state.noise and jnp.zeros((), rules.dtype)
        idle = _InnerResult(state.inner_state, decision.skip_outcome, no_norm)
        gated = update_if(jnp.asarray(decision.should_update), update, call, idle)
        if not masks_here:
            return gated
        is_applied = gated.state.outcome == Outcome.APPLIED
        return gated._replace(result=trees.zeros_unless(is_applied, gated.result))

    def _update(
        self, call: Call, inner_state: Tree, decision: Decision, zeroes_updates: bool = True
    ) -> tuple[Tree, _InnerResult]:
        """Runs the inner optimizer on the mean in `call`, if `decision` and its wrappers agree."""
        rules, scale = self.rules, self.state.window.loss_scale
        squared_norm = self.state.noise and trees.squared_norm(
            arithmetic.without_fp8(call.grads), rules.dtype
        )
        result, inner_state, outcome = mean.update_if_finite(
            rules.inner, call, inner_state, decision, scale, self.split_axes, zeroes_updates
        )
        return result, _InnerResult(inner_state, outcome, squared_norm)

    def _emptied_if(self, closing: jax.Array, inner: _InnerResult) -> AccumulateState:
        """Returns the state after this call, with a new, empty window if it is `closing`."""
        state, window, rules = self.state, self.state.window, self.rules
        applied = inner.outcome == Outcome.APPLIED
        total_updates = increment(state.totals.total_updates, applied)
        noise = state.noise and average_in(
            state.noise, inner.squared_norm, window.total_weight, applied, rules.noise_decay
        )
        return state._replace(
            window=window._replace(
                loss_scale=jnp.where(closing, rules.next_scale(inner.state), window.loss_scale),
                total_weight=jnp.where(closing, 0, window.total_weight),
                microbatches=jnp.where(closing, 0, window.microbatches),
            ),
            accumulation_steps=rules.steps_in_force(total_updates),
            totals=state.totals._replace(total_updates=total_updates),
            noise=noise,
            last_call=state.last_call._replace(
                outcome=inner.outcome, covered_weight=window.total_weight
            ),
            inner_state=inner.state,
        )
