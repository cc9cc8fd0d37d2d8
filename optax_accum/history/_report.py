"""Computes the figures of a `Report` from a `Run`, and formats a report as text.

The figures about the loss use medians and ranks, so that one bad batch does not change them. For
example, `smooth` takes the median of each five consecutive losses of a short run:

    losses     9  8  7  50  6  5  4
    smoothed                8  7  6

Users' pickles name this module, its classes and their attributes.
"""

import dataclasses
import math
import textwrap
from typing import Any, Literal

import numpy as np
from scipy import ndimage

from optax_accum._state.reasons import Reason
from optax_accum._state.states import Outcome
from optax_accum._util import checks
from optax_accum.history._run import Event, Run, none_if_nan

# A trend needs a correlation of this many standard errors, which noise reaches 0.5% of the time.
_TREND_Z_SCORE = 2.8
# A trend and a plateau need at least this many finite losses, whatever `min_steps` is.
_MIN_LOSSES = 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The limits beyond which a report has a finding.

    In a report, "recent" means the newer half of the kept steps.

    Attributes:
        min_steps: With fewer applied updates, no finding is based on trends or norms.
        explosion: A gradient norm above this is an explosion.
        vanishing: A gradient norm below this has vanished.
        spike_factor: A norm this many times the median of the steps before it is a spike.
        update_ratio: An update is large if it moves a group by this share of its norm.
        divergence: The smoothed loss has diverged if it is this share above its best.
        skip_rate: A share of skipped windows above this is too high.
        plateau_steps: This many updates without improvement are a plateau.
        min_improvement: The share by which the smoothed loss must fall to count as improving.
    """

    min_steps: int = 20
    explosion: float = 10.0
    vanishing: float = 1e-7
    spike_factor: float = 10.0
    update_ratio: float = 0.05
    divergence: float = 0.25
    skip_rate: float = 0.05
    plateau_steps: int = 500
    min_improvement: float = 0.001

    def __post_init__(self) -> None:
        """Raises an error that names the first field whose value is not a valid count or number."""
        for field in dataclasses.fields(self):
            check: Any = checks.check_count if field.type is int else checks.check_number
            check(field.name, getattr(self, field.name))


@dataclasses.dataclass(frozen=True)
class GroupSummary:
    """Statistics of one group's finite gradient norms over the kept steps.

    Attributes:
        mean: The mean of the norms.
        variance: The variance of the norms.
        min: The smallest norm.
        max: The largest norm.
        explosions: How many norms were above `Thresholds.explosion`.
        vanishings: How many norms were below `Thresholds.vanishing`.
        update_ratio: The median of update norm over parameter norm.
    """

    mean: float
    variance: float
    min: float
    max: float
    explosions: int
    vanishings: int
    update_ratio: float


@dataclasses.dataclass(frozen=True)
class Finding:
    """A problem that a report has detected in a run, with the evidence and advice.

    Attributes:
        kind: A stable name, such as `"stall"`. docs/diagnostics.md lists them.
        severity: `"critical"`, `"warning"` or `"info"`.
        evidence: What was seen.
        advice: What to try.
        group: The group of parameters, if the finding is about one.
        step: The update at which the problem first shows, if there is one.
    """

    kind: str
    severity: Literal["critical", "warning", "info"]
    evidence: str
    advice: str
    group: str | None = None
    step: int | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `History.report`. It prints as text. A figure that is not known is `None`.

    Attributes:
        updates: The number of kept updates.
        skipped: The number of windows that were skipped among those updates.
        skip_rate: The share of all windows that were skipped, leaving out the overflows with
            which a scaler searches for its first loss scale.
        stalled: Whether the run is overflowing at `min_scale`.
        best_loss: The lowest loss of one update.
        best_step: The update that had that loss.
        plateau_length: The number of updates since the smoothed loss last improved.
        trend: `"falling"`, `"flat"` or `"rising"`: where the recent loss is going.
        weight_per_second: The throughput, without the time before the first update.
        loss_scale: The latest loss scale.
        noise_scale: The latest gradient noise scale.
        groups: A `GroupSummary` for each group.
        enough_data: Whether there are at least `Thresholds.min_steps` updates.
        findings: Each `Finding`, the most severe first.
        padding: With buckets, the share of the computed positions that were padding.
        reasons: For each `Reason` but `NONE` that the run has had, how many calls had it.
            Going back to a checkpoint does not lower these counts.
    """

    updates: int
    skipped: int
    skip_rate: float
    stalled: bool
    best_loss: float | None
    best_step: int | None
    plateau_length: int | None
    trend: str | None
    weight_per_second: float | None
    loss_scale: float | None
    noise_scale: float | None
    groups: dict[str, GroupSummary]
    enough_data: bool
    findings: tuple[Finding, ...] = ()
    padding: float | None = None
    reasons: dict[Reason, int] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        """Returns the printed report: the known figures, a table of the groups, the findings."""
        lines = _figure_lines(self)
        if self.groups:
            lines += ["", *_group_table(self.groups)]
        for kind in dict.fromkeys(finding.kind for finding in self.findings):
            same_kind = [finding for finding in self.findings if finding.kind == kind]
            lines += ["", *_finding_lines(same_kind)]
        if not self.findings:
            lines += ["", "No findings." if self.enough_data else "Too few updates for advice."]
        return "\n".join(lines)


def summarize(run: Run, thresholds: Thresholds) -> Report:
    """Returns a report with all the figures of `run`, but no findings. `diagnose` adds those."""
    steps, losses = finite_losses(run)
    has_enough_losses = len(losses) >= max(thresholds.min_steps, _MIN_LOSSES)
    latest = _latest_event(run)
    skip_count = len(counted_skips(run))
    positions, padding = np.nansum(run.others(["positions", "padding"]), axis=0)
    return Report(
        updates=len(run.updates),
        skipped=len(run.kept_skips()),
        skip_rate=skip_count / max(1, skip_count + len(run.updates)),
        stalled=run.stalled,
        best_loss=float(losses.min()) if losses.size else None,
        best_step=int(steps[losses.argmin()]) if losses.size else None,
        plateau_length=_plateau_length(steps, losses, thresholds) if has_enough_losses else None,
        trend=_trend(recent(steps), recent(losses), thresholds) if has_enough_losses else None,
        weight_per_second=_weight_per_second(run),
        loss_scale=none_if_nan(latest.loss_scale) if latest else None,
        noise_scale=none_if_nan(latest.noise_scale) if latest else None,
        groups=_summarize_groups(run, thresholds),
        enough_data=len(run.updates) >= thresholds.min_steps,
        padding=float(padding / positions) if positions else None,
        reasons={Reason[name]: count for name, count in (run.reasons or {}).items()},
    )


def recent(values: np.ndarray) -> np.ndarray:
    """Returns the newer half of `[updates, ...]` values, including a middle one."""
    return values[len(values) // 2 :]


def finite_median(values: np.ndarray) -> float:
    """Returns the median of the finite entries of `values`, or NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if finite.size else math.nan


def finite_losses(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Returns the integer steps that have a finite loss, and those losses. Both are `[n]`."""
    steps = run.column("step").astype(int)
    losses = run.column("loss")
    is_finite = np.isfinite(losses)
    return steps[is_finite], losses[is_finite]


def smooth(losses: np.ndarray) -> np.ndarray:
    """Returns the trailing medians of `[n]` losses, as `[n - width + 1]`.

    The width is a twentieth of `n`, but at least 5 and at most `n`. The last median belongs to the
    last loss.
    """
    width = min(len(losses), max(5, len(losses) // 20))
    # For an even width, `ndimage.median_filter` would not average the two middle values.
    middle_ranks = {(width - 1) // 2, width // 2}
    middle_values = [ndimage.rank_filter(losses, rank, width) for rank in middle_ranks]
    centered_medians = np.mean(middle_values, axis=0)
    # The filter pads both ends. Only the medians that include no padding are returned.
    first = width // 2
    return centered_medians[first : first + len(losses) - width + 1]


def counted_skips(run: Run) -> list[Event]:
    """Returns the kept skips, except those of a scaler that searches for its first loss scale.

    That search is the skips before update 1. They do count if no update has followed them.
    """
    return [
        skip
        for skip in run.kept_skips()
        if skip.step or not run.updates or math.isnan(skip.loss_scale)
    ]


def printable(name: str) -> str:
    """Returns a user's `name`, or its `repr` if it has characters that a terminal might act on."""
    return name if name.isprintable() else repr(name)


def _latest_event(run: Run) -> Event | None:
    """Returns the newest update or skip of `run`, or `None` if it has neither."""
    events = [run.updates[-1].event] if run.updates else []
    if run.skips:
        events.append(run.skips[-1])
    # A skip has the step of the update before it, so it is the newer of two with equal steps.
    return max(events, key=lambda x: (x.step, x.outcome != Outcome.APPLIED), default=None)


def _summarize_groups(run: Run, thresholds: Thresholds) -> dict[str, GroupSummary]:
    """Returns a summary for each group's name, or an empty dict if `run` has no updates."""
    if not run.updates:
        return {}
    summaries = {}
    norms_by_group = run.by_group("gradient_norms").T
    ratios_by_group = run.update_ratios().T
    for name, norms, ratios in zip(run.group_names, norms_by_group, ratios_by_group):
        finite_norms = norms[np.isfinite(norms)]
        if not finite_norms.size:
            finite_norms = np.array([math.nan])
        summaries[name] = GroupSummary(
            mean=float(finite_norms.mean()),
            variance=float(finite_norms.var()),
            min=float(finite_norms.min()),
            max=float(finite_norms.max()),
            explosions=int((norms > thresholds.explosion).sum()),
            vanishings=int((norms < thresholds.vanishing).sum()),
            update_ratio=finite_median(ratios),
        )
    return summaries


def _plateau_length(steps: np.ndarray, losses: np.ndarray, thresholds: Thresholds) -> int:
    """Returns how many updates ago the smoothed loss last improved by `min_improvement`.

    `steps` and `losses` are `[n]`, as `finite_losses` returns them.
    """
    smoothed = smooth(losses)
    best_loss, best_step = smoothed[0], steps[0]
    for step, loss in zip(steps[-len(smoothed) :], smoothed):
        if loss < best_loss - thresholds.min_improvement * abs(best_loss):
            best_loss, best_step = loss, step
    return int(steps[-1] - best_step)


def _trend(steps: np.ndarray, losses: np.ndarray, thresholds: Thresholds) -> str:
    """Returns whether `[n]` finite losses are "rising", "falling" or "flat" over `[n]` steps.

    They are flat unless the medians of their two halves differ by `min_improvement`, and their
    ranks correlate significantly with the steps. With ranks, no single loss outweighs the others.
    """
    early_median, late_median = map(np.median, np.array_split(losses, 2))
    if abs(late_median - early_median) <= thresholds.min_improvement * abs(early_median):
        return "flat"
    ranks = np.searchsorted(np.sort(losses), losses)
    correlation = np.corrcoef(steps, ranks)[0, 1]
    z_score = abs(correlation) * math.sqrt(len(losses) - 1)
    if z_score < _TREND_Z_SCORE:
        return "flat"
    return "rising" if correlation > 0 else "falling"


def _weight_per_second(run: Run) -> float | None:
    """Returns the throughput from the first kept update to the last, or `None` without a span."""
    timestamps = run.column("timestamp")
    if len(timestamps) < 2 or timestamps[-1] <= timestamps[0]:
        return None
    lifetime_weights = run.column("lifetime_weight")
    if math.isnan(lifetime_weights[0]):
        weight = run.column("weight")[1:].sum()
    else:
        weight = lifetime_weights[-1] - lifetime_weights[0]
    return float(weight / (timestamps[-1] - timestamps[0]))


def _figure_lines(report: Report) -> list[str]:
    """Returns a line with a label and a value for each figure of `report` that is known."""
    best_loss = plateau = padding = None
    if report.best_loss is not None:
        best_loss = f"{report.best_loss:.4g} at step {report.best_step}"
    if report.plateau_length is not None:
        plateau = f"{report.plateau_length} updates"
    if report.padding is not None:
        padding = f"{report.padding:.1%} of the positions"
    figures = {
        "updates": f"{report.updates}, and {report.skipped} skipped",
        "skip rate": f"{report.skip_rate:.1%}" + (", stalled" if report.stalled else ""),
        "best loss": best_loss,
        "trend": report.trend,
        "plateau": plateau,
        "weight/s": report.weight_per_second,
        "padding": padding,
        "loss scale": report.loss_scale,
        "noise scale": report.noise_scale,
    }
    return [
        f"{label:<12} {_format_value(value, digits=6)}"
        for label, value in figures.items()
        if value is not None
    ]


def _group_table(groups: dict[str, GroupSummary]) -> list[str]:
    """Returns the lines of an aligned table, with a header and a row for each group."""
    columns = ["mean", "variance", "min", "max", "exploded", "vanished", "update/param"]
    rows = [["gradient norm", *columns]]
    for name, summary in groups.items():
        cells = [_format_value(value) for value in dataclasses.astuple(summary)]
        rows.append([printable(name), *cells])
    name_width, *cell_widths = (max(map(len, column)) for column in zip(*rows))
    return [
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, cell_widths)])
        for name, *cells in rows
    ]


def _finding_lines(findings: list[Finding]) -> list[str]:
    """Returns the lines for `findings` of one kind: the first in full, and the others' groups."""
    first, *others = findings
    heading = f"{first.severity.upper()}: {first.kind.replace('_', ' ')}"
    if first.group is not None:
        heading += f" in {printable(first.group)}"
    paragraphs = [first.evidence]
    if other_groups := ", ".join(printable(str(finding.group)) for finding in others):
        paragraphs.append(f"Also in {other_groups}.")
    paragraphs.append(f"Try: {first.advice}")

    lines = [heading]
    for paragraph in paragraphs:
        lines += textwrap.wrap(paragraph, 88, initial_indent="  ", subsequent_indent="  ")
    return lines


def _format_value(value: Any, digits: int = 3) -> str:
    """Returns `value` as text. A float is rounded to this many significant `digits`."""
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)
