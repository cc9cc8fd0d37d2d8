"""What a `History` keeps, as plain host values."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from optax_accum._state.metrics import GROUP_COLUMNS
from optax_accum._state.reasons import Reason
from optax_accum._state.states import OptimizationStep, Outcome
from optax_accum.history._calls import Reading

# What a `Run` stores beside its events.
STATUS = ("stalled", "total_rejected", "total_dropped", "empty_streak", "initial_norms")
_NO_VECTORS = np.empty((4, 0), np.float32)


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


class Update(NamedTuple):
    """An applied update: its event, its vectors in the order of `GROUP_COLUMNS`, and its terms.

    `others` is as in `Reading`. Older pickles have none.
    """

    event: Event
    vectors: Any
    terms: dict[str, Sequence[float]] | None
    others: dict[str, float] | None = None

    def record(self) -> OptimizationStep:
        event, (rates, gradients, parameters, updates) = self.event, self.vectors
        loss = None if math.isnan(event.loss) else event.loss
        return OptimizationStep(
            event.step, rates, gradients, parameters, updates, loss, event.timestamp
        )

    def term(self, name: str) -> Sequence[float]:
        """Its loss and weight."""
        return (self.terms or {}).get(name, (math.nan, 0.0))


@dataclasses.dataclass
class Run:
    """The most recent applied updates, and the most recent skips.

    `reasons` counts the calls of the whole run by the name of their `Reason`, if any had one.
    """

    updates: collections.deque[Update]
    skips: collections.deque[Event]
    group_names: tuple[str, ...] = ()
    stalled: bool = False
    total_rejected: int = 0
    total_dropped: int = 0
    empty_streak: int = 0
    initial_norms: list[float] | None = None
    reasons: dict[str, int] | None = None

    @property
    def last_step(self) -> int:
        return self.updates[-1].event.step if self.updates else 0

    def column(self, field: str) -> np.ndarray:
        """A field of the updates' events."""
        return np.array([getattr(update.event, field) for update in self.updates], float)

    def by_group(self, field: str) -> np.ndarray:
        """A vector of the updates' records, as `[updates, groups]`."""
        index = list(GROUP_COLUMNS.values()).index(field)
        rows = [update.vectors[index] for update in self.updates]
        return np.array(rows, float).reshape(len(rows), len(self.group_names))

    def term_names(self) -> list[str]:
        return sorted({name for update in self.updates for name in update.terms or ()})

    def by_term(self) -> np.ndarray:
        """The terms' losses and weights, as `[updates, terms, 2]`."""
        names = self.term_names()
        values = [update.term(name) for update in self.updates for name in names]
        return np.array(values, float).reshape(len(self.updates), len(names), 2)

    def other_names(self) -> list[str]:
        return sorted({name for update in self.updates for name in update.others or ()})

    def others(self, names: Sequence[str]) -> np.ndarray:
        """As `[updates, names]`, with NaN where an update has none."""
        values = [(x.others or {}).get(name, math.nan) for x in self.updates for name in names]
        return np.array(values, float).reshape(len(self.updates), len(names))

    def update_ratios(self) -> np.ndarray:
        """Update norm over parameter norm; NaN where the parameters are all zero."""
        updates, params = self.by_group("update_norms"), self.by_group("parameter_norms")
        with np.errstate(invalid="ignore"):
            return updates / np.where(params > 0, params, np.nan)

    def kept_skips(self) -> list[Event]:
        """The skips since the oldest update that is kept."""
        first = self.updates[0].event.step if self.updates else 0
        return [skip for skip in self.skips if skip.step >= first - 1]


def _number(value: SupportsFloat | None) -> float:
    return math.nan if value is None else float(value)


def add(run: Run, call: Reading, group_names: tuple[str, ...], timestamp: float) -> None:
    if run.updates and group_names != run.group_names:
        raise ValueError(
            f"This history has the groups {run.group_names}, but was given {group_names}. "
            "Start a new History."
        )
    run.group_names = group_names
    if call.stalled is not None:
        run.stalled = bool(call.stalled)
    if call.total_rejected is not None:
        run.total_rejected, run.total_dropped = call.total_rejected, call.total_dropped
    if call.reason:
        name, earlier = Reason(call.reason).name, run.reasons or {}
        run.reasons = earlier | {name: earlier.get(name, 0) + 1}

    outcome = Outcome(call.outcome)
    applied = outcome == Outcome.APPLIED
    if outcome == Outcome.ACCUMULATING:
        return
    run.empty_streak = run.empty_streak + 1 if outcome == Outcome.EMPTY else 0
    if outcome == Outcome.EMPTY:
        return
    counts = call.step, call.total_updates, run.last_step + applied
    step = next(count for count in counts if count is not None)
    numbers = map(_number, (call.loss_scale, call.noise_scale, call.lifetime_weight))
    event = Event._make((step, outcome, call.loss, call.weight, *numbers, timestamp))
    _go_back(run, step - applied)
    if not applied:
        run.skips.append(event)
        return
    if step == 1 and call.vectors is not None:
        run.initial_norms = call.vectors[2].tolist()
    run.updates.append(Update(event, call.vectors or _NO_VECTORS, call.terms, call.others or None))


def _go_back(run: Run, step: int) -> None:
    """A run that went back to an older checkpoint replaces what it had recorded since."""
    if run.last_step > step + 1:
        warnings.warn(
            f"The run went back from update {run.last_step} to {step}, so the History drops the "
            "updates after that. For a new run, as after `tx.init`, start a new History. To change "
            "the optimizer and keep its counts, use optax_accum.carry_over.",
            stacklevel=2,
        )
    while run.updates and run.last_step > step:
        run.updates.pop()
    while run.skips and run.skips[-1].step > step:
        run.skips.pop()
