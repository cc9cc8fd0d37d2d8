"""`accumulate` and `flush`: weighted gradient accumulation as an Optax transformation.

Each call adds `weight * grads` to a sum. The call that fills the window gives the inner optimizer
the sum divided by the total weight. With gradients 1 and 5 of weights 1 and 3, that is
`(1 * 1 + 3 * 5) / 4 = 4`, where the mean of the two gradients would be 3.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_accum._devices import array_types, collectives, host_memory
from optax_accum._jaxpr.optimizers import GradientUse
from optax_accum._state import order, reader, sums
from optax_accum._state.counters import empty_tally, new_counter
from optax_accum._state.noise import no_estimate
from optax_accum._state.reader import States
from optax_accum._state.states import (
    AccumulateState,
    DType,
    LastCall,
    Static,
    Totals,
    WeightedAccumulationState,
)
from optax_accum._transforms import half_precision
from optax_accum._transforms.call import Call
from optax_accum._transforms.pipeline import Pipeline
from optax_accum._transforms.summing import Summing, Weighting
from optax_accum._transforms.window import Window, WindowRules
from optax_accum._util import boxes, checks, parameters, trees
from optax_accum._util.trees import Tree

# A dtype object, since `optax.inject_hyperparams` would take `jnp.float32` for a schedule.
_FLOAT32 = jnp.dtype(jnp.float32)


def accumulate(
    inner: optax.GradientTransformation,
    accumulation_steps: int | Callable[[jax.Array], ArrayLike] | None = None,
    *,
    target_weight: float | Callable[[jax.Array], ArrayLike] | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    weighted: bool = True,
    dtype: DTypeLike = _FLOAT32,
    loss_scale: float = 1.0,
    drop_nonfinite: bool = False,
    axis_name: str | tuple[str, ...] | None = None,
    track_noise: bool = False,
    noise_decay: float = 0.99,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once a window, on the weighted mean `sum(w * g) / sum(w)` of the gradients.

    Call it as `tx.update(grads, state, params, weight=w, value=loss, flush=False)`. `weight` is
    the microbatch's count of tokens or samples. `value`, the unscaled loss, is optional and reaches
    `inner` as the window's weighted mean. `flush`, which may be traced, closes the window after
    this microbatch. Other keywords reach `inner` from the closing call. On all other calls the
    updates are exact zeros and the state of `inner` is untouched.

    A weight of zero adds nothing, even with NaN gradients. A negative or non-finite weight raises,
    or under a trace has its microbatch rejected and counted in `metrics(state).total_rejected`.
    A window whose gradient is not finite is skipped, unless `inner` ignores that leaf, as with
    `optax.freeze`, or replaces such values itself, as `optax.zero_nans` does.

    Args:
        inner: The optimizer, with everything that has state or is not linear, such as clipping.
        accumulation_steps: Microbatches in a window, or a schedule of the number of applied
            updates, whose values are rounded and raised to at least 1.
        target_weight: Closes a window once its weight reaches this, which may be a schedule of the
            number of applied updates. With `accumulation_steps`, whichever comes first. With
            neither, only a flush or a call of the fused step closes a window, and every call of
            `update` must say `flush=`.
        reduction: Whether your loss is a `"mean"` over `weight` or a `"sum"`.
        weighted: False ignores `weight` and counts each microbatch as 1, as `MultiSteps` does.
        dtype: The dtype of the sum and of all arithmetic: float32 or float64. With bfloat16, the
            arithmetic is float32, and the sum is rounded up or down at random to be stored. That
            halves its memory, and gives the mean a small, unbiased error. `inner` is initialized
            with parameters of at least the arithmetic's precision, so its moments are half
            precision only inside `stochastic_rounding`.
        loss_scale: A fixed scale that you apply to the loss, removed at the close.
        drop_nonfinite: Drops a microbatch with a non-finite gradient and goes on with the rest.
            Otherwise the whole window is skipped.
        axis_name: The axis of `pmap` or `shard_map` over which gradients are summed, once a
            window. Pass each device's own gradients, weight and loss.
        track_noise: Estimates the gradient noise scale, as `metrics(state).noise_scale`.
        noise_decay: How much of that estimate is kept from one window to the next.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.accumulate(optax.sgd(1.0), accumulation_steps=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad, tokens in [(1.0, 1), (5.0, 3)]:
        ...     update, state = tx.update(grad, state, weight=tokens)
        ...     print(update)
        0.0
        -4.0
    """
    wrapped = Pipeline.from_transformation(inner)
    if callable(accumulation_steps):
        checks.check_number("accumulation_steps(0)", accumulation_steps(jnp.int32(0)), above=0.5)
    elif accumulation_steps is not None:
        checks.check_count("accumulation_steps", accumulation_steps)
    if callable(target_weight):
        checks.check_number("target_weight(0)", target_weight(jnp.int32(0)))
    elif target_weight is not None:
        checks.check_number("target_weight", target_weight)
    checks.check_reduction(reduction)
    checks.check_scale("loss_scale", loss_scale)
    checks.check_number("noise_decay", noise_decay, below=1)
    sum_dtype = checks.as_dtype("dtype", dtype, ("float32", "float64", "bfloat16"))
    rules = WindowRules(
        inner=wrapped,
        steps=accumulation_steps,
        target_weight=target_weight,
        summing=Summing(sum_dtype, reduction, weighted, drop_nonfinite, track_noise),
        loss_scale=loss_scale,
        axes=array_types.as_axes(axis_name),
        noise_decay=noise_decay,
    )
    accumulator = Accumulator(inner, rules)
    return Pipeline((), accumulator).as_transformation(accumulator.init)


def flush(
    tx: optax.GradientTransformation, state: optax.OptState, params: Tree = None, **extra_args: Any
) -> tuple[optax.Updates, optax.OptState]:
    """Closes a partial window without adding a microbatch, as at the end of an epoch.

    If the window is empty the updates are zeros and only the outcome changes, to `EMPTY`.

    Args:
        tx: A transformation that is or contains `accumulate`.
        state: Its state. The `opt_state` of an `nnx.Optimizer` comes back wrapped as it came.
        params: The parameters. Needed if the optimizer needs them, or if `accumulate` sees only
            some of them, as under `optax.partition`.
        **extra_args: Passed on to the inner optimizer, whose `value` is the window's mean loss.

    Returns:
        The updates and the new state, as `tx.update` does.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.accumulate(optax.sgd(1.0), accumulation_steps=4)
        >>> _, state = tx.update(3.0, tx.init(jnp.zeros(())), weight=7)
        >>> print(oa.flush(tx, state)[0])
        -3.0
    """
    plain_state, plain_params = boxes.unbox((state, params))
    zeros = _zero_gradients(plain_state, parameters.trained(plain_params))
    zeros = array_types.mark_varying(zeros, States(plain_state).axes)
    # With no weight, the value changes no mean. It only lets the window's own reach the optimizer.
    keywords = {"value": 0.0} | extra_args | {"weight": 0, "flush": True}
    call = Call(zeros, plain_params, keywords, is_microbatch=False)
    order.check_order(plain_state)
    updates, new_state = Pipeline.from_transformation(tx).enter(call, plain_state)
    if trees.same_structure(updates, plain_params):
        updates = boxes.rebox(updates, params)
    return updates, boxes.rebox(new_state, state)


def _zero_gradients(state: optax.OptState, params: Tree) -> Tree:
    """Returns a gradient of zeros for `flush`, shaped like the sum in `state` or `params`.

    It raises `ValueError` if `state` has no `accumulate`, or if `params` are needed and missing.
    """
    accumulators = States(state).accumulators
    if not accumulators:
        raise ValueError(
            "There is no window to flush: the state does not come from `accumulate`. "
            "Use one that does, and pass it to `flush` second."
        )
    shapes = boxes.unbox(sums.layout_of(accumulators[0]).shapes(params))
    if not reader.outermost(shapes, optax.MaskedNode) and len(accumulators) == 1:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    if params is None:
        raise ValueError("`accumulate` sees only some of the parameters. Pass params to `flush`.")
    return jax.tree.map(lambda x: jnp.zeros_like(x) if hasattr(x, "dtype") else None, params)


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator:
    """`accumulate` as the end of a `Pipeline`. It gives each window's mean to the `inner` one."""

    inner: optax.GradientTransformation
    rules: WindowRules

    def init(self, params: optax.Params) -> AccumulateState:
        """Returns the first state: an empty window, and the state of the inner optimizer.

        It raises `ValueError` for an optimizer that cannot be given a window's mean, and warns of
        half-precision parameters.
        """
        rules, dtype = self.rules, self.rules.dtype
        params = host_memory.on_device(params)
        inner_state = States(half_precision.initial_state(self.inner, params, dtype)).map_scalers(
            lambda x: x._replace(current_scale=x.current_scale.astype(dtype))
        )
        half_precision.warn_of_parameters(params, inner_state)
        rules.check_inner(inner_state)
        sum_dtype, scale = DType(rules.summing.sum_dtype), rules.next_scale(inner_state)
        state = AccumulateState(
            window=WeightedAccumulationState(sum_dtype, scale, jnp.zeros((), dtype), new_counter()),
            buffer=None,
            axes=Static(rules.axes),
            owners=None,
            dropped_in_window=jnp.array(False),
            accumulation_steps=rules.steps_in_force(new_counter()),
            totals=Totals(
                new_counter(), new_counter(), new_counter(), new_counter(), empty_tally(dtype)
            ),
            noise=no_estimate(dtype) if rules.summing.track_noise else None,
            last_call=LastCall.empty(dtype),
            inner_state=inner_state,
        )
        return sums.allocate(state, parameters.trained(params), rules.needs_buffer)

    def update(self, call: Call, state: AccumulateState) -> tuple[Tree, AccumulateState, jax.Array]:
        """Adds one microbatch to the window, and closes the window if that fills it.

        Returns the updates or the new parameters, the new state, and the outcome.
        """
        call = call.with_grads(call.grads)  # A lazy gradient is computed once from here on.
        self._check(call, state)
        keywords = dict(call.extra_args)
        weight, loss = keywords.pop("weight", None), keywords.pop("value", None)
        flush = checks.as_flag(keywords.pop("flush", False))

        weighting = self.rules.summing.weighting(weight, loss)
        is_invalid = ~checks.is_valid_weight(weighting.weight.astype(self.rules.dtype))
        is_invalid, flush = collectives.any_device((is_invalid, flush), self.rules.axes)

        window = self._add_microbatch(call, state, weighting, is_invalid)
        closing = self.rules.is_full(window.state.window, state.totals.total_updates) | flush
        if loss is not None:
            keywords["value"] = window.mean_loss
        result, state = window.close_if(closing, call._replace(extra_args=keywords))
        return result, state, state.last_call.outcome

    def _add_microbatch(
        self, call: Call, state: AccumulateState, weighting: Weighting, is_invalid: jax.Array
    ) -> Window:
        """Returns the window of `state` with the gradient of `call` added or rejected."""
        rules, is_microbatch = self.rules, jnp.asarray(call.is_microbatch)
        window = Window.from_state(rules, state, is_adding=is_microbatch)
        window = window.with_rejected(is_microbatch & is_invalid)
        total, counts = rules.summing_for(call, state).add(
            window.total,
            call.grads,
            weighting,
            accepted=is_microbatch & ~is_invalid,
            loss_scale=state.window.loss_scale,
            number=state.totals.total_micro_batches + 1,
            axes=rules.axes,
        )
        counts = counts._replace(sums=collectives.psum(counts.sums, rules.axes))
        return window.with_microbatches(counts, total)

    def gradient_use(self, call: Call, state: AccumulateState) -> GradientUse:
        """Returns which gradient leaves the inner optimizer ignores or filters."""
        self.rules.check_state(state)
        return self.rules.gradient_use(call, state)

    def _check(self, call: Call, state: AccumulateState) -> None:
        """Raises if the state, the keywords or the gradient of a call cannot be right."""
        self.rules.check_state(state)
        if self.rules.needs_buffer and not sums.is_stored(state):
            raise ValueError(
                "This state was made for accumulation_steps=1 and stores no sum. Call "
                "`init` again, and move the run to it with optax_accum.carry_over."
            )
        if self.rules.summing.weighted and call.extra_args.get("weight") is None:
            raise TypeError(
                "`update` needs weight=, the number of tokens or samples in this microbatch. With "
                "Flax's TrainState, use optax_accum.linen.TrainState, which forwards it. To count "
                "each microbatch as 1, or inside another `accumulate`, pass weighted=False."
            )
        if self.rules.steps is self.rules.target_weight is call.extra_args.get("flush") is None:
            raise TypeError(
                "`accumulate` has neither accumulation_steps nor target_weight, so no call of "
                "`update` would close its window. Give it one of them. To close each window "
                "yourself, pass flush=True to its last call, and flush=False to the others."
            )
        parameters.check_gradients(call.grads, sums.layout_of(state).shapes(call.grads))
        call.check_no_line_search()
        array_types.check_not_summed(call.grads, self.rules.axes)
