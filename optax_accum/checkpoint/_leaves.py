"""How each leaf of a user's tree is stored: as an entry in the manifest, and maybe an array."""

import urllib.parse
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._core import trees
from optax_accum._core.trees import Tree
from optax_accum.checkpoint._layout import sharding_of
from optax_accum.history import History

Entry: TypeAlias = dict[str, Any]

_PLAIN = (bool, int, float, str)
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)


def name_of(path: jax.tree_util.KeyPath) -> str:
    parts = (urllib.parse.quote(trees.path_name((key,)), safe="") for key in path)
    return "/" + "/".join(parts)


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The leaves to store. Functions, as in an Equinox model, are code and not data."""
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree) if not callable(x)}


def describe(name: str, leaf: Any) -> Entry:
    if isinstance(leaf, _ARRAYS) and not jnp.issubdtype(leaf.dtype, np.flexible):
        return {"type": str(leaf.dtype), "shape": list(leaf.shape)}
    for kind in (*_PLAIN, bytes, History):
        if isinstance(leaf, kind):
            return {"type": kind.__name__}
    raise TypeError(
        f"{name} is a {type(leaf).__name__}, which cannot be stored. Use arrays of numbers, PRNG "
        "keys, Python numbers, str, bytes or a History."
    )


def encode(name: str, leaf: Any) -> tuple[Entry, Any]:
    """Returns the leaf's entry, and its array if it has one."""
    entry = describe(name, leaf)
    if "shape" not in entry and isinstance(leaf, _PLAIN):
        return entry | {"value": leaf}, None
    if isinstance(leaf, bytes | History):
        leaf = np.frombuffer(leaf if isinstance(leaf, bytes) else leaf.to_bytes(), np.uint8)
    elif _is_key(leaf):
        leaf = jax.random.key_data(leaf)
    # Orbax refuses a process's own jax.Array in a multi-process run, but takes NumPy's.
    if not isinstance(leaf, jax.Array) or (jax.process_count() > 1 and leaf.is_fully_addressable):
        leaf = np.array(leaf)
    entry |= {"stored": [str(leaf.dtype), list(leaf.shape)], "checksum": _checksum(leaf)}
    return entry, leaf if leaf.size else None


def mismatch(name: str, entry: Entry | None, target: Any, replicas: int) -> str | None:
    """Says why a stored leaf cannot become `target`, which may have `replicas` leading axes."""
    wanted = describe(name, target)
    if entry is None:
        return f"{name}: not in the checkpoint, but {_show(wanted)} in the target"
    if "shape" in entry and "shape" in wanted:
        shapes = (wanted["shape"], wanted["shape"][replicas:])
        fits = entry["type"] == wanted["type"] and entry["shape"] in shapes
    elif entry.get("shape") == []:  # jit turns a Python number into an array, and the reverse.
        fits = wanted["type"] == _python_type(entry["type"])
    elif wanted.get("shape") == [] and entry["type"] == _python_type(wanted["type"]):
        fits = _holds(target.dtype, entry["value"])
    else:
        fits = entry["type"] == wanted["type"] and ("shape" in entry) == ("shape" in wanted)
    if fits:
        return None
    return f"{name}: {_show(entry)} in the checkpoint, but {_show(wanted)} in the target"


def request(entry: Entry, target: Any) -> Any:
    """What to ask Orbax for; `None` if the leaf has no array."""
    if "stored" not in entry or 0 in entry["stored"][1]:
        return None
    dtype, shape = jnp.dtype(entry["stored"][0]), tuple(entry["stored"][1])
    if sharding_of(target) is None or shape != target.shape:
        return np.empty(shape, dtype)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=target.sharding)


def decode(name: str, entry: Entry, array: Any, target: Any) -> Any:
    if "value" in entry:
        is_array = isinstance(target, _ARRAYS) and not isinstance(target, str)
        return np.array(entry["value"], target.dtype) if is_array else entry["value"]
    if array is None:
        array = np.empty(entry["stored"][1], jnp.dtype(entry["stored"][0]))
    if _checksum(array) != entry["checksum"]:
        raise ValueError(f"{name} does not have the checksum that it was saved with")
    if isinstance(target, bytes | History):
        return array.tobytes() if isinstance(target, bytes) else History.from_bytes(array.tobytes())
    if not isinstance(target, _ARRAYS):
        return array.item()
    if _is_key(target):
        key_type: Any = target.dtype
        return jax.random.wrap_key_data(array, dtype=key_type)
    return array[()] if isinstance(target, np.generic) else array


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _python_type(dtype: str) -> str | None:
    return next((kind for kind in ("bool", "int", "float") if kind in dtype), None)


def _holds(dtype: Any, value: Any) -> bool:
    if jnp.issubdtype(dtype, jnp.integer):
        return bool(jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return bool(np.array_equal(np.array(value, dtype).item(), value, equal_nan=True))


def _show(entry: Entry) -> str:
    if "shape" in entry:
        return f"{entry['type']}{entry['shape']}"
    return f"{entry['type']} {entry['value']!r}" if "value" in entry else entry["type"]


def _checksum(array: Any) -> int:
    """A wrapping sum of the bits, the same on any sharding. Orbax reads a flipped bit silently."""
    return int((_jitted_sum if isinstance(array, jax.Array) else _sum_of_bits)(array))


def _sum_of_bits(array: Any) -> Any:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _sum_of_bits(array.real) ^ _sum_of_bits(array.imag)
    size = array.dtype.itemsize
    words = array.astype(np.uint8) if array.dtype == bool else array.view(f"uint{8 * size}")
    return words.sum(dtype=np.uint64 if size == 8 else np.uint32)


_jitted_sum = jax.jit(_sum_of_bits)
