"""Dynamic loss scaling.

Small gradients round to zero in float16, so the loss is multiplied by a large scale first. The
scale should be as large as it can be without an overflow. So it is halved when a gradient
overflows, and doubled after many that do not. With a `growth_interval` of 2:

    gradient finite?   yes   no    yes   yes
    update applied?    yes   no    yes   yes
    scale afterwards   8     4     4     8
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import Axes
from optax_accum._state import order
from optax_accum._state.counters import increment, new_counter
from optax_accum._state.reader import States
from optax_accum._state.states import (
    DType,
    LastCall,
    LossScaleState,
    Outcome,
    first_outcome,
)
from optax_accum._transforms import half_precision
from optax_accum._transforms.call import Call
from optax_accum._transforms.pipeline import Decision, Frozen, Ruling, Stage
from optax_accum._util import arithmetic, checks, parameters, trees
from optax_accum._util.trees import Tree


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
        """Fills in the default bounds, and raises `ValueError` for a value out of range."""
        checks.check_scale("init_scale", self.init_scale)
        low = min(1.0, self.init_scale) if self.min_scale is None else self.min_scale
        high = max(2.0**24, self.init_scale) if self.max_scale is None else self.max_scale
        object.__setattr__(self, "min_scale", low)
        object.__setattr__(self, "max_scale", high)
        checks.check_scale("min_scale", low)
        checks.check_scale("max_scale", high)
        if not low <= self.init_scale <= high:
            raise ValueError(
                f"min_scale={low}, init_scale={self.init_scale} and max_scale={high} are out of "
                "order. Pass min_scale <= init_scale <= max_scale."
            )
        checks.check_number("scale_growth_factor", self.scale_growth_factor)
        if self.scale_growth_factor < 1:
            raise ValueError(
                f"scale_growth_factor={self.scale_growth_factor} would shrink the scale after good "
                "steps. Pass 1 or more."
            )
        checks.check_number("scale_backoff_factor", self.scale_backoff_factor)
        if self.scale_backoff_factor < 1:
            raise ValueError(
                f"scale_backoff_factor={self.scale_backoff_factor} would raise the scale on "
                f"overflow: it is a divisor here. Pass {1 / self.scale_backoff_factor}."
            )
        checks.check_count("growth_interval", self.growth_interval)
        checks.check_count("hysteresis", self.hysteresis)


def adjust_scale(
    state: LossScaleState, skipped: jax.Array, dropped: jax.Array | bool, config: LossScaleConfig
) -> LossScaleState:
    """Returns `state` with its scale and its streaks moved on by one step.

    `skipped` says whether that step's gradient overflowed. `dropped` says whether `accumulate`
    dropped an overflowed microbatch from it. Both count towards backing off.
    """
    scale, overflow = state.current_scale, skipped | dropped
    good_streak = jnp.where(overflow, 0, increment(state.good_streak))
    overflow_streak = jnp.where(overflow, increment(state.overflow_streak), 0)
    grow = good_streak >= config.growth_interval
    back_off = overflow_streak >= config.hysteresis
    low, high = (jnp.array(bound, scale.dtype) for bound in (config.min_scale, config.max_scale))
    moved = jnp.where(grow, scale * config.scale_growth_factor, scale)
    moved = jnp.where(back_off, scale / config.scale_backoff_factor, moved)
    return state._replace(
        current_scale=jnp.clip(moved, low, high).astype(scale.dtype),
        good_streak=jnp.where(grow, 0, good_streak),
        overflow_streak=overflow_streak,
        floor_streak=jnp.where(skipped & (scale <= low), increment(state.floor_streak), 0),
    )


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
    if not isinstance(config, LossScaleConfig):
        raise TypeError(
            f"config={config!r} is not supported. Pass a LossScaleConfig(init_scale=...)."
        )
    compute = DType(checks.as_dtype("compute_dtype", compute_dtype, checks.FLOATS))
    return _Scaler(inner, config, compute, array_types.as_axes(axis_name)).as_transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _Scaler(Stage):
    """`dynamic_loss_scale` as a stage of a `Pipeline`, with the arguments of that function."""

    name, state_type, skips_nonfinite = "dynamic_loss_scale", LossScaleState, True

    config: LossScaleConfig
    compute_dtype: DType
    axes: Axes

    def init(self, params: Tree) -> LossScaleState:
        """Returns the first state, with the scale at `init_scale` and the state of `inner`.

        It raises `ValueError` for another scaler inside, or for FP8 state under a scale that can
        change.
        """
        if arithmetic.has_fp8(params) and self.config.min_scale != self.config.max_scale:
            raise ValueError(
                "FP8 layers scale their own gradients, and clip where float16 would overflow. Each "
                "time the loss scale grows, they would clip unnoticed. Pass a scale that stays "
                "fixed, as in LossScaleConfig(init_scale=1.0, max_scale=1.0), with bfloat16."
            )
        inner_state = half_precision.initial_state(self.inner, params)
        order.check_order(inner_state)
        half_precision.warn_of_parameters(params, inner_state)
        if States(inner_state).scalers:
            raise ValueError("One `dynamic_loss_scale` is inside another. Keep only one of them.")
        windows = [node.window for node in States(inner_state).accumulators]
        dtype = trees.working_dtype(windows or params)
        return LossScaleState(
            compute_dtype=self.compute_dtype,
            current_scale=jnp.array(self.config.init_scale, dtype),
            good_streak=new_counter(),
            overflow_streak=new_counter(),
            floor_streak=new_counter(),
            skipped=jnp.array(False),
            total_skipped=new_counter(),
            last_call=LastCall.empty(dtype),
            inner_state=inner_state,
        )

    @jax.named_scope("dynamic_loss_scale")
    def decide(self, call: Call, state: LossScaleState, frozen: Frozen) -> Ruling:
        """Unscales the gradient, and lets the optimizer run if that is finite and has weight."""
        scale, inner = state.current_scale, States(state.inner_state)
        if not call.is_unscaled:
            call.check_no_line_search()
            call = call.with_grads(
                arithmetic.multiply(trees.widen(call.grads, scale.dtype), 1 / scale)
            )
        grads = call.grads
        is_finite = trees.all_finite(trees.leaves_outside(frozen, grads))
        # The NaNs of padding, of a bad weight or of a bare flush say nothing about the scale.
        has_weight = call.weight(scale.dtype) > 0
        flush = checks.as_flag(call.extra_args.get("flush", False))

        # Devices that share a window must take the same branch, or its all-reduce would hang.
        data_axes = tuple(dict.fromkeys(self.axes + inner.axes))
        all_axes = tuple(dict.fromkeys(data_axes + array_types.shard_axes(grads, scale)))
        flags = has_weight, has_weight & ~is_finite, flush
        has_weight, overflow, flush = collectives.any_device(flags, all_axes)
        skip_outcome = first_outcome((overflow, Outcome.NONFINITE), otherwise=Outcome.EMPTY)

        def record(state: LossScaleState, outcome: jax.Array) -> LossScaleState:
            adjusted = adjust_scale(state, overflow, call.dropped_microbatch, self.config)
            return optax.tree.where(has_weight, adjusted, state)._replace(
                skipped=overflow,
                total_skipped=increment(state.total_skipped, overflow),
                last_call=call.as_record(outcome, scale.dtype, data_axes),
            )

        onward = call._replace(is_unscaled=False, dropped_microbatch=False)
        without_nans = functools.partial(trees.zeros_unless, is_finite)
        if inner.accumulators:
            # A window also counts its empty microbatches and any flush, so the gate may open for
            # NaNs. They are masked inside it, where that costs no pass over the gradient.
            is_microbatch = call.is_microbatch & ~overflow
            onward = onward._replace(
                buffer=grads, to_gradient=without_nans, is_microbatch=is_microbatch
            )
            return Ruling(onward, Decision(~overflow | flush, skip_outcome), record)
        if data_axes and "weight" in call.extra_args:  # One device may have only padding.
            onward = onward.with_grads(without_nans(grads))
        if call.params is not None:
            parameters.check_gradients(grads, parameters.select_differentiated(call.params, grads))
        return Ruling(onward, Decision(has_weight & ~overflow, skip_outcome), record)
