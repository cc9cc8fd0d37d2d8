"""Dynamic loss scaling."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_accum import _axes, _checks, _collectives, _inner, _nesting, _overwritten, _trees
from optax_accum._counters import count, zero
from optax_accum._gate import Wrapper
from optax_accum._states import AccumulateState, LastCall, LossScaleState, Outcome, choose
from optax_accum._static import DType
from optax_accum._trees import Tree


@dataclasses.dataclass(frozen=True)
class LossScaleConfig:
    """How `dynamic_loss_scale` moves the scale.

    Attributes:
        init_scale: The first scale.
        scale_growth_factor: Multiplies the scale after `growth_interval` good steps in a row.
        scale_backoff_factor: Divides the scale on overflow. PyTorch's and Flax's 0.5 is 2 here.
        growth_interval: The good steps in a row that make the scale grow.
        min_scale: The floor. By default 1, or `init_scale` if that is lower.
        max_scale: The ceiling. By default 2**24, or `init_scale` if that is higher.
        hysteresis: The scale backs off on this many overflows in a row, and on each further one.

    Example:
        >>> import optax_accum as oa
        >>> oa.LossScaleConfig(init_scale=0.5).min_scale
        0.5
    """

    init_scale: float = 65536.0
    scale_growth_factor: float = 2.0
    scale_backoff_factor: float = 2.0
    growth_interval: int = 2000
    min_scale: float | None = None
    max_scale: float | None = None
    hysteresis: int = 1

    def __post_init__(self) -> None:
        _checks.check_scale("init_scale", self.init_scale)
        low = min(1.0, self.init_scale) if self.min_scale is None else self.min_scale
        high = max(2.0**24, self.init_scale) if self.max_scale is None else self.max_scale
        object.__setattr__(self, "min_scale", low)
        object.__setattr__(self, "max_scale", high)
        _checks.check_scale("min_scale", low)
        _checks.check_scale("max_scale", high)
        if not low <= self.init_scale <= high:
            raise ValueError(
                f"min_scale={low}, init_scale={self.init_scale} and max_scale={high} are out of "
                "order. Pass min_scale <= init_scale <= max_scale."
            )
        _checks.check_number("scale_growth_factor", self.scale_growth_factor)
        if self.scale_growth_factor < 1:
            raise ValueError(
                f"scale_growth_factor={self.scale_growth_factor} would shrink the scale after good "
                "steps. Pass 1 or more."
            )
        _checks.check_number("scale_backoff_factor", self.scale_backoff_factor)
        if self.scale_backoff_factor < 1:
            raise ValueError(
                f"scale_backoff_factor={self.scale_backoff_factor} would raise the scale on "
                f"overflow: it is a divisor here. Pass {1 / self.scale_backoff_factor}."
            )
        _checks.check_count("growth_interval", self.growth_interval)
        _checks.check_count("hysteresis", self.hysteresis)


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
    each microbatch, and one that overflows is as if it never came, except that its `flush` holds.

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
    wrapped = _inner.Inner(inner)
    if not isinstance(config, LossScaleConfig):
        raise TypeError(f"config={config!r} is refused. Pass a LossScaleConfig(init_scale=...).")
    floats = ("float16", "bfloat16", "float32", "float64")
    compute = DType(_checks.as_dtype("compute_dtype", compute_dtype, floats))
    scaler = _Scaler(wrapped, config, compute, _axes.as_axes(axis_name))
    return optax.GradientTransformationExtraArgs(scaler.init, scaler.update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Scaler(Wrapper):
    inner: _inner.Inner
    config: LossScaleConfig
    compute_dtype: DType
    axes: _axes.Axes

    def init(self, params: Tree) -> LossScaleState:
        _inner.warn_of_rounding(params)
        inner_state = self.inner.init(_trees.widen(params))
        if _nesting.outermost(inner_state, LossScaleState):
            raise ValueError("One `dynamic_loss_scale` is inside another. Keep only one of them.")
        windows = [node.window for node in _nesting.outermost(inner_state, AccumulateState)]
        leaves = filter(_trees.is_inexact, jax.tree.leaves(windows or params))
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
        updates: Tree,
        state: LossScaleState,
        params: Tree,
        extra_args: dict[str, Any],
        apply: bool,
    ) -> tuple[Tree, LossScaleState]:
        _inner.check_state("dynamic_loss_scale", state, LossScaleState)
        _inner.check_no_line_search(updates, extra_args)
        around = bool(_nesting.outermost(state.inner_state, AccumulateState))
        if params is not None and not around:
            _trees.check_gradients(updates, _trees.with_gradients(params, updates))
        # Devices that share a window must take the same branch, or its all-reduce would hang.
        axes = self.axes + _nesting.accumulation_axes(state.inner_state)
        axes, dtype = tuple(dict.fromkeys(axes)), state.current_scale.dtype

        grads = _trees.widen(updates, dtype)
        if _inner.DROPPED not in extra_args:
            grads = _overwritten.multiply(grads, 1 / state.current_scale)
        dropped = extra_args.pop(_inner.DROPPED, False)
        matters = _matters(extra_args, dtype)
        flush = _checks.as_flag(extra_args.get("flush", False))
        with jax.named_scope(_collectives.FINITE_CHECK):
            finite = _trees.all_finite(grads)
            agreeing = tuple(dict.fromkeys(axes + extra_args.pop(_inner.SPLIT, ())))
            counts, overflow, flush = _axes.anywhere((matters, matters & ~finite, flush), agreeing)

        stepping = counts & ~overflow
        if around:  # A window also counts its empty microbatches, and honours any flush.
            stepping = ~overflow | flush
            extra_args.setdefault(_inner.PRESENT, ~overflow)
            extra_args[_inner.GUARDED] = True

        def masked(grads: Tree) -> Tree:
            return _trees.keep_if(finite, grads) if around or "weight" in extra_args else grads

        skip = choose((overflow, Outcome.NONFINITE), otherwise=Outcome.EMPTY)
        updates, inner_state, outcome = self.inner.step_if(
            stepping, skip, grads, state.inner_state, params, extra_args, apply, masked
        )

        rest = state._replace(inner_state=None)
        rest = optax.tree.where(counts, _adjust_scale(rest, overflow, dropped, self.config), rest)
        return updates, rest._replace(
            skipped=overflow,
            total_skipped=count(state.total_skipped, overflow),
            last_call=_inner.describe_call(outcome, extra_args, dtype, axes),
            inner_state=inner_state,
        )


def _matters(extra_args: dict[str, Any], dtype: Any) -> jax.Array:
    """False for padding, a bad weight or a bare flush, whose NaNs say nothing about the scale."""
    if extra_args.get("weight") is None:
        return jnp.array(True)
    weight = _checks.as_weight(extra_args["weight"]).astype(dtype)
    return _checks.is_valid_weight(weight) & (weight > 0)


def _adjust_scale(
    state: LossScaleState, skipped: jax.Array, dropped: Any, config: LossScaleConfig
) -> LossScaleState:
    scale, overflow = state.current_scale, skipped | dropped
    good_streak = jnp.where(overflow, 0, count(state.good_streak))
    overflow_streak = jnp.where(overflow, count(state.overflow_streak), 0)
    grow = good_streak >= config.growth_interval
    back_off = overflow_streak >= config.hysteresis
    low, high = (jnp.array(bound, scale.dtype) for bound in (config.min_scale, config.max_scale))
    moved = jnp.where(grow, scale * config.scale_growth_factor, scale)
    moved = jnp.where(back_off, scale / config.scale_backoff_factor, moved)
    return state._replace(
        current_scale=jnp.clip(moved, low, high).astype(scale.dtype),
        good_streak=jnp.where(grow, 0, good_streak),
        overflow_streak=overflow_streak,
        floor_streak=jnp.where(skipped & (scale <= low), count(state.floor_streak), 0),
    )
