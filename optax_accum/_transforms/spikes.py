"""Skipping gradients that are not finite, or far larger than the recent ones."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from optax_accum._state.counters import increment, new_counter
from optax_accum._state.states import LastCall, Outcome, SkipSpikesState, first_outcome
from optax_accum._transforms import optimizer
from optax_accum._transforms.call import Call
from optax_accum._transforms.pipeline import Decision, Frozen, Ruling, Stage
from optax_accum._util import arithmetic, checks, trees
from optax_accum._util.trees import Tree

# The least deviation, as a share of the mean. Steady norms would make any rise a spike without it.
_MIN_DEVIATION = 0.1


def skip_spikes(
    inner: optax.GradientTransformation,
    *,
    threshold: float = 6.0,
    warmup_steps: int = 20,
    max_norm: float | None = None,
    decay: float = 0.98,
    patience: int = 5,
) -> optax.GradientTransformationExtraArgs:
    """Skips `inner` on a gradient that is not finite, or whose norm is far above recent ones.

    A skip gives zero updates, leaves the state of `inner` untouched, and stays out of the
    statistics. Its outcome is `SPIKE`, or `NONFINITE` if the norm is not finite in float32. It goes
    inside `accumulate` and `dynamic_loss_scale`, and around clipping. With `track_norms`,
    `metrics(state).step.gradient_norms` shows the spike.

    Args:
        inner: The optimizer.
        threshold: A spike is this many standard deviations above the moving mean of the norm. The
            deviation counts as at least a tenth of the mean.
        warmup_steps: The gradients to accept before `threshold` applies.
        max_norm: An absolute cap. It holds from the first step, and never gives way.
        decay: How much of the statistics is kept from one step to the next.
        patience: After this many spikes in a row, the next is accepted as the new level.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.skip_spikes(optax.sgd(1.0), warmup_steps=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in [1.0, 1.5, 90.0, 1.25]:
        ...     update, state = tx.update(grad, state)
        ...     print(update, oa.Outcome(int(oa.metrics(state).outcome)).name)
        -1.0 APPLIED
        -1.5 APPLIED
        0.0 SPIKE
        -1.25 APPLIED
    """
    checks.check_number("threshold", threshold)
    checks.check_count("warmup_steps", warmup_steps)
    checks.check_number("decay", decay, below=1)
    checks.check_count("patience", patience)
    if max_norm is not None:
        checks.check_number("max_norm", max_norm)
    return _Guard(inner, threshold, warmup_steps, max_norm, decay, patience).as_transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _Guard(Stage):
    """`skip_spikes` as a stage of a `Pipeline`, with the arguments of that function."""

    name, state_type = "skip_spikes", SkipSpikesState
    skips_nonfinite = skips_spikes = True

    threshold: float
    warmup_steps: int
    max_norm: float | None
    decay: float
    patience: int

    def init(self, params: Tree) -> SkipSpikesState:
        """Returns the first state, with no statistics yet and the state of `inner`.

        It raises `ValueError` if `inner` accumulates or unscales.
        """
        inner_state = optimizer.initial_state(self.inner, params)
        self.check_sees_real_gradients(inner_state)
        return SkipSpikesState(
            norm_mean=jnp.zeros((), jnp.float32),
            norm_deviation=jnp.zeros((), jnp.float32),
            norms_seen=new_counter(),
            spike_streak=new_counter(),
            total_spikes=new_counter(),
            last_call=LastCall.empty(jnp.float32),
            inner_state=inner_state,
        )

    @jax.named_scope("skip_spikes")
    def decide(self, call: Call, state: SkipSpikesState, frozen: Frozen) -> Ruling:
        """Lets the optimizer run if the gradient's norm is finite, and not far above the mean."""
        grads = arithmetic.without_fp8(arithmetic.zero_nonfinite_at(frozen, call.grads))
        norm = jnp.sqrt(trees.squared_norm(grads))
        is_finite = jnp.isfinite(norm)
        is_below_cap = is_finite if self.max_norm is None else norm <= self.max_norm
        deviation = jnp.maximum(state.norm_deviation, _MIN_DEVIATION * state.norm_mean)
        is_warmed_up = state.norms_seen >= self.warmup_steps
        is_spike = is_warmed_up & (norm > state.norm_mean + self.threshold * deviation)
        is_accepted = is_below_cap & (~is_spike | (state.spike_streak >= self.patience))

        statistics = optax.tree.where(
            is_spike, _relevel(state, norm), _average_in(state, norm, self.decay)
        )
        mean, deviation = optax.tree.where(
            is_accepted, statistics, (state.norm_mean, state.norm_deviation)
        )

        def record(state: SkipSpikesState, outcome: jax.Array) -> SkipSpikesState:
            return state._replace(
                norm_mean=mean,
                norm_deviation=deviation,
                norms_seen=increment(state.norms_seen, is_accepted),
                spike_streak=jnp.where(is_accepted, 0, increment(state.spike_streak, is_below_cap)),
                total_spikes=increment(state.total_spikes, is_finite & ~is_accepted),
                last_call=call.as_record(outcome, jnp.float32),
            )

        skip_outcome = first_outcome((is_finite, Outcome.SPIKE), otherwise=Outcome.NONFINITE)
        return Ruling(call, Decision(is_accepted, skip_outcome), record)


def _average_in(
    state: SkipSpikesState, norm: jax.Array, decay: float
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and the standard deviation of the norms, with one more `norm`.

    They are plain statistics at first, and moving ones once `1 - decay` exceeds the new norm's
    share.
    """
    share = jnp.maximum(jnp.float32(1 - decay), 1 / (state.norms_seen.astype(jnp.float32) + 1))
    gap = norm - state.norm_mean
    deviation = jnp.sqrt(1 - share) * jnp.hypot(state.norm_deviation, jnp.sqrt(share) * gap)
    return state.norm_mean + share * gap, deviation


def _relevel(state: SkipSpikesState, norm: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a mean at `norm`, and a deviation that is the same share of it as before."""
    return norm, norm * (state.norm_deviation / jnp.where(state.norm_mean > 0, state.norm_mean, 1))
