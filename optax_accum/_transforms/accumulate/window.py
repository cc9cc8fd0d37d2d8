"""The window: open it from a state, add microbatches, and close it into a state.

`update`, `apply_gradients` and the fused step all go through here.
"""

import enum
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from optax_accum._core import arithmetic, devices, outcomes, reader, rounding, shards, trees
from optax_accum._core.control import computed_once, part_by_part
from optax_accum._core.counters import count
from optax_accum._core.devices import Axes
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, Outcome, choose
from optax_accum._core.trees import Tree
from optax_accum._transforms.accumulate import sums
from optax_accum._transforms.accumulate.counts import Admission, Counts, Microbatch
from optax_accum._transforms.accumulate.noise import average_in
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.call import Call
from optax_accum._transforms.gate import step_if
from optax_accum._transforms.pipeline import Verdict


class _Rounding(enum.IntEnum):
    """The occasions on which a bfloat16 sum is rounded. Each has random bits of its own."""

    MICROBATCH = 0
    SHARED = 1
    EXCHANGED = 2


class Window(struct.PyTreeNode):
    """An open window, as one device sees it. A loop can carry it.

    Attributes:
        rules: The arguments of `accumulate`.
        counts: Its counts and weights, over all devices.
        total: This device's scaled, weighted sum of the gradients. `None` stands for zeros.
        seed: For rounding, what tells this window from others that have the same counts.
    """

    rules: Rules = struct.field(pytree_node=False)
    counts: Counts
    total: Tree
    seed: tuple[jax.Array, ...] = ()

    @classmethod
    def open(cls, rules: Rules, state: AccumulateState, adding: jax.Array | bool = True) -> Self:
        """Takes up the window in `state`. Unless `adding`, an empty one's buffer is left alone."""
        stored, mine, is_lost = sums.of(state).read()
        counts = Counts.open(state, is_lost)
        # The stored sum counts if the window is open, and it is not a copy of another device's.
        keep = jnp.where(counts.window.microbatches > 0, mine, jnp.logical_not(adding))
        return cls(rules, counts, trees.keep_if(keep, stored))

    def of_a_replica(self, axes: Axes) -> Self:
        """An empty window, for what one device adds up by itself."""
        seed = self.counts.totals.total_micro_batches, devices.position(axes)[0]
        return self.replace(counts=self.counts.blank(), total=None, seed=seed * self.rules.rounds)

    def for_loop(self, like: Tree) -> Self:
        """With a sum of the type that adding gradients `like` these gives, as a loop needs."""
        zeros = sums.cast(optax.tree.zeros_like(like), self.rules.sum_dtype)
        return self.replace(
            total=devices.vary(zeros if self.total is None else self.total, self.rules.axes)
        )

    def counting_from(self, earlier: "Window") -> Self:
        """With the lifetime counts of `earlier`, so that data which is run again counts once."""
        return self.replace(counts=self.counts._replace(totals=earlier.counts.totals))

    def whole_or_nothing(self, start: "Window", unless: jax.Array | bool) -> Self:
        """An empty window, if any microbatch since `start` was rejected. All then count so."""
        now, before = self.counts, start.counts
        spoilt = (now.totals.total_rejected > before.totals.total_rejected) & ~jnp.asarray(unless)
        rejected = count(now.totals.total_rejected, now.window.microbatches)
        empty = now.blank()._replace(totals=before.totals._replace(total_rejected=rejected))
        empty = empty._replace(noise=before.noise)
        return self.replace(counts=optax.tree.where(spoilt, empty, now))

    @property
    def loss_scale(self) -> jax.Array:
        return self.counts.window.loss_scale

    @property
    def mean_loss(self) -> jax.Array:
        return self.counts.last_call.mean_loss()

    @property
    def is_full(self) -> jax.Array:
        return self.rules.is_full(self.counts.window, self.counts.totals.total_updates)

    @jax.named_scope("accumulate")
    def add(self, micro: Microbatch, grads: Tree) -> tuple[Self, Admission]:
        rules = self.rules
        factor = rules.factor(micro.weight) if micro.factor is None else micro.factor
        grads = arithmetic.multiply(trees.cast(grads, rules.dtype), factor)
        if rules.drop_nonfinite:
            micro = micro._replace(finite=computed_once(trees.all_finite(grads)))
        if self.counts.noise is not None:
            weight = jnp.where(micro.weight > 0, micro.weight, 1).astype(rules.dtype)
            mean = _divide(arithmetic.without_fp8(grads), weight, self.loss_scale)
            micro = micro._replace(weighted_square=weight * trees.squared_norm(mean, rules.dtype))
        counts, admission = self.counts.admit(micro, rules.axes)
        # Not `keep_if`: an all-reduce is lifted out of a loop only past a constant zero. This one
        # is negative so that it is not shared with the model's.
        grads = jax.tree.map(lambda x: jnp.where(admission.add, x, jnp.full_like(x, -0.0)), grads)
        return self.replace(counts=counts, total=self._plus(grads, _Rounding.MICROBATCH)), admission

    def add_shared(self, grads: Tree) -> Self:
        """Adds a scaled, weighted gradient that belongs to no microbatch, or is counted already."""
        return self.replace(total=self._plus(trees.cast(grads, self.rules.dtype), _Rounding.SHARED))

    def exchanged(self, total: Tree, axes: Axes, split: list[Axes] | None = None) -> Tree:
        """The sum of every device's `total`. It is added in at least float32."""
        if not (axes and self.rules.rounds):
            return arithmetic.over_devices(total, axes, split)

        names = rounding.names(total)

        def exchange(part: Tree, places: list[int]) -> Tree:
            summed = arithmetic.over_devices(part, axes, split and [split[i] for i in places])
            return self._stored(summed, _Rounding.EXCHANGED, names=[names[i] for i in places])

        return part_by_part(exchange, total)

    def _plus(self, grads: Tree, occasion: _Rounding) -> Tree:
        if self.total is not None:
            grads = arithmetic.combine(rounding.widened(self.total), grads)
        return self._stored(grads, occasion, self.rules.axes)

    def _stored(
        self, total: Tree, occasion: _Rounding, apart: Axes = (), names: list[str] | None = None
    ) -> Tree:
        """In the dtype of the sum. Devices round alike, except along the axes `apart`."""
        if not self.rules.rounds:
            return total
        device = devices.position(apart)[0] if apart else 0
        seed = rounding.seed_of(
            occasion, self.counts.totals.total_micro_batches, device, *self.seed
        )
        like = jax.eval_shape(lambda: sums.cast(total, self.rules.sum_dtype))
        return rounding.rounded(total, like, rounding.streams(names or rounding.names(total), seed))

    @jax.named_scope("close_window")
    def close_if(
        self, closing: jax.Array, state: AccumulateState, call: Call
    ) -> tuple[Tree, AccumulateState]:
        """Closes the window or stores it. Devices exchange their sums only if it is closed."""
        verdict, call = self._mean(closing, state, call)

        def step(call: Call, carried: Tree) -> tuple[Tree, Tree]:
            call = call.with_buffer(self.exchanged(call.buffer, self.rules.axes))
            return self._step(call, carried[0], Verdict())

        idle = state.inner_state, verdict.otherwise, state.noise and jnp.zeros((), self.rules.dtype)
        result, total, carried = step_if(jnp.asarray(verdict.passes), step, call, idle)
        return result, sums.of(self._settle(closing, state, *carried)).write(total, whole=False)

    @jax.named_scope("close_window")
    def close(
        self,
        state: AccumulateState,
        call: Call,
        split: list[Axes] | None,
        unless: jax.Array | bool = False,
    ) -> tuple[Tree, AccumulateState]:
        """Closes the window `unless` told not to, and gives all devices the same state.

        `call` applies its updates. `split` has, for each leaf, the axes along which a device holds
        only a shard of it.
        """
        whole = self.replace(total=self.exchanged(self.total, self.rules.axes, split))
        closing = jnp.logical_not(unless)
        verdict, call = whole._mean(closing, state, call)
        if axes := tuple(axis for axis in self.rules.axes if any(axis in x for x in split or ())):
            shards.check_optimizer(lambda: self._step(call, state.inner_state, verdict), axes)
        result, carried = self._step(call, state.inner_state, verdict)
        return result, sums.of(self._settle(closing, state, *carried)).write(
            call.buffer, whole=True
        )

    def _mean(self, closing: jax.Array, state: AccumulateState, call: Call) -> tuple[Verdict, Call]:
        """Whether there is a mean to step on, and the call that has it, or else the sum."""
        window, dropped = self.counts.window, self.counts.dropped_in_window
        inside = States(state.inner_state)
        # If every microbatch was dropped, the scaler gets 0 / 0, and so skips and backs off.
        stepping = closing & ((window.total_weight > 0) | (dropped & bool(inside.scalers)))
        # Out here the division fuses with the sum and is done in place. In the gate it would cost
        # a temporary the size of the parameters. Dividing an open window by 1 changes no bit.
        divisors = [jnp.where(stepping, x, 1) for x in (window.total_weight, window.loss_scale)]
        weight = {"weight": window.total_weight} if inside.weight_schedules else {}
        idle = choose((closing, Outcome.EMPTY), otherwise=Outcome.ACCUMULATING)
        call = Call(None, call.params, call.extra_args | weight, call.applies)
        call = call._replace(is_mean=True, dropped=dropped)
        if self.rules.rounds:
            # A CPU would store a quotient that is read twice, but computes a product again.
            factor = 1 / divisors[0] / divisors[1]
            call = call.computing(lambda x: arithmetic.multiply(trees.widen(x), factor), self.total)
        else:
            call = call._replace(grads=_divide(self.total, *divisors))
        return Verdict(stepping, idle), call

    def _step(self, call: Call, inner_state: optax.OptState, verdict: Verdict) -> tuple[Tree, Tree]:
        """Runs the pipeline inside. Returns its result, and the last arguments of `_settle`."""
        stages, scaler = self.rules.inner.stages, States(inner_state).leading_scaler
        if scaler or any(stage.skips_nonfinite for stage in stages):
            pass
        elif reader.outermost(inner_state, outcomes.USERS_GUARDS):
            call = call._replace(guarded=True)
        else:
            split = devices.shard_axes(call.grads, self.loss_scale)
            finite = ~devices.anywhere(~trees.all_finite(call.grads), split)
            verdict = verdict.then(Verdict(finite, Outcome.NONFINITE))
        grads = arithmetic.without_fp8(call.grads)
        square = self.counts.noise and trees.squared_norm(grads, self.rules.dtype)
        if scaler and not stages:  # It lies behind a foreign wrapper, and unscales what it gets.
            call = call._replace(grads=arithmetic.multiply(call.grads, scaler.current_scale))
        result, *rest = self.rules.inner.run(call, inner_state, verdict)
        return result, (*rest, square)

    def _settle(
        self,
        closing: jax.Array,
        state: AccumulateState,
        inner_state: optax.OptState,
        outcome: jax.Array,
        square: jax.Array,
    ) -> AccumulateState:
        """Writes the counts into `state`, with a new window if `closing`."""
        (window, dropped, totals, noise, call), rules = self.counts, self.rules
        applied = outcome == Outcome.APPLIED
        total_updates = count(totals.total_updates, applied)
        return state._replace(
            window=window._replace(
                loss_scale=jnp.where(closing, rules.next_scale(inner_state), window.loss_scale),
                total_weight=jnp.where(closing, 0, window.total_weight),
                microbatches=jnp.where(closing, 0, window.microbatches),
            ),
            dropped_in_window=dropped,
            accumulation_steps=rules.steps_in_force(total_updates),
            totals=totals._replace(total_updates=total_updates),
            noise=noise
            and average_in(noise, square, window.total_weight, applied, rules.noise_decay),
            last_call=call._replace(outcome=outcome, covered_weight=window.total_weight),
            inner_state=inner_state,
        )


def _divide(tree: Tree, weight: jax.Array, scale: jax.Array) -> Tree:
    # XLA would rewrite x / weight / scale as x / (weight * scale), whose product can overflow. The
    # division comes last, since on a CPU it would otherwise be a kernel of its own.
    unscaled = arithmetic.multiply(tree, 1 / scale)
    return arithmetic.map_by_kind(unscaled, trained=lambda x: x / weight.astype(x.dtype))
