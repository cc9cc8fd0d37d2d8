"""The public `Checkpointer`, which chooses the step to save or restore and waits for saves."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
from jax.typing import ArrayLike

from optax_accum._util import checks
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _manifest, _processes, _reading, _writing
from optax_accum.checkpoint._directory import Directory, Policies
from optax_accum.checkpoint._manifest import Damage


class Checkpointer:
    """Saves and restores any tree with Orbax: atomically, and in a `with` block asynchronously.

    Leaves may be arrays, PRNG keys, Python numbers, `str`, `bytes`, a `History` and Grain's
    iterators. Per-device sums are folded on save and spread on restore, so a window can finish on
    other devices, and at a window's boundary no gradient buffer is written. In a multi-process run
    every process makes every call, and each gets its own values back.

    Args:
        directory: Where the steps are kept. It is created if need be. Other files in it are left
            alone.
        keep_last: If given, all but this many of the directory's newest steps are deleted, once a
            new one is complete. Without it or a `preservation_policy`, nothing is deleted.
        save_decision_policy: One of Orbax's `v1.training.save_decision_policies`, which says what
            steps `save` writes. By default it writes every one.
        preservation_policy: One of Orbax's `v1.training.preservation_policies`, which says what
            steps to keep beside the newest `keep_last`, which is then 3 by default.

    Example:
        >>> import tempfile, jax.numpy as jnp
        >>> from optax_accum.checkpoint import Checkpointer
        >>> with tempfile.TemporaryDirectory() as directory, Checkpointer(directory) as ckpt:
        ...     ckpt.save(7, {"params": jnp.ones(2), "position": 640})
        ...     print(ckpt.latest_step, ckpt.restore({"params": jnp.zeros(2), "position": 0}))
        7 {'params': Array([1., 1.], dtype=float32), 'position': 640}
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        save_decision_policy: Any = None,
        preservation_policy: Any = None,
    ) -> None:
        """Opens `directory`. The class's docstring describes the arguments."""
        self._directory = Directory(directory)
        self._policies = Policies(
            self._directory, keep_last, save_decision_policy, preservation_policy
        )
        self._last_save: _writing.AsyncSave | None = None
        self._is_in_with_block = False

    @property
    def latest_step(self) -> int | None:
        """The newest step, one that this object is writing included; `None` if there is none."""
        # This is read before the listing, or a save that ends just now would be in neither.
        in_progress = self._step_in_progress()
        steps = self._directory.steps()
        if in_progress is not None:
            steps = [*steps, in_progress]
        return max(steps, default=None)

    def save(
        self,
        step: int,
        tree: Tree,
        *,
        metrics: Mapping[str, ArrayLike] | None = None,
        force: bool = False,
    ) -> None:
        """Writes `tree`, which you may then donate. It first waits for an earlier save.

        In a `with` block the writing goes on in the background, and an error is raised by the next
        call or at the end of the block. Outside one, it waits.

        Args:
            step: Its number.
            tree: What to store.
            metrics: Numbers by name, for a `preservation_policy` that keeps the best steps.
            force: Whether to save even if `save_decision_policy` would not.

        Raises:
            ValueError: If `step` is not newer than `latest_step`, or a window is inconsistent.
        """
        checks.check_count("step", step, minimum=0)
        step = int(step)
        if not (force or self._policies.should_save(step, self._step_in_progress())):
            return
        self.wait()
        with _processes.fail_together():
            float_metrics = _as_floats(metrics)
            self._directory.check_can_save(step)
            if jax.process_index() == 0:
                self._directory.remove_leftovers(step)
        entries, arrays = _writing.flatten(tree)
        manifest = _manifest.build(entries, float_metrics)
        self._last_save = _writing.AsyncSave(
            self._directory, step, arrays, manifest, after_commit=self._policies.prune
        )
        self._policies.record_save(step, float_metrics)
        if not self._is_in_with_block:  # No later call would be sure to raise the save's error.
            self.wait()

    def restore(
        self,
        target: Tree,
        step: int | None = None,
        *,
        partial: bool = False,
        skip_damaged: bool = False,
    ) -> Tree:
        """Returns a saved tree, with the structure and shardings of `target`. It never casts.

        Args:
            target: The tree as this run would start it. Arrays may be abstract. An iterator in it
                is moved to the saved position.
            step: By default, the latest.
            partial: Whether the checkpoint may have leaves that `target` lacks, and values of
                processes that this run lacks. They are not read.
            skip_damaged: Whether to fall back on the newest intact step, with a warning. The
                damaged steps are renamed to `STEP.damaged`, so that the run can save them again.
                Nothing is renamed with `partial`, if no step is intact, or in a read-only
                directory.

        Raises:
            FileNotFoundError: If there is no such step.
            ValueError: If the checkpoint does not match `target`, is damaged or inconsistent, or
                has a newer format.
        """
        self.wait()
        damaged: dict[int, Damage] = {}
        while True:
            chosen = self._step_before(damaged) if damaged else self._resolve_step(step)
            try:
                tree = _reading.restore(self._directory[chosen], target, partial)
                break
            except Damage as damage:
                still_exists = chosen in self._directory.steps()
                if not all(_processes.gather(still_exists)):
                    continue  # The run that writes here has pruned the step while we read it.
                damaged[chosen] = damage
                if not skip_damaged:
                    raise ValueError(
                        f"{self._describe_damage(damaged)} Pass skip_damaged=True to go on from "
                        "the newest intact step before it."
                    ) from damage
        if damaged:
            message = f"{self._describe_damage(damaged)} Restored step {chosen}."
            if not partial:
                message += f" {self._rename_damaged(list(damaged))}"
            warnings.warn(message, stacklevel=2)
        return tree

    def discard_after(self, step: int) -> None:
        """Deletes the steps after `step`, so that a run which went back to it can save again.

        Restore `step` first, so that you know it is intact. A later step whose manifest is damaged
        is renamed to `STEP.damaged`, and not deleted.

        Raises:
            FileNotFoundError: If there is no such step.
            ValueError: If a later step was written by plain Orbax or in a newer format.
        """
        self.wait()
        checks.check_count("step", step, minimum=0)
        step = self._resolve_step(step)
        # All manifests are read before anything is deleted, so that an error changes nothing.
        intact, damaged = [], []
        with _processes.fail_together():
            _manifest.read(self._directory[step])
            later_steps = [x for x in self._directory.steps() if x > step]
            for later in reversed(later_steps):
                try:
                    _manifest.read(self._directory[later])
                    intact.append(later)
                except Damage:
                    damaged.append(later)
        self._policies.clear_cache()
        with _processes.fail_together():
            if jax.process_index() == 0:
                for later in damaged:
                    self._directory.rename_as_damaged(later)
                for later in intact:
                    self._directory.delete(later)

    def wait(self) -> None:
        """Blocks until the last save is on disk, and raises its error if it had one."""
        _writing.wait_for_saves(self._directory)
        save = self._last_save
        if save is None:
            return
        error = save.future.exception()
        self._last_save = None
        if error is not None:
            error.add_note(save.describe_failure())
            raise error

    def close(self) -> None:
        """Waits for the last save. Leaving the `with` block does the same."""
        self.wait()

    def __enter__(self) -> Self:
        """Returns this object, whose saves run in the background until the block ends."""
        self._is_in_with_block = True
        return self

    def __exit__(self, *exception: object) -> None:
        """Waits for the last save, and raises its error if it had one."""
        self._is_in_with_block = False
        self.close()

    def _step_in_progress(self) -> int | None:
        """Returns the step that this object is still writing, or `None`."""
        save = self._last_save
        return save.step if save and not save.future.done() else None

    def _agreed_steps(self) -> list[int]:
        """Returns the steps as process 0 lists them, so that all processes choose the same one."""
        return _processes.gather(self._directory.steps())[0]

    def _resolve_step(self, step: int | None) -> int:
        """Returns `step`, or the latest for `None`. A missing step raises `FileNotFoundError`."""
        steps = self._agreed_steps()
        if step is None and steps:
            return steps[-1]
        if step is not None and step in steps:
            return int(step)
        missing = "checkpoint" if step is None else f"step {step}"
        raise FileNotFoundError(
            f"There is no {missing} in {self._directory.path}; its steps are {steps}. Check "
            "`latest_step` first."
        )

    def _step_before(self, damaged: dict[int, Damage]) -> int:
        """Returns the newest step before all `damaged` ones, or raises `ValueError` if none is."""
        earlier = [step for step in self._agreed_steps() if step < min(damaged)]
        if not earlier:
            raise ValueError(f"{self._describe_damage(damaged)} No step is left to fall back on.")
        return earlier[-1]

    def _rename_damaged(self, steps: list[int]) -> str:
        """Tries to rename the damaged `steps`, and returns a sentence that says what happened.

        A failure is no error, since a reader may lack the permission to write.
        """
        self._policies.clear_cache()
        outcome = "A damaged step's folder is now called STEP.damaged."
        if jax.process_index() == 0:
            try:
                for step in steps:
                    self._directory.rename_as_damaged(step)
            except OSError as error:
                outcome = f"The damaged steps stay where they are ({error})."
        return _processes.gather(outcome)[0]

    def _describe_damage(self, damaged: dict[int, Damage]) -> str:
        """Returns one sentence for each `damaged` step, with the cause."""
        return " ".join(
            f"Step {step} in {self._directory.path} is damaged ({cause})."
            for step, cause in damaged.items()
        )


def _as_floats(metrics: Any) -> dict[str, float] | None:
    """Returns `metrics` as Python floats by name, or raises `TypeError`. `None` stays `None`."""
    if metrics is None:
        return None
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError):
        raise TypeError("`metrics` must be a dict of numbers, as in {'loss': 2.5}.") from None
