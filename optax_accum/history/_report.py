"""The figures of a report, and its text."""

import dataclasses
import math
import textwrap
from typing import Any, Literal

import numpy as np
from scipy import ndimage

from optax_accum._state.reasons import Reason
from optax_accum._state.states import Outcome
from optax_accum._util import checks
from optax_accum.history._run import Event, Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Thresholds:
    """When a report speaks up. "Recent" is the newer half of the kept steps.

    Attributes:
        min_steps: With fewer applied updates, no advice is drawn from trends or norms.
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
        for field in dataclasses.fields(self):
            check: Any = checks.check_count if field.type is int else checks.check_number
            check(field.name, getattr(self, field.name))


@dataclasses.dataclass(frozen=True)
class GroupSummary:
    """One group's finite gradient norms over the kept steps.

    Attributes:
        mean: Their mean.
        variance: Their variance.
        min: The smallest.
        max: The largest.
        explosions: How many were above `Thresholds.explosion`.
        vanishings: How many were below `Thresholds.vanishing`.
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
    """Something that looks wrong.

    Attributes:
        kind: A stable name, such as `"stall"`. docs/diagnostics.md lists them.
        severity: `"critical"`, `"warning"` or `"info"`.
        evidence: What was seen.
        advice: What to try.
        group: The group, if it is about one.
        step: The update at which it first shows, if there is one.
    """

    kind: str
    severity: Literal["critical", "warning", "info"]
    evidence: str
    advice: str
    group: str | None = None
    step: int | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `History.report` returns. It prints as text. A figure that is not known is `None`.

    Attributes:
        updates: The kept updates.
        skipped: The windows that were skipped among them.
        skip_rate: Their share of all windows, leaving out the first search for a scale.
        stalled: Whether the run is overflowing at `min_scale`.
        best_loss: The lowest loss of one update.
        best_step: That update.
        plateau_length: The updates since the smoothed loss last improved.
        trend: `"falling"`, `"flat"` or `"rising"`: where the recent loss is going.
        weight_per_second: The throughput, without the time before the first update.
        loss_scale: The latest scale.
        noise_scale: The latest gradient noise scale.
        groups: A `GroupSummary` for each group.
        enough_data: Whether there are `Thresholds.min_steps` updates.
        findings: Each `Finding`, the gravest first.
        padding: With buckets, the share of the computed positions that were padding.
        reasons: For each `Reason` but `NONE` that the run has had, how many calls had it.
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
        best = self.best_loss is not None and f"{self.best_loss:.4g} at step {self.best_step}"
        facts = {
            "updates": f"{self.updates}, and {self.skipped} skipped",
            "skip rate": f"{self.skip_rate:.1%}" + (", stalled" if self.stalled else ""),
            "best loss": best or None,
            "trend": self.trend,
            "plateau": None if self.plateau_length is None else f"{self.plateau_length} updates",
            "weight/s": self.weight_per_second,
            "padding": None if self.padding is None else f"{self.padding:.1%} of the positions",
            "loss scale": self.loss_scale,
            "noise scale": self.noise_scale,
        }
        lines = [f"{name:<12} {_show(x, 6)}" for name, x in facts.items() if x is not None]
        if self.groups:
            lines += ["", *_table(self.groups)]
        for kind in dict.fromkeys(finding.kind for finding in self.findings):
            first, *others = (finding for finding in self.findings if finding.kind == kind)
            where = "" if first.group is None else f" in {printable(first.group)}"
            lines += ["", f"{first.severity.upper()}: {kind.replace('_', ' ')}{where}"]
            also = ", ".join(printable(str(finding.group)) for finding in others)
            for text in (first.evidence, also and f"Also in {also}.", f"Try: {first.advice}"):
                lines += textwrap.wrap(text, 88, initial_indent="  ", subsequent_indent="  ")
        if not self.findings:
            lines += ["", "No findings." if self.enough_data else "Too few updates for advice."]
        return "\n".join(lines)


def printable(name: str) -> str:
    """A user's name, with no character that a terminal would act on."""
    return name if name.isprintable() else repr(name)


def _show(value: Any, digits: int = 3) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _table(groups: dict[str, GroupSummary]) -> list[str]:
    head = [
        "gradient norm",
        "mean",
        "variance",
        "min",
        "max",
        "exploded",
        "vanished",
        "update/param",
    ]
    rows = [head] + [
        [printable(name), *map(_show, dataclasses.astuple(group))] for name, group in groups.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]


def recent(values: np.ndarray) -> np.ndarray:
    return values[len(values) // 2 :]


def finite_median(values: np.ndarray) -> float:
    values = values[np.isfinite(values)]
    return float(np.median(values)) if values.size else math.nan


def finite_losses(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The steps that have a finite loss, and those losses."""
    steps, losses = run.column("step").astype(int), run.column("loss")
    return steps[np.isfinite(losses)], losses[np.isfinite(losses)]


def smooth(losses: np.ndarray) -> np.ndarray:
    """Trailing medians over a twentieth of the run, which one bad batch does not move."""
    width = min(len(losses), max(5, len(losses) // 20))
    middles = [ndimage.rank_filter(losses, rank, width) for rank in {(width - 1) // 2, width // 2}]
    return np.mean(middles, axis=0)[width // 2 :][: len(losses) - width + 1]


def counted_skips(run: Run) -> list[Event]:
    """The kept skips, without the overflows with which a scaler finds its first scale."""
    return [
        skip
        for skip in run.kept_skips()
        if skip.step or not run.updates or math.isnan(skip.loss_scale)
    ]


def summarize(run: Run, thresholds: Thresholds) -> Report:
    steps, losses = finite_losses(run)
    enough = len(losses) >= max(thresholds.min_steps, 6)
    events = [update.event for update in list(run.updates)[-1:]] + list(run.skips)[-1:]
    latest = max(events, key=lambda e: (e.step, e.outcome != Outcome.APPLIED), default=None)
    skipped = len(counted_skips(run))
    columns = zip(run.group_names, run.by_group("gradient_norms").T, run.update_ratios().T)
    positions, padding = np.nansum(run.others(["positions", "padding"]), axis=0)
    return Report(
        updates=len(run.updates),
        skipped=len(run.kept_skips()),
        skip_rate=skipped / max(1, skipped + len(run.updates)),
        stalled=run.stalled,
        best_loss=float(losses.min()) if losses.size else None,
        best_step=int(steps[losses.argmin()]) if losses.size else None,
        plateau_length=_plateau(steps, losses, thresholds) if enough else None,
        trend=_trend(recent(steps), recent(losses), thresholds) if enough else None,
        weight_per_second=_throughput(run),
        loss_scale=_known(latest.loss_scale) if latest else None,
        noise_scale=_known(latest.noise_scale) if latest else None,
        groups={name: _group(g, r, thresholds) for name, g, r in columns if run.updates},
        enough_data=len(run.updates) >= thresholds.min_steps,
        padding=float(padding / positions) if positions else None,
        reasons={Reason[name]: count for name, count in (run.reasons or {}).items()},
    )


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _group(norms: np.ndarray, ratios: np.ndarray, thresholds: Thresholds) -> GroupSummary:
    finite = norms[np.isfinite(norms)]
    finite = finite if finite.size else np.array([math.nan])
    return GroupSummary(
        mean=float(finite.mean()),
        variance=float(finite.var()),
        min=float(finite.min()),
        max=float(finite.max()),
        explosions=int((norms > thresholds.explosion).sum()),
        vanishings=int((norms < thresholds.vanishing).sum()),
        update_ratio=finite_median(ratios),
    )


def _plateau(steps: np.ndarray, losses: np.ndarray, thresholds: Thresholds) -> int:
    smoothed = smooth(losses)
    best, since = smoothed[0], steps[0]
    for step, loss in zip(steps[-len(smoothed) :], smoothed):
        if loss < best - thresholds.min_improvement * abs(best):
            best, since = loss, step
    return int(steps[-1] - since)


def _trend(steps: np.ndarray, losses: np.ndarray, thresholds: Thresholds) -> str:
    """By rank correlation, so that no single loss outweighs the others."""
    early, late = map(np.median, np.array_split(losses, 2))
    if abs(late - early) <= thresholds.min_improvement * abs(early):
        return "flat"
    correlation = np.corrcoef(steps, np.searchsorted(np.sort(losses), losses))[0, 1]
    if abs(correlation) * math.sqrt(len(losses) - 1) < 2.8:
        return "flat"
    return "rising" if correlation > 0 else "falling"


def _throughput(run: Run) -> float | None:
    times, lifetime = run.column("timestamp"), run.column("lifetime_weight")
    if len(times) < 2 or times[-1] <= times[0]:
        return None
    weight = (
        run.column("weight")[1:].sum() if math.isnan(lifetime[0]) else lifetime[-1] - lifetime[0]
    )
    return float(weight / (times[-1] - times[0]))
