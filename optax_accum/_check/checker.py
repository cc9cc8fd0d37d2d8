"""Which trials `check_loss` runs, and in what order."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching import comparison, plan
from optax_accum._batching.buckets import Buckets
from optax_accum._check import batching, causes, report
from optax_accum._check.probe import Probe
from optax_accum._check.report import Cause, nothing_shown
from optax_accum._check.shorter import Shortener
from optax_accum._check.subject import REFUSALS, Subject, with_rows
from optax_accum._check.trial import LEAST_NOISE, Trial, take
from optax_accum._jaxpr import draws
from optax_accum._jaxpr.traced import Traced
from optax_accum._state.reasons import Reason
from optax_accum._util.trees import Tree

__tracebackhide__ = True  # pytest then shows the message alone.

# With more rounding than this, a pass would mean nothing.
_MOST_TOLERANCE = 0.5


class Checker:
    """`notes` say what a pass means, `gaps` what was not tried, and `doubts` what looks wrong."""

    def __init__(self, subject: Subject, batch: Tree, buckets: Buckets | None) -> None:
        self.subject, self.like, self.buckets = subject, batch, buckets
        self.notes: list[str] = []
        self.gaps: list[str] = []
        self.doubts: list[str] = []
        self.rows, host = plan.count_rows(batch), jax.device_get(batch)
        whole = subject.trace(batch)
        if all((x == x[:1]).all() for x in jax.tree.leaves(host)):
            raise nothing_shown(
                "the batch has one row, or only copies of it", "pass a few real rows, such as 8."
            )
        self.height, self.small = self._smallest_microbatch()

        if plan.count_shards(batch)[0] == 1 and not subject.trace_if_taken(with_rows(batch, 1)):
            self.gaps.append("The loss fails on one row, which a batch may leave as a microbatch.")

        traces = [whole, self.small]
        if buckets and (
            buckets.trim
            or buckets.pack
            or batching.grid_and_spans(buckets, batch)[1].mask is not None
        ):
            # These may move a token to another column, so columns must draw alike too.
            widths = batching.listed_widths(buckets, batch)
            narrowest, full = widths[0], widths[-1]
            narrower = (
                batching.trimmed(buckets, batch, n) for n in (narrowest, full - 1, full // 2)
            )
            traces += filter(None, map(subject.trace_if_taken, narrower))
        if buckets and buckets.pack and not subject.least_width:
            batching.check_draws(whole, self.small, traces[-1] if len(traces) > 3 else None)
        self.tolerance_of_step = comparison.FOR_GRADIENTS * float(
            jax.jit(lambda: comparison.tolerance_for(whole))()
        )
        if draws.sample_shapes(whole):
            self.notes.append("For the comparison, every row drew the same random numbers.")
        self.probe = Probe(subject, batch, draws.axes_that_follow_the_batch(traces))
        roundings = (float(jnp.finfo(x).eps) / 4 for x in self.probe.dtypes)
        self.least_noise = max(LEAST_NOISE, *roundings)
        shortener = Shortener.from_batch(
            host, whole, lambda rows: self.probe(rows, self.rows).weight
        )
        # The loss of a whole batch may pair its rows, or have arguments that go with them.
        self.shortener = shortener if subject.is_whole_batch else shortener.sorted()
        name = f"the batch in microbatches of {self.height} row{'s' * (self.height > 1)}"
        self.given = self._trial(name, self.shortener.batch, self.height)

    def trials(self) -> Iterator[Trial]:
        """Yields each one that has passed."""
        self._check_usable()
        yield self._passed(self.given)
        if self.given.tolerance > _MOST_TOLERANCE:
            raise nothing_shown(
                f"rounding moves this gradient by {report.percent(self.given.noise)}",
                "check in float32, and with parameters that are not at a minimum of this loss.",
            )
        if self.given.tolerance > report.EXACT:
            self.gaps.append(
                f"Rounding could hide a fault of {report.percent(self.given.tolerance)}. For a "
                "sharper check, let the model compute in float32."
            )
        if self.given.weight_differs() and not self.subject.is_whole_batch:
            # Among microbatches of one size, a weight such as a constant 1 does no harm.
            rows = self.rows * (1 + (self.rows <= 2 * self.height))
            batch = take(self.given.batch, np.arange(rows) * self.rows // rows)
            name = f"microbatches of {rows - self.height} and {self.height} rows"
            yield self._passed(self._trial(name, batch, rows - self.height))
        yield from self._with_more_padding()
        if self.buckets:
            yield from self._with_buckets(self.buckets)

    def _with_buckets(self, buckets: Buckets) -> Iterator[Trial]:
        usage = self.subject.usage(self.like, buckets)
        content = batching.content_outside(buckets, self.like, usage.reads)
        trials = list(self._packed(buckets) if buckets.pack else self._trimmed(buckets, content))
        yield from trials
        if buckets.pack and buckets.check:
            reason = Reason(self.probe(self.given.batch, buckets).reason)
            batching.check_reason(reason, has_totals=not usage.may_share)
        if content:
            self.doubts.append(batching.looks_wrong(content))
        if buckets.pack and (doubt := batching.reads_padding(trials[0], self.subject, content)):
            self.doubts.append(doubt)

    def _with_more_padding(self) -> Iterator[Trial]:
        batch = self.shortener.shortened()
        name = "rows that the check has shortened"
        if batch is not None and (trial := self._trial(name, batch, self.height)).shows_something:
            yield self._passed(trial)
        elif self._rows_count_alike():
            self.gaps.append(
                "All rows have the same length, and check_loss could not shorten them. So nothing "
                "was shown for rows of unequal length. Pass a batch that has some."
            )
        if not self.shortener.padding:
            self.notes.append(
                "No padding was found that the weight leaves out, so no row was emptied."
            )
            return
        batch = self.shortener.emptied(slice(self.height))
        trial = self._trial("a microbatch that the check has emptied", batch, self.height)
        if trial.shows_something:
            yield self._passed(trial)
        else:
            self.notes.append(
                "An empty microbatch was not tried: with an empty row, the whole batch has no "
                "usable gradient either."
            )

    def _rows_count_alike(self) -> bool:
        """Whether they do in this batch, though they might not in another."""
        copies = (take(self.given.batch, np.full(self.rows, row)) for row in range(self.rows))
        weights = (self.probe(batch, self.rows).weight for batch in copies)
        return bool(self.shortener.weighed) and all(x == self.given.whole.weight for x in weights)

    def _packed(self, buckets: Buckets) -> Iterator[Trial]:
        cut = batching.for_packing(buckets, self.like, shares=False)
        # Of shortened rows many share a packed one, so a fault at their borders weighs more.
        batches = {"rows": self.given.batch, "shortened rows": self.shortener.shortened()}
        for name, batch in batches.items():
            trial = self._trial(f"{name} packed into {cut.widths[0]} columns", batch, cut)
            if batch is not None and trial.shows_something:
                batching.check_packed(trial, self.subject)
                yield trial
        if buckets.prefix:
            cut = batching.for_packing(buckets, self.like, shares=True)
            batching.check_shared(
                trial := self._trial("rows that share their prefixes", self.given.batch, cut)
            )
            yield trial

    def _trimmed(self, buckets: Buckets, content: str | None) -> Iterator[Trial]:
        def takes(rows: Tree) -> bool:
            types = with_rows(jax.tree.map(jnp.asarray, rows), self.height)
            return self.subject.trace_if_taken(types) is not None

        if (cut := batching.for_trimming(buckets, self.like, takes)) is None:
            raise Cause(
                "no row is short enough to be trimmed",
                "",
                "pass a batch with some padding, and see that `lengths` does not count it.",
            ).error("The loss is exact without buckets, but nothing was shown with them.")
        name = f"rows trimmed to {' or '.join(map(str, cut.widths[:-1]))} columns"
        batching.check_trimmed(trial := self._trial(name, self.given.batch, cut), content)
        yield trial

    def _passed(self, trial: Trial) -> Trial:
        if trial.gradient_differs():
            raise causes.of(trial, self.subject).error(causes.finding(trial))
        return trial

    def _check_usable(self) -> None:
        whole = self.given.whole
        if whole.rejected or not whole.weight:
            raise nothing_shown(
                "the batch's weight is 0, negative or NaN",
                "pass rows that are not all padding, and return the loss before its weight.",
            )
        if not whole.is_finite:
            raise nothing_shown(
                "the whole batch's gradient is not finite, with no accumulation at all",
                "look for a NaN in the data, and for a root, a logarithm or a division at 0."
                + " With packing, a float is 0 wherever segment_ids is."
                * bool(self.subject.packed),
            )
        if not whole.norm:
            raise nothing_shown(
                "the whole batch's gradient is zero", "pass other rows, or other parameters."
            )

    def _smallest_microbatch(self) -> tuple[int, Traced]:
        """Two rows if possible, since they can be grouped in more than one way."""
        shards = plan.count_shards(self.like)[0]
        sizes = itertools.chain([2] * (self.rows > 3), range(1, self.rows))
        for size in (size for size in sizes if size % shards == 0):
            needed = [size, *[self.rows % size] * (self.rows % size > 0)]
            traces = [self.subject.trace_if_taken(with_rows(self.like, rows)) for rows in needed]
            if traces[0] and all(traces):
                return size, traces[0]
        if shards == self.rows:
            raise nothing_shown("each device has one row", "pass at least two rows a device.")
        try:
            return shards, self.subject.trace(with_rows(self.like, shards))
        except REFUSALS as error:
            raise Cause(
                "the loss does not take every number of rows",
                f"With {shards}, it fails with {type(error).__name__}: {error}",
                "read the number from the microbatch, put all that is per row into the batch, and "
                "give `squeeze` its axis.",
            ).error(f"The loss runs on these {self.rows} rows, but not on their parts.") from error

    def _trial(self, name: str, batch: Tree, cut: int | Buckets) -> Trial:
        tolerance = self.tolerance_of_step if isinstance(cut, Buckets) else None
        return Trial(
            name, self.probe, batch, cut, self.least_noise, tolerance, self.subject.is_whole_batch
        )
