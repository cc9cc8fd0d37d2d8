"""Checksums of arrays, the same on any sharding. Orbax reads a flipped bit silently."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._devices import host_memory
from optax_accum.checkpoint._manifest import FORMAT

_ROW = 4096


def of(arrays: dict[str, Any], version: int = FORMAT) -> dict[str, int]:
    """Each array's checksum, as that format defines it."""
    on_host, on_device = _FUNCTIONS[version >= 3]
    found = {name: _start(on_device, x) for name, x in arrays.items() if not _is_on_host(x)}
    # On a CPU, NumPy copies and compiles nothing, and lets threads work side by side.
    rest = {name: np.asarray(x) for name, x in arrays.items() if name not in found}
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        large = {name: threads.submit(on_host, x) for name, x in rest.items() if x.nbytes > 2**18}
        found |= {name: on_host(x) for name, x in rest.items() if name not in large}
    return {name: int(large[name].result() if name in large else found[name]) for name in arrays}


def is_narrow(dtype: Any) -> bool:
    """Whether it has under 8 bits, which a device packs and NumPy does not."""
    return dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8


def _is_on_host(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return True
    return len(array.sharding.device_set) == 1 and _is_on_cpus(array)


def _is_on_cpus(array: Any) -> bool:
    return all(device.platform == "cpu" for device in array.sharding.device_set)


def _start(checksum: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    """Begins to compute a checksum, and waits for it where a queue would do harm.

    CPU devices hang when many programs that exchange values are queued. Arrays in the host's memory
    may not fit on the devices together, so they are fetched one at a time.
    """
    result = checksum(host_memory.on_device(array))
    return (
        result.block_until_ready()
        if _is_on_cpus(array) or host_memory.is_on_host(array)
        else result
    )


def _words(array: Any) -> Any:
    if is_narrow(array.dtype):
        array = array.astype(np.float32)
    size = array.dtype.itemsize
    return array.astype(np.uint8) if array.dtype == bool else array.view(f"uint{8 * size}")


def _plain_sum(array: Any) -> Any:
    """The checksum of formats 1 and 2, in which two errors can cancel."""
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _plain_sum(array.real) ^ _plain_sum(array.imag)
    words = _words(array)
    return words.sum(dtype=np.uint64 if words.itemsize == 8 else np.uint32)


def _checksum(array: Any) -> Any:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _join(_checksum(array.real), _checksum(array.imag))
    words = _words(array)
    if words.itemsize == 8:
        return _join(_digest(words.astype(np.uint32)), _digest((words >> 32).astype(np.uint32)))
    return _digest(words)


def _digest(words: Any) -> Any:
    """Hashes the sums of the rows and of the columns, which costs little more than reading.

    Two entries differ in their row or their column, so their errors cannot cancel in both.
    """
    words = words.squeeze()
    if words.ndim > 1:
        columns = words.sum(tuple(range(words.ndim - 1)), dtype=np.uint32)
        return _join(_digest(words.sum(-1, dtype=np.uint32)), _digest(columns))
    words = words.reshape(-1)
    if len(words) >= 2 * _ROW:
        whole = len(words) // _ROW * _ROW
        words = words if isinstance(words, np.ndarray) else _unsplit(words)
        return _join(_digest(words[:whole].reshape(-1, _ROW)), _digest(words[whole:]))
    places = np.arange(len(words), dtype=np.uint32) * np.uint32(0x9E3779B1)
    return _scramble(words.astype(np.uint32) + places).sum(dtype=np.uint32)


def _unsplit(vector: jax.Array) -> jax.Array:
    """An Explicit mesh allows no slice that it cannot divide."""
    sharding = jax.typeof(vector).sharding
    return jax.reshard(vector, sharding.update(spec=jax.P())) if any(sharding.spec) else vector


def _join(first: Any, second: Any) -> Any:
    return _scramble(first[None])[0] ^ second


def _scramble(x: Any) -> Any:
    """A bijection of uint32 in which every bit of the input moves about half of the output's."""
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 16)) * np.uint32(factor)
    return x ^ (x >> 16)


_FUNCTIONS: dict[bool, tuple[Callable[..., Any], Callable[..., Any]]] = {
    False: (_plain_sum, jax.jit(_plain_sum)),
    True: (_checksum, jax.jit(_checksum)),
}
