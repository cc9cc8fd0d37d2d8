"""What a `History` keeps, as plain host values."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from optax_accum._core.states import OptimizationStep, Outcome
from optax_accum._metrics import GROUP_COLUMNS

# The fields of `Metrics` of which only the latest value is kept.
_LATEST = ("stalled", "total_rejected", "total_dropped")
# What a `Run` stores beside its events.
STATUS = (*_LATEST, "empty_streak", "initial_norms")


class Event(NamedTuple):
    """A call that closed a window or skipped. NaN stands for what the run does not have.

    Attributes:
        step: The updates applied so far, this one included.
        outcome: What the call did.
        loss: The window's loss.
        weight: The window's weight.
        loss_scale: The scale after the call.
        noise_scale: The gradient noise scale.
        lifetime_weight: All weight accepted so far.
        timestamp: Monotonic seconds.
    """

    step: int
    outcome: Outcome
    loss: float
    weight: float
    loss_scale: float
    noise_scale: float
    lifetime_weight: float
    timestamp: float


@dataclasses.dataclass
class Run:
    """The most recent applied updates, each with its event, and the most recent skips."""

    updates: collections.deque[tuple[OptimizationStep, Event]]
    skips: collections.deque[Event]
    group_names: tuple[str, ...] = ()
    stalled: bool = False
    total_rejected: int = 0
    total_dropped: int = 0
    empty_streak: int = 0
    initial_norms: list[float] | None = None

    @property
    def last_step(self) -> int:
        return self.updates[-1][0].step if self.updates else 0

    def column(self, field: str) -> np.ndarray:
        """A field of the updates' events."""
        return np.array([getattr(event, field) for _, event in self.updates], float)

    def by_group(self, field: str) -> np.ndarray:
        """A vector of the updates' records, as `[updates, groups]`."""
        rows = [getattr(record, field) for record, _ in self.updates]
        return np.array(rows, float).reshape(len(rows), len(self.group_names))

    def update_ratios(self) -> np.ndarray:
        """Update norm over parameter norm; NaN where the parameters are all zero."""
        updates, params = self.by_group("update_norms"), self.by_group("parameter_norms")
        with np.errstate(invalid="ignore"):
            return updates / np.where(params > 0, params, np.nan)

    def kept_skips(self) -> list[Event]:
        """The skips since the oldest update that is kept."""
        first = self.updates[0][0].step if self.updates else 0
        return [skip for skip in self.skips if skip.step >= first - 1]


def _number(value: SupportsFloat | None) -> float:
    return math.nan if value is None else float(value)


def as_update(event: Event, vectors: Iterable[np.ndarray]) -> tuple[OptimizationStep, Event]:
    loss = None if math.isnan(event.loss) else event.loss
    rates, gradients, parameters, updates = vectors
    record = OptimizationStep(
        event.step, rates, gradients, parameters, updates, loss, event.timestamp
    )
    return record, event


def add(run: Run, metrics: Any, timestamp: float) -> None:
    """Adds the `Metrics` of one call, which are on the host."""
    if run.updates and metrics.group_names != run.group_names:
        raise ValueError(
            f"This history has the groups {run.group_names}, but was given {metrics.group_names}. "
            "Start a new History."
        )
    run.group_names = metrics.group_names
    for name in _LATEST:
        if (value := getattr(metrics, name)) is not None:
            setattr(run, name, value.item())

    outcome = Outcome(int(metrics.outcome))
    applied = outcome == Outcome.APPLIED
    if outcome == Outcome.ACCUMULATING:
        return
    run.empty_streak = run.empty_streak + 1 if outcome == Outcome.EMPTY else 0
    if outcome == Outcome.EMPTY:
        return
    if metrics.step is not None:
        step = int(metrics.step.step)
    elif metrics.accumulation is not None:
        step = int(metrics.accumulation.total_updates)
    else:
        step = run.last_step + applied
    event = Event(
        step=step,
        outcome=outcome,
        loss=float(metrics.loss),
        weight=float(metrics.weight),
        loss_scale=_number(metrics.precision and metrics.precision.loss_scale),
        noise_scale=_number(metrics.noise_scale),
        lifetime_weight=_number(metrics.lifetime_weight),
        timestamp=timestamp,
    )
    # A run that went back to an older checkpoint replaces what it had recorded since.
    while run.updates and run.last_step > step - applied:
        run.updates.pop()
    while run.skips and run.skips[-1].step > step - applied:
        run.skips.pop()
    if applied and step == 1 and metrics.step is not None:
        run.initial_norms = metrics.step.parameter_norms.tolist()
    if not applied:
        run.skips.append(event)
    elif metrics.step is None:
        run.updates.append(as_update(event, np.empty((4, 0), np.float32)))
    else:
        run.updates.append(
            as_update(event, [getattr(metrics.step, f) for f in GROUP_COLUMNS.values()])
        )
