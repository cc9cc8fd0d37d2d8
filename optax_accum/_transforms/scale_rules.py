"""How the loss scale moves."""

import dataclasses

import jax
import jax.numpy as jnp

from optax_accum._core import checks
from optax_accum._core.counters import count
from optax_accum._core.states import LossScaleState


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
