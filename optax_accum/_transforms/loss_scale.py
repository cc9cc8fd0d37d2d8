"""Dynamic loss scaling."""

import dataclasses
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_accum._core import arithmetic, checks, collectives, devices, nesting, partition, trees
from optax_accum._core.counters import count, zero
from optax_accum._core.devices import Axes
from optax_accum._core.states import AccumulateState, LastCall, LossScaleState, Outcome, choose
from optax_accum._core.static import DType
from optax_accum._core.trees import Tree
from optax_accum._transforms import notes, wrapper
from optax_accum._transforms.scale_rules import LossScaleConfig, adjust_scale
from optax_accum._transforms.wrapper import Keywords

_DEFAULT_CONFIG = LossScaleConfig()
_FLOAT16 = jnp.dtype(jnp.float16)


def dynamic_loss_scale(
    inner: optax.GradientTransformation,
    config: LossScaleConfig = _DEFAULT_CONFIG,
    *,
    compute_dtype: DTypeLike = _FLOAT16,
    axis_name: str | tuple[str, ...] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Unscales gradients, skips `inner` if they are not finite, and adjusts the scale.

    Get the scaled gradients from `value_and_grad` or `scale_loss`. A skip gives zero updates and
    leaves the state of `inner` untouched, schedules included.

    Inside `accumulate` it must come first, and acts once a window. Around `accumulate` it acts on
    each microbatch, and one that overflows is not counted. If it came with `flush=True`, the
    window is still closed.

    Args:
        inner: The optimizer. It gets unscaled gradients in at least float32.
        config: The first scale, and how it moves.
        compute_dtype: What `value_and_grad` casts the parameters to.
        axis_name: The axis of `pmap` or `shard_map` whose devices skip together. Gradients are not
            summed. It is implied inside or around an `accumulate` with the same `axis_name`.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.dynamic_loss_scale(optax.sgd(1.0), oa.LossScaleConfig(init_scale=8.0))
        >>> state = tx.init(jnp.zeros(()))
        >>> for scaled_grad in [jnp.inf, 12.0]:
        ...     update, state = tx.update(scaled_grad, state)
        ...     print(update, oa.metrics(state).precision.loss_scale)
        0.0 4.0
        -3.0 4.0
    """
    wrapped = wrapper.Inner(inner)
    if not isinstance(config, LossScaleConfig):
        raise TypeError(f"config={config!r} is refused. Pass a LossScaleConfig(init_scale=...).")
    compute = DType(checks.as_dtype("compute_dtype", compute_dtype, checks.FLOATS))
    scaler = _Scaler(wrapped, config, compute, devices.as_axes(axis_name))
    return scaler.as_transformation()


class _Found(NamedTuple):
    """What the scaler finds in a call. All but `finite` is agreed between the devices.

    Attributes:
        finite: Whether this device's gradient is.
        counts: Whether the call has any weight.
        overflow: Whether a gradient that counts is not finite.
        flush: Whether the caller asks to close the window.
        dropped: Whether the gradient is of a window that lost a microbatch to an overflow.
    """

    finite: jax.Array
    counts: jax.Array
    overflow: jax.Array
    flush: jax.Array
    dropped: jax.Array | bool = False

    @property
    def skip(self) -> jax.Array:
        """The outcome if the inner transformation does not run."""
        return choose((self.overflow, Outcome.NONFINITE), otherwise=Outcome.EMPTY)

    def masked(self, grads: Tree) -> Tree:
        return trees.keep_if(self.finite, grads)


@dataclasses.dataclass(frozen=True, eq=False)
class _Scaler(wrapper.Wrapper):
    inner: wrapper.Inner
    config: LossScaleConfig
    compute_dtype: DType
    axes: Axes

    def init(self, params: Tree) -> LossScaleState:
        wrapper.warn_of_rounding(params)
        if arithmetic.has_fp8(params) and self.config.min_scale != self.config.max_scale:
            warnings.warn(
                "FP8 layers scale their own gradients, and clip where float16 would overflow. Each "
                "time the loss scale grows, they would clip unnoticed. Pass a scale that stays "
                "fixed, as in LossScaleConfig(init_scale=1.0, max_scale=1.0), with bfloat16.",
                stacklevel=2,
            )
        inner_state = self.inner.init(trees.widen(params))
        if nesting.outermost(inner_state, LossScaleState):
            raise ValueError("One `dynamic_loss_scale` is inside another. Keep only one of them.")
        windows = [node.window for node in nesting.outermost(inner_state, AccumulateState)]
        leaves = filter(trees.is_inexact, jax.tree.leaves(windows or params))
        is_double = any(jnp.finfo(jnp.result_type(leaf)).bits == 64 for leaf in leaves)
        dtype = jnp.float64 if is_double else jnp.float32
        return LossScaleState(
            compute_dtype=self.compute_dtype,
            current_scale=jnp.array(self.config.init_scale, dtype),
            good_streak=zero(),
            overflow_streak=zero(),
            floor_streak=zero(),
            skipped=jnp.array(False),
            total_skipped=zero(),
            last_call=LastCall.empty(dtype),
            inner_state=inner_state,
        )

    @jax.named_scope("dynamic_loss_scale")
    def run(
        self,
        grads: Tree,
        state: LossScaleState | notes.ClosedWindow,
        params: Tree,
        extra_args: Keywords,
        apply: bool,
    ) -> tuple[Tree, LossScaleState | notes.ClosedWindow]:
        if isinstance(state, notes.ClosedWindow):
            found = self._inspect(grads, state.state, extra_args, state.split)._replace(
                dropped=state.dropped
            )
            result, new_state = self._guard(found, grads, state.state, params, extra_args, apply)
            return result, state.replace(state=new_state)

        wrapper.check_state("dynamic_loss_scale", state, LossScaleState)
        wrapper.check_no_line_search(grads, extra_args)
        grads = arithmetic.multiply(
            trees.widen(grads, state.current_scale.dtype), 1 / state.current_scale
        )
        found = self._inspect(grads, state, extra_args)
        step = self._guard_window if _is_around_window(state) else self._guard
        return step(found, grads, state, params, extra_args, apply)

    def _inspect(
        self, grads: Tree, state: LossScaleState, extra_args: Keywords, split: Axes = ()
    ) -> _Found:
        matters = _matters(extra_args, state.current_scale.dtype)
        flush = checks.as_flag(extra_args.get("flush", False))
        with jax.named_scope(collectives.FINITE_CHECK):
            finite = trees.all_finite(grads)
            flags = matters, matters & ~finite, flush
            return _Found(finite, *devices.anywhere(flags, self._agreeing(state, split)))

    def _guard(
        self,
        found: _Found,
        grads: Tree,
        state: LossScaleState,
        params: Tree,
        extra_args: Keywords,
        apply: bool,
    ) -> tuple[Tree, LossScaleState]:
        """Steps an optimizer, unless the gradient overflowed or has no weight."""
        if params is not None:
            partition.check_gradients(grads, partition.with_gradients(params, grads))
        # A device with only padding may have NaNs, which are no overflow.
        prepare = found.masked if "weight" in extra_args else lambda grads: grads
        result, inner_state, outcome = self.inner.run_if(
            found.counts & ~found.overflow,
            found.skip,
            grads,
            state.inner_state,
            params,
            extra_args,
            apply,
            prepare,
        )
        return result, self._record(state, found, inner_state, outcome, extra_args)

    def _guard_window(
        self,
        found: _Found,
        grads: Tree,
        state: LossScaleState,
        params: Tree,
        extra_args: Keywords,
        apply: bool,
    ) -> tuple[Tree, LossScaleState]:
        """Feeds a window, which also counts its empty microbatches and honours any flush."""
        noted = notes.deliver(state.inner_state, ~found.overflow, guarded=True)
        result, noted, outcome = self.inner.run_if(
            ~found.overflow | found.flush,
            found.skip,
            grads,
            noted,
            params,
            extra_args,
            apply,
            found.masked,
        )
        return result, self._record(
            state, found, notes.remove(notes.Delivery, noted), outcome, extra_args
        )

    def _record(
        self,
        state: LossScaleState,
        found: _Found,
        inner_state: optax.OptState,
        outcome: jax.Array,
        extra_args: Keywords,
    ) -> LossScaleState:
        own = state._replace(inner_state=None)
        adjusted = adjust_scale(own, found.overflow, found.dropped, self.config)
        return optax.tree.where(found.counts, adjusted, own)._replace(
            skipped=found.overflow,
            total_skipped=count(state.total_skipped, found.overflow),
            last_call=wrapper.describe_call(
                outcome, extra_args, state.current_scale.dtype, self._agreeing(state)
            ),
            inner_state=inner_state,
        )

    def _agreeing(self, state: LossScaleState, split: Axes = ()) -> Axes:
        """Devices that share a window must take the same branch, or its all-reduce would hang."""
        return tuple(
            dict.fromkeys(self.axes + nesting.accumulation_axes(state.inner_state) + split)
        )


def latest_call(
    scaler: LossScaleState, window: AccumulateState, outcome: jax.Array
) -> tuple[jax.Array, LastCall]:
    """Whether the latest call overflowed, and what its window covered.

    Of a scaler and a window, the inner one is behind the other's gate. Its state is left alone by a
    call that does not reach it, and so may be of an earlier call.
    """
    overflowed = scaler.skipped & (outcome == Outcome.NONFINITE)
    if nesting.leading_scaler(window):
        return overflowed, window.last_call
    closed_earlier = overflowed & (window.window.microbatches == 0)
    return scaler.skipped, trees.keep_if(~closed_earlier, window.last_call)


def _is_around_window(state: LossScaleState) -> bool:
    return bool(nesting.outermost(state.inner_state, AccumulateState))


def _matters(extra_args: Keywords, dtype: DTypeLike) -> jax.Array:
    """False for padding, a bad weight or a bare flush, whose NaNs say nothing about the scale."""
    if extra_args.get("weight") is None:
        return jnp.array(True)
    weight = checks.as_weight(extra_args["weight"]).astype(dtype)
    return checks.is_valid_weight(weight) & (weight > 0)
