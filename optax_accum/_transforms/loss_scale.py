"""Dynamic loss scaling."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_accum._core import arithmetic, checks, devices, partition, trees
from optax_accum._core.counters import count, zero
from optax_accum._core.devices import Axes
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, LastCall, LossScaleState, Outcome, choose
from optax_accum._core.static import DType
from optax_accum._core.trees import Tree
from optax_accum._transforms import order, precision, unrounded
from optax_accum._transforms.call import Call
from optax_accum._transforms.pipeline import Record, Stage, Verdict
from optax_accum._transforms.scale_rules import LossScaleConfig, adjust_scale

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
        raise TypeError(f"config={config!r} is refused. Pass a LossScaleConfig(init_scale=...).")
    compute = DType(checks.as_dtype("compute_dtype", compute_dtype, checks.FLOATS))
    return _Scaler(inner, config, compute, devices.as_axes(axis_name)).as_transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _Scaler(Stage):
    name, state_type, skips_nonfinite = "dynamic_loss_scale", LossScaleState, True

    config: LossScaleConfig
    compute_dtype: DType
    axes: Axes

    def init(self, params: Tree) -> LossScaleState:
        if arithmetic.has_fp8(params) and self.config.min_scale != self.config.max_scale:
            raise ValueError(
                "FP8 layers scale their own gradients, and clip where float16 would overflow. Each "
                "time the loss scale grows, they would clip unnoticed. Pass a scale that stays "
                "fixed, as in LossScaleConfig(init_scale=1.0, max_scale=1.0), with bfloat16."
            )
        inner_state = precision.initial_state(self.inner, params)
        order.check(inner_state)
        unrounded.warn_of_parameters(params, inner_state)
        if States(inner_state).scalers:
            raise ValueError("One `dynamic_loss_scale` is inside another. Keep only one of them.")
        windows = [node.window for node in States(inner_state).accumulators]
        dtype = trees.working_dtype(windows or params)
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
    def judge(self, call: Call, state: LossScaleState) -> tuple[Call, Verdict, Record]:
        scale, inside = state.current_scale, States(state.inner_state)
        if not call.is_mean:
            call.check_no_line_search()
            call = call._replace(
                grads=arithmetic.multiply(trees.widen(call.grads, scale.dtype), 1 / scale)
            )
        # Devices that share a window must take the same branch, or its all-reduce would hang.
        sharing = tuple(dict.fromkeys(self.axes + inside.axes))
        agreeing = tuple(dict.fromkeys(sharing + devices.shard_axes(call.grads, scale)))

        # The NaNs of padding, of a bad weight or of a bare flush say nothing about the scale.
        matters = call.weight(scale.dtype) > 0
        finite = trees.all_finite(trees.leaves_outside(call.frozen, call.grads))
        flags = matters, matters & ~finite, checks.as_flag(call.extra_args.get("flush", False))
        counts, overflow, flush = devices.anywhere(flags, agreeing)
        skip = choose((overflow, Outcome.NONFINITE), otherwise=Outcome.EMPTY)

        def record(state: LossScaleState, outcome: jax.Array) -> LossScaleState:
            adjusted = adjust_scale(state, overflow, call.dropped, self.config)
            return optax.tree.where(counts, adjusted, state)._replace(
                skipped=overflow,
                total_skipped=count(state.total_skipped, overflow),
                last_call=call.describe(outcome, scale.dtype, sharing),
            )

        onward = call._replace(is_mean=False, dropped=False)
        if inside.accumulators:  # A window also counts its empty microbatches, and any flush.
            onward = onward._replace(usable=finite, present=call.present & ~overflow)
            return onward, Verdict(~overflow | flush, skip), record
        if call.params is not None:
            partition.check_gradients(call.grads, partition.with_gradients(call.params, call.grads))
        if sharing and "weight" in call.extra_args:  # One device may have only padding.
            onward = onward._replace(usable=finite)
        return onward, Verdict(counts & ~overflow, skip), record


def latest_call(
    scaler: LossScaleState, window: AccumulateState, outcome: jax.Array
) -> tuple[jax.Array, LastCall]:
    """Whether the latest call overflowed, and what its window covered.

    Of a scaler and a window, the inner one is behind the other's gate. Its state is left alone by a
    call that does not reach it, and so may be of an earlier call.
    """
    overflowed = scaler.skipped & (outcome == Outcome.NONFINITE)
    if States(window.inner_state).leading_scaler:
        return overflowed, window.last_call
    closed_earlier = overflowed & (window.window.microbatches == 0)
    return scaler.skipped, trees.keep_if(~closed_earlier, window.last_call)
