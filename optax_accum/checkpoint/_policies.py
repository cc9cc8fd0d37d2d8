"""Asking Orbax's policies which steps to save and which to keep."""

import math
import os
import time
import warnings
from typing import Any

import orbax.checkpoint as orbax
from orbax.checkpoint import v1 as ocp

from optax_accum._util import checks
from optax_accum.checkpoint import _manifest
from optax_accum.checkpoint._directory import Directory

_KEEP, _SAVE = ocp.training.preservation_policies, ocp.training.save_decision_policies
# A policy alone might delete the step that a run would resume from.
_BESIDE_A_POLICY = 3


class Policies:
    def __init__(self, directory: Directory, keep_last: int | None, save: Any, keep: Any) -> None:
        if keep_last is not None:
            checks.check_count("keep_last", keep_last)
        for name, policy, method in [
            ("save_decision_policy", save, "should_save"),
            ("preservation_policy", keep, "should_preserve"),
        ]:
            if policy is not None and (isinstance(policy, type) or not hasattr(policy, method)):
                raise TypeError(f"{name}={policy!r} is refused. Pass an instance of Orbax's.")
        if keep is not None and keep_last is None:
            keep_last = _BESIDE_A_POLICY
        self._directory, self._keep_last, self._save, self._keep = directory, keep_last, save, keep
        # A policy for saving is asked at every step of training, too often to read the directory.
        self._saved: list[Any] | None = None
        self._last_asked: int | None = None

    def should_save(self, step: int, in_progress: int | None) -> bool:
        if self._save is None:
            return True
        if self._saved is None:
            self._saved = self._sound_steps()
        context = _SAVE.DecisionContext(
            is_saving_in_progress=in_progress is not None,
            in_progress_step=in_progress,
            reached_preemption=self._is_preempted(step),
            multiprocessing_options=orbax.options.MultiprocessingOptions(),
            cancel_in_progress_save=lambda: None,
        )
        now = self._describe(step, None, time.time_ns())
        return bool(self._save.should_save(now, self._saved, context=context))

    def note_save(self, step: int, metrics: Any) -> None:
        if self._saved is not None:
            self._saved.append(self._describe(step, metrics, time.time_ns()))

    def forget(self) -> None:
        """To be called when steps have been taken back."""
        self._saved = None

    def prune(self) -> None:
        if self._keep_last is None:
            return
        steps = self._sound_steps()
        kept = [False] * len(steps)
        if self._keep is not None:
            try:
                kept = self._keep.should_preserve(steps, context=_KEEP.PreservationContext())
            except Exception as error:  # An error would cost the run its next save.
                stored = {old.step: old.metrics for old in steps}
                return warnings.warn(
                    f"Nothing was pruned, since preservation_policy raised {error!r}. It must "
                    f"accept the metrics of every step: {stored}.",
                    stacklevel=1,
                )
        for old, is_kept in zip(steps[: -self._keep_last], kept):
            if not is_kept and not os.path.islink(old.path):
                self._directory.delete(old.step)

    def _is_preempted(self, step: int) -> bool:
        """The processes agree on the number after the last that was asked, so none is skipped.

        Of a wide gap, as when steps count tokens, only the start can hold that number.
        """
        first = step if self._last_asked is None else self._last_asked + 1
        self._last_asked = step
        skipped = range(first, min(step, first + 100))
        return any(map(orbax.multihost.reached_preemption, [*skipped, step]))

    def _sound_steps(self) -> list[Any]:
        """Those with a manifest that we can read. No other is counted or pruned."""
        found = []
        for step in self._directory.steps():
            try:
                manifest = _manifest.read(self._directory[step])
            except ValueError:
                continue
            found.append(self._describe(step, manifest.metrics, manifest.nanoseconds))
        return found

    def _describe(self, step: int, metrics: Any, nanoseconds: int) -> Any:
        # A NaN would scramble a policy's ranking, and could push the best step out.
        has_nan = metrics and any(map(math.isnan, metrics.values()))
        return ocp.training.CheckpointMetadata(
            step,
            self._directory[step],
            metadata=None,
            metrics=None if has_nan else metrics,
            commit_timestamp_nsecs=nanoseconds,
        )
