"""Reading an optimizer's state into `Metrics`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from optax_accum._state import order, outcomes, reader, sums
from optax_accum._state.counters import Tally, as_float
from optax_accum._state.noise import noise_scale
from optax_accum._state.reader import States, only
from optax_accum._state.states import (
    AccumulateState,
    DType,
    LastCall,
    LossScaleState,
    OptimizationStep,
    Outcome,
    RoundingState,
    WeightedAccumulationState,
)
from optax_accum._util import boxes, trees

# Names in flat views, and the vectors of `OptimizationStep` that they stand for.
GROUP_COLUMNS = {
    "learning_rate": "learning_rates",
    "gradient_norm": "gradient_norms",
    "parameter_norm": "parameter_norms",
    "update_norm": "update_norms",
}


class AccumulationStats(struct.PyTreeNode):
    """Lifetime counts of `accumulate`. Counters stop at 2**31 - 1.

    Attributes:
        total_micro_batches: The accepted microbatches.
        total_updates: The updates really applied: no skipped or empty window.
        accumulation_steps: The steps now in force; 0 if no number of steps closes a window.
        registered_params: The parameter leaves, as a Python int.
        total_param_elements: Their scalar elements, as a Python int.
    """

    total_micro_batches: jax.Array
    total_updates: jax.Array
    accumulation_steps: jax.Array
    registered_params: int = struct.field(pytree_node=False)
    total_param_elements: int = struct.field(pytree_node=False)

    def effective_batch_multiplier(self) -> jax.Array:
        """How many microbatches make one batch: `accumulation_steps`."""
        return self.accumulation_steps


class MixedPrecisionMetrics(NamedTuple):
    """What `dynamic_loss_scale` did.

    Attributes:
        loss: The unscaled loss.
        skipped: Whether this call skipped on overflow.
        loss_scale: The scale after this call's adjustment.
        total_skipped: The lifetime skips.
        compute_dtype: What `value_and_grad` casts parameters to.
    """

    loss: jax.Array
    skipped: jax.Array
    loss_scale: jax.Array
    total_skipped: jax.Array
    compute_dtype: DType


class Term(NamedTuple):
    """One term of a loss: its weighted mean, which is NaN if it had no weight, and its weight."""

    loss: jax.Array
    weight: jax.Array


class Metrics(struct.PyTreeNode):
    """What `metrics` returns. A field is `None` where its wrapper or option is absent.

    Attributes:
        outcome: What this call did, as an `Outcome`.
        loss: The weighted mean loss of the window so far, or of the one that this call closed.
            NaN if there is none, or if a window that was not finite was skipped without a scaler.
        weight: The weight of that window.
        window: The open window, a `WeightedAccumulationState`.
        accumulation: An `AccumulationStats`.
        precision: A `MixedPrecisionMetrics`.
        step: The `OptimizationStep` of `track_norms`.
        group_names: The names of its groups, in order.
        lifetime_weight: All weight ever accepted. On the host, `int()` and `float()` read it
            exactly. Under jit, use `flat()["lifetime_weight"]`.
        total_rejected: Microbatches turned away for an invalid weight, because only one replica
            of their window was restored, or because their loss cannot join an open window.
        total_dropped: Microbatches dropped by `drop_nonfinite`.
        noise_scale: The gradient noise scale, in the units of `weight`.
        stalled: Whether the last two or more steps overflowed at `min_scale`.
        total_spikes: Gradients that `skip_spikes` skipped for their size.
        aux: From `make_step`: the reduced auxiliary values.
        replays: From `make_step`: how often this window was run again.
        terms: From `make_step`, if the loss has terms: for each name, its `.loss` and `.weight`.
        positions: From `make_step` with buckets: the positions that one pass over the batch
            computed on all devices, padding included.
        padding: How many of those lay outside the rows' lengths.
        reason: From `make_step`: 0, or why the batch was rejected, or not split as asked, as a
            `Reason`.
    """

    outcome: jax.Array
    loss: jax.Array
    weight: jax.Array
    window: WeightedAccumulationState | None = None
    accumulation: AccumulationStats | None = None
    precision: MixedPrecisionMetrics | None = None
    step: OptimizationStep | None = None
    group_names: tuple[str, ...] = struct.field(pytree_node=False, default=())
    lifetime_weight: Tally | None = None
    total_rejected: jax.Array | None = None
    total_dropped: jax.Array | None = None
    noise_scale: jax.Array | None = None
    stalled: jax.Array | None = None
    total_spikes: jax.Array | None = None
    aux: trees.Tree = None
    replays: jax.Array | None = None
    terms: dict[str, Term] | None = None
    positions: jax.Array | None = None
    padding: jax.Array | None = None
    reason: jax.Array | None = None

    def flat(self) -> dict[str, jax.Array]:
        """A `{name: scalar}` view for TensorBoard or W&B, with names like `update_norm/head`."""
        names = "outcome loss weight total_rejected total_dropped noise_scale total_spikes replays"
        flat = {name: getattr(self, name) for name in [*names.split(), "reason"]}
        if self.accumulation is not None and self.lifetime_weight is not None:
            flat["lifetime_weight"] = as_float(self.lifetime_weight, self.weight.dtype)
            for name in ("total_micro_batches", "total_updates", "accumulation_steps"):
                flat[name] = getattr(self.accumulation, name)
        if self.precision is not None and self.stalled is not None:
            flat["loss_scale"] = self.precision.loss_scale
            flat["total_skipped"] = self.precision.total_skipped
            flat["skipped"] = self.precision.skipped.astype(jnp.int32)
            flat["stalled"] = self.stalled.astype(jnp.int32)
        if self.step is not None:
            flat["step"] = self.step.step
            for column, field in GROUP_COLUMNS.items():
                for index, group in enumerate(self.group_names):
                    flat[f"{column}/{group}"] = getattr(self.step, field)[..., index]
        for name, term in (self.terms or {}).items():
            flat[f"loss/{name}"], flat[f"weight/{name}"] = term
        return {name: value for name, value in flat.items() if value is not None} | extras(self)


def extras(m: Metrics) -> dict[str, jax.Array]:
    """Returns the entries of `m.flat()` that count positions, or that are scalars of `aux`."""
    entries: Any = {} if m.positions is None else {"positions": m.positions, "padding": m.padding}
    for path, leaf in jax.tree.leaves_with_path(m.aux):
        if leaf.shape == m.outcome.shape:
            entries[f"aux/{trees.path_name(path)}" if path else "aux"] = leaf
    return entries


def metrics(state: optax.OptState) -> Metrics:
    """Reads our wrappers' states, wherever they are nested, into one pytree of fixed structure.

    Call it inside your jitted step and return the result: outside, its arrays are the state's
    own, and go when the state is donated.

    Args:
        state: The optimizer state, or any tree that holds it.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.accumulate(optax.sgd(1.0), accumulation_steps=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for loss, tokens in [(2.0, 1), (4.0, 3)]:
        ...     _, state = tx.update(0.0, state, weight=tokens, value=loss)
        ...     m = oa.metrics(state)
        ...     print(oa.Outcome(int(m.outcome)).name, m.loss, m.weight)
        ACCUMULATING 2.0 1.0
        APPLIED 3.5 4.0
    """
    state = reader.records_on_device(boxes.unbox(state))
    accumulator = only(States(state).accumulators, "accumulate")
    scaler = only(States(state).scalers, "dynamic_loss_scale")
    call, outcome = (accumulator or _wrappers(state)[0]).last_call, outcomes.outcome_of(state)
    order.check_order(state)
    skipped = scaler.skipped if scaler else jnp.array(False)
    if accumulator and scaler:
        skipped, call = _latest_call(scaler, accumulator, outcome)
    return describe(state, call._replace(outcome=outcome), skipped)


def describe(state: optax.OptState, call: LastCall, skipped: jax.Array) -> Metrics:
    """Returns the `Metrics` of a `state`.

    `call` has the outcome, the loss and the weight of the call that gave it. `skipped` says whether
    a scaler skipped that call on overflow.
    """
    states, outcome = States(reader.records_on_device(state)), call.outcome
    accumulator = only(states.accumulators, "accumulate")
    scaler = only(states.scalers, "dynamic_loss_scale")
    tracker, guards = only(states.trackers, "track_norms"), states.spike_guards
    # A scaler overflows now and then by design. Its finite loss tells that from bad data.
    loss = jnp.where((outcome == Outcome.NONFINITE) & (scaler is None), jnp.nan, call.mean_loss())
    result = Metrics(outcome, loss, call.covered_weight)
    if accumulator:
        result = result.replace(**_accumulator_fields(accumulator))
    if scaler:
        precision = MixedPrecisionMetrics(
            result.loss, skipped, scaler.current_scale, scaler.total_skipped, scaler.compute_dtype
        )
        result = result.replace(precision=precision, stalled=scaler.floor_streak >= 2)
    if tracker:
        result = result.replace(step=tracker.record, group_names=tracker.group_names.content)
    if guards:
        result = result.replace(total_spikes=sum(guard.total_spikes for guard in guards))
    return result


def inner_state(state: optax.OptState) -> optax.OptState:
    """Returns the state of the optimizer inside our wrappers.

    Args:
        state: The optimizer state, or any tree that holds it.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.accumulate(oa.dynamic_loss_scale(optax.scale_by_adam()), 4)
        >>> type(oa.inner_state(tx.init(jnp.zeros(3)))).__name__
        'ScaleByAdamState'
    """
    if not States(state).roundings:
        _wrappers(state)
    while wrapper := only(States(state).wrappers, "optax_accum wrapper"):
        state = wrapper.inner_state
        if len(States(state).wrappers) > 1:
            break
    return reader.map_outermost(lambda node: node.inner_state, RoundingState, state)


def _wrappers(state: optax.OptState) -> list[Any]:
    """Returns the outermost states of our wrappers in `state`, or raises if there are none."""
    if wrappers := States(state).wrappers:
        return wrappers
    raise ValueError(
        f"This {type(state).__name__} holds no optax_accum state. Pass the state of a "
        "transformation that uses accumulate, dynamic_loss_scale, skip_spikes or track_norms."
    )


def _accumulator_fields(state: AccumulateState) -> dict[str, Any]:
    """Returns those fields of `Metrics` that come from the state of `accumulate`."""
    leaves, totals = jax.tree.leaves(sums.layout_of(state).shapes()), state.totals
    return {
        "window": state.window,
        "accumulation": AccumulationStats(
            totals.total_micro_batches,
            totals.total_updates,
            state.accumulation_steps,
            registered_params=len(leaves),
            total_param_elements=sum(leaf.size for leaf in leaves),
        ),
        "lifetime_weight": totals.lifetime_weight,
        "total_rejected": totals.total_rejected,
        "total_dropped": totals.total_dropped,
        "noise_scale": state.noise and noise_scale(state.noise),
    }


def _latest_call(
    scaler: LossScaleState, window: AccumulateState, outcome: jax.Array
) -> tuple[jax.Array, LastCall]:
    """Returns whether the latest call overflowed, and the record of what its window covered.

    Of a scaler and a window, the inner one is behind the other's gate. Its state is left alone by a
    call that does not reach it, and so may be of an earlier call.
    """
    overflowed = scaler.skipped & (outcome == Outcome.NONFINITE)
    if States(window.inner_state).leading_scaler:
        return overflowed, window.last_call
    closed_earlier = overflowed & (window.window.microbatches == 0)
    return scaler.skipped, trees.zeros_unless(~closed_earlier, window.last_call)
