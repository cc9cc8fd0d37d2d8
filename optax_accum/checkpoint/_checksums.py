"""Checksums of arrays that are the same on any sharding. Orbax reads a flipped bit silently.

A CRC needs all bytes in order on one host. Sums of integers with wraparound do not depend on the
order, so each device can add up its own shard. But in one plain sum, two errors can cancel. So we
read the array's bits as integers, and sum each row and each column:

    saved   1 2 | 3        damaged   2 1 | 3
            3 4 | 7                  3 4 | 7
            ---                      ---
            4 6                      5 5

Two entries differ in their row or their column, so their errors cannot cancel in both. The sums are
then hashed with their positions, which costs little more than reading the array.

The checksums are stored, so no function here may change its result. Those that take an array of
type `Any` run both in NumPy and under `jax.jit`.
"""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._devices import host_memory
from optax_accum.checkpoint._manifest import FORMAT

# A long vector is hashed as a matrix with rows of this length.
_ROW_LENGTH = 4096
# A larger NumPy array is worth handing to a thread.
_THREAD_THRESHOLD_BYTES = 2**18


def compute(arrays: dict[str, Any], version: int = FORMAT) -> dict[str, int]:
    """Returns the checksum of each of the `arrays` by name, as the format `version` defines it."""
    checksum = _checksum if version >= 3 else _plain_sum
    jitted = _jitted_checksum if version >= 3 else _jitted_plain_sum
    results = {name: _dispatch(jitted, x) for name, x in arrays.items() if not _suits_numpy(x)}
    # On a CPU, NumPy copies and compiles nothing, and lets threads work side by side.
    host_arrays = {name: np.asarray(x) for name, x in arrays.items() if name not in results}
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        futures = {
            name: threads.submit(checksum, array)
            for name, array in host_arrays.items()
            if array.nbytes > _THREAD_THRESHOLD_BYTES
        }
        results |= {name: checksum(x) for name, x in host_arrays.items() if name not in futures}
    results |= {name: future.result() for name, future in futures.items()}
    return {name: int(results[name]) for name in arrays}


def is_sub_byte(dtype: Any) -> bool:
    """Whether `dtype` has fewer than 8 bits. A device packs such values, and NumPy does not."""
    return dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8


def _suits_numpy(array: Any) -> bool:
    """Whether `array` is NumPy's or lies on one CPU device, so that NumPy needs no copy of it."""
    if not isinstance(array, jax.Array):
        return True
    return len(array.sharding.device_set) == 1 and _is_on_cpus(array)


def _is_on_cpus(array: Any) -> bool:
    """Whether all devices of `array` are CPUs."""
    return all(device.platform == "cpu" for device in array.sharding.device_set)


def _dispatch(checksum: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    """Returns the scalar `checksum(array)`, and waits for it only where a queue would do harm.

    CPU devices hang when many programs with collectives are queued. Arrays in host memory may not
    fit on the devices together, so they are fetched one at a time.
    """
    result = checksum(host_memory.on_device(array))
    if _is_on_cpus(array) or host_memory.is_on_host(array):
        result.block_until_ready()
    return result


def _as_unsigned(array: Any) -> Any:
    """Returns the bits of a real `array` as unsigned integers of the same shape.

    A dtype of fewer than 8 bits is first cast to float32.
    """
    if array.dtype == bool:
        return array.astype(np.uint8)
    if is_sub_byte(array.dtype):
        array = array.astype(np.float32)
    return array.view(f"uint{8 * array.dtype.itemsize}")


def _plain_sum(array: Any) -> Any:
    """Returns the scalar checksum of formats 1 and 2, in which two errors can cancel."""
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _plain_sum(array.real) ^ _plain_sum(array.imag)
    bits = _as_unsigned(array)
    return bits.sum(dtype=np.uint64 if bits.itemsize == 8 else np.uint32)


def _checksum(array: Any) -> Any:
    """Returns the checksum of format 3 as a uint32 scalar, for an array of any shape and dtype."""
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _combine(_checksum(array.real), _checksum(array.imag))
    bits = _as_unsigned(array)
    if bits.itemsize == 8:
        low = _digest(bits.astype(np.uint32))
        high = _digest((bits >> 32).astype(np.uint32))
        return _combine(low, high)
    return _digest(bits)


_jitted_plain_sum = jax.jit(_plain_sum)
_jitted_checksum = jax.jit(_checksum)


def _digest(bits: Any) -> Any:
    """Hashes unsigned integers of any shape, and of up to 32 bits each, to a uint32 scalar.

    An array `[..., n]` is reduced to its row sums `[...]` and its column sums `[n]`, until only
    short vectors remain. Each entry of those is hashed with its position.
    """
    bits = bits.squeeze()
    if bits.ndim > 1:
        column_sums = bits.sum(tuple(range(bits.ndim - 1)), dtype=np.uint32)
        row_sums = bits.sum(-1, dtype=np.uint32)
        return _combine(_digest(row_sums), _digest(column_sums))
    bits = bits.reshape(-1)
    if len(bits) >= 2 * _ROW_LENGTH:
        if not isinstance(bits, np.ndarray):
            bits = _replicate(bits)
        end_of_rows = len(bits) // _ROW_LENGTH * _ROW_LENGTH
        matrix = bits[:end_of_rows].reshape(-1, _ROW_LENGTH)
        return _combine(_digest(matrix), _digest(bits[end_of_rows:]))
    offsets = np.arange(len(bits), dtype=np.uint32) * np.uint32(0x9E3779B1)
    return _scramble(bits.astype(np.uint32) + offsets).sum(dtype=np.uint32)


def _replicate(vector: jax.Array) -> jax.Array:
    """Returns a `vector` of shape `[n]` replicated, if it is split over an Explicit mesh.

    Such a mesh allows no slice whose length it cannot divide.
    """
    sharding = jax.typeof(vector).sharding
    if not any(sharding.spec):
        return vector
    return jax.reshard(vector, sharding.update(spec=jax.P()))


def _combine(first: Any, second: Any) -> Any:
    """Returns one uint32 scalar that depends on two such scalars and on their order."""
    # NumPy warns about an overflow in a scalar, but not in a vector.
    return _scramble(first[None])[0] ^ second


def _scramble(x: Any) -> Any:
    """Maps each uint32 of `x` one-to-one, so that any input bit flips about half of the output."""
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 16)) * np.uint32(factor)
    return x ^ (x >> 16)
