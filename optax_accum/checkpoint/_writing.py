"""Saves a user's tree as one step.

`flatten` turns the tree into the manifest's entries and a flat dict of arrays. `AsyncSave` hands
both to Orbax, which writes a draft. A background thread then commits the draft and prunes.
"""

import concurrent.futures
import concurrent.futures.thread
import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as orbax
from orbax.checkpoint import v1 as ocp

from optax_accum._util import boxes
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _checksums, _layout, _leaves, _processes
from optax_accum.checkpoint._directory import Directory, new_writer, path_for_orbax
from optax_accum.checkpoint._manifest import FORMAT, Entry
from optax_accum.checkpoint._windows import check_windows, drop_empty_buffers

_BARRIER_TIMEOUT_MS = 600_000
# This lists the unfinished saves of every `Checkpointer` in this process.
_SAVES_IN_PROGRESS: list["AsyncSave"] = []


def flatten(tree: Tree) -> tuple[dict[str, Entry], dict[str, Any]]:
    """Returns the manifest's entries for `tree` and the arrays for Orbax, both by name.

    Per-device sums are folded, and the buffers of empty windows are left out. It raises for a leaf
    that cannot be stored, and for an inconsistent window.
    """
    tree = _layout.fold(boxes.unbox(tree))
    check_windows(tree, "Cannot save")
    tree = drop_empty_buffers(tree)
    entries, arrays = {}, {}
    with _processes.fail_together():
        for name, leaf in _leaves.named_leaves(tree).items():
            entries[name], array = _leaves.encode(name, leaf)
            if array is not None:
                arrays[name] = array
    for name, checksum in _checksums.compute(arrays).items():
        entries[name]["checksum"] = checksum
    if jax.process_count() > 1:
        _add_per_process_values(entries, arrays)
    # Orbax accepts neither an empty array nor an empty tree.
    nonempty = {name: array for name, array in arrays.items() if array.size}
    return entries, {"format": np.array(FORMAT)} | nonempty


def _add_per_process_values(entries: dict[str, Entry], arrays: dict[str, Any]) -> None:
    """Adds every process's value to `entries` and `arrays` in place, where the values differ.

    Orbax writes host data only as process 0 has it. So the entry of such a leaf gets the key
    `processes`, with one entry for each process. It raises `ValueError` if the trees differ.
    """

    def crc(name: str) -> int | None:
        """Returns a second checksum of a host array, lest an equal first one lose a value."""
        array = arrays.get(name)
        return zlib.crc32(array.tobytes()) if isinstance(array, np.ndarray) else None

    reports = _processes.gather({name: [entry, crc(name)] for name, entry in entries.items()})
    names = reports[0].keys()
    unshared_names = {name for report in reports for name in report.keys() ^ names}
    if unshared_names:
        raise ValueError(
            f"Not all processes have {sorted(unshared_names)}. Save the same tree in each."
        )
    for name in names:
        process_entries = [report[name][0] for report in reports]
        are_equal = len({str(report[name]) for report in reports}) == 1
        # Histories differ in their timestamps alone.
        if are_equal or process_entries[0]["type"] == "History":
            continue
        entries[name] = process_entries[0] | {"processes": process_entries}
        if any("stored" in entry for entry in process_entries):
            _gather_arrays(name, process_entries, arrays)


def _gather_arrays(name: str, process_entries: list[Entry], arrays: dict[str, Any]) -> None:
    """Adds each process's array for the leaf `name` to `arrays`, in place.

    That of process 2 is stored as "NAME@2", and the key `array` of `process_entries[2]` says so.
    """
    local_bytes = arrays[name].tobytes() if name in arrays else b""
    all_bytes = _processes.gather_bytes(local_bytes)
    for process, entry in enumerate(process_entries):
        if "stored" in entry:
            entry["array"] = f"{name}@{process}" if process else name
            shape, dtype = _leaves.stored_shape_and_dtype(entry)
            arrays[entry["array"]] = np.frombuffer(all_bytes[process], dtype).reshape(shape)


class AsyncSave:
    """One save, from when Orbax gets the arrays until the step is committed.

    Attributes:
        directory: Where the step is saved.
        step: The step's number.
        future: It is done when the save has ended, and holds the error if there was one.
    """

    def __init__(
        self,
        directory: Directory,
        step: int,
        arrays: dict[str, Any],
        manifest: dict[str, Any],
        after_commit: Callable[[], None],
    ) -> None:
        """Starts to write `arrays` and `manifest`, and returns once the arrays may be donated.

        Process 0 calls `after_commit` in the background, once the step is in place.
        """
        self.directory = directory
        self.step = step
        self._is_committed = False
        self._writer = _processes.gather(new_writer())[0]
        with contextlib.ExitStack() as cleanup:
            if jax.process_index() == 0:
                cleanup.callback(directory.remove_draft, step, self._writer)
            with _processes.fail_together():
                draft = directory.create_draft(step, self._writer)
            draft = cleanup.enter_context(path_for_orbax(draft))
            with self._report_if_overtaken():
                response = ocp.save_async(draft, arrays, custom_metadata=manifest)
            executor = concurrent.futures.ThreadPoolExecutor(1, "optax_accum_save")
            self.future = executor.submit(self._finish, response, after_commit, cleanup.pop_all())
        executor.shutdown(wait=False)
        _SAVES_IN_PROGRESS.append(self)
        self.future.add_done_callback(lambda _: _SAVES_IN_PROGRESS.remove(self))

    def describe_failure(self) -> str:
        """Returns a sentence that says whether the checkpoint was saved despite the error."""
        if self._is_committed:
            return f"Step {self.step} was saved, and this error came afterwards."
        return f"This run's step {self.step} was not saved, and the call that raises did nothing."

    def _finish(
        self, response: Any, after_commit: Callable[[], None], cleanup: contextlib.ExitStack
    ) -> None:
        """Waits for Orbax's `response`, commits, and calls `after_commit`, in the background.

        Whatever happens, it then closes `cleanup`, which removes the draft. In other processes than
        the first, it raises `RuntimeError` if the step has not appeared.
        """
        with cleanup:
            with self._report_if_overtaken():
                response.result()
            try:
                if jax.process_index() == 0:
                    with self._report_if_overtaken():
                        self.directory.commit(self.step, self._writer)
                    self._is_committed = True
                    after_commit()
            finally:
                # The barrier is the coordinator's, since the devices are busy with training.
                barrier = orbax.multihost.get_barrier_sync_fn()
                barrier(key=self._writer, timeout_ms=_BARRIER_TIMEOUT_MS)
        if jax.process_index() != 0 and self.step not in self.directory.steps():
            raise RuntimeError(f"Step {self.step} was not saved. Process 0 has the cause.")

    @contextlib.contextmanager
    def _report_if_overtaken(self) -> Iterator[None]:
        """Replaces an error in the block by a clear one, if another run has overtaken this save.

        Such a run removes our draft, which can show as any error about a file.
        """
        try:
            yield
        except Exception:
            self.directory.check_not_overtaken(self.step, self._writer)
            raise


def wait_for_saves(directory: Directory) -> None:
    """Waits until no `Checkpointer` of this process is writing to `directory`. It never raises."""
    saves = list(_SAVES_IN_PROGRESS)  # Background threads remove entries meanwhile.
    futures = [save.future for save in saves if save.directory.path == directory.path]
    concurrent.futures.wait(futures)
