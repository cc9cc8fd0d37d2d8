"""A checkpointer that knows about windows."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
from jax.typing import ArrayLike

from optax_accum._util import checks
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _manifest, _processes, _reading, _saving, _writing
from optax_accum.checkpoint._damage import Damage
from optax_accum.checkpoint._directory import Directory
from optax_accum.checkpoint._policies import Policies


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
            new one is whole. Without it or a `preservation_policy`, nothing is deleted.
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
        self._directory = Directory(directory)
        self._policies = Policies(
            self._directory, keep_last, save_decision_policy, preservation_policy
        )
        self._save: _saving.Save | None = None
        self._will_be_closed = False

    @property
    def latest_step(self) -> int | None:
        """The newest step, one that this object is writing included; `None` if there is none."""
        writing = self._writing()  # Read first, or a save that ends just now would be missed.
        return max(self._directory.steps() + ([] if writing is None else [writing]), default=None)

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
        if not (force or self._policies.should_save(step, self._writing())):
            return
        self.wait()
        with _processes.together():
            numbers = _as_numbers(metrics)
            self._directory.check_free(step)
            if jax.process_index() == 0:
                self._directory.sweep(step)
        entries, arrays = _writing.flatten(tree)
        manifest = _manifest.seal(entries, numbers)
        self._save = _saving.Save(self._directory, step, arrays, manifest, self._policies.prune)
        self._policies.note_save(step, numbers)
        if not self._will_be_closed:  # Nothing else would be sure to see its error.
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
            skip_damaged: Whether to fall back on the newest sound step, with a warning. The damaged
                steps are renamed to `STEP.damaged`, so that the run can save them again. Nothing is
                renamed with `partial`, if no step is sound, or in a read-only directory.

        Raises:
            FileNotFoundError: If there is no such step.
            ValueError: If the checkpoint does not match `target`, is damaged or inconsistent, or
                has a newer format.
        """
        self.wait()
        damaged: dict[int, Damage] = {}
        while True:
            chosen = self._choose(step, damaged)
            try:
                tree = _reading.restore(self._directory[chosen], target, partial)
                break
            except Damage as damage:
                if not all(_processes.gather(chosen in self._directory.steps())):
                    continue  # The run that writes here has pruned it while we read.
                damaged[chosen] = damage
                if not skip_damaged:
                    raise ValueError(
                        f"{self._describe(damaged)} Pass skip_damaged=True to go on from the "
                        "newest sound step before it."
                    ) from damage
        if damaged:
            where = "" if partial else self._set_aside(list(damaged))
            warnings.warn(f"{self._describe(damaged)} Restored step {chosen}.{where}", stacklevel=2)
        return tree

    def discard_after(self, step: int) -> None:
        """Deletes the steps after `step`, so that a run which went back to it can save again.

        Restore `step` first, so that you know it is sound. A later step whose manifest is damaged
        is renamed to `STEP.damaged`, and not deleted.

        Raises:
            FileNotFoundError: If there is no such step.
            ValueError: If a later step is not this release's to read.
        """
        self.wait()
        sound, damaged = [], []
        checks.check_count("step", step, minimum=0)
        step = self._choose(step, {})
        with _processes.together():
            _manifest.read(self._directory[step])
            for later in [x for x in reversed(self._directory.steps()) if x > step]:
                try:
                    _manifest.read(self._directory[later])
                    sound.append(later)
                except Damage:
                    damaged.append(later)
        self._policies.forget()
        with _processes.together():
            if jax.process_index() == 0:
                for later in damaged:
                    self._directory.set_aside(later)
                for later in sound:
                    self._directory.delete(later)

    def wait(self) -> None:
        """Blocks until the last save is on disk, and raises its error if it had one."""
        _saving.wait_for_others(self._directory)
        if save := self._save:
            error, self._save = save.future.exception(), None
            if error is not None:
                error.add_note(save.describe_failure())
                raise error

    def close(self) -> None:
        """Waits for the last save. Leaving the `with` block does the same."""
        self.wait()

    def __enter__(self) -> Self:
        self._will_be_closed = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._will_be_closed = False
        self.close()

    def _writing(self) -> int | None:
        return self._save.step if self._save and not self._save.future.done() else None

    def _choose(self, step: int | None, damaged: dict[int, Damage]) -> int:
        """The step to read next, which is the same in all processes."""
        steps = _processes.gather(self._directory.steps())[0]
        if damaged:
            steps = [x for x in steps if x < min(damaged)]
            if not steps:
                raise ValueError(f"{self._describe(damaged)} No step is left to fall back on.")
        elif not steps or step not in (None, *steps):
            raise FileNotFoundError(
                f"There is no {'checkpoint' if step is None else f'step {step}'} in "
                f"{self._directory.path}; its steps are {steps}. Check `latest_step` first."
            )
        return steps[-1] if damaged or step is None else int(step)

    def _set_aside(self, steps: list[int]) -> str:
        """Returns what became of the steps, in words. A reader may have no right to move them."""
        self._policies.forget()
        words = " A damaged step's folder is now called STEP.damaged."
        try:
            for step in steps if jax.process_index() == 0 else ():
                self._directory.set_aside(step)
        except OSError as error:
            words = f" The damaged steps stay where they are ({error})."
        return _processes.gather(words)[0]

    def _describe(self, damaged: dict[int, Damage]) -> str:
        path = self._directory.path
        return " ".join(f"Step {n} in {path} is damaged ({why})." for n, why in damaged.items())


def _as_numbers(metrics: Any) -> dict[str, float] | None:
    if metrics is None:
        return None
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError):
        raise TypeError("`metrics` must be a dict of numbers, as in {'loss': 2.5}.") from None
