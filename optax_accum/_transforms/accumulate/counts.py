"""The scalars of a window: what it counts and weighs. All devices keep them alike."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from optax_accum._core import checks, devices, trees
from optax_accum._core.counters import add_halves, add_tallies, add_to_tally, count, halves
from optax_accum._core.devices import Axes
from optax_accum._core.states import (
    AccumulateState,
    LastCall,
    NoiseState,
    Totals,
    WeightedAccumulationState,
)
from optax_accum._core.trees import Tree


class Microbatch(NamedTuple):
    """What one device knows of a microbatch, apart from its gradient.

    Attributes:
        weight: Its weight, in the caller's dtype.
        loss_sum: The loss times the weight, if a loss was given.
        parts: If the weight is a sum of several counts, those. Their sum may not fit an int32.
        present: False if the call only flushes.
        flush: Whether the caller asks to close the window.
        factor: If the weights entered at the start of the backward pass: what is left to multiply
            the gradient by.
        refused: True if the microbatch is to be rejected, whatever its weight.
        finite: False if the gradient is to be dropped.
        weighted_square: The weight times the squared norm of the unscaled mean gradient.
    """

    weight: jax.Array
    loss_sum: jax.Array | None
    parts: jax.Array | None = None
    present: jax.Array | bool = True
    flush: jax.Array | bool = False
    factor: jax.Array | None = None
    refused: jax.Array | bool = False
    finite: jax.Array | bool = True
    weighted_square: jax.Array | float = 0.0


class Admission(NamedTuple):
    """What became of a microbatch.

    Attributes:
        add: Whether this device's gradient is added.
        counts: Whether this device's own loss is.
        flush: Whether any device asked to close the window.
    """

    add: jax.Array
    counts: jax.Array
    flush: jax.Array


class Counts(NamedTuple):
    """The fields of `AccumulateState` that a microbatch changes, but for the buffer."""

    window: WeightedAccumulationState
    dropped_in_window: jax.Array
    totals: Totals
    noise: NoiseState | None
    last_call: LastCall

    @classmethod
    def open(cls, state: AccumulateState, is_lost: jax.Array) -> Self:
        """Goes on from `state`, unless its window is empty or a part of its sum `is_lost`."""
        # A sum that has lost a device's part cannot be finished, so its microbatches are rejected.
        lost = jnp.where(is_lost, state.window.microbatches, 0)
        is_open = (state.window.microbatches > 0) & ~is_lost

        def so_far(record: Tree, *fields: str) -> Tree:
            return record._replace(
                **{x: trees.keep_if(is_open, getattr(record, x)) for x in fields}
            )

        return cls(
            window=so_far(state.window, "total_weight", "microbatches"),
            dropped_in_window=is_open & state.dropped_in_window,
            totals=state.totals._replace(total_rejected=count(state.totals.total_rejected, lost)),
            noise=state.noise and so_far(state.noise, "weighted_squares", "samples"),
            last_call=so_far(state.last_call, "loss_sum", "loss_weight"),
        )

    def blank(self) -> "Counts":
        """Zeros, but for the loss scale."""
        zeros = optax.tree.zeros_like(self)
        return zeros._replace(window=zeros.window._replace(loss_scale=self.window.loss_scale))

    def joined(self, own: "Counts", axes: Axes) -> "Counts":
        """With what each device has counted by itself, from `blank`.

        Weights add up. A microbatch spans the devices, so it is counted once.
        """
        summed, most = devices.total(trees.only_floats(own), axes), devices.largest(own, axes)
        window, dropped, totals, noise, call = self
        return Counts(
            window=window._replace(
                total_weight=window.total_weight + summed.window.total_weight,
                microbatches=count(window.microbatches, most.window.microbatches),
            ),
            dropped_in_window=dropped | most.dropped_in_window,
            totals=Totals._make(
                [
                    *map(count, totals[:-1], most.totals[:-1]),
                    add_tallies(totals.lifetime_weight, own.totals.lifetime_weight, axes),
                ]
            ),
            noise=noise
            and own.noise
            and noise._replace(
                weighted_squares=noise.weighted_squares + summed.noise.weighted_squares,
                samples=count(noise.samples, devices.total(own.noise.samples, axes)),
            ),
            last_call=call._replace(
                loss_sum=call.loss_sum + summed.last_call.loss_sum,
                loss_weight=call.loss_weight + summed.last_call.loss_weight,
            ),
        )

    def admit(self, micro: Microbatch, axes: Axes) -> tuple["Counts", Admission]:
        """Counts a microbatch in, or rejects it."""
        window, dropped_before, totals, noise, call = self
        dtype = window.total_weight.dtype
        weight = micro.weight.astype(dtype)
        valid = checks.is_valid_weight(weight) & jnp.logical_not(micro.refused)
        matters = valid & (weight > 0)
        needed = matters if micro.factor is None else micro.factor > 0
        flags = (~valid, needed & ~jnp.asarray(micro.finite), jnp.asarray(micro.flush))
        invalid, overflowed, flush = devices.anywhere(flags, axes)
        accepted, rejected = micro.present & ~invalid, micro.present & invalid
        dropped = accepted & overflowed
        add, counts = (accepted & x & ~dropped for x in (needed, matters))

        exact = micro.weight if micro.parts is None else micro.parts
        in_halves = exact.dtype == jnp.int32 and bool(axes or exact.ndim)
        exact = halves(exact) if in_halves else exact if exact.dtype == jnp.int32 else weight
        loss_sum = 0 if micro.loss_sum is None else micro.loss_sum
        sums = jnp.stack([jnp.asarray(x, dtype) for x in (weight, loss_sum, micro.weighted_square)])
        shares = trees.keep_if(counts, (sums, exact, jnp.int32(1)))
        (weight, loss_sum, square), exact, samples = devices.total(shares, axes)

        add_exact = add_halves if in_halves else add_to_tally
        after = Counts(
            window=window._replace(
                total_weight=window.total_weight + weight,
                microbatches=count(window.microbatches, accepted),
            ),
            dropped_in_window=dropped_before | dropped,
            totals=totals._replace(
                total_micro_batches=count(totals.total_micro_batches, accepted),
                total_rejected=count(totals.total_rejected, rejected),
                total_dropped=count(totals.total_dropped, dropped),
                lifetime_weight=add_exact(totals.lifetime_weight, exact),
            ),
            noise=noise
            and noise._replace(
                weighted_squares=noise.weighted_squares + square,
                samples=count(noise.samples, samples),
            ),
            last_call=call._replace(
                loss_sum=call.loss_sum + loss_sum,
                loss_weight=call.loss_weight + (0 if micro.loss_sum is None else weight),
            ),
        )
        return after, Admission(add, counts, flush)
