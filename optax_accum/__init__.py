"""Exact token-weighted gradient accumulation and dynamic loss scaling for Optax."""

from optax_accum import _serialization
from optax_accum._batching.buckets import Buckets
from optax_accum._batching.budget import fit_microbatch_size
from optax_accum._check.api import check_loss
from optax_accum._devices.placement import shard_parameters
from optax_accum._ops.attention import attention, attention_mask
from optax_accum._ops.map_where.api import map_where
from optax_accum._state.carry_over import carry_over
from optax_accum._state.metrics import (
    AccumulationStats,
    Metrics,
    MixedPrecisionMetrics,
    inner_state,
    metrics,
)
from optax_accum._state.reasons import Reason
from optax_accum._state.sharding import init_sharded, state_shardings, state_specs
from optax_accum._state.states import OptimizationStep, Outcome, WeightedAccumulationState
from optax_accum._step.evaluation import Evaluation, make_eval_step, make_map
from optax_accum._step.train import make_step
from optax_accum._step.whole_batch import whole_batch
from optax_accum._transforms.accumulation import accumulate, flush
from optax_accum._transforms.apply import apply_gradients
from optax_accum._transforms.gradients import scale_loss, value_and_grad
from optax_accum._transforms.loss_scale import LossScaleConfig, dynamic_loss_scale
from optax_accum._transforms.norms import by_path, track_norms
from optax_accum._transforms.rounding import stochastic_rounding
from optax_accum._transforms.schedule import scale_by_weight_schedule
from optax_accum._transforms.spikes import skip_spikes

__version__ = "0.3.0"

_serialization.register()

__all__ = [
    "AccumulationStats",
    "Buckets",
    "Evaluation",
    "LossScaleConfig",
    "Metrics",
    "MixedPrecisionMetrics",
    "OptimizationStep",
    "Outcome",
    "Reason",
    "WeightedAccumulationState",
    "accumulate",
    "apply_gradients",
    "attention",
    "attention_mask",
    "by_path",
    "carry_over",
    "check_loss",
    "dynamic_loss_scale",
    "fit_microbatch_size",
    "flush",
    "init_sharded",
    "inner_state",
    "make_eval_step",
    "make_map",
    "make_step",
    "map_where",
    "metrics",
    "scale_by_weight_schedule",
    "scale_loss",
    "shard_parameters",
    "skip_spikes",
    "state_shardings",
    "state_specs",
    "stochastic_rounding",
    "track_norms",
    "value_and_grad",
    "whole_batch",
]
