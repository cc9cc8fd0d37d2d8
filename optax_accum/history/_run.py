"""The host values that a `History` keeps, and how each call changes them.

A `Run` has one queue of applied updates and one of skipped windows. Five calls might give:

| outcome of the call | what `add_call` does |
| --- | --- |
| `ACCUMULATING` | It stores no event. |
| `APPLIED` | It appends an `Update` with step 1 to `updates`. |
| `NONFINITE` | It appends an `Event` to `skips`, with the step of the preceding update, 1. |
| `EMPTY` | It increments `empty_streak`. |
| `APPLIED` | It appends an `Update` with step 2, and resets `empty_streak`. |

Users' pickles name this module, its classes and their attributes.
"""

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

# The vectors of an update in a run without `track_norms`, which has no groups.
_NO_VECTORS = np.empty((len(GROUP_COLUMNS), 0), np.float32)


class Event(NamedTuple):
    """A call that applied an update or skipped one. A number that the run lacks is NaN.

    Attributes:
        step: The number of updates applied so far, including any by this call.
        outcome: What the call did.
        loss: The window's loss.
        weight: The window's weight.
        loss_scale: The loss scale after the call.
        noise_scale: The gradient noise scale.
        lifetime_weight: All weight accepted so far.
        timestamp: When the call was recorded, in monotonic seconds.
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
    """An applied update.

    Attributes:
        event: The scalars of the call that applied it.
        vectors: Four `[groups]` arrays, in the order of `GROUP_COLUMNS`.
        terms: The loss and the weight of each term of the loss by name, or `None`.
        others: The scalar `aux` values and the counts of positions by name, or `None`. Older
            pickles lack this field, so it has a default.
    """

    event: Event
    vectors: Any
    terms: dict[str, Sequence[float]] | None
    others: dict[str, float] | None = None

    def record(self) -> OptimizationStep:
        """Returns this update as the public `OptimizationStep`, with `None` for a NaN loss."""
        learning_rates, gradient_norms, parameter_norms, update_norms = self.vectors
        return OptimizationStep(
            step=self.event.step,
            learning_rates=learning_rates,
            gradient_norms=gradient_norms,
            parameter_norms=parameter_norms,
            update_norms=update_norms,
            loss=none_if_nan(self.event.loss),
            timestamp=self.event.timestamp,
        )

    def term(self, name: str) -> Sequence[float]:
        """Returns the loss and weight of the term `name`, or `(nan, 0.0)` if it is absent."""
        return (self.terms or {}).get(name, (math.nan, 0.0))


@dataclasses.dataclass
class Run:
    """The most recent updates and skips of a run, and its latest status.

    Attributes:
        updates: The applied updates, oldest first. The queue has a maximum length.
        skips: The skipped windows, oldest first. The queue has the same maximum length.
        group_names: The groups of `track_norms`, in the order of each update's vectors.
        stalled: Whether the run is overflowing at `min_scale`.
        total_rejected: The number of microbatches that `accumulate` has rejected.
        total_dropped: The number of microbatches that `drop_nonfinite` has dropped.
        empty_streak: How many of the latest windows in a row had no weight.
        initial_norms: Each group's parameter norm before update 1, if that update was recorded.
        reasons: For the name of each `Reason`, how many recorded calls had it, also among those
            that the run has since gone back on. It is `None` if no call had one.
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
        """The step of the newest update, or 0 if there is none."""
        return self.updates[-1].event.step if self.updates else 0

    def column(self, field: str) -> np.ndarray:
        """Returns one `field` of `Event` for every update, as float `[updates]`."""
        return np.array([getattr(update.event, field) for update in self.updates], float)

    def by_group(self, field: str) -> np.ndarray:
        """Returns a vector `field` of `OptimizationStep` for every update: `[updates, groups]`."""
        index = list(GROUP_COLUMNS.values()).index(field)
        rows = [update.vectors[index] for update in self.updates]
        return np.array(rows, float).reshape(len(rows), len(self.group_names))

    def term_names(self) -> list[str]:
        """Returns the sorted names of the terms of the loss that any update has."""
        return sorted({name for update in self.updates for name in update.terms or ()})

    def by_term(self) -> np.ndarray:
        """Returns each term's loss and weight as `[updates, terms, 2]`, in `term_names` order."""
        names = self.term_names()
        values = [update.term(name) for update in self.updates for name in names]
        return np.array(values, float).reshape(len(self.updates), len(names), 2)

    def other_names(self) -> list[str]:
        """Returns the sorted names that any update has in its `others`."""
        return sorted({name for update in self.updates for name in update.others or ()})

    def others(self, names: Sequence[str]) -> np.ndarray:
        """Returns these entries of each update's `others` as `[updates, names]`, NaN if absent."""
        rows = (update.others or {} for update in self.updates)
        values = [row.get(name, math.nan) for row in rows for name in names]
        return np.array(values, float).reshape(len(self.updates), len(names))

    def update_ratios(self) -> np.ndarray:
        """Returns update norm / parameter norm as `[updates, groups]`, NaN for zero parameters."""
        update_norms = self.by_group("update_norms")
        parameter_norms = self.by_group("parameter_norms")
        with np.errstate(invalid="ignore"):
            return update_norms / np.where(parameter_norms > 0, parameter_norms, np.nan)

    def loss_scales(self) -> list[float]:
        """Returns the loss scales of all updates and then of all skips, NaN without a scaler."""
        return [*self.column("loss_scale"), *(skip.loss_scale for skip in self.skips)]

    def kept_skips(self) -> list[Event]:
        """Returns the skips that came just before the oldest kept update, or later."""
        first_step = self.updates[0].event.step if self.updates else 0
        return [skip for skip in self.skips if skip.step >= first_step - 1]


def add_call(run: Run, call: Reading, group_names: tuple[str, ...], timestamp: float) -> None:
    """Adds one unpacked `call` to `run` in place, as the table at the top of this file shows."""
    run.group_names = group_names
    _update_status(run, call)

    outcome = Outcome(call.outcome)
    if outcome == Outcome.ACCUMULATING:
        return
    if outcome == Outcome.EMPTY:
        run.empty_streak += 1
        return
    run.empty_streak = 0

    is_applied = outcome == Outcome.APPLIED
    # The step comes from `track_norms`, else from `accumulate`, else from counting the records.
    step_counts = call.step, call.total_updates, run.last_step + is_applied
    step = next(count for count in step_counts if count is not None)
    event = Event(
        step=step,
        outcome=outcome,
        loss=call.loss,
        weight=call.weight,
        loss_scale=_nan_if_none(call.loss_scale),
        noise_scale=_nan_if_none(call.noise_scale),
        lifetime_weight=_nan_if_none(call.lifetime_weight),
        timestamp=timestamp,
    )
    _drop_events_after(run, step - is_applied)
    if not is_applied:
        run.skips.append(event)
        return
    if step == 1 and call.vectors is not None:
        _, _, parameter_norms, _ = call.vectors
        run.initial_norms = parameter_norms.tolist()
    run.updates.append(Update(event, call.vectors or _NO_VECTORS, call.terms, call.others or None))


def none_if_nan(value: float) -> float | None:
    """Returns `value`, or `None` if it is NaN."""
    return None if math.isnan(value) else value


def _nan_if_none(value: SupportsFloat | None) -> float:
    """Returns `value` as a float, or NaN if it is `None`."""
    return math.nan if value is None else float(value)


def _update_status(run: Run, call: Reading) -> None:
    """Copies the stall flag and the lifetime counts of `call` into `run`, and counts its reason."""
    if call.stalled is not None:
        run.stalled = bool(call.stalled)
    if call.total_rejected is not None:
        run.total_rejected = call.total_rejected
        run.total_dropped = call.total_dropped
    if call.reason:
        name = Reason(call.reason).name
        counts = run.reasons or {}
        run.reasons = counts | {name: counts.get(name, 0) + 1}


def _drop_events_after(run: Run, step: int) -> None:
    """Removes the updates and skips beyond `step`, and warns if that is more than one update.

    Such events exist if training has gone back to an older checkpoint.
    """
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
