"""The checked arguments of `accumulate`, and the rules that follow from them."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_accum._core import checks, reader, trees
from optax_accum._core.counters import zero
from optax_accum._core.devices import Axes
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, WeightedAccumulationState
from optax_accum._transforms.accumulate.counts import Microbatch
from optax_accum._transforms.call import as_loss
from optax_accum._transforms.pipeline import Pipeline, check_state


@dataclasses.dataclass(frozen=True, eq=False)
class Rules:
    """Any number here may be traced, since `optax.inject_hyperparams` traces them all."""

    inner: Pipeline
    steps: int | Callable[[jax.Array], ArrayLike] | None
    target_weight: float | Callable[[jax.Array], ArrayLike] | None
    reduction: Literal["mean", "sum"]
    weighted: bool
    sum_dtype: np.dtype
    loss_scale: float
    drop_nonfinite: bool
    axes: Axes
    noise_decay: float | None

    @property
    def dtype(self) -> np.dtype:
        """That of the arithmetic."""
        return trees.at_least_float32(self.sum_dtype)

    @property
    def rounds(self) -> bool:
        return self.sum_dtype != self.dtype

    @property
    def needs_buffer(self) -> bool:
        return callable(self.steps) or isinstance(self.steps, jax.Array) or self.steps != 1

    def describe(self, weight: ArrayLike | None, value: ArrayLike | None) -> Microbatch:
        """Checks a microbatch's weight and loss."""
        if self.weighted and weight is None:
            raise TypeError(
                "`update` needs weight=, the number of tokens or samples in this microbatch. With "
                "Flax's TrainState, use optax_accum.linen.TrainState, which forwards it. To count "
                "each microbatch as 1, or inside another `accumulate`, pass weighted=False."
            )
        weight = checks.as_weight(weight if self.weighted else 1)
        if value is None:
            return Microbatch(weight, None)
        return Microbatch(weight, as_loss(value, self.dtype) * self.factor(weight))

    def factor(self, weight: jax.Array) -> jax.Array:
        """What turns the caller's loss into a sum over the microbatch."""
        return jnp.asarray(weight if self.reduction == "mean" else 1).astype(self.dtype)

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
        if made != (self.sum_dtype, self.axes, self.noise_decay is not None):
            raise ValueError(
                "This state was made with another dtype, axis_name or track_noise. Call `init` "
                "again, and move the run to it with optax_accum.carry_over. To move between "
                "devices, use optax_accum.checkpoint.fold and spread."
            )
        if any(map(trees.is_on_host, jax.tree.leaves(state._replace(inner_state=None)))):
            raise ValueError(
                "This state is in the host's memory, but each microbatch is added on the device. "
                "In your step, move it first with jax.device_put(state, jax.memory.Space.Device)."
            )
        if state.window.total_weight.ndim:
            raise ValueError(
                "This state has a leading axis of devices. Call `update` and `flush` inside the "
                "pmap, or take the axis off with optax_accum.checkpoint.fold."
            )

    def check_inner(self, inner_state: optax.OptState) -> None:
        scalers = States(inner_state).scalers
        if any(scaler is not States(inner_state).leading_scaler for scaler in scalers):
            raise ValueError(
                "`dynamic_loss_scale` must come first inside `accumulate`, or what precedes it "
                "could hide an overflow. Write accumulate(dynamic_loss_scale(everything_else))."
            )
        if scalers and not checks.is_traced(self.loss_scale) and self.loss_scale != 1:
            raise ValueError(
                f"loss_scale={self.loss_scale} and `dynamic_loss_scale` both set the scale. Leave "
                "loss_scale out, and pass LossScaleConfig(init_scale=...) to the scaler."
            )
        if reader.has_private_aggregate(inner_state):
            raise ValueError(
                "DP-SGD clips per-example gradients, which a window no longer has. Chain "
                "differentially_private_aggregate(clip, 0.0, key) before `accumulate` to clip "
                "them, and put optax.add_noise inside it, so that noise is added once an update."
            )
