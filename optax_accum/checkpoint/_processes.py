"""How the processes of one run share values and errors. One process communicates nothing.

Every process must make the same calls, in the same order, of the functions that communicate.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_accum.checkpoint._manifest import Damage


def gather_bytes(data: bytes) -> list[bytes]:
    """Returns the `data` of every process, by process index. Their lengths may differ."""
    if jax.process_count() == 1:
        return [data]
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    padded = np.frombuffer(data.ljust(sizes.max() + 1), np.uint8)
    rows = multihost_utils.process_allgather(padded)
    return [row[:size].tobytes() for row, size in zip(rows, sizes)]


def gather(value: Any) -> list[Any]:
    """Returns the `value` of every process, by process index. It must be JSON-serializable."""
    if jax.process_count() == 1:
        return [value]
    return [json.loads(data) for data in gather_bytes(json.dumps(value).encode())]


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """Raises in all processes if the block fails in any, so that none waits for the others.

    The error is `Damage` only if no process has failed for another cause. A process raises its
    local error if that is of the agreed kind, and otherwise quotes the error of another process.
    """
    local_error = None
    try:
        yield
    except Exception as error:
        local_error = error
    is_local_damage = isinstance(local_error, Damage)
    reports = gather(None if local_error is None else [is_local_damage, str(local_error)])
    failures = [(*report, process) for process, report in enumerate(reports) if report]
    if not failures:
        return
    is_damage, message, process = min(failures)  # `False` sorts first, so other causes win.
    if local_error is not None and is_local_damage == is_damage:
        raise local_error
    error_type = Damage if is_damage else RuntimeError
    raise error_type(f"in process {process}: {message}")


def is_global(leaf: object) -> bool:
    """Whether an array, which may be abstract, lies on the devices of several processes."""
    sharding = getattr(leaf, "sharding", None)
    return jax.process_count() > 1 and sharding is not None and not sharding.is_fully_addressable
