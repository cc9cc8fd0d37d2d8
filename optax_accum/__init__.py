"""Exact token-weighted gradient accumulation and dynamic loss scaling for Optax."""

from optax_accum._accumulate import accumulate, flush
from optax_accum._apply import apply_gradients
from optax_accum._gradients import scale_loss, value_and_grad
from optax_accum._loss_scale import LossScaleConfig, dynamic_loss_scale
from optax_accum._metrics import (
    AccumulationStats,
    Metrics,
    MixedPrecisionMetrics,
    inner_state,
    metrics,
)
from optax_accum._norms import by_path, track_norms
from optax_accum._sharding import init_sharded, state_shardings, state_specs
from optax_accum._spikes import skip_spikes
from optax_accum._states import OptimizationStep, Outcome, WeightedAccumulationState
from optax_accum._step import make_step

__all__ = [
    "AccumulationStats",
    "LossScaleConfig",
    "Metrics",
    "MixedPrecisionMetrics",
    "OptimizationStep",
    "Outcome",
    "WeightedAccumulationState",
    "accumulate",
    "apply_gradients",
    "by_path",
    "dynamic_loss_scale",
    "flush",
    "init_sharded",
    "inner_state",
    "make_step",
    "metrics",
    "scale_loss",
    "skip_spikes",
    "state_shardings",
    "state_specs",
    "track_norms",
    "value_and_grad",
]
