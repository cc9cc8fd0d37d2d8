"""Checksums of arrays. Orbax reads a flipped bit silently."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def start(array: Any) -> Any:
    """A wrapping sum of the bits, the same on any sharding. `int` of the result waits for it."""
    if isinstance(array, jax.Array):
        devices: Any = list(array.sharding.device_set)
        if len(devices) > 1 or devices[0].platform != "cpu":
            return _jitted_sum(array)
    return _sum_of_bits(np.asarray(array))  # On a CPU this copies and compiles nothing.


def is_narrow(dtype: Any) -> bool:
    """Whether it has under 8 bits, which a device packs and NumPy does not."""
    return dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8


def _sum_of_bits(array: Any) -> Any:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _sum_of_bits(array.real) ^ _sum_of_bits(array.imag)
    if is_narrow(array.dtype):
        array = array.astype(np.float32)
    size = array.dtype.itemsize
    words = array.astype(np.uint8) if array.dtype == bool else array.view(f"uint{8 * size}")
    return words.sum(dtype=np.uint64 if size == 8 else np.uint32)


_jitted_sum = jax.jit(_sum_of_bits)
