"""The stored window: open it from a state, count microbatches in, and close it into a state."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from optax_accum._core import arithmetic, trees
from optax_accum._core.counters import add_digits, count
from optax_accum._core.devices import Axes
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, Outcome
from optax_accum._core.trees import Tree
from optax_accum._transforms import mean
from optax_accum._transforms.accumulate import sums
from optax_accum._transforms.accumulate.noise import average_in
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.call import Call
from optax_accum._transforms.gate import step_if
from optax_accum._transforms.pipeline import Verdict
from optax_accum._transforms.summing import Counts


class Window(struct.PyTreeNode):
    """An open window, as one device sees it.

    Attributes:
        rules: The arguments of `accumulate`.
        state: Its state, whose counts cover all devices. Its buffer is out of date.
        total: The scaled, weighted sum of the gradients. `None` stands for zeros.
    """

    rules: Rules = struct.field(pytree_node=False)
    state: AccumulateState
    total: Tree

    @classmethod
    def open(cls, rules: Rules, state: AccumulateState, adding: jax.Array | bool = True) -> Self:
        """Takes up the window in `state`. Unless `adding`, an empty one's buffer is left alone."""
        stored, mine, is_lost = sums.of(state).read()
        # A sum that has lost a device's part cannot be finished.
        state = cls(rules, state, None).discarded_if(is_lost).state
        # The stored sum counts if the window is open, and it is not a copy of another device's.
        keep = jnp.where(state.window.microbatches > 0, mine, jnp.logical_not(adding))
        return cls(rules, state, trees.keep_if(keep, stored))

    @property
    def mean_loss(self) -> jax.Array:
        return self.state.last_call.mean_loss()

    def discarded_if(self, condition: jax.Array) -> Self:
        """If so, an empty window, whose microbatches count as rejected."""
        state = self.state
        is_open = (state.window.microbatches > 0) & ~condition

        def so_far(record: Tree, *fields: str) -> Tree:
            return record._replace(
                **{x: trees.keep_if(is_open, getattr(record, x)) for x in fields}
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
        totals = totals._replace(total_rejected=count(totals.total_rejected, microbatches))
        return self.replace(state=self.state._replace(totals=totals))

    def adding(self, counts: Counts, total: Tree) -> Self:
        """With the `counts` of more microbatches on all devices, and a `total` that holds them."""
        state, new = self.state, counts.sums
        window, totals, noise, call = state.window, state.totals, state.noise, state.last_call
        state = state._replace(
            window=window._replace(
                total_weight=window.total_weight + new.weight,
                microbatches=count(window.microbatches, counts.microbatches),
            ),
            dropped_in_window=state.dropped_in_window | (counts.dropped > 0),
            totals=totals._replace(
                total_micro_batches=count(totals.total_micro_batches, counts.microbatches),
                total_dropped=count(totals.total_dropped, counts.dropped),
                lifetime_weight=add_digits(totals.lifetime_weight, new.exact_weight),
            ),
            noise=noise
            and noise._replace(
                weighted_squares=noise.weighted_squares + new.squares,
                samples=count(noise.samples, new.samples),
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
            return arithmetic.over_devices(part, self.rules.axes)

        def step(call: Call, carried: Tree) -> tuple[Tree, Tree]:
            if self.rules.axes:
                number = state.totals.total_micro_batches
                call = call.with_buffer(summing.exchanged(call.buffer, combine, number))
            return self._step(call._replace(is_masked_later=masks), carried[0], Verdict())

        idle = state.inner_state, verdict.otherwise, state.noise and jnp.zeros((), summing.dtype)
        result, total, carried = step_if(jnp.asarray(verdict.passes), step, call, idle)
        result = trees.keep_if(carried[1] == Outcome.APPLIED, result) if masks else result
        return result, sums.of(self._closed_if(closing, *carried)).write(total, whole=False)

    @jax.named_scope("close_window")
    def close_whole(
        self, closing: jax.Array, call: Call, split: Axes
    ) -> tuple[Tree, AccumulateState]:
        """For a sum that covers all devices already. `split` is as in `mean.step`."""
        verdict, call = self._divide(closing, call)
        result, carried = self._step(call, self.state.inner_state, verdict, split)
        return result, sums.of(self._closed_if(closing, *carried)).write(call.buffer, whole=True)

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
        total_updates = count(state.totals.total_updates, applied)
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
