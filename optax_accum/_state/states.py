"""The optimizer states. Users store these: their field names and nesting are a format.

No field is called `count`, `scale`, `weight` or `learning_rate`, so that `optax.tree.get` keeps
finding the inner optimizer's.

`Static`, `DType` and `NoBuffer` are nodes without leaves, which carry facts that are known while
tracing. They are `flax.struct` classes because Flax and Orbax both serialize those without a hook.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.typing import ArrayLike, DTypeLike

from optax_accum._state.counters import Tally
from optax_accum._util.trees import Tree


class Static(struct.PyTreeNode):
    """A node without leaves that holds any hashable value."""

    content: Any = struct.field(pytree_node=False)


class DType(struct.PyTreeNode, eq=False):
    """A dtype. It compares equal to that dtype, and `jnp.dtype()` accepts it."""

    dtype: np.dtype = struct.field(pytree_node=False)

    def __eq__(self, other: Any) -> bool:
        """Whether `other` names the same dtype, in any way that `jnp.dtype` accepts."""
        try:
            return other is not None and self.dtype == jnp.dtype(other)
        except (TypeError, ValueError):
            return False

    def __hash__(self) -> int:
        """Returns the hash of the dtype, since the two compare equal."""
        return hash(self.dtype)

    def __repr__(self) -> str:
        """Returns the name of the dtype, such as "float32"."""
        return self.dtype.name


class NoBuffer(struct.PyTreeNode):
    """Takes the place of the gradient sum if a window has one microbatch, and keeps its shapes."""

    structure: Any = struct.field(pytree_node=False)
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = struct.field(pytree_node=False)

    @classmethod
    def like(cls, tree: Any) -> "NoBuffer":
        """Returns the node that remembers the structure, shapes and dtypes of `tree`."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def shapes(self) -> Any:
        """Returns the tree that this node stands for, as `jax.ShapeDtypeStruct`s."""
        return self.structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves)


class Outcome(enum.IntEnum):
    """What one call of `update` did. On the device it is an int32 that compares equal to these.

    Attributes:
        ACCUMULATING: The window is still open.
        APPLIED: The inner optimizer made an update.
        EMPTY: A window of zero weight closed, or there was nothing to flush.
        NONFINITE: The gradient held an infinity or a NaN, and was skipped. Without a scaler, the
            reported loss is then NaN.
        SPIKE: `skip_spikes` skipped a gradient for its size.
    """

    ACCUMULATING = 0
    APPLIED = 1
    EMPTY = 2
    NONFINITE = 3
    SPIKE = 4


def first_outcome(*cases: tuple[ArrayLike, ArrayLike], otherwise: ArrayLike) -> jax.Array:
    """Returns the outcome of the first `(condition, outcome)` pair that holds, as an int32."""
    conditions, outcomes = zip(*cases)
    return jnp.select(conditions, [jnp.int32(x) for x in outcomes], jnp.int32(otherwise))


class LastCall(NamedTuple):
    """What a wrapper's latest call did, and the loss and weight that it covered.

    The loss is kept as a sum and the weight that came with a loss, so that a run without `value`
    holds no NaN for `jax_debug_nans` to stop at.
    """

    outcome: jax.Array
    loss_sum: jax.Array
    loss_weight: jax.Array
    covered_weight: jax.Array

    @classmethod
    def empty(cls, dtype: DTypeLike) -> "LastCall":
        """Returns the record of a wrapper that has not been called yet."""
        return cls(jnp.int32(Outcome.EMPTY), *(jnp.zeros((), dtype) for _ in range(3)))

    def mean_loss(self) -> jax.Array:
        """Returns the weighted mean loss, or NaN if no loss was given."""
        return self.loss_sum / self.loss_weight


class WeightedAccumulationState(NamedTuple):
    """The open window.

    Attributes:
        dtype: What the sum of gradients is stored in. With float32 or float64, gradients are cast
            to it before any arithmetic. With bfloat16, the arithmetic and the fields below are
            float32, and only the stored sum is rounded.
        loss_scale: The multiplier that the caller applies to the loss throughout this window.
        total_weight: The sum of the accepted weights, over all devices.
        microbatches: The accepted microbatches, those of zero weight included.
    """

    dtype: DType
    loss_scale: jax.Array
    total_weight: jax.Array
    microbatches: jax.Array


class OptimizationStep(NamedTuple):
    """The last applied update. The vectors are float32, one entry a group, in sorted order.

    Attributes:
        step: Its number, counted from 1; 0 before the first.
        learning_rates: The rates that it used; NaN where they are not known.
        gradient_norms: Norms of the unscaled gradient that reached `track_norms`. From a
            call that `skip_spikes` skips as a `SPIKE` until the next update, those of the spike.
        parameter_norms: Norms of the parameters before the update.
        update_norms: Norms of the update.
        loss: Its loss. A missing one is NaN on the device and `None` in a `History`.
        timestamp: `None` on the device; monotonic seconds in a `History`.
    """

    step: Any  # An int32 on the device, and an int in a `History`.
    learning_rates: jax.Array | np.ndarray
    gradient_norms: jax.Array | np.ndarray
    parameter_norms: jax.Array | np.ndarray
    update_norms: jax.Array | np.ndarray
    loss: jax.Array | float | None
    timestamp: float | None = None


class Totals(NamedTuple):
    """Lifetime counters of `accumulate`."""

    total_micro_batches: jax.Array
    total_updates: jax.Array
    total_rejected: jax.Array
    total_dropped: jax.Array
    lifetime_weight: Tally


class NoiseState(NamedTuple):
    """What the estimate of the gradient noise scale keeps.

    Attributes:
        weighted_squares: Over the open window, the sum of each gradient's squared norm times its
            weight.
        samples: The number of those gradients.
        noise_average: The moving average, over applied windows, of the variance for a unit of
            weight.
        signal_average: That of the true gradient's squared norm.
    """

    weighted_squares: jax.Array
    samples: jax.Array
    noise_average: jax.Array
    signal_average: jax.Array


class AccumulateState(NamedTuple):
    """State of `accumulate`.

    Attributes:
        window: The weight, the number of microbatches and the loss scale of the open window.
        buffer: The scaled, weighted sum of the gradients. It means nothing while the window is
            empty.
        axes: The `axis_name`, as a tuple.
        owners: With `axis_name`, whose part of the sum each device holds. `sums.py` has the layout.
        dropped_in_window: Whether `drop_nonfinite` has dropped a microbatch of this window.
        accumulation_steps: The microbatches that now fill a window, or 0.
        totals: The lifetime counters.
        noise: With `track_noise`, its estimate.
        last_call: What the latest call did.
        inner_state: The state of what is wrapped.
    """

    window: WeightedAccumulationState
    buffer: Tree
    axes: Static
    owners: Tree
    dropped_in_window: jax.Array
    accumulation_steps: jax.Array
    totals: Totals
    noise: NoiseState | None
    last_call: LastCall
    inner_state: optax.OptState


class LossScaleState(NamedTuple):
    """State of `dynamic_loss_scale`. `floor_streak` counts skips in a row at `min_scale`."""

    compute_dtype: DType
    current_scale: jax.Array
    good_streak: jax.Array
    overflow_streak: jax.Array
    floor_streak: jax.Array
    skipped: jax.Array
    total_skipped: jax.Array
    last_call: LastCall
    inner_state: optax.OptState


class SkipSpikesState(NamedTuple):
    """State of `skip_spikes`. The statistics are of accepted gradients only."""

    norm_mean: jax.Array
    norm_deviation: jax.Array
    norms_seen: jax.Array
    spike_streak: jax.Array
    total_spikes: jax.Array
    last_call: LastCall
    inner_state: optax.OptState


class TrackNormsState(NamedTuple):
    """State of `track_norms`."""

    group_names: Static
    record: OptimizationStep
    last_call: LastCall
    inner_state: optax.OptState


class WeightScheduleState(NamedTuple):
    """State of `scale_by_weight_schedule`."""

    applied_weight: Tally


class RoundingState(NamedTuple):
    """State of `stochastic_rounding`.

    Attributes:
        shapes: Pairs of a name and a whole shape, for the bfloat16 parameters and then for the
            bfloat16 leaves of `inner_state`.
        draws: The number of updates, from which the random bits come.
        inner_state: The optimizer's.
    """

    shapes: Static
    draws: jax.Array
    inner_state: optax.OptState


WRAPPERS = (AccumulateState, LossScaleState, SkipSpikesState, TrackNormsState)
