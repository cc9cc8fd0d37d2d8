"""Recording a run without slowing it."""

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
from optax_accum.history._run import STATUS, Event, Run, Update, add

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT = 1
# Records wait on the device until they are this old, so that reading them waits for nothing.
_LAG = 64


class History:
    """Keeps one `OptimizationStep` for each applied update, and the skips.

    Iterating gives one flat dict an update, so `pandas.DataFrame(history)` works. It has the
    scalar `aux` values too, under their names in `Metrics.flat`. To keep a history through a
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
        checks.check_count("max_steps", max_steps)
        self._run = Run(
            collections.deque(maxlen=int(max_steps)), collections.deque(maxlen=int(max_steps))
        )
        self._pending: collections.deque[tuple[Packed, tuple[str, ...], float]] = (
            collections.deque()
        )
        self._clock_offset = 0.0
        self._resume_at: float | None = None

    def record(self, metrics: Metrics) -> None:
        """Takes the metrics of each call, or of a `lax.scan` of calls, without waiting for them.

        If the run's count of updates goes back, as after a restore or a new `init`, the updates
        from there on are replaced, with a warning.
        """
        if not isinstance(metrics, Metrics):
            raise TypeError(f"Expected optax_accum.metrics(state), got a {type(metrics).__name__}.")
        now = time.monotonic()
        if self._resume_at is not None:  # The clock goes on from where the saved run stopped.
            self._clock_offset, self._resume_at = self._resume_at - now, None
        self._pending.append((pack(metrics), metrics.group_names, now + self._clock_offset))
        if len(self._pending) >= 2 * _LAG:
            self._read(_LAG)

    @property
    def steps(self) -> list[OptimizationStep]:
        """The applied updates, oldest first. Without `track_norms` their vectors are empty."""
        return [update.record() for update in self._current().updates]

    @property
    def skips(self) -> list[dict[str, Any]]:
        """The skipped calls, each with its `outcome`, `loss`, `loss_scale` and preceding `step`."""
        return [event._asdict() for event in self._current().skips]

    @property
    def group_names(self) -> tuple[str, ...]:
        """The groups, in the order of the vectors in `steps`."""
        return self._current().group_names

    def __len__(self) -> int:
        return len(self._current().updates)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        run = self._current()
        names = run.term_names()
        others = dict.fromkeys(run.other_names(), math.nan)
        for update in list(run.updates):
            row = update.event._asdict() | {"loss": update.record().loss}
            del row["outcome"]
            for column, values in zip(GROUP_COLUMNS, update.vectors):
                row |= {f"{column}/{g}": x for g, x in zip(run.group_names, values.tolist())}
            for name in names:
                row[f"loss/{name}"], row[f"weight/{name}"] = update.term(name)
            yield row | others | (update.others or {})

    def report(self, thresholds: Thresholds | None = None) -> Report:
        """Summarizes the kept steps, and says what looks wrong. Print the result."""
        thresholds = Thresholds() if thresholds is None else thresholds
        if not isinstance(thresholds, Thresholds):
            raise TypeError(f"thresholds={thresholds!r} is refused. Pass Thresholds(name=value).")
        run = self._current()
        return diagnose(run, summarize(run, thresholds), thresholds)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Returns a Matplotlib figure of the run, and writes it to `path` if one is given."""
        from optax_accum.history._plot import plot

        figure = plot(self._current())
        if path is not None:
            figure.savefig(path)
        return figure

    def to_bytes(self) -> bytes:
        """The whole history as a NumPy archive, which holds no pickle."""
        run, archive = self._current(), io.BytesIO()
        header = {name: getattr(run, name) for name in STATUS}
        header |= {"format": _FORMAT, "max_steps": run.updates.maxlen}
        header |= {
            "groups": run.group_names,
            "terms": run.term_names(),
            "others": run.other_names(),
            "reasons": run.reasons,
        }
        vectors = [run.by_group(field) for field in GROUP_COLUMNS.values()]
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
        """Undoes `to_bytes`. Timestamps go on from the last one, so downtime is not counted."""
        try:
            with np.load(io.BytesIO(data)) as archive:
                header = json.loads(str(archive["header"]))
                arrays = dict(archive)
        except (EOFError, KeyError, OSError, ValueError, NotImplementedError, BadZipFile) as error:
            raise ValueError("These bytes are damaged, or not from History.to_bytes.") from error
        if header["format"] > _FORMAT:
            raise ValueError(f"This history has format {header['format']}. Upgrade optax_accum.")

        def events(rows: np.ndarray) -> list[Event]:
            return [Event(int(step), Outcome(int(kind)), *x) for step, kind, *x in rows.tolist()]

        def by_name(part: str) -> Iterator[Any]:
            names = header.get(part)
            return (dict(zip(names, x)) for x in arrays[part].tolist()) if names else repeat(None)

        history = cls(header["max_steps"])
        run, updates = history._run, events(arrays["updates"])
        run.group_names = tuple(header["groups"])
        for name in STATUS:
            setattr(run, name, header[name])
        run.reasons = header.get("reasons")
        terms, others = by_name("terms"), by_name("others")
        run.updates.extend(map(Update, updates, arrays["vectors"], terms, others))
        run.skips.extend(events(arrays["skips"]))
        history._resume_at = max((x.timestamp for x in (*updates, *run.skips)), default=None)
        return history

    def __getstate__(self) -> dict[str, Any]:
        self._current()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 1 pickled its unread `Metrics`, and each update as `(OptimizationStep, Event)`."""
        vars(self).update(state)
        stored = state["_run"].updates
        updates = (x if isinstance(x, Update) else Update(x[1], x[0][1:5], None) for x in stored)
        self._run.updates = collections.deque(updates, stored.maxlen)
        self._pending = collections.deque(
            (pack(m), m.group_names, at) for m, at in state["_pending"]
        )

    def _current(self) -> Run:
        self._read(len(self._pending))
        return self._run

    def _read(self, count: int) -> None:
        for _ in range(count):
            packed, group_names, timestamp = self._pending.popleft()
            for call in unpack(packed):
                add(self._run, call, group_names, timestamp)
