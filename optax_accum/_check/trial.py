"""A `Trial` runs one batch whole and in microbatches, and decides whether the gradients differ.

Rounding makes any two runs differ a little. So a trial measures the rounding, which it calls
*noise*, and fails only on a difference of several times as much. For four rows that are sorted by
length, in microbatches of two, it makes these runs:

    whole batch       [a b c d]        its noise: again, with slightly perturbed parameters
    first grouping    [a c] [b d]      its noise: again, as [c a] [d b] at another loss scale
    second grouping   [a b] [c d]      its noise: again, as [b a] [d c] at another loss scale

There are two comparisons. The two *groupings* run in the same program, where a row's forward pass
is the same in both, so even a small difference between them shows a fault. The whole batch runs in
another program, which rounds differently throughout. But only a comparison with the whole batch
shows a fault that depends on the number of rows.
"""

import dataclasses
import functools
import math

import jax
import numpy as np

from optax_accum._batching.batch_arrays import count_rows
from optax_accum._batching.buckets import Buckets
from optax_accum._batching.plan import Microbatch
from optax_accum._batching.split import Split
from optax_accum._check.probe import Measurement, Probe, SplitRule
from optax_accum._util.trees import Tree

# An error counts once it is this many times the noise.
_NOISE_MARGIN = 4
# At least this much noise is assumed, however little was measured.
MIN_NOISE = 5e-6
# This is a hundred times float32's rounding, so it flips any ReLU that rounding might flip.
_MIN_PERTURBATION = 1e-5
# One ReLU that flips changes a gradient by up to this much, and leaves the loss as it is.
_MAX_RELU_FLIP_ERROR = 1e-2


@dataclasses.dataclass(eq=False)
class Trial:
    """A comparison of one batch's accumulated gradient with its gradient as a whole.

    Each run happens only when a result first needs it. Every error, noise and tolerance of a
    gradient is a fraction of the norm of the whole batch's gradient.

    Attributes:
        name: The batch and how it is split, in words.
        probe: The probe that runs the loss.
        batch: The rows on the host, from the shortest to the longest unless `keeps_order`.
        split: The rows per microbatch, or buckets.
        min_noise: The noise that the loss's dtypes cause in any case.
        fixed_tolerance: For buckets, the step's own tolerance. No noise is measured then.
        keeps_order: Whether the rows must stay in their order, and so have only one grouping.
    """

    name: str
    probe: Probe
    batch: Tree
    split: SplitRule
    min_noise: float
    fixed_tolerance: float | None = None
    keeps_order: bool = False

    @functools.cached_property
    def num_rows(self) -> int:
        """Returns the number of rows in the batch."""
        return count_rows(self.batch)

    @functools.cached_property
    def reference(self) -> Measurement:
        """Returns the measurement of the whole batch, run as one microbatch."""
        return self.probe.measure(self.batch, self.num_rows)

    @property
    def is_informative(self) -> bool:
        """Returns whether the reference is accepted, with a finite gradient that is not zero."""
        reference = self.reference
        return reference.is_finite and reference.norm > 0 and not reference.is_rejected

    @functools.cached_property
    def runs(self) -> list[Measurement]:
        """Returns the measurement in microbatches for each grouping, in `_row_orders`' order."""
        return [self._first_run, *(self._run(order) for order in self._row_orders[1:])]

    @functools.cached_property
    def worst_run(self) -> Measurement:
        """Returns the run whose gradient is farthest from the reference's."""
        return max(self.runs, key=lambda run: self.distance(run, self.reference))

    @property
    def error(self) -> float:
        """Returns the relative error of the worst run's gradient."""
        return self.distance(self.worst_run, self.reference)

    @property
    def noise(self) -> float:
        """Returns the relative error that rounding alone causes in this trial.

        That is the larger of the noise of the split run and that of the reference. With a
        `fixed_tolerance`, nothing is measured, and it is that tolerance divided by `_NOISE_MARGIN`.
        """
        if self.fixed_tolerance:
            return self.fixed_tolerance / _NOISE_MARGIN
        return max(self._grouping_noise, self._reference_noise)

    @property
    def tolerance(self) -> float:
        """Returns the largest relative error that is attributed to rounding."""
        return _NOISE_MARGIN * self.noise

    @property
    def has_nonfinite_run(self) -> bool:
        """Returns whether some run has a NaN or an infinity in its gradient or in its loss.

        The loss counts because the compiler decides whether its NaN reaches the gradient. It does
        not count if the reference's loss is not finite either.
        """
        losses = [run.loss for run in self.runs] if math.isfinite(self.reference.loss) else []
        return not (np.isfinite(losses).all() and all(run.is_finite for run in self.runs))

    @property
    def rows_of_one_microbatch(self) -> np.ndarray:
        """Returns a `[rows]` mask of rows that form a whole microbatch in the last grouping."""
        places = self._microbatch_ids == 0
        return np.isin(np.arange(self.num_rows), self._row_orders[-1][places])

    def gradient_differs(self) -> bool:
        """Returns whether the trial fails.

        It fails if a run is rejected or not finite, or if rounding cannot explain the difference
        between the two groupings, or between a grouping and the reference.
        """
        if self.has_nonfinite_run or any(run.is_rejected for run in self.runs):
            return True
        # Measuring the noise takes further runs, so each error is first held against this bound.
        min_tolerance = _NOISE_MARGIN * self.min_noise
        between_groupings = self.distance(self.runs[0], self.runs[-1])
        if (
            between_groupings > min_tolerance
            and between_groupings > _NOISE_MARGIN * self._grouping_noise
        ):
            return True
        may_be_relu_flip = self.error < _MAX_RELU_FLIP_ERROR and self._loss_error < MIN_NOISE
        return self.error > min_tolerance and not may_be_relu_flip and self.error > self.tolerance

    def weight_differs(self) -> bool:
        """Returns whether the worst run and the reference differ in the weight of any term."""
        weights = self.worst_run.term_weights
        return not np.allclose(weights, self.reference.term_weights, rtol=1e-4, atol=0)

    def distance(self, a: Measurement, b: Measurement) -> float:
        """Returns `|a - b| / |reference|` for the gradients, or infinity if one is not finite."""
        if not (a.is_finite and b.is_finite):
            return math.inf
        return float(np.linalg.norm(a.gradient - b.gradient)) / self.reference.norm

    @property
    def _loss_error(self) -> float:
        """Returns the largest relative error of a run's loss. A nonfinite error counts as 0."""
        # A loss near zero may be the difference of larger numbers, and has their rounding.
        magnitude = max(abs(self.reference.loss), 1)
        errors = [abs(run.loss - self.reference.loss) / magnitude for run in self.runs]
        return float(np.nan_to_num(errors, posinf=0).max())

    @functools.cached_property
    def _first_run(self) -> Measurement:
        """Returns the measurement in microbatches, with the rows in the order of `batch`."""
        return self._run(np.arange(self.num_rows))

    @functools.cached_property
    def _microbatch_ids(self) -> np.ndarray:
        """Returns `[rows]` integers: the microbatch into which the step puts each row."""

        def write_id(store: Tree, microbatch: Microbatch) -> tuple[Tree, None]:
            """Returns `store` with the microbatch's number at its rows, and no other output."""
            return microbatch.write(store, 0 * microbatch.rows + microbatch.number), None

        assert isinstance(self.split, int)
        plan = Split.from_batch(self.probe.zeros_for_rows(self.num_rows), None, self.split)
        types = [jax.eval_shape(lambda x: x, example.rows) for example in plan.examples()]
        store, _ = plan.loop(write_id, plan.empty_store("", types))
        return np.asarray(plan.to_batch(store))

    @functools.cached_property
    def _row_orders(self) -> list[np.ndarray]:
        """Returns a `[rows]` permutation of the batch for each grouping.

        The step assigns rows to microbatches round-robin. So the sorted batch as it is mixes short
        and long rows in each microbatch. The second order puts rows of similar length together.
        """
        unchanged = np.arange(self.num_rows)
        # Buckets group the rows in one way, whatever their order.
        if self.keeps_order or isinstance(self.split, Buckets):
            return [unchanged]
        places_by_microbatch = np.argsort(self._microbatch_ids, kind="stable")
        return [unchanged, np.argsort(places_by_microbatch)]

    @functools.cached_property
    def _repeated_runs(self) -> list[Measurement]:
        """Returns the `runs` once more, with other rounding.

        The loss scale differs, and the rows of each microbatch are reversed unless `keeps_order`.
        """
        if self.keeps_order:
            return [self._run(self._row_orders[0], vary_rounding=True)]
        places = np.arange(self.num_rows)
        forwards = np.lexsort((places, self._microbatch_ids))
        backwards = np.lexsort((-places, self._microbatch_ids))
        reversal = np.empty_like(places)
        reversal[forwards] = backwards
        return [self._run(order[reversal], vary_rounding=True) for order in self._row_orders]

    @functools.cached_property
    def _grouping_noise(self) -> float:
        """Returns how far a run's gradient moves when it is repeated, but at least `min_noise`."""
        noise = max(map(self.distance, self.runs, self._repeated_runs))
        if noise > self._reference_noise:
            # The loss may depend on the order of the rows, and that fault must not pass for noise.
            perturbed = self._run_perturbed(self.split)
            noise = min(noise, self.distance(perturbed, self._first_run))
        return max(noise, self.min_noise)

    @functools.cached_property
    def _reference_noise(self) -> float:
        """Returns how far the whole batch's gradient moves when the parameters are perturbed."""
        return self.distance(self._run_perturbed(self.num_rows), self.reference)

    def _run_perturbed(self, split: SplitRule) -> Measurement:
        """Returns the measurement under `split`, with other rounding in both passes."""
        perturbation = max(_MIN_PERTURBATION, self.min_noise)
        return self.probe.measure(self.batch, split, vary_rounding=True, perturbation=perturbation)

    def _run(self, order: np.ndarray, vary_rounding: bool = False) -> Measurement:
        """Returns the measurement in microbatches, after permuting the batch by `[rows]` order."""
        return self.probe.measure(take_rows(self.batch, order), self.split, vary_rounding)


def take_rows(batch: Tree, indices: np.ndarray) -> Tree:
    """Returns the rows of `batch` at the `[n]` `indices`, so each leaf has the shape `[n, ...]`."""
    return jax.tree.map(lambda x: x[indices], batch)
