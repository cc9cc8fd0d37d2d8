"""`History` records a run without making the host wait for the device.

Reading the metrics of a call at once would block until the device has finished that call. So
`record` only queues a packed copy on the device. When the queue reaches 128 entries, the oldest 64
are read, and the device has long finished those. Any method that needs the data reads the rest.

Users' pickles name this module, `History` and its attributes.
"""

import collections
import io
import json
import math
import os
import time
from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self
from zipfile import BadZipFile

import numpy as np

from optax_accum._state.metrics import GROUP_COLUMNS, Metrics
from optax_accum._state.states import OptimizationStep, Outcome
from optax_accum._util import checks
from optax_accum.history._calls import Packed, pack, unpack
from optax_accum.history._findings import diagnose
from optax_accum.history._report import Report, Thresholds, summarize
from optax_accum.history._run import Event, Run, Update, add_call

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ARCHIVE_FORMAT = 1
# The attributes of a `Run` that the archive's header stores under their own names.
_STATUS_FIELDS = ("stalled", "total_rejected", "total_dropped", "empty_streak", "initial_norms")
# Every archive has these. Older ones lack the others that `to_bytes` writes.
_REQUIRED_FIELDS = {"max_steps", "groups", *_STATUS_FIELDS}
_REQUIRED_ARRAYS = {"updates", "vectors", "skips"}
_NOT_AN_ARCHIVE = "These bytes are damaged, or not from History.to_bytes."
# `record` leaves at least this many of the newest entries unread on the device.
_LAG = 64


class History:
    """Keeps one `OptimizationStep` for each applied update, and a record of each skipped window.

    Iterating gives one flat dict per update, so `pandas.DataFrame(history)` works. Each dict also
    has the scalar `aux` values, under their names in `Metrics.flat`. To keep a history through a
    restart, put it in the tree that `Checkpointer` saves, or use `to_bytes`.

    Args:
        max_steps: How many updates, and how many skips, are kept. Older ones are dropped.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> from optax_accum.history import History
        >>> tx = oa.accumulate(oa.track_norms(optax.sgd(0.1)), accumulation_steps=2)
        >>> params, history = jnp.ones(()), History()
        >>> state = tx.init(params)
        >>> for loss in [4.0, 3.0, 2.0, 1.0]:
        ...     _, state = tx.update(1.0, state, params, weight=1, value=loss)
        ...     history.record(oa.metrics(state))
        >>> [(step.step, step.loss) for step in history.steps]
        [(1, 3.5), (2, 1.5)]
    """

    def __init__(self, max_steps: int = 10_000) -> None:
        """Starts an empty history that keeps at most `max_steps` updates and as many skips."""
        checks.check_count("max_steps", max_steps)
        self._run = Run(
            updates=collections.deque(maxlen=int(max_steps)),
            skips=collections.deque(maxlen=int(max_steps)),
        )
        # The metrics that are still on the device, each with its group names and its timestamp.
        self._pending: collections.deque[tuple[Packed, tuple[str, ...], float]] = (
            collections.deque()
        )
        # A timestamp is `time.monotonic()` plus this offset.
        self._clock_offset = 0.0
        # In a restored history, this is the last saved timestamp, from which the clock continues.
        self._resume_at: float | None = None

    def record(self, metrics: Metrics) -> None:
        """Records the `metrics` of a call, or of a `lax.scan` of calls, without waiting for them.

        If the run's count of updates goes back, as after a restore or a new `init`, the updates
        from there on are replaced. That gives a warning if it affects more than the last one.

        Raises:
            ValueError: If `metrics` has other groups of `track_norms` than the recorded updates.
        """
        if not isinstance(metrics, Metrics):
            raise TypeError(f"Expected optax_accum.metrics(state), got a {type(metrics).__name__}.")
        latest_groups = self._pending[-1][1] if self._pending else self._run.group_names
        if metrics.group_names != latest_groups:  # Only then is it worth waiting for the device.
            _check_same_groups(self._current_run(), metrics.group_names)
        now = time.monotonic()
        if self._resume_at is not None:
            self._clock_offset = self._resume_at - now
            self._resume_at = None
        timestamp = now + self._clock_offset
        self._pending.append((pack(metrics), metrics.group_names, timestamp))
        if len(self._pending) >= 2 * _LAG:
            self._read_pending(_LAG)

    @property
    def steps(self) -> list[OptimizationStep]:
        """The applied updates, oldest first. Without `track_norms` their vectors are empty."""
        return [update.record() for update in self._current_run().updates]

    @property
    def skips(self) -> list[dict[str, Any]]:
        """The skipped calls, each with its `outcome`, `loss`, `loss_scale` and preceding `step`."""
        return [event._asdict() for event in self._current_run().skips]

    @property
    def group_names(self) -> tuple[str, ...]:
        """The names of the groups of `track_norms`, in the order of the vectors in `steps`."""
        return self._current_run().group_names

    def __len__(self) -> int:
        """Returns the number of applied updates that are kept."""
        return len(self._current_run().updates)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields a flat dict of scalars for each update, oldest first. All have the same keys."""
        run = self._current_run()
        term_names = run.term_names()
        missing_others = dict.fromkeys(run.other_names(), math.nan)
        for update in list(run.updates):
            row = update.event._asdict()
            row["loss"] = update.record().loss
            del row["outcome"]
            for column, vector in zip(GROUP_COLUMNS, update.vectors):
                for group, value in zip(run.group_names, vector.tolist()):
                    row[f"{column}/{group}"] = value
            for name in term_names:
                row[f"loss/{name}"], row[f"weight/{name}"] = update.term(name)
            yield row | missing_others | (update.others or {})

    def report(self, thresholds: Thresholds | None = None) -> Report:
        """Returns a printable `Report` that summarizes the kept steps and says what looks wrong.

        `thresholds` sets the limits for its findings. The default is `Thresholds()`.
        """
        thresholds = Thresholds() if thresholds is None else thresholds
        if not isinstance(thresholds, Thresholds):
            raise TypeError(
                f"thresholds={thresholds!r} is not a Thresholds. Pass Thresholds(name=value)."
            )
        run = self._current_run()
        return diagnose(run, summarize(run, thresholds), thresholds)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Returns a Matplotlib figure of the run, and writes it to `path` if one is given."""
        from optax_accum.history._plot import plot  # Matplotlib is an optional dependency.

        figure = plot(self._current_run())
        if path is not None:
            figure.savefig(path)
        return figure

    def to_bytes(self) -> bytes:
        """Returns the whole history as a NumPy archive, which contains no pickle."""
        run = self._current_run()
        header = {name: getattr(run, name) for name in _STATUS_FIELDS}
        header |= {
            "format": _ARCHIVE_FORMAT,
            "max_steps": run.updates.maxlen,
            "groups": run.group_names,
            "terms": run.term_names(),
            "others": run.other_names(),
            "reasons": run.reasons,
        }
        vectors = [run.by_group(field) for field in GROUP_COLUMNS.values()]
        archive = io.BytesIO()
        np.savez(
            archive,
            header=json.dumps(header),
            updates=np.array([update.event for update in run.updates], float),
            terms=run.by_term(),
            others=run.others(header["others"]),
            vectors=np.stack(vectors, axis=1).astype(np.float32),
            skips=np.array(run.skips, float),
        )
        return archive.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Returns the history that `to_bytes` wrote as `data`.

        New timestamps continue from the last saved one, so downtime is not counted. Damaged data,
        or data in a newer format, raises `ValueError`.
        """
        header, arrays = _open_archive(data)
        history = cls(header["max_steps"])
        run = history._run
        run.group_names = tuple(header["groups"])
        for name in _STATUS_FIELDS:
            setattr(run, name, header[name])
        run.reasons = header.get("reasons")

        events = _events_from_rows(arrays["updates"])
        terms = _named_rows(header, arrays, "terms")
        others = _named_rows(header, arrays, "others")
        run.updates.extend(map(Update, events, arrays["vectors"], terms, others))
        run.skips.extend(_events_from_rows(arrays["skips"]))
        history._resume_clock()
        return history

    def __getstate__(self) -> dict[str, Any]:
        """Returns the attributes to pickle, after reading all that is pending on the device."""
        self._read_pending(len(self._pending))
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores the pickled attributes in `state`, and converts those of format 1.

        New timestamps continue from the last saved one, as after `from_bytes`. Format 1 pickled
        each update as `(OptimizationStep, Event)`, and its unread `Metrics` too.
        """
        vars(self).update(state)
        stored_updates = self._run.updates
        self._run.updates = collections.deque(
            map(_as_update, stored_updates), stored_updates.maxlen
        )
        self._pending = collections.deque(
            (pack(metrics), metrics.group_names, timestamp)
            for metrics, timestamp in state["_pending"]
        )
        self._resume_clock()

    def _resume_clock(self) -> None:
        """Makes the next timestamp equal the latest one, since this process has another clock."""
        events = (*(update.event for update in self._run.updates), *self._run.skips)
        timestamps = [event.timestamp for event in events]
        timestamps += [timestamp for _, _, timestamp in self._pending]
        self._resume_at = max(timestamps, default=None)

    def _current_run(self) -> Run:
        """Returns the `Run` with every recorded call in it. This may wait for the device."""
        self._read_pending(len(self._pending))
        return self._run

    def _read_pending(self, count: int) -> None:
        """Fetches the oldest `count` pending entries from the device, and adds them to the run."""
        for _ in range(count):
            packed, group_names, timestamp = self._pending.popleft()
            for call in unpack(packed):
                add_call(self._run, call, group_names, timestamp)


def _check_same_groups(run: Run, group_names: tuple[str, ...]) -> None:
    """Raises `ValueError` if `run` has updates, and they have other groups than `group_names`."""
    if run.updates and group_names != run.group_names:
        raise ValueError(
            f"This history has the groups {run.group_names}, but was given {group_names}. "
            "Start a new History."
        )


def _open_archive(data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the header and the arrays that `History.to_bytes` wrote, or raises `ValueError`."""
    try:
        with np.load(io.BytesIO(data)) as archive:
            header = json.loads(str(archive["header"]))
            arrays = dict(archive)
        version = header["format"]
    except (EOFError, KeyError, OSError, ValueError, NotImplementedError, BadZipFile) as error:
        raise ValueError(_NOT_AN_ARCHIVE) from error
    if version > _ARCHIVE_FORMAT:
        raise ValueError(f"This history has format {version}. Upgrade optax_accum.")
    if not (header.keys() >= _REQUIRED_FIELDS and arrays.keys() >= _REQUIRED_ARRAYS):
        raise ValueError(_NOT_AN_ARCHIVE)
    return header, arrays


def _events_from_rows(rows: np.ndarray) -> list[Event]:
    """Returns an `Event` for each row of a float `[events, fields]` array."""
    return [
        Event(int(step), Outcome(int(outcome)), *numbers)
        for step, outcome, *numbers in rows.tolist()
    ]


def _named_rows(header: dict[str, Any], arrays: dict[str, np.ndarray], key: str) -> Iterator[Any]:
    """Returns an iterator of one dict per update, from an archive's `[updates, names, ...]` array.

    The array is `arrays[key]`, and the names are `header[key]`. If there are no names, as in older
    archives, the iterator repeats `None` without end.
    """
    names = header.get(key)
    if not names:
        return repeat(None)
    return (dict(zip(names, row)) for row in arrays[key].tolist())


def _as_update(stored: Update | tuple[OptimizationStep, Event]) -> Update:
    """Returns a pickled update as an `Update`, converting the pair that format 1 stored."""
    if isinstance(stored, Update):
        return stored
    record, event = stored
    vectors = tuple(getattr(record, field) for field in GROUP_COLUMNS.values())
    return Update(event, vectors, terms=None)
