"""A checkpointer that knows about windows."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from optax_accum import _checks, _nesting, _trees
from optax_accum._states import AccumulateState, LossScaleState
from optax_accum._trees import Tree
from optax_accum.checkpoint import _layout, _leaves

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
            _checks.check_count("keep_last", keep_last)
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
        _checks.check_count("step", step, minimum=0)
        self.wait()
        if self.latest_step is not None and step <= self.latest_step:
            raise ValueError(
                f"Step {step} is not newer than step {self.latest_step} in {self._directory}. "
                "Save a later step, or use another directory."
            )
        tree = _layout.fold(_trees.unbox(tree))
        _check_windows(tree, "Cannot save")
        tree = _nesting.map_outermost(
            lambda node: node if _is_open(node) else node._replace(buffer=None),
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
        target = _with_buffers_for_open_windows(target, entries)
        like = _trees.unbox(target)
        folded = _layout.without_slots(like)
        unsaved = _unsaved_buffers(folded, entries)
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
        _check_windows(tree, f"Cannot restore step {step}", frozenset(unsaved))
        return _trees.rebox(_layout.spread(tree, like), target)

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


def _named(tree: Tree, kind: Any) -> dict[str, Any]:
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return {_leaves.name_of(path).rstrip("/"): x for path, x in nodes if isinstance(x, kind)}


def _under(prefix: str, names: Any) -> list[str]:
    return [name for name in names if f"{name}/".startswith(f"{prefix}/")]


def _is_open(node: AccumulateState) -> bool:
    return bool(_layout.to_host(node.window.microbatches).any())


def _unsaved_buffers(target: Tree, entries: dict[str, _leaves.Entry]) -> dict[str, Any]:
    """The leaves of `target` that a checkpoint made at a window's boundary leaves out."""
    leaves = _leaves.named_leaves(target)
    buffers = [f"{name}/buffer" for name in _named(target, AccumulateState)]
    return {n: leaves[n] for b in buffers if not _under(b, entries) for n in _under(b, leaves)}


def _with_buffers_for_open_windows(target: Tree, entries: dict[str, _leaves.Entry]) -> Tree:
    """Lends a buffer to a run with `accumulation_steps=1` that has a longer window to finish."""

    def lend(path: jax.tree_util.KeyPath, node: Any) -> Any:
        if not isinstance(node, AccumulateState) or node.has_buffer:
            return node
        if not _under(_leaves.name_of(path).rstrip("/") + "/buffer", entries):
            return node
        if node.axes.content:
            raise ValueError(
                "This checkpoint has an open window, and accumulation_steps=1 has no per-device "
                "buffer for it. Pass accumulation_steps=lambda _: 1, which has one."
            )
        return node._replace(buffer=node.gradient_shapes())

    return jax.tree.map_with_path(lend, target, is_leaf=lambda x: isinstance(x, AccumulateState))


def _check_windows(tree: Tree, context: str, unsaved: frozenset[str] = frozenset()) -> None:
    problems = []
    scales = {
        f"{n}/current_scale": x.current_scale for n, x in _named(tree, LossScaleState).items()
    }
    for name, node in _named(tree, AccumulateState).items():
        scales[f"{name}/window/loss_scale"] = node.window.loss_scale
        weight, count = map(_layout.to_host, (node.window.total_weight, node.window.microbatches))
        valid = np.isfinite(weight) & (weight >= 0) & (count >= 0) & ((weight == 0) | (count > 0))
        if not valid.all():
            problems.append(f"{name}/window has total_weight {weight} with {count} microbatches")
        if count.any() and _under(f"{name}/buffer", unsaved):
            problems.append(f"{name}/window has {count} microbatches but no gradient buffer")
    for name, scale in scales.items():
        scale = _layout.to_host(scale)
        if not (np.isfinite(scale) & (scale > 0)).all():
            problems.append(f"{name} is {scale}, but a loss scale must be positive and finite")
    if problems:
        raise ValueError(
            f"{context}: the optimizer state is inconsistent. {'; '.join(problems)}. No update "
            "makes such a state, so go back to a checkpoint from before it was edited."
        )
