"""One batch, run whole and in microbatches, and whether the two differ by more than rounding.

There are two comparisons. Two *groupings* of the rows run in the same program, where a row's
forward pass is the same in both, so little rounding stands between them. The *whole batch* runs in
another program, which rounds differently all the way, but only it shows a fault that depends on
the number of rows. Each has its own measure of rounding.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from optax_accum._batching.buckets import Buckets
from optax_accum._batching.plan import Microbatch
from optax_accum._batching.split import Split
from optax_accum._check.probe import Measured, Probe
from optax_accum._util.trees import Tree

# An error counts once it is this many times the rounding that was measured.
_MARGIN = 4
# No less rounding is assumed, however little was measured.
LEAST_NOISE = 5e-6
# A hundred times float32's rounding, so that it tips any ReLU that rounding might.
_LEAST_NUDGE = 1e-5
# One ReLU that tips moves a gradient by up to this much, and leaves the loss as it is.
_KINK = 1e-2


@dataclasses.dataclass(eq=False)
class Trial:
    """Nothing is run until it is asked for.

    Attributes:
        name: The batch and its cut, in words.
        probe: What runs it.
        batch: Its rows on the host, from the smallest to the largest unless it `keeps_order`.
        cut: A microbatch's rows, or buckets.
        least_noise: The rounding that the loss's dtypes cause in any case.
        fixed_tolerance: For buckets, the step's own tolerance. Then no rounding is measured.
        keeps_order: Whether the rows must stay in their order, and so have only one grouping.
    """

    name: str
    probe: Probe
    batch: Tree
    cut: int | Buckets
    least_noise: float
    fixed_tolerance: float | None = None
    keeps_order: bool = False

    @functools.cached_property
    def whole(self) -> Measured:
        return self.probe(self.batch, self.rows)

    @property
    def shows_something(self) -> bool:
        return self.whole.is_finite and self.whole.norm > 0 and not self.whole.rejected

    @functools.cached_property
    def runs(self) -> list[Measured]:
        """With rows of unlike sizes in each microbatch, and then with rows of like sizes."""
        return [self._first, *(self._run(order) for order in self._orders[1:])]

    @functools.cached_property
    def worst(self) -> Measured:
        return max(self.runs, key=lambda run: self.distance(run, self.whole))

    @property
    def error(self) -> float:
        return self.distance(self.worst, self.whole)

    @property
    def loss_error(self) -> float:
        return max(self._loss_distance(run, self.whole) for run in self.runs)

    @property
    def noise(self) -> float:
        if self.fixed_tolerance:
            return self.fixed_tolerance / _MARGIN
        return max(self._noise, self._noise_of_whole)

    @property
    def tolerance(self) -> float:
        """The largest error that is put down to rounding."""
        return _MARGIN * self.noise

    @property
    def has_nan(self) -> bool:
        """In the loss too: whether that one reaches the gradient is up to the compiler."""
        losses = [run.loss for run in self.runs if math.isfinite(self.whole.loss)]
        return not (np.isfinite(losses).all() and all(run.is_finite for run in self.runs))

    def gradient_differs(self) -> bool:
        least = _MARGIN * self.least_noise
        if self.has_nan or any(run.rejected for run in self.runs):
            return True
        regrouped = self.distance(self.runs[0], self.runs[-1])
        if regrouped > least and regrouped > _MARGIN * self._noise:
            return True
        is_kink = self.error < _KINK and self.loss_error < LEAST_NOISE
        return self.error > least and not is_kink and self.error > self.tolerance

    def weight_differs(self) -> bool:
        def weights(run: Measured) -> list[Any]:
            return [term.weight for term in run.terms.values()] or [run.weight]

        return not np.allclose(weights(self.worst), weights(self.whole), rtol=1e-4, atol=0)

    def distance(self, a: Measured, b: Measured) -> float:
        """As a share of the whole batch's gradient."""
        if not (a.is_finite and b.is_finite):
            return math.inf
        return float(np.linalg.norm(a.gradient - b.gradient)) / self.whole.norm

    def _loss_distance(self, a: Measured, b: Measured) -> float:
        # A loss near zero may be the difference of larger numbers, and has their rounding.
        return float(np.nan_to_num(abs(a.loss - b.loss) / max(abs(self.whole.loss), 1), posinf=0))

    @property
    def rows(self) -> int:
        return len(jax.tree.leaves(self.batch)[0])

    @functools.cached_property
    def _first(self) -> Measured:
        return self._run(np.arange(self.rows))

    @functools.cached_property
    def _numbers(self) -> np.ndarray:
        """For each row, the number of its microbatch."""

        def visit(store: Tree, microbatch: Microbatch) -> tuple[Tree, None]:
            return microbatch.write(store, 0 * microbatch.rows + microbatch.number), None

        assert isinstance(self.cut, int)
        split = Split.from_batch(self.probe.zero_for_each(self.rows), None, self.cut)
        types = [jax.eval_shape(lambda x: x, example.rows) for example in split.examples()]
        return np.asarray(split.to_batch(split.loop(visit, split.empty_store("", types))[0]))

    @functools.cached_property
    def _orders(self) -> list[np.ndarray]:
        """The step deals rows like cards, so a sorted batch gives the first grouping."""
        # Buckets group the rows in one way, whatever their order.
        if self.keeps_order or isinstance(self.cut, Buckets):
            return [np.arange(self.rows)]
        return [np.arange(self.rows), np.argsort(np.argsort(self._numbers, kind="stable"))]

    @functools.cached_property
    def _again(self) -> list[Measured]:
        """The same groupings, with the rows of each microbatch reversed."""
        if self.keeps_order:
            return [self._run(self._orders[0], again=True)]
        numbers, places = self._numbers, np.arange(self.rows)
        mirror = np.empty_like(places)
        mirror[np.lexsort((places, numbers))] = np.lexsort((-places, numbers))
        return [self._run(order[mirror], again=True) for order in self._orders]

    @functools.cached_property
    def _noise(self) -> float:
        noise = max(map(self.distance, self.runs, self._again))
        if noise > self._noise_of_whole:  # The order of the rows may matter, and that is a fault.
            noise = min(noise, self.distance(self._nudged(self.cut), self._first))
        return max(noise, self.least_noise)

    @functools.cached_property
    def _noise_of_whole(self) -> float:
        return self.distance(self._nudged(self.rows), self.whole)

    def _nudged(self, cut: int | Buckets) -> Measured:
        return self.probe(self.batch, cut, again=True, nudge=max(_LEAST_NUDGE, self.least_noise))

    def _run(self, order: np.ndarray, again: bool = False) -> Measured:
        return self.probe(take(self.batch, order), self.cut, again)


def take(batch: Tree, rows: np.ndarray) -> Tree:
    return jax.tree.map(lambda x: x[rows], batch)
