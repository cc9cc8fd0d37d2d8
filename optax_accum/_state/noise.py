"""The gradient noise scale of McCandlish et al. (2018), for unequal weights.

docs/diagnostics.md has the derivation.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_accum._state.counters import new_counter
from optax_accum._state.states import NoiseState


def no_estimate(dtype: DTypeLike) -> NoiseState:
    """Returns the `NoiseState` before any gradient has been seen."""
    return NoiseState(
        jnp.zeros((), dtype), new_counter(), jnp.zeros((), dtype), jnp.zeros((), dtype)
    )


def average_in(
    noise: NoiseState, square: jax.Array, weight: jax.Array, applied: jax.Array, decay: Any
) -> NoiseState:
    """Returns `noise` with one closed window in its moving averages.

    Args:
        noise: The state, with the window's sums.
        square: The squared norm of the window's unscaled mean gradient.
        weight: The window's total weight.
        applied: Whether its update was applied. If not, or with a single sample, nothing changes.
        decay: How much of each average is kept.
    """
    usable = applied & (noise.samples > 1)
    degrees = jnp.maximum(noise.samples - 1, 1).astype(weight.dtype)
    variance = (noise.weighted_squares - weight * square) / degrees
    signal = square - variance / jnp.where(usable, weight, 1)
    usable &= jnp.isfinite(signal)

    def average(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(usable, decay * old + (1 - decay) * new, old).astype(old.dtype)

    return noise._replace(
        noise_average=average(noise.noise_average, variance),
        signal_average=average(noise.signal_average, signal),
    )


def noise_scale(noise: NoiseState) -> jax.Array:
    """Returns the estimate of the gradient noise scale, in units of weight.

    It is NaN before the first estimate, and infinite while no signal stands out of the noise. Both
    averages start from zero, so their start-up bias cancels.
    """
    return jnp.maximum(noise.noise_average, 0) / jnp.maximum(noise.signal_average, 0)
