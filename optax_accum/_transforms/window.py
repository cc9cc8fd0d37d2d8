"""The checked arguments of `accumulate`, and the rules that follow from them."""

import dataclasses
from collections.abc import Callable
from typing import Self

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
from optax_accum._transforms.gate import step_if
from optax_accum._transforms.pipeline import Pipeline, Verdict, check_state
from optax_accum._transforms.summing import Counts, Summing
from optax_accum._util import arithmetic, checks, trees
from optax_accum._util.trees import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class WindowRules:
    """Any number here may be traced, since `optax.inject_hyperparams` traces them all."""

    inner: Pipeline
    steps: int | Callable[[jax.Array], ArrayLike] | None
    target_weight: float | Callable[[jax.Array], ArrayLike] | None
    summing: Summing
    loss_scale: float
    axes: Axes
    noise_decay: float

    @property
    def dtype(self) -> np.dtype:
        return self.summing.dtype

    @property
    def needs_buffer(self) -> bool:
        return callable(self.steps) or isinstance(self.steps, jax.Array) or self.steps != 1

    def gradient_use(self, call: Call, state: AccumulateState) -> GradientUse:
        """That of the inner optimizer, for any microbatch of the window."""
        keywords = {"weight": 1, "value": 0.0} | call.extra_args
        keywords.pop("flush", None)
        return self.inner.gradient_use(Call(call.grads, call.params, keywords), state.inner_state)

    def summing_for(self, call: Call, state: AccumulateState) -> Summing:
        """`summing`, which knows the frozen leaves if it has to check each microbatch."""
        if not self.summing.drop_nonfinite:
            return self.summing
        return dataclasses.replace(self.summing, frozen=self.gradient_use(call, state).frozen)

    def is_full(self, window: WeightedAccumulationState, total_updates: jax.Array) -> jax.Array:
        full = jnp.array(False)
        if self.steps is not None:
            full |= window.microbatches >= self.steps_in_force(total_updates)
        if self.target_weight is not None:
            rule = self.target_weight
            target = rule(total_updates) if callable(rule) else rule
            full |= (window.total_weight >= jnp.asarray(target, self.dtype)) & (
                window.total_weight > 0
            )
        return full

    def steps_in_force(self, total_updates: jax.Array) -> jax.Array:
        """The microbatches that fill a window; 0 if no number of them does."""
        if self.steps is None:
            return new_counter()
        steps = jnp.round(self.steps(total_updates)) if callable(self.steps) else self.steps
        return jnp.maximum(jnp.asarray(steps).astype(jnp.int32), 1)

    def next_scale(self, inner_state: optax.OptState) -> jax.Array:
        """The loss scale of the next window."""
        scaler = States(inner_state).leading_scaler
        return jnp.array(scaler.current_scale if scaler else self.loss_scale, self.dtype)

    def check_state(self, state: AccumulateState) -> None:
        check_state("accumulate", state, AccumulateState)
        made = (state.window.dtype.dtype, state.axes.content, state.noise is not None)
        if made != (self.summing.sum_dtype, self.axes, self.summing.track_noise):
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
        mean.check_optimizer(inner_state)
        scalers = States(inner_state).scalers
        if scalers and not checks.is_traced(self.loss_scale) and self.loss_scale != 1:
            raise ValueError(
                f"loss_scale={self.loss_scale} and `dynamic_loss_scale` both set the scale. Leave "
                "loss_scale out, and pass LossScaleConfig(init_scale=...) to the scaler."
            )


class Window(struct.PyTreeNode):
    """An open window, as one device sees it.

    Attributes:
        rules: The arguments of `accumulate`.
        state: Its state, whose counts cover all devices. Its buffer is out of date.
        total: The scaled, weighted sum of the gradients. `None` stands for zeros.
    """

    rules: WindowRules = struct.field(pytree_node=False)
    state: AccumulateState
    total: Tree

    @classmethod
    def open(
        cls, rules: WindowRules, state: AccumulateState, adding: jax.Array | bool = True
    ) -> Self:
        """Takes up the window in `state`. Unless `adding`, an empty one's buffer is left alone."""
        stored, mine, is_lost = sums.layout_of(state).read()
        # A sum that has lost a device's part cannot be finished.
        state = cls(rules, state, None).discarded_if(is_lost).state
        # The stored sum counts if the window is open, and it is not a copy of another device's.
        keep = jnp.where(state.window.microbatches > 0, mine, jnp.logical_not(adding))
        return cls(rules, state, trees.zeros_unless(keep, stored))

    @property
    def mean_loss(self) -> jax.Array:
        return self.state.last_call.mean_loss()

    def discarded_if(self, condition: jax.Array) -> Self:
        """If so, an empty window, whose microbatches count as rejected."""
        state = self.state
        is_open = (state.window.microbatches > 0) & ~condition

        def so_far(record: Tree, *fields: str) -> Tree:
            return record._replace(
                **{x: trees.zeros_unless(is_open, getattr(record, x)) for x in fields}
            )

        emptied = state._replace(
            window=so_far(state.window, "total_weight", "microbatches"),
            dropped_in_window=is_open & state.dropped_in_window,
            noise=state.noise and so_far(state.noise, "weighted_squares", "samples"),
            last_call=so_far(state.last_call, "loss_sum", "loss_weight"),
        )
        lost = jnp.where(condition, state.window.microbatches, 0)
        return self.replace(state=emptied).rejecting(lost)

    def rejecting(self, microbatches: jax.Array) -> Self:
        totals = self.state.totals
        totals = totals._replace(total_rejected=increment(totals.total_rejected, microbatches))
        return self.replace(state=self.state._replace(totals=totals))

    def adding(self, counts: Counts, total: Tree) -> Self:
        """With the `counts` of more microbatches on all devices, and a `total` that holds them."""
        state, new = self.state, counts.sums
        window, totals, noise, call = state.window, state.totals, state.noise, state.last_call
        state = state._replace(
            window=window._replace(
                total_weight=window.total_weight + new.weight,
                microbatches=increment(window.microbatches, counts.microbatches),
            ),
            dropped_in_window=state.dropped_in_window | (counts.dropped > 0),
            totals=totals._replace(
                total_micro_batches=increment(totals.total_micro_batches, counts.microbatches),
                total_dropped=increment(totals.total_dropped, counts.dropped),
                lifetime_weight=add_digits(totals.lifetime_weight, new.exact_weight),
            ),
            noise=noise
            and noise._replace(
                weighted_squares=noise.weighted_squares + new.squares,
                samples=increment(noise.samples, new.samples),
            ),
            last_call=call._replace(
                loss_sum=call.loss_sum + new.loss_sum,
                loss_weight=call.loss_weight + new.loss_weight,
            ),
        )
        return self.replace(state=state, total=total)

    @jax.named_scope("close_window")
    def close_if(self, closing: jax.Array, call: Call) -> tuple[Tree, AccumulateState]:
        """For a sum that is this device's own. Devices exchange theirs only if `closing`."""
        (verdict, call), state, summing = (
            self._divide(closing, call),
            self.state,
            self.rules.summing,
        )

        masks = not (call.applies or States(state.inner_state).accumulators)

        def combine(part: Tree, _: list[int]) -> Tree:
            return collectives.all_reduce_gradients(part, self.rules.axes)

        def step(call: Call, carried: Tree) -> tuple[Tree, Tree]:
            if self.rules.axes:
                number = state.totals.total_micro_batches
                call = call.with_buffer(summing.exchanged(call.buffer, combine, number))
            return self._step(call._replace(is_masked_later=masks), carried[0], Verdict())

        idle = state.inner_state, verdict.otherwise, state.noise and jnp.zeros((), summing.dtype)
        result, total, carried = step_if(jnp.asarray(verdict.passes), step, call, idle)
        result = trees.zeros_unless(carried[1] == Outcome.APPLIED, result) if masks else result
        return result, sums.layout_of(self._closed_if(closing, *carried)).write(total, whole=False)

    @jax.named_scope("close_window")
    def close_whole(
        self, closing: jax.Array, call: Call, split: Axes
    ) -> tuple[Tree, AccumulateState]:
        """For a sum that covers all devices already. `split` is as in `mean.step`."""
        verdict, call = self._divide(closing, call)
        result, carried = self._step(call, self.state.inner_state, verdict, split)
        return result, sums.layout_of(self._closed_if(closing, *carried)).write(
            call.buffer, whole=True
        )

    def _divide(self, closing: jax.Array, call: Call) -> tuple[Verdict, Call]:
        state, window = self.state, self.state.window
        summed = mean.Sum(
            self.total, window.total_weight, window.loss_scale, state.dropped_in_window
        )
        return mean.divide(summed, closing, call, state.inner_state, self.rules.summing.rounds)

    def _step(
        self, call: Call, inner_state: Tree, verdict: Verdict, split: Axes = ()
    ) -> tuple[Tree, Tree]:
        """Returns the optimizer's result, and the last arguments of `_closed_if`."""
        rules, scale = self.rules, self.state.window.loss_scale
        grads = arithmetic.without_fp8(call.grads)
        square = self.state.noise and trees.squared_norm(grads, rules.summing.dtype)
        result, *rest = mean.step(rules.inner, call, inner_state, verdict, scale, split)
        return result, (*rest, square)

    def _closed_if(
        self, closing: jax.Array, inner_state: Tree, outcome: jax.Array, square: jax.Array
    ) -> AccumulateState:
        state, window, rules = self.state, self.state.window, self.rules
        applied = outcome == Outcome.APPLIED
        total_updates = increment(state.totals.total_updates, applied)
        return state._replace(
            window=window._replace(
                loss_scale=jnp.where(closing, rules.next_scale(inner_state), window.loss_scale),
                total_weight=jnp.where(closing, 0, window.total_weight),
                microbatches=jnp.where(closing, 0, window.microbatches),
            ),
            accumulation_steps=rules.steps_in_force(total_updates),
            totals=state.totals._replace(total_updates=total_updates),
            noise=state.noise
            and average_in(state.noise, square, window.total_weight, applied, rules.noise_decay),
            last_call=state.last_call._replace(outcome=outcome, covered_weight=window.total_weight),
            inner_state=inner_state,
        )
