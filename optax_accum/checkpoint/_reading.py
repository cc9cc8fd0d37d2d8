"""Restores one step into the structure and shardings of a target tree.

The target is first brought into the form in which a tree is saved: folded, and flattened by name.
It is compared with the manifest before any array is read. The arrays are then loaded, verified
against their checksums, decoded, and spread over the target's devices.
"""

import contextlib
import contextvars
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from etils import epath
from orbax.checkpoint import v1 as ocp

from optax_accum._util import boxes
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _checksums, _layout, _leaves, _manifest, _processes, _windows
from optax_accum.checkpoint._directory import is_remote, path_for_orbax
from optax_accum.checkpoint._manifest import Damage, Entry, detect_damage

_MAX_PREFIXES_IN_MESSAGE = 30


def restore(folder: epath.Path, target: Tree, partial: bool) -> Tree:
    """Returns the tree saved in a step's `folder`, with the structure and shardings of `target`.

    Iterators in `target` are moved to their saved positions. If `partial`, the step may have
    leaves that `target` lacks.

    Raises:
        Damage: If the stored bytes are not those that were written.
        ValueError: If the step does not match `target`, is inconsistent or is not in our format.
    """
    with _processes.fail_together():
        for name, leaf in _leaves.named_leaves(target).items():
            _leaves.describe(name, leaf)  # This raises on what is no value, such as a sharding.
        manifest = _manifest.read(folder)
        target = _windows.with_buffers_for_open_windows(target, manifest.leaves)
        unboxed = boxes.unbox(target)
        folded = _layout.folded_like(unboxed)
        pmap_scalar = _layout.replicated_scalar(unboxed)
        leaves = _leaves.named_leaves(folded)
        unsaved = _windows.unsaved_buffers(folded, leaves, manifest.leaves)
        wanted = {name: leaf for name, leaf in leaves.items() if name not in unsaved}
        entries = {
            name: _entry_for_this_process(name, entry, wanted[name], partial)
            for name, entry in manifest.leaves.items()
            if name in wanted
        }
        if _layout.is_multiprocess_pmap(pmap_scalar):
            for name, entry in entries.items():
                wanted[name] = _layout.with_global_rows_if_stored(wanted[name], entry.get("shape"))
        _check_match(folder, list(manifest.leaves), entries, wanted, np.ndim(pmap_scalar), partial)
        requests = {
            name: _load_request(entries[name], leaf)
            for name, leaf in wanted.items()
            if "stored" in entries[name]
        }
    with _processes.fail_together():
        arrays = _load(folder, manifest.version, entries, requests)
    _verify_checksums(arrays, entries, manifest.version)

    values = {}
    for name, leaf in wanted.items():
        # `pop` frees each loaded array as soon as it has been copied.
        values[name] = _leaves.decode(entries[name], arrays.pop(name, None), leaf)
    iterator_states = {
        name: values.pop(name) for name, entry in entries.items() if entry["type"] == "iterator"
    }
    values |= {name: _zeros_like(leaf) for name, leaf in unsaved.items()}
    tree = jax.tree.map_with_path(
        lambda path, leaf: values.get(_leaves.name_from_path(path), leaf), folded
    )
    _windows.check_windows(tree, f"Cannot restore step {folder.name}", frozenset(unsaved))
    tree = boxes.rebox(_layout.spread(tree, unboxed), target)
    # The iterators move last, so that a failure leaves them where they were.
    for name, state in iterator_states.items():
        wanted[name].set_state(state)
    return tree


def _entry_for_this_process(name: str, entry: Entry, target: Any, partial: bool) -> Entry:
    """Returns this process's entry if the leaf `name` was saved per process, and else `entry`.

    Per-process values need a process-local `target` and as many processes as saved them, or this
    raises `ValueError`. With `partial` fewer processes will do, except for an iterator.
    """
    process_entries = entry.get("processes")
    if process_entries is None:
        return entry
    saved_count = len(process_entries)
    count = jax.process_count()
    can_drop_processes = saved_count > count and entry["type"] != "iterator"
    counts_fit = saved_count == count or (partial and can_drop_processes)
    is_global = _processes.is_global(target)
    if counts_fit and not is_global:
        return process_entries[jax.process_index()]
    conflict = "wants one array for all" if is_global else f"has {count}"
    advice = "Leave it out of the target, pass partial=True, and make a new one for each process."
    if can_drop_processes:
        advice += f" With partial=True alone, this run gets the values of the first {count}."
    raise ValueError(
        f"{name} was saved with a value for each of {saved_count} processes, and this run "
        f"{conflict}. {advice}"
    )


def _check_match(
    folder: epath.Path,
    saved_names: list[str],
    entries: dict[str, Entry],
    wanted: dict[str, Any],
    replica_ndim: int,
    partial: bool,
) -> None:
    """Raises a `ValueError` that lists every difference between a step and the target.

    Args:
        folder: The step's folder.
        saved_names: The names of all leaves in the step.
        entries: This process's entries for the wanted leaves that the step has.
        wanted: The leaves of the target by name.
        replica_ndim: The number of leading axes that `pmap` has added to the target's leaves.
        partial: Whether the step may have leaves that are not wanted.
    """
    mismatches = [
        _leaves.describe_mismatch(name, entries.get(name), leaf, replica_ndim)
        for name, leaf in wanted.items()
    ]
    if not partial:
        unwanted = [name for name in saved_names if name not in wanted]
        mismatches += [f"{name}: in the checkpoint, but not in the target" for name in unwanted]
    problems = "".join(f"\n  {mismatch}" for mismatch in mismatches if mismatch)
    if not problems:
        return
    if partial:
        # A prefix has the first two keys of a path, as in "/params/dense".
        prefixes = dict.fromkeys("/".join(name.split("/")[:3]) for name in saved_names)
        shown = list(prefixes)[:_MAX_PREFIXES_IN_MESSAGE]
        advice = f"Nest it as the saved tree, whose paths begin {', '.join(shown)}."
    else:
        advice = (
            "To read only some leaves, pass partial=True. To change the wrappers or the dtypes, "
            "restore the run as it was saved, and then use optax_accum.carry_over."
        )
    raise ValueError(
        f"Step {folder.name} in {folder.parent} does not match the target. Build the target "
        f"with the model and optimizer that were saved. {advice}{problems}"
    )


def _load_request(entry: Entry, target: Any) -> np.ndarray | jax.ShapeDtypeStruct:
    """Returns a placeholder, shaped like the array of `entry`, that tells Orbax where to load it.

    It is a NumPy array for the host, or an abstract array for the devices of `target`.
    """
    shape, dtype = _leaves.stored_shape_and_dtype(entry)
    sharding = _leaves.sharding_to_load(entry, target)
    if sharding is None or 0 in shape:
        return np.broadcast_to(np.zeros((), dtype), shape)  # A broadcast takes no memory.
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _load(
    folder: epath.Path, version: int, entries: dict[str, Entry], requests: dict[str, Any]
) -> dict[str, Any]:
    """Returns the array for each of the `requests`, from the step of format `version` in `folder`.

    It raises `Damage` if an array is unreadable, or has another shape or dtype than its entry.
    """
    # An empty array was never stored, and its request serves as its value.
    orbax_keys = {
        name: entries[name].get("array", name) for name, request in requests.items() if request.size
    }
    orbax_requests = {"format": np.array(0)}
    orbax_requests |= {key: requests[name] for name, key in orbax_keys.items()}
    context = _loading_context()
    with detect_damage(), context, _readable_path(folder, version) as path:
        loaded: Any = ocp.load(path, orbax_requests, checkpointable_name="state")
        arrays = requests | {name: loaded[key] for name, key in orbax_keys.items()}
    for name, array in arrays.items():
        expected = _leaves.stored_shape_and_dtype(entries[name])
        if not isinstance(array, jax.Array | np.ndarray) or (array.shape, array.dtype) != expected:
            raise Damage(f"{name} is not stored as its list of leaves says")
    return arrays


def _loading_context() -> ocp.Context:
    """Returns a copy of the user's Orbax context, in which this process loads some leaves alone."""
    variables = contextvars.copy_context().values()
    user_context = next((x for x in variables if isinstance(x, ocp.Context)), None)
    context = ocp.Context(user_context)
    context.pytree.loading.partial_load = True
    # Each process reads by itself, so that one that fails does not leave the rest at a barrier.
    context.multiprocessing.active_processes = {jax.process_index()}
    context.multiprocessing.primary_host = jax.process_index()
    return context


def _verify_checksums(arrays: dict[str, Any], entries: dict[str, Entry], version: int) -> None:
    """Raises `Damage` in all processes if any of the `arrays` lacks the checksum of its entry."""
    verifiable = {
        name: array for name, array in arrays.items() if _is_verifiable(entries[name], version)
    }
    checksums = _checksums.compute(verifiable, version)
    with _processes.fail_together():
        for name, checksum in checksums.items():
            if checksum != entries[name]["checksum"]:
                raise Damage(f"{name} does not have the checksum that it was saved with")


def _is_verifiable(entry: Entry, version: int) -> bool:
    """Whether the checksum of `entry`, saved in the format `version`, can be reproduced.

    In format 1, that of a sub-byte or big-endian array depended on where the array was.
    """
    dtype = jnp.dtype(entry["stored"][0])
    return version > 1 or (dtype.isnative and not _checksums.is_sub_byte(dtype))


def _zeros_like(leaf: Any) -> Any:
    """Returns zeros shaped and placed like `leaf`. Each device allocates only its own shard."""
    if isinstance(leaf, np.ndarray):
        return np.zeros(leaf.shape, leaf.dtype)
    return jnp.zeros(leaf.shape, leaf.dtype, device=_layout.committed_sharding(leaf))


@contextlib.contextmanager
def _readable_path(folder: epath.Path, version: int) -> Iterator[epath.Path]:
    """Yields a path at which Orbax can read the step in `folder`, without writing beside it.

    Each process writes its own OCDBT store, which is TensorStore's format, and Orbax merges them.
    It did not where formats 1 and 2 were saved under a path that it misreads. We merge those in a
    temporary folder of symlinks, which copies no array.
    """
    is_merged = version > 2 or is_remote(folder) or (folder / "state/manifest.ocdbt").exists()
    stores = [] if is_merged else _find_process_stores(pathlib.Path(folder))
    if not stores:
        with path_for_orbax(folder) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as temporary:
        mirror = pathlib.Path(temporary, folder.name)
        state = mirror / "state"
        state.mkdir(parents=True)
        top_level_files = [child for child in folder.iterdir() if child.name != "state"]
        for original in [*top_level_files, folder / "state/_METADATA"]:
            (mirror / original.relative_to(folder)).symlink_to(original)
        for store in stores:
            (state / store.name).symlink_to(store, target_is_directory=True)
        _merge_stores(state, [store.name for store in stores])
        yield epath.Path(mirror)


def _find_process_stores(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns the folders of the per-process stores of the step in `folder`.

    If the path has a backslash, they lie in the latest draft under the path with a slash instead.
    """
    misread_parent = pathlib.Path(folder.parent.as_posix().replace("\\", "/"))
    drafts = misread_parent.glob(f"{folder.name}.*orbax-checkpoint-tmp")
    drafts_by_age = sorted(drafts, key=os.path.getmtime)
    if drafts_by_age and misread_parent != folder.parent:
        folder = drafts_by_age[-1]
    return sorted(folder.glob("state*/ocdbt.process_*"))


def _merge_stores(state: pathlib.Path, store_names: list[str]) -> None:
    """Writes one OCDBT store in the folder `state`, over those in its subfolders `store_names`.

    OCDBT is the key-value format in which Orbax keeps arrays. The new store refers to the data of
    the others.
    """
    context = tensorstore.Context()

    def open_store(folder: pathlib.Path) -> tensorstore.KvStore:
        """Returns the OCDBT store in `folder`."""
        spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
        return tensorstore.KvStore.open(spec, context=context).result()

    with tensorstore.Transaction(atomic=True) as transaction:
        merged = open_store(state).with_transaction(transaction)
        for name in store_names:
            open_store(state / name).experimental_copy_range_to(merged).result()
