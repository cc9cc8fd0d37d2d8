"""Turning a user's tree into a manifest's entries and a flat dict of arrays."""

import zlib
from typing import Any

import jax
import numpy as np

from optax_accum._state import sums
from optax_accum._state.reader import States
from optax_accum._util import boxes
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _checksums, _layout, _leaves, _processes
from optax_accum.checkpoint._manifest import FORMAT, Entry
from optax_accum.checkpoint._windows import check_windows, is_open


def flatten(tree: Tree) -> tuple[dict[str, Entry], dict[str, Any]]:
    tree = _layout.fold(boxes.unbox(tree))
    check_windows(tree, "Cannot save")
    tree = States(tree).map_accumulators(lambda x: x if is_open(x) else sums.layout_of(x).unsaved())
    entries, arrays = {}, {}
    with _processes.together():
        for name, leaf in _leaves.named_leaves(tree).items():
            entries[name], array = _leaves.encode(name, leaf)
            if array is not None:
                arrays[name] = array
    for name, checksum in _checksums.of(arrays).items():
        entries[name]["checksum"] = checksum
    if jax.process_count() > 1:
        _keep_each_process(entries, arrays)
    # Orbax takes no empty array, and no empty tree.
    return entries, {"format": np.array(FORMAT)} | {n: x for n, x in arrays.items() if x.size}


def _keep_each_process(entries: dict[str, Entry], arrays: dict[str, Any]) -> None:
    """Orbax writes host data as process 0 has it. This adds the others', where theirs differs."""

    def fingerprint(name: str) -> int | None:
        # A second opinion: were the checksums equal by chance, one value would be lost.
        array = arrays.get(name)
        return zlib.crc32(array.tobytes()) if isinstance(array, np.ndarray) else None

    everyone = _processes.gather({name: [x, fingerprint(name)] for name, x in entries.items()})
    if odd := set().union(*(own.keys() ^ everyone[0].keys() for own in everyone)):
        raise ValueError(f"Not all processes have {sorted(odd)}. Save the same tree in each.")
    for name in everyone[0]:
        theirs = [own[name][0] for own in everyone]
        alike = len({str(own[name]) for own in everyone}) == 1
        if alike or theirs[0]["type"] == "History":  # Histories differ in their timestamps alone.
            continue
        entries[name] = theirs[0] | {"processes": theirs}
        if any("stored" in entry for entry in theirs):
            data = _processes.gather_bytes(arrays[name].tobytes() if name in arrays else b"")
            for index, entry in enumerate(theirs):
                if "stored" in entry:
                    entry["array"] = f"{name}@{index}" if index else name
                    shape, dtype = _leaves.stored_type(entry)
                    arrays[entry["array"]] = np.frombuffer(data[index], dtype).reshape(shape)
