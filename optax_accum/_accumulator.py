"""The two halves of accumulation, adding and closing, which `update` and `make_step` share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_accum import (
    _axes,
    _checks,
    _collectives,
    _inner,
    _nesting,
    _noise,
    _overwritten,
    _slots,
    _trees,
    _window,
)
from optax_accum._control import computed_once
from optax_accum._counters import count, empty_tally, zero
from optax_accum._gate import Wrapper, step_if
from optax_accum._states import (
    AccumulateState,
    LastCall,
    LossScaleState,
    Outcome,
    Totals,
    WeightedAccumulationState,
    choose,
)
from optax_accum._static import DType, NoBuffer, Static, is_placeholder
from optax_accum._trees import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator(Wrapper):
    """The checked arguments of `accumulate`, and the rules that follow from them."""

    inner: _inner.Inner
    steps: Any
    target_weight: Any
    reduction: str
    weighted: bool
    dtype: Any
    loss_scale: Any
    drop_nonfinite: bool
    axes: _axes.Axes
    noise_decay: Any

    def init(self, params: Tree) -> AccumulateState:
        _inner.warn_of_rounding(params)
        params = _trees.on_device(params)
        inner_state = _nesting.map_outermost(
            lambda scaler: scaler._replace(current_scale=scaler.current_scale.astype(self.dtype)),
            LossScaleState,
            self.inner.init(_trees.widen(params, self.dtype)),
        )
        self._check_inner(inner_state)
        buffer = self._init_buffer(_trees.trained(params))
        per_device = bool(self.axes) and not self._needs_no_buffer
        state = AccumulateState(
            window=WeightedAccumulationState(
                DType(self.dtype), self._scale(inner_state), jnp.zeros((), self.dtype), zero()
            ),
            buffer=_slots.annotated(buffer) if per_device else buffer,
            axes=Static(self.axes),
            owners=_window.whole_sum_owner() if per_device else None,
            dropped_in_window=jnp.array(False),
            accumulation_steps=self._steps_in_force(zero()),
            totals=Totals(zero(), zero(), zero(), zero(), empty_tally(self.dtype)),
            noise=None if self.noise_decay is None else _noise.init(self.dtype),
            last_call=LastCall.empty(self.dtype),
            inner_state=inner_state,
        )
        return store_sum(state, buffer)

    def run(
        self,
        grads: Tree,
        state: AccumulateState,
        params: Tree,
        extra_args: dict[str, Any],
        apply: bool,
    ) -> tuple[Tree, AccumulateState]:
        weight, value = extra_args.pop("weight", None), extra_args.pop("value", None)
        flush = extra_args.pop("flush", False)
        present = extra_args.pop(_inner.PRESENT, True)
        self.check_state(state)
        if not state.has_buffer and not self._needs_no_buffer:
            raise ValueError(
                "This state was made for accumulation_steps=1 and has no gradient buffer. Call "
                "`init` again, or carry the state over with optax_accum.checkpoint.Checkpointer."
            )
        _trees.check_gradients(grads, state.gradient_shapes())
        _inner.check_no_line_search(grads, extra_args)
        if present is not False:
            _axes.check_not_summed(grads, self.axes)

        micro = self.describe(weight, value)._replace(present=present, flush=_checks.as_flag(flush))
        state, total, verdict = self.admit(state, grads, micro)
        if state.has_buffer:
            total = _overwritten.combine(_trees.keep_if(verdict.keep, stored_sum(state)), total)
        closing = self._is_full(state) | verdict.flush
        # A bare flush has no loss of its own, but its window may.
        with_value = value is not None or present is False
        result, total, state = self.close(
            state, total, closing, params, with_value, extra_args, apply
        )
        return result, store_sum(state, total)

    def describe(self, weight: Any, value: Any) -> _window.Microbatch:
        """Checks a microbatch's weight and loss."""
        if self.weighted and weight is None:
            raise TypeError(
                "`update` needs weight=, the number of tokens or samples in this microbatch. With "
                "Flax's TrainState, use optax_accum.linen.TrainState, which forwards it. To count "
                "each microbatch as 1, or inside another `accumulate`, pass weighted=False."
            )
        weight = _checks.as_weight(weight if self.weighted else 1)
        if value is None:
            return _window.Microbatch(weight, None)
        return _window.Microbatch(weight, _inner.as_loss(value, self.dtype) * self.factor(weight))

    def factor(self, weight: jax.Array) -> jax.Array:
        """What turns the caller's loss into a sum over the microbatch."""
        return jnp.asarray(weight if self.reduction == "mean" else 1).astype(self.dtype)

    @jax.named_scope("accumulate")
    def admit(
        self, state: AccumulateState, grads: Tree, micro: _window.Microbatch
    ) -> tuple[AccumulateState, Tree, _window.Verdict]:
        """Counts a microbatch in, and returns what it adds to this device's sum."""
        factor = self.factor(micro.weight) if micro.common_factor is None else micro.common_factor
        grads = _overwritten.multiply(_trees.cast(grads, self.dtype), factor)
        if self.drop_nonfinite:
            micro = micro._replace(finite=computed_once(_trees.all_finite(grads)))
        if state.noise is not None:
            weight = jnp.where(micro.weight > 0, micro.weight, 1).astype(self.dtype)
            mean = _divide(_overwritten.zeroed(grads), weight, state.window.loss_scale)
            micro = micro._replace(weighted_square=weight * _trees.squared_norm(mean, self.dtype))
        state, verdict = _window.admit(state, micro)
        # Not `keep_if`: an all-reduce is lifted out of a loop only past a constant zero. This one
        # is negative so that it is not shared with the model's.
        grads = jax.tree.map(lambda x: jnp.where(verdict.add, x, jnp.full_like(x, -0.0)), grads)
        return state, grads, verdict

    @jax.named_scope("close_window")
    def close(
        self,
        state: AccumulateState,
        total: Tree,
        closing: Any,
        params: Tree,
        with_value: bool,
        extra_args: dict[str, Any],
        apply: bool,
        reduced: bool = False,
        split: _axes.Axes = (),
    ) -> tuple[Tree, Tree, AccumulateState]:
        """If `closing`, steps the inner optimizer on the mean and starts a new window.

        `reduced` says that `total` is already summed over the devices. Returns the
        updates or with `apply` the new parameters, what is left of `total`, and the state.
        """
        window, scaler = state.window, _nesting.leading_scaler(state)
        extra_args = dict(extra_args)
        # Finite microbatches can still overflow in their sum.
        guarded = (extra_args.pop(_inner.GUARDED, False) or self.drop_nonfinite) and not scaler
        if with_value:
            extra_args["value"] = state.last_call.mean_loss()
        if scaler:
            extra_args |= {_inner.DROPPED: state.dropped_in_window, _inner.SPLIT: split}

        def step(mean: Tree, carried: tuple[Tree, ...], params: Tree) -> tuple[Tree, Tree]:
            inner_state, _, square = carried
            mean = mean if reduced else _overwritten.over_devices(mean, self.axes)
            if state.noise is not None:
                square = _trees.squared_norm(_overwritten.zeroed(mean), self.dtype)
            if guarded:
                with jax.named_scope(_collectives.FINITE_CHECK):
                    finite = ~_axes.anywhere(~_trees.all_finite(mean), split)
                skip = jnp.int32(Outcome.NONFINITE)
                result, *rest = self.inner.step_if(
                    finite, skip, mean, inner_state, params, extra_args, apply
                )
            else:
                result, *rest = self.inner.run(mean, inner_state, params, extra_args, apply)
            return result, (*rest, square)

        # If every microbatch was dropped, the scaler gets 0 / 0, and so skips and backs off.
        stepping = closing & ((window.total_weight > 0) | (state.dropped_in_window & bool(scaler)))
        # Out here the division fuses with the sum and is done in place. In the gate it would cost
        # a temporary the size of the parameters. Dividing an open window by 1 changes no bit.
        divisors = [jnp.where(stepping, x, 1) for x in (window.total_weight, window.loss_scale)]
        total = _divide(total, *divisors)
        idle = choose((closing, Outcome.EMPTY), otherwise=Outcome.ACCUMULATING)
        carried = (
            state.inner_state,
            idle,
            None if state.noise is None else jnp.zeros((), self.dtype),
        )
        if split:
            _collectives.check_elementwise(jax.make_jaxpr(step)(total, carried, params), split)
        updates, total, (inner_state, outcome, square) = step_if(
            stepping, step, total, carried, params, apply
        )

        applied = outcome == Outcome.APPLIED
        total_updates = count(state.totals.total_updates, applied)
        state = state._replace(
            window=window._replace(
                loss_scale=jnp.where(closing, self._scale(inner_state), window.loss_scale),
                total_weight=jnp.where(closing, 0, window.total_weight),
                microbatches=jnp.where(closing, 0, window.microbatches),
            ),
            accumulation_steps=self._steps_in_force(total_updates),
            totals=state.totals._replace(total_updates=total_updates),
            noise=state.noise
            and _noise.close_window(
                state.noise, square, window.total_weight, applied, self.noise_decay
            ),
            last_call=state.last_call._replace(outcome=outcome, covered_weight=window.total_weight),
            inner_state=inner_state,
        )
        return updates, total, state

    def check_state(self, state: Any) -> None:
        _inner.check_state("accumulate", state, AccumulateState)
        made = (state.window.dtype.dtype, state.axes.content, state.noise is not None)
        if made != (self.dtype, self.axes, self.noise_decay is not None):
            raise ValueError(
                "This state was made with another dtype, axis_name or track_noise. Call `init` "
                "again. To move between devices, use optax_accum.checkpoint.fold and spread."
            )
        if any(map(_trees.is_on_host, jax.tree.leaves(state._replace(inner_state=None)))):
            raise ValueError(
                "This state is in the host's memory, but each microbatch is added on the device. "
                "In your step, move it first with jax.device_put(state, jax.memory.Space.Device)."
            )
        if state.window.total_weight.ndim:
            raise ValueError(
                "This state has a leading axis of devices. Call `update` and `flush` inside the "
                "pmap, or take the axis off with optax_accum.checkpoint.fold."
            )

    @property
    def _needs_no_buffer(self) -> bool:
        return (
            not callable(self.steps) and not isinstance(self.steps, jax.Array) and self.steps == 1
        )

    def _init_buffer(self, params: Tree) -> Tree:
        def zeros(param: Any) -> jax.Array:
            buffer = _trees.cast(jnp.zeros_like(param), self.dtype)
            # Under jit, zeros that do not depend on `param` would not be placed like it.
            if _checks.is_traced(param) and not jax.typeof(param).sharding.mesh.empty:
                never = lax.optimization_barrier(False)
                return jnp.where(never, _trees.cast(param, self.dtype), buffer)
            return buffer

        if not self._needs_no_buffer:
            return jax.tree.map(zeros, params)
        if is_placeholder(params):
            return zero()
        return NoBuffer.like(jax.eval_shape(lambda: jax.tree.map(zeros, params)))

    def _check_inner(self, inner_state: optax.OptState) -> None:
        scalers = _nesting.outermost(inner_state, LossScaleState)
        if any(scaler is not _nesting.first_link(inner_state) for scaler in scalers):
            raise ValueError(
                "`dynamic_loss_scale` must come first inside `accumulate`, or what precedes it "
                "sees scaled gradients. Write accumulate(dynamic_loss_scale(everything_else))."
            )
        if scalers and not _checks.is_traced(self.loss_scale) and self.loss_scale != 1:
            raise ValueError(
                f"loss_scale={self.loss_scale} and `dynamic_loss_scale` both set the scale. Leave "
                "loss_scale out, and pass LossScaleConfig(init_scale=...) to the scaler."
            )
        if _nesting.outermost(inner_state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(
                "DP-SGD clips per-example gradients, which a window no longer has. Write "
                "optax.chain(differentially_private_aggregate(...), accumulate(optimizer, ...))."
            )

    def _scale(self, inner_state: optax.OptState) -> jax.Array:
        link = _nesting.first_link(inner_state)
        scale = link.current_scale if isinstance(link, LossScaleState) else self.loss_scale
        return jnp.array(scale, self.dtype)

    def _steps_in_force(self, total_updates: jax.Array) -> jax.Array:
        """The microbatches that fill a window; 0 if only `target_weight` does."""
        if self.steps is None:
            return zero()
        steps = jnp.round(self.steps(total_updates)) if callable(self.steps) else self.steps
        return jnp.maximum(jnp.asarray(steps).astype(jnp.int32), 1)

    def _is_full(self, state: AccumulateState) -> jax.Array:
        full = jnp.array(False)
        if self.steps is not None:
            full |= state.window.microbatches >= self._steps_in_force(state.totals.total_updates)
        if self.target_weight is not None:
            full |= state.window.total_weight >= jnp.asarray(self.target_weight, self.dtype)
        return full


def stored_sum(state: AccumulateState) -> Tree:
    """This device's sum, shaped like a gradient; `None` without a buffer."""
    if not state.has_buffer:
        return None
    if state.owners is None:
        return state.buffer
    return jax.tree.map(lambda x: x[0], _slots.unannotated(state.buffer))


def store_sum(state: AccumulateState, total: Tree) -> AccumulateState:
    if not state.has_buffer:
        return state
    slots = total if state.owners is None else jax.tree.map(lambda x: x[None], total)
    return state._replace(buffer=_trees.rebox(slots, state.buffer))


def _divide(tree: Tree, weight: jax.Array, scale: jax.Array) -> Tree:
    # XLA would rewrite x / weight / scale as x / (weight * scale), whose product can overflow.
    tree = _overwritten.map_by_kind(tree, trained=lambda x: x / weight.astype(x.dtype))
    return _overwritten.multiply(tree, 1 / scale)
