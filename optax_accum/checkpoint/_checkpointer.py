"""A checkpointer that knows about windows."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from optax_accum._core import boxes, checks, nesting
from optax_accum._core.states import AccumulateState
from optax_accum._core.trees import Tree
from optax_accum._transforms.accumulate import buffers
from optax_accum.checkpoint import _layout, _leaves
from optax_accum.checkpoint._windows import (
    check_windows,
    is_open,
    unsaved_buffers,
    with_buffers_for_open_windows,
)

FORMAT = 1


class Checkpointer:
    """Saves and restores any tree with Orbax: asynchronously, atomically, keeping the last few.

    Leaves may be arrays, PRNG keys, Python numbers, `str`, `bytes` and `History`. Per-device sums
    are folded on save and spread on restore, so a window can finish on other devices, and at a
    window's boundary no gradient buffer is written. In a multi-process run every process makes
    every call, and what is not a global array is stored as process 0 has it.

    Args:
        directory: Where the steps are kept. It is created if need be.
        keep_last: How many steps to keep; `None` keeps all.

    Example:
        >>> import tempfile, jax.numpy as jnp
        >>> from optax_accum.checkpoint import Checkpointer
        >>> with tempfile.TemporaryDirectory() as directory, Checkpointer(directory) as ckpt:
        ...     ckpt.save(7, {"params": jnp.ones(2), "position": 640})
        ...     print(ckpt.latest_step, ckpt.restore({"params": jnp.zeros(2), "position": 0}))
        7 {'params': Array([1., 1.], dtype=float32), 'position': 640}
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep_last: int | None = 3) -> None:
        if keep_last is not None:
            checks.check_count("keep_last", keep_last)
        path = os.fspath(directory)
        self._directory = path if "://" in path else os.path.abspath(os.path.expanduser(path))
        if os.path.isfile(self._directory):
            raise NotADirectoryError(f"{self._directory} is a file. Pass a directory.")
        policies = ocp.training.preservation_policies
        keep: Any = policies.PreserveAll() if keep_last is None else policies.LatestN(keep_last)
        self._orbax = ocp.training.Checkpointer(self._directory, preservation_policy=keep)

    @property
    def latest_step(self) -> int | None:
        """The newest step, one that is still being written included; `None` if there is none."""
        return max(self._steps(), default=None)

    def save(self, step: int, tree: Tree) -> None:
        """Starts to write `tree`, which you may then donate. It first waits for an earlier save.

        Raises:
            ValueError: If `step` is not newer than `latest_step`, or a window is inconsistent.
        """
        checks.check_count("step", step, minimum=0)
        self.wait()
        if self.latest_step is not None and step <= self.latest_step:
            raise ValueError(
                f"Step {step} is not newer than step {self.latest_step} in {self._directory}. "
                "Save a later step, or use another directory."
            )
        tree = _layout.fold(boxes.unbox(tree))
        check_windows(tree, "Cannot save")
        tree = nesting.map_outermost(
            lambda node: node if is_open(node) else buffers.without_buffer(node),
            AccumulateState,
            tree,
        )
        entries, arrays = {}, {"format": np.array(FORMAT)}
        for name, leaf in _leaves.named_leaves(tree).items():
            entries[name], array = _leaves.encode(name, leaf)
            if array is not None:
                arrays[name] = array
        manifest: Any = {"optax_accum_format": FORMAT, "leaves": entries}
        if self._orbax.save_async(int(step), arrays, force=True, custom_metadata=manifest) is None:
            raise RuntimeError(f"Orbax did not save step {step} in {self._directory}.")

    def restore(self, target: Tree, step: int | None = None) -> Tree:
        """Returns a saved tree, with the structure and shardings of `target`. It never casts.

        Args:
            target: The tree as this run would start it. Arrays may be abstract.
            step: By default, the latest.

        Raises:
            FileNotFoundError: If there is no such step.
            ValueError: If the checkpoint does not match `target`, is damaged or inconsistent, or
                has a newer format.
        """
        self.wait()
        step = self.latest_step if step is None else step
        if step is None or step not in self._steps():
            which = "checkpoint" if step is None else f"step {step}"
            raise FileNotFoundError(
                f"There is no {which} in {self._directory}; its steps are {self._steps()}. "
                "Check `latest_step` before restoring."
            )
        step = int(step)
        entries = self._read_manifest(step)
        for name, leaf in _leaves.named_leaves(target).items():
            _leaves.describe(name, leaf)  # Raises on what is no value, such as a bare sharding.
        target = with_buffers_for_open_windows(target, entries)
        like = boxes.unbox(target)
        folded = _layout.without_slots(like)
        unsaved = unsaved_buffers(folded, entries)
        wanted = {n: x for n, x in _leaves.named_leaves(folded).items() if n not in unsaved}
        self._check_match(step, entries, wanted, np.ndim(_layout.replicated_scalar(like)))

        requests = {name: _leaves.request(entries[name], leaf) for name, leaf in wanted.items()}
        requests = {name: request for name, request in requests.items() if request is not None}
        with self._reading(step):
            arrays = self._orbax.load(step, {"format": np.array(0), **requests})
            loaded = {
                name: _leaves.decode(name, entries[name], arrays.get(name), leaf)
                for name, leaf in wanted.items()
            }
        loaded |= {name: np.zeros(leaf.shape, leaf.dtype) for name, leaf in unsaved.items()}
        tree = jax.tree.map_with_path(lambda p, x: loaded.get(_leaves.name_of(p), x), folded)
        check_windows(tree, f"Cannot restore step {step}", frozenset(unsaved))
        return boxes.rebox(_layout.spread(tree, like), target)

    def wait(self) -> None:
        """Blocks until the last save is on disk, and raises its error if it had one."""
        self._orbax.wait()

    def close(self) -> None:
        """Waits, and releases Orbax's threads. Leaving the `with` block does the same."""
        self._orbax.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _steps(self) -> list[int]:
        return sorted(checkpoint.step for checkpoint in self._orbax.checkpoints)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except (
            Exception
        ) as error:  # Orbax and TensorStore raise many types, `Exception` among them.
            raise ValueError(
                f"Step {step} in {self._directory} is damaged or unreadable "
                f"({str(error).partition(chr(10))[0][:200]}). Restore another of the steps "
                f"{self._steps()}, and remove this one's folder."
            ) from error

    def _read_manifest(self, step: int) -> dict[str, _leaves.Entry]:
        with self._reading(step):
            manifest: Any = self._orbax.checkpointables_metadata(step).custom_metadata or {}
        version = manifest.get("optax_accum_format")
        if version is None:
            raise ValueError(
                f"Step {step} in {self._directory} has no optax_accum manifest: it is damaged, or "
                "was written by plain Orbax. Restore another step, or read this one with Orbax."
            )
        if version > FORMAT:
            raise ValueError(
                f"Step {step} in {self._directory} has format {version}, and this optax_accum "
                f"reads up to {FORMAT}. Upgrade optax_accum."
            )
        with self._reading(step):
            return manifest["leaves"]

    def _check_match(
        self, step: int, entries: dict[str, _leaves.Entry], wanted: dict[str, Any], replicas: int
    ) -> None:
        found = [_leaves.mismatch(n, entries.get(n), x, replicas) for n, x in wanted.items()]
        found += [
            f"{n}: in the checkpoint, but not in the target" for n in entries if n not in wanted
        ]
        if problems := "".join(f"\n  {problem}" for problem in found if problem):
            raise ValueError(
                f"Step {step} in {self._directory} does not match the target. Build the target "
                f"with the model and optimizer that were saved.{problems}"
            )
