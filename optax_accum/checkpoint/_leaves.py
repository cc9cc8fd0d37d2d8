"""How each leaf of a user's tree is stored: as an entry in the manifest, and maybe an array."""

import dataclasses
import functools
import urllib.parse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._util import trees
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _iterators
from optax_accum.checkpoint._iterators import is_iterator
from optax_accum.checkpoint._layout import sharding_of
from optax_accum.checkpoint._manifest import Entry
from optax_accum.history import History

_PLAIN = (bool, int, float, str)
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
# TensorStore lacks these dtypes, so they are stored in one that holds all their values.
_STORED_AS = dict.fromkeys(["int1", "uint1", "uint2", "uint4"], "int8")
_STORED_AS |= dict.fromkeys(["float6_e2m3fn", "float6_e3m2fn", "float8_e4m3"], "bfloat16")


def name_of(path: jax.tree_util.KeyPath) -> str:
    return "/" + "/".join(_quote(trees.path_name((key,))) for key in path)


@functools.lru_cache(4096)
def _quote(key: str) -> str:
    return urllib.parse.quote(key, safe="")


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The leaves to store. Functions, as in an Equinox model, are code and not data."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if _is_code(leaf):
            continue
        if (name := name_of(path)) in leaves:
            raise ValueError(
                f"Two leaves have the path {name}, as with the keys 1 and '1'. Rename one of them."
            )
        leaves[name] = leaf
    return leaves


def _is_code(leaf: Any) -> bool:
    """Not every callable is: a data loader may be called for a batch, and hold its position."""
    if not callable(leaf) or is_iterator(leaf):
        return False
    is_frozen = dataclasses.is_dataclass(leaf) and type(leaf).__hash__ not in (
        None,
        object.__hash__,
    )
    has_fields = getattr(leaf, "__dict__", None) or getattr(leaf, "__slots__", None)
    is_function = hasattr(leaf, "__name__") or isinstance(leaf, functools.partial)
    return is_function or is_frozen or not has_fields


def describe(name: str, leaf: Any) -> Entry:
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Store its data and its mask as two arrays.")
    if isinstance(leaf, _ARRAYS) and _is_numeric(leaf.dtype):
        return {"type": str(leaf.dtype), "shape": list(leaf.shape)}
    for kind in (*_PLAIN, bytes, History):
        if isinstance(leaf, kind):
            return {"type": kind.__name__}
    if is_iterator(leaf):
        return {"type": "iterator"}
    kind_name = f"{leaf.dtype} array" if isinstance(leaf, _ARRAYS) else type(leaf).__name__
    advice = " If it is only code, wrap it in functools.partial." if callable(leaf) else ""
    raise TypeError(
        f"{name} is a {kind_name}, which cannot be stored. Use arrays of numbers, PRNG keys, "
        f"Python numbers, str, bytes, a History or a Grain iterator, as from iter(dataset).{advice}"
    )


@functools.cache
def _is_numeric(dtype: Any) -> bool:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return True
    is_number = jnp.issubdtype(dtype, jnp.number) and dtype.char not in "mgG"
    return is_number or dtype == np.bool_


def encode(name: str, leaf: Any) -> tuple[Entry, Any]:
    """Returns the leaf's entry, still without a checksum, and its array if it has one."""
    entry = describe(name, leaf)
    if "shape" not in entry and isinstance(leaf, _PLAIN):
        return entry | {"value": leaf}, None
    if entry["type"] == "iterator":
        facts, leaf = _iterators.encode(name, leaf)
        entry |= facts
    if isinstance(leaf, bytes | History):
        leaf = np.frombuffer(leaf if isinstance(leaf, bytes) else leaf.to_bytes(), np.uint8)
    elif isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} is abstract, and has no value to store. Pass the array.")
    elif _is_key(leaf):
        leaf = jax.random.key_data(leaf)
    elif entry["type"] in _STORED_AS:
        leaf = leaf.astype(jnp.dtype(_STORED_AS[entry["type"]]))
    # Orbax refuses a process's own jax.Array in a multi-process run, but takes NumPy's.
    if not isinstance(leaf, jax.Array) or (jax.process_count() > 1 and leaf.is_fully_addressable):
        leaf = np.asarray(leaf, leaf.dtype.newbyteorder("="))
    return entry | {"stored": [str(leaf.dtype), list(leaf.shape)]}, leaf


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


def stored_type(entry: Entry) -> tuple[tuple[int, ...], np.dtype]:
    return tuple(entry["stored"][1]), jnp.dtype(entry["stored"][0]).newbyteorder("=")


def sharding_for(entry: Entry, target: Any) -> jax.sharding.Sharding | None:
    """Where to load a leaf's array; `None` for the host."""
    sharding = sharding_of(target)
    if not isinstance(target, jax.Array | jax.ShapeDtypeStruct) or entry["shape"] != list(
        target.shape
    ):
        return None
    if sharding is None:  # On a CPU, an array that JAX has allocated needs no second copy.
        is_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
        return jax.sharding.make_single_device_sharding(jax.devices()[0]) if is_cpu else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return jax.NamedSharding(jax.sharding.get_mesh(), sharding.spec)  # type: ignore[attr-defined]
    sharding.shard_shape(target.shape)  # If it does not fit, that is no fault of the checkpoint.
    return sharding


def decode(entry: Entry, array: Any, target: Any) -> Any:
    """The leaf, or for an iterator the state to give it."""
    if "value" in entry:
        is_array = isinstance(target, _ARRAYS) and not isinstance(target, str)
        return np.array(entry["value"], target.dtype) if is_array else entry["value"]
    if entry["type"] == "iterator":
        return _iterators.decode(entry, array.tobytes(), target)
    if isinstance(target, bytes | History):
        return array.tobytes() if isinstance(target, bytes) else History.from_bytes(array.tobytes())
    if not isinstance(target, _ARRAYS):
        return array.item()
    if isinstance(target, jax.Array | jax.ShapeDtypeStruct) and sharding_of(target) is None:
        array = jax.device_put(np.asarray(array))  # From the host, it is as free as the target.
    if _is_key(target):
        key_type: Any = target.dtype
        return jax.random.wrap_key_data(array, dtype=key_type)
    if array.dtype != target.dtype:  # It was stored wider, or in the machine's order of bytes.
        array = array.astype(target.dtype)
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
