"""`pmap` over several processes, where each holds only the rows of its own devices."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_accum.checkpoint import _processes

_ROWS = jax.P("devices")


def spans_processes(sample: Any) -> bool:
    """Whether a `replicated_scalar` has a row for each of this process's devices, and no more."""
    is_local = jax.process_count() > 1 and not _processes.is_global(sample)
    return is_local and np.shape(sample) == (jax.local_device_count(),)


def join(leaf: Any) -> jax.Array:
    """One array with the rows of all processes. No row leaves its process."""
    return multihost_utils.host_local_array_to_global_array(leaf, _mesh(), _ROWS)


def own_rows(leaf: Any) -> Any:
    """Undoes `join`."""
    if not _processes.is_global(leaf):
        return leaf[jax.process_index() * jax.local_device_count() :][: jax.local_device_count()]
    return multihost_utils.global_array_to_host_local_array(leaf, _mesh(), _ROWS)


def has_all_rows(shape: Any, target: Any) -> bool:
    """Whether `shape` is that of `target` after `join`."""
    own = getattr(target, "shape", ())
    return own[:1] == (jax.local_device_count(),) and shape == (jax.device_count(), *own[1:])


def as_stored(target: Any, stored: list[int] | None) -> Any:
    """`target`, or an abstract `join` of it if that is what was stored."""
    if stored is None or not has_all_rows(tuple(stored), target):
        return target
    return jax.ShapeDtypeStruct(stored, target.dtype, sharding=jax.NamedSharding(_mesh(), _ROWS))


def _mesh() -> jax.sharding.Mesh:
    devices = [x for p in range(jax.process_count()) for x in jax.local_devices(p)]
    return jax.sharding.Mesh(np.array(devices), "devices")
