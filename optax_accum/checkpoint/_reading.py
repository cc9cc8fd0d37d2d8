"""Filling a target from one step."""

import contextvars
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from optax_accum._util import boxes
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import (
    _checksums,
    _layout,
    _leaves,
    _manifest,
    _paths,
    _pmap,
    _processes,
)
from optax_accum.checkpoint._damage import Damage, reading
from optax_accum.checkpoint._manifest import Entry
from optax_accum.checkpoint._windows import (
    check_windows,
    unsaved_buffers,
    with_buffers_for_open_windows,
)


def restore(folder: epath.Path, target: Tree, partial: bool) -> Tree:
    with _processes.together():
        for name, leaf in _leaves.named_leaves(target).items():
            _leaves.describe(name, leaf)  # Raises on what is no value, such as a bare sharding.
        manifest = _manifest.read(folder)
        target = with_buffers_for_open_windows(target, manifest.leaves)
        like = boxes.unbox(target)
        folded, sample = _layout.folded_like(like), _layout.replicated_scalar(like)
        leaves = _leaves.named_leaves(folded)
        unsaved = unsaved_buffers(folded, leaves, manifest.leaves)
        wanted = {name: leaf for name, leaf in leaves.items() if name not in unsaved}
        entries = {
            n: _own(n, x, wanted[n], partial) for n, x in manifest.leaves.items() if n in wanted
        }
        if _pmap.spans_processes(sample):
            wanted = {
                n: _pmap.as_stored(x, entries.get(n, {}).get("shape")) for n, x in wanted.items()
            }
        extra = [] if partial else [name for name in manifest.leaves if name not in wanted]
        _check_match(
            folder,
            entries,
            wanted,
            extra,
            np.ndim(sample),
            list(manifest.leaves) if partial else None,
        )
        requests = {name: _request(entries[name], leaf) for name, leaf in wanted.items()}
    with _processes.together():
        arrays = _load(folder, manifest.version, entries, requests)
    sums = _checksums.of(
        {n: x for n, x in arrays.items() if _has_checksum(manifest, entries[n])}, manifest.version
    )
    with _processes.together():
        for name, checksum in sums.items():
            if checksum != entries[name]["checksum"]:
                raise Damage(f"{name} does not have the checksum that it was saved with")

    loaded = {n: _leaves.decode(entries[n], arrays.pop(n, None), x) for n, x in wanted.items()}
    positions = {n: loaded.pop(n) for n, entry in entries.items() if entry["type"] == "iterator"}
    loaded |= {name: _zeros(leaf) for name, leaf in unsaved.items()}
    tree = jax.tree.map_with_path(lambda p, x: loaded.get(_leaves.name_of(p), x), folded)
    check_windows(tree, f"Cannot restore step {folder.name}", frozenset(unsaved))
    tree = boxes.rebox(_layout.spread(tree, like), target)
    for name, position in positions.items():  # Last, so that a failure leaves them as they were.
        wanted[name].set_state(position)
    return tree


def _own(name: str, entry: Entry, target: Any, partial: bool) -> Entry:
    """This process's entry, for a leaf in which the processes differed."""
    theirs = entry.get("processes")
    if theirs is None:
        return entry
    saved, count = len(theirs), jax.process_count()
    may_leave_out = partial and entry["type"] != "iterator"
    if (saved == count or (saved > count and may_leave_out)) and not _processes.is_global(target):
        return theirs[jax.process_index()]
    fix = "Leave it out of the target, pass partial=True, and make a new one for each process."
    if saved > count and entry["type"] != "iterator":
        fix += f" With partial=True alone, this run gets the values of the first {count}."
    raise ValueError(
        f"{name} was saved with a value for each of {saved} processes, and this run "
        f"{'wants one array for all' if _processes.is_global(target) else f'has {count}'}. {fix}"
    )


def _check_match(
    folder: epath.Path,
    entries: dict[str, Entry],
    wanted: dict[str, Any],
    extra: list[str],
    replicas: int,
    stored: list[str] | None,
) -> None:
    """`stored` has the checkpoint's paths, if only some of them are to be read."""
    found = [_leaves.mismatch(n, entries.get(n), x, replicas) for n, x in wanted.items()]
    found += [f"{name}: in the checkpoint, but not in the target" for name in extra]
    if problems := "".join(f"\n  {problem}" for problem in found if problem):
        advice = (
            "To read only some leaves, pass partial=True. To change the wrappers or the dtypes, "
            "restore the run as it was saved, and then use optax_accum.carry_over."
        )
        if stored is not None:
            starts = dict.fromkeys("/".join(name.split("/")[:3]) for name in stored)
            advice = f"Nest it as the saved tree, whose paths begin {', '.join(list(starts)[:30])}."
        raise ValueError(
            f"Step {folder.name} in {folder.parent} does not match the target. Build the target "
            f"with the model and optimizer that were saved. {advice}{problems}"
        )


def _request(entry: Entry, target: Any) -> Any:
    """What to ask Orbax for; `None` if the leaf has no array."""
    if "stored" not in entry:
        return None
    shape, dtype = _leaves.stored_type(entry)
    sharding = _leaves.sharding_for(entry, target)
    if sharding is None or 0 in shape:
        return np.broadcast_to(np.zeros((), dtype), shape)  # It takes no memory.
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _load(
    folder: epath.Path, version: int, entries: dict[str, Entry], requests: dict[str, Any]
) -> dict[str, Any]:
    requests = {name: request for name, request in requests.items() if request is not None}
    keys = {name: entries[name].get("array", name) for name, x in requests.items() if x.size}
    users = (x for x in contextvars.copy_context().values() if isinstance(x, ocp.Context))
    context = ocp.Context(next(users, None))
    context.pytree.loading.partial_load = True
    # Each process reads by itself, so that one that fails does not leave the rest at a barrier.
    context.multiprocessing.active_processes = {jax.process_index()}
    context.multiprocessing.primary_host = jax.process_index()
    with reading(), context, _paths.readable(folder, version) as path:
        asked = {"format": np.array(0)} | {key: requests[name] for name, key in keys.items()}
        found: Any = ocp.load(path, asked, checkpointable_name="state")
        arrays = requests | {name: found[key] for name, key in keys.items()}
    for name, array in arrays.items():
        expected = _leaves.stored_type(entries[name])
        if not isinstance(array, jax.Array | np.ndarray) or (array.shape, array.dtype) != expected:
            raise Damage(f"{name} is not stored as its list of leaves says")
    return arrays


def _has_checksum(manifest: _manifest.Manifest, entry: Entry) -> bool:
    """In format 1, the sum of a narrow or big-endian array depended on where the array was."""
    dtype = jnp.dtype(entry["stored"][0])
    return manifest.version > 1 or (dtype.isnative and not _checksums.is_narrow(dtype))


def _zeros(leaf: Any) -> Any:
    """Made on the devices, a shard at a time."""
    if isinstance(leaf, np.ndarray):
        return np.zeros(leaf.shape, leaf.dtype)
    return jnp.zeros(leaf.shape, leaf.dtype, device=_layout.sharding_of(leaf))
