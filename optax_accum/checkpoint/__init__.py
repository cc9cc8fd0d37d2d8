"""Checkpoints that resume in mid-window, on any number of devices.

A user's tree enters `Checkpointer.save`, and leaves as one folder for the step. Orbax writes the
folder from a flat dict of arrays and a manifest, which describes every leaf:

    save(7, {"params": ones(2), "position": 640})

    7/state/                  {"/params": ones(2)}
    7/_CHECKPOINT_METADATA    {"/params": {"type": "float32", "shape": [2], "checksum": ...},
                               "/position": {"type": "int", "value": 640}}

`Checkpointer.restore` takes a target tree, and returns the saved values with the structure and
shardings of that target. `fold` and `spread` also work alone, with any other way of saving.

| file | job |
| --- | --- |
| `_checkpointer.py` | The public class |
| `_writing.py` | From a tree to a finished step |
| `_reading.py` | From a step to a tree like the target |
| `_directory.py` | Listing, committing and pruning steps, and why Orbax does not do that for us |
| `_layout.py` | `fold` and `spread`, which make a state independent of the number of devices |
| `_windows.py` | Which gradient buffers are saved, and whether a window is consistent |
| `_leaves.py` | How each kind of leaf is stored |
| `_manifest.py` | The manifest's format, and which read errors mean damage |
| `_checksums.py` | Checksums of arrays that do not depend on the sharding |
| `_processes.py` | Sharing values and errors between the processes of a run |
"""

from optax_accum.checkpoint._checkpointer import Checkpointer
from optax_accum.checkpoint._layout import fold, spread

__all__ = ["Checkpointer", "fold", "spread"]
