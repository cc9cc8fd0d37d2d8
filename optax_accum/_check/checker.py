"""The `Checker` chooses which trials `check_loss` runs, and in what order.

The plain trials come first, so that a later failure can be blamed on what that trial adds:

| trial | what it exposes |
| --- | --- |
| the batch in small microbatches | a wrong reduction, or rows that affect each other |
| microbatches of unequal size, if the weights do not add up | a weight such as a constant 1 |
| shortened rows | a weight that miscounts each row by a little |
| an empty microbatch | a NaN from 0 / 0 |
| trimmed or packed rows, with `buckets` | a loss that reads padding, or other sequences |
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching import comparison
from optax_accum._batching.batch_arrays import count_rows, count_shards
from optax_accum._batching.buckets import Buckets
from optax_accum._check import batching
from optax_accum._check.causes import Cause, check_gradient, inconclusive_error, percent
from optax_accum._check.padding import PaddedBatch
from optax_accum._check.probe import Probe, SplitRule
from optax_accum._check.subject import SHAPE_ERRORS, Subject, abstract_batch
from optax_accum._check.trial import MIN_NOISE, Trial, take_rows
from optax_accum._jaxpr import random_samples
from optax_accum._jaxpr.traced import Traced
from optax_accum._state.reasons import Reason
from optax_accum._util.trees import Tree

__tracebackhide__ = True  # pytest then shows the message alone.

# A loss is called exact only if rounding could hide no larger relative error than this.
MAX_EXACT_TOLERANCE = 0.01
# With a larger tolerance than this, a pass would mean nothing.
_MAX_USEFUL_TOLERANCE = 0.5


class Checker:
    """Runs all trials for one loss and one batch, and collects remarks for the report.

    Attributes:
        subject: The loss under test.
        first_trial: The trial of the user's rows, in small microbatches.
        notes: Sentences on what a pass means. They appear only in the report.
        untested: Sentences on what the trials could not show. They also become warnings.
        doubts: Sentences on what looks wrong, though no trial fails. They also become warnings.
    """

    def __init__(self, subject: Subject, batch: Tree, buckets: Buckets | None) -> None:
        """Prepares the trials of `subject` on `batch`, whose leaves are `[rows, ...]` JAX arrays.

        It raises `AssertionError` if the batch can show nothing, or if tracing shows a fault.
        """
        self.subject = subject
        self.notes: list[str] = []
        self.untested: list[str] = []
        self.doubts: list[str] = []
        self._batch = batch
        self._buckets = buckets
        self._num_rows = count_rows(batch)

        host_batch = jax.device_get(batch)
        whole_trace = subject.trace(batch)
        if all((x == x[:1]).all() for x in jax.tree.leaves(host_batch)):
            raise inconclusive_error(
                "the batch has one row, or only copies of it", "pass a few real rows, such as 8."
            )
        self._microbatch_size, microbatch_trace = self._choose_microbatch_size()
        num_shards, _ = count_shards(batch)
        if num_shards == 1 and not subject.try_trace(abstract_batch(batch, 1)):
            self.untested.append(
                "The loss fails on one row, which a batch may leave as a microbatch."
            )

        constant_axes = self._choose_constant_axes(whole_trace, microbatch_trace)
        self._probe = Probe(subject, batch, constant_axes)
        dtype_noises = [float(jnp.finfo(dtype).eps) / 4 for dtype in self._probe.dtypes]
        self._min_noise = max(MIN_NOISE, *dtype_noises)
        value_tolerance = jax.jit(lambda: comparison.tolerance_for(whole_trace))()
        self._step_tolerance = comparison.FOR_GRADIENTS * float(value_tolerance)

        self._padded = PaddedBatch.from_batch(host_batch, whole_trace, self._weigh)
        # The loss of a `whole_batch` may pair its rows, or have arguments that go with them.
        if not subject.is_whole_batch:
            self._padded = self._padded.sorted_by_length()
        size = self._microbatch_size
        name = f"the batch in microbatches of {size} {'rows' if size > 1 else 'row'}"
        self.first_trial = self._new_trial(name, self._padded.batch, size)

    def run_trials(self) -> Iterator[Trial]:
        """Yields each trial that passes, and raises `AssertionError` at the first that fails."""
        self._check_reference()
        check_gradient(self.first_trial, self.subject)
        yield self.first_trial
        self._check_tolerance()
        if self.first_trial.weight_differs() and not self.subject.is_whole_batch:
            yield self._run_unequal_microbatches()
        yield from self._run_shortened_rows()
        yield from self._run_empty_microbatch()
        if self._buckets:
            yield from self._run_buckets(self._buckets)

    def _choose_microbatch_size(self) -> tuple[int, Traced]:
        """Returns a small number of rows that the loss supports, and the loss traced for them.

        Two rows are preferred, since pairs can be formed in more than one way. It raises
        `AssertionError` if the batch cannot be split at all.
        """
        num_shards, _ = count_shards(self._batch)
        preferred_sizes = [2] if self._num_rows > 3 else []
        for size in [*preferred_sizes, *range(1, self._num_rows)]:
            if size % num_shards:
                continue
            remainder = self._num_rows % size
            sizes = [size, remainder] if remainder else [size]
            traces = [self.subject.try_trace(abstract_batch(self._batch, rows)) for rows in sizes]
            if traces[0] and all(traces):
                return size, traces[0]
        if num_shards == self._num_rows:
            raise inconclusive_error("each device has one row", "pass at least two rows a device.")
        try:
            return num_shards, self.subject.trace(abstract_batch(self._batch, num_shards))
        except SHAPE_ERRORS as error:
            symptom = f"The loss runs on these {self._num_rows} rows, but not on their parts."
            raise Cause(
                "the loss does not take every number of rows",
                f"With {num_shards}, it fails with {type(error).__name__}: {error}",
                "read the number from the microbatch, put all that is per row into the batch, and "
                "give `squeeze` its axis.",
            ).as_error(symptom) from error

    def _choose_constant_axes(
        self, whole_trace: Traced, microbatch_trace: Traced
    ) -> random_samples.ConstantAxes:
        """Returns the axes along which the probe must hold the loss's random samples constant.

        Those are the axes whose sizes follow the rows, or the columns if buckets may move a token.
        The arguments are the loss, traced on the whole batch and on one microbatch. It raises
        `AssertionError` if packed sequences would share a random sample.
        """
        buckets = self._buckets
        narrower_traces: list[Traced] = []
        if buckets:
            batches = batching.narrower_batches(buckets, self._batch)
            narrower_traces = list(filter(None, map(self.subject.try_trace, batches)))
            # With a `min_width`, the loss sees the same width in every trace. And the first of the
            # batches may have the full width, so only a later one is sure to be narrower.
            if buckets.pack and not self.subject.min_width and len(narrower_traces) > 1:
                batching.check_random_samples(whole_trace, microbatch_trace, narrower_traces[-1])
        if random_samples.sample_shapes(whole_trace):
            self.notes.append("For the comparison, every row got the same random numbers.")
        return random_samples.axes_that_follow_the_batch(
            [whole_trace, microbatch_trace, *narrower_traces]
        )

    def _check_reference(self) -> None:
        """Raises `AssertionError` if the whole batch gives no gradient to compare with."""
        reference = self.first_trial.reference
        if reference.is_rejected or not reference.weight:
            raise inconclusive_error(
                "the batch's weight is 0, negative or NaN",
                "pass rows that are not all padding, and return the loss before its weight.",
            )
        if not reference.is_finite:
            fix = "look for a NaN in the data, and for a root, a logarithm or a division at 0."
            if self.subject.packed_loss_fn:
                fix += " With packing, a float is 0 wherever segment_ids is."
            raise inconclusive_error(
                "the whole batch's gradient is not finite, with no accumulation at all", fix
            )
        if not reference.norm:
            raise inconclusive_error(
                "the whole batch's gradient is zero", "pass other rows, or other parameters."
            )

    def _check_tolerance(self) -> None:
        """Raises `AssertionError` if rounding makes a pass meaningless, and notes a weak pass."""
        tolerance = self.first_trial.tolerance
        if tolerance > _MAX_USEFUL_TOLERANCE:
            raise inconclusive_error(
                f"rounding moves this gradient by {percent(self.first_trial.noise)}",
                "check in float32, and with parameters that are not at a minimum of this loss.",
            )
        if tolerance > MAX_EXACT_TOLERANCE:
            self.untested.append(
                f"Rounding could hide a fault of {percent(tolerance)}. For a sharper check, let "
                "the model compute in float32."
            )

    def _run_unequal_microbatches(self) -> Trial:
        """Returns a passed trial of one large and one small microbatch, or raises.

        Among microbatches of one size, a weight such as a constant 1 does no harm. If the batch is
        too small for two sizes, each of its rows is used twice.
        """
        small_size = self._microbatch_size
        repeats = 2 if self._num_rows <= 2 * small_size else 1
        batch = take_rows(self._padded.batch, np.arange(self._num_rows).repeat(repeats))
        large_size = repeats * self._num_rows - small_size
        name = f"microbatches of {large_size} and {small_size} rows"
        trial = self._new_trial(name, batch, large_size)
        check_gradient(trial, self.subject)
        return trial

    def _run_shortened_rows(self) -> Iterator[Trial]:
        """Yields a passed trial of shortened rows if one can be made, and raises if it fails."""
        batch = self._padded.shortened()
        if batch is not None:
            name = "rows that the check has shortened"
            trial = self._new_trial(name, batch, self._microbatch_size)
            if trial.is_informative:
                check_gradient(trial, self.subject)
                yield trial
                return
        if self._rows_happen_to_weigh_the_same():
            self.untested.append(
                "All rows have the same length, and check_loss could not shorten them. So nothing "
                "was shown for rows of unequal length. Pass a batch that has some."
            )

    def _run_empty_microbatch(self) -> Iterator[Trial]:
        """Yields a passed trial with emptied rows if one can be made, and raises if it fails."""
        if not self._padded.padding_values:
            self.notes.append(
                "No padding was found that the weight leaves out, so no row was emptied."
            )
            return
        batch = self._padded.padded_at(self.first_trial.rows_of_one_microbatch)
        name = "a microbatch that the check has emptied"
        trial = self._new_trial(name, batch, self._microbatch_size)
        if trial.is_informative:
            check_gradient(trial, self.subject)
            yield trial
        else:
            self.notes.append(
                "An empty microbatch was not tried: with an empty row, the whole batch has no "
                "usable gradient either."
            )

    def _run_buckets(self, buckets: Buckets) -> Iterator[Trial]:
        """Yields the passed trials of trimmed or packed rows, and records any doubts, or raises."""
        usage = self.subject.usage(self._batch, buckets)
        dropped_content = batching.describe_dropped_content(buckets, self._batch, usage.reads)
        if dropped_content:
            self.doubts.append(batching.dropped_content_warning(dropped_content))
        if not buckets.pack:
            yield self._run_trimmed(buckets, dropped_content)
            return

        trials = list(self._run_packed(buckets))
        yield from trials
        if buckets.check:
            reason = Reason(self._probe.measure(self._padded.batch, buckets).reason)
            batching.check_step_reason(reason, has_totals=not usage.may_share)
        if doubt := batching.check_padding_features(trials[0], self.subject, dropped_content):
            self.doubts.append(doubt)

    def _run_trimmed(self, buckets: Buckets, dropped_content: str | None) -> Trial:
        """Returns a passed trial of trimmed rows. It raises if that fails or no row can be trimmed.

        `dropped_content` is the result of `batching.describe_dropped_content`.
        """

        def loss_supports(batch: Tree) -> bool:
            """Returns whether the loss can be traced for a microbatch of the width of `batch`."""
            microbatch = abstract_batch(jax.tree.map(jnp.asarray, batch), self._microbatch_size)
            return self.subject.try_trace(microbatch) is not None

        trial_buckets = batching.buckets_for_trimming(buckets, self._batch, loss_supports)
        if trial_buckets is None:
            raise Cause(
                "no row is short enough to be trimmed",
                "",
                "pass a batch with some padding, and see that `lengths` does not count it.",
            ).as_error("The loss is exact without buckets, but nothing was shown with them.")
        widths = " or ".join(map(str, trial_buckets.widths[:-1]))
        name = f"rows trimmed to {widths} columns"
        trial = self._new_trial(name, self._padded.batch, trial_buckets)
        batching.check_trimmed(trial, dropped_content)
        return trial

    def _run_packed(self, buckets: Buckets) -> Iterator[Trial]:
        """Yields passed trials of packed rows, and then of shared prefixes if any, or raises."""
        packing = batching.buckets_for_packing(buckets, self._batch, shares_prefixes=False)
        # Many shortened rows share a packed one, so a fault at their borders has a larger effect.
        batches = {"rows": self._padded.batch, "shortened rows": self._padded.shortened()}
        for description, batch in batches.items():
            if batch is None:
                continue
            name = f"{description} packed into {packing.widths[0]} columns"
            trial = self._new_trial(name, batch, packing)
            if trial.is_informative:
                batching.check_packed(trial, self.subject)
                yield trial
        if buckets.prefix:
            sharing = batching.buckets_for_packing(buckets, self._batch, shares_prefixes=True)
            trial = self._new_trial("rows that share their prefixes", self._padded.batch, sharing)
            batching.check_shared_prefixes(trial)
            yield trial

    def _rows_happen_to_weigh_the_same(self) -> bool:
        """Returns whether the weight depends on the data, but is the same for each row here."""
        if not self._padded.weight_leaves:
            return False
        for row in range(self._num_rows):
            copies = take_rows(self._padded.batch, np.full(self._num_rows, row))
            if self._weigh(copies) != self.first_trial.reference.weight:
                return False
        return True

    def _weigh(self, batch: Tree) -> float:
        """Returns the weight that the loss gives to `batch`, which has the user's batch's shape."""
        return self._probe.measure(batch, self._num_rows).weight

    def _new_trial(self, name: str, batch: Tree, split: SplitRule) -> Trial:
        """Returns a trial that has not run yet. With buckets, it has the step's tolerance."""
        return Trial(
            name,
            self._probe,
            batch,
            split,
            min_noise=self._min_noise,
            fixed_tolerance=self._step_tolerance if isinstance(split, Buckets) else None,
            keeps_order=self.subject.is_whole_batch,
        )
