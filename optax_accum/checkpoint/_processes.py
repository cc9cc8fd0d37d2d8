"""What the processes of one run tell each other. With one process, nothing is exchanged."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_accum.checkpoint._damage import Damage


def gather_bytes(data: bytes) -> list[bytes]:
    if jax.process_count() == 1:
        return [data]
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(np.frombuffer(data.ljust(sizes.max() + 1), np.uint8))
    return [row[:size].tobytes() for row, size in zip(rows, sizes)]


def gather(value: Any) -> list[Any]:
    """Every process's value, which JSON must be able to hold."""
    if jax.process_count() == 1:
        return [value]
    return [json.loads(data) for data in gather_bytes(json.dumps(value).encode())]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the block fails in one process, it fails in all, so that none waits for the others.

    It counts as damage only if no process has failed for another cause.
    """
    mine = None
    try:
        yield
    except Exception as error:
        mine = error
    reports = gather(None if mine is None else [isinstance(mine, Damage), str(mine)])
    failures = [(*report, index) for index, report in enumerate(reports) if report]
    if not failures:
        return
    is_damage, message, index = min(failures)
    if mine is not None and isinstance(mine, Damage) == is_damage:
        raise mine
    raise (Damage if is_damage else RuntimeError)(f"in process {index}: {message}")


def is_global(leaf: object) -> bool:
    """Whether an array, which may be abstract, lies on the devices of several processes."""
    sharding = getattr(leaf, "sharding", None)
    return jax.process_count() > 1 and sharding is not None and not sharding.is_fully_addressable
