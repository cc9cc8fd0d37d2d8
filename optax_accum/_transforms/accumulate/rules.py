"""The checked arguments of `accumulate`, and the rules that follow from them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_accum._core import checks
from optax_accum._core.counters import zero
from optax_accum._core.devices import Axes
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, WeightedAccumulationState
from optax_accum._jaxpr.optimizers import GradientUse
from optax_accum._transforms import mean
from optax_accum._transforms.call import Call
from optax_accum._transforms.pipeline import Pipeline, check_state
from optax_accum._transforms.summing import Summing


@dataclasses.dataclass(frozen=True, eq=False)
class Rules:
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
            return zero()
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
