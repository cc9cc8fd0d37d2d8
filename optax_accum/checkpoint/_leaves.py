"""How each leaf of a user's tree is stored: as an entry in the manifest, and often an array.

| leaf | entry | array |
| --- | --- | --- |
| `640` | `{"type": "int", "value": 640}` | none |
| `jnp.ones(2)` | `{"type": "float32", "shape": [2], "stored": ["float32", [2]]}` | the leaf |
| a PRNG key | `{"type": "key<fry>", "shape": [], "stored": ["uint32", [2]]}` | the key's data |
| `b"abc"` | `{"type": "bytes", "stored": ["uint8", [3]]}` | the bytes |
| a `History` | `{"type": "History", "stored": ...}` | its `to_bytes()` |
| an iterator | `{"type": "iterator", "json": True, "typed": True, "stored": ...}` | its state |
| a function | none | none |

`type` and `shape` describe the leaf, and `stored` describes the array that Orbax gets.
`_writing.py` adds the keys `checksum`, `processes` and `array`.
"""

import dataclasses
import functools
import json
import urllib.parse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._util import trees
from optax_accum._util.trees import Tree
from optax_accum.checkpoint._layout import committed_sharding
from optax_accum.checkpoint._manifest import Entry
from optax_accum.history import History

_JSON_SCALARS = (bool, int, float, str)
_JAX_ARRAYS = (jax.Array, jax.ShapeDtypeStruct)
_ARRAYS = (*_JAX_ARRAYS, np.ndarray, np.generic)
# TensorStore lacks these dtypes, so they are stored in one that holds all their values.
_STORED_AS = dict.fromkeys(["int1", "uint1", "uint2", "uint4"], "int8")
_STORED_AS |= dict.fromkeys(["float6_e2m3fn", "float6_e3m2fn", "float8_e4m3"], "bfloat16")


def name_from_path(path: jax.tree_util.KeyPath) -> str:
    """Returns the name under which the leaf at `path` is stored, such as "/params/kernel"."""
    return "/" + "/".join(_quote(trees.path_name((key,))) for key in path)


@functools.lru_cache(4096)
def _quote(key: str) -> str:
    """Returns `key` percent-encoded, so that a slash in it cannot be taken for a separator."""
    return urllib.parse.quote(key, safe="")


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Returns the leaves of `tree` by name, without functions such as an Equinox model has.

    It raises `ValueError` if two leaves would have the same name.
    """
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if _is_code(leaf):
            continue
        name = name_from_path(path)
        if name in leaves:
            raise ValueError(
                f"Two leaves have the path {name}, as with the keys 1 and '1'. Rename one of them."
            )
        leaves[name] = leaf
    return leaves


def _is_code(leaf: Any) -> bool:
    """Whether `leaf` is a callable without state, so that nothing is lost if it is not saved.

    Not every callable is: a data loader may be called for a batch, and hold its position.
    """
    if not callable(leaf) or _is_iterator(leaf):
        return False
    hashes_by_value = type(leaf).__hash__ not in (None, object.__hash__)
    is_frozen = dataclasses.is_dataclass(leaf) and hashes_by_value
    has_fields = getattr(leaf, "__dict__", None) or getattr(leaf, "__slots__", None)
    is_function = hasattr(leaf, "__name__") or isinstance(leaf, functools.partial)
    return is_function or is_frozen or not has_fields


def describe(name: str, leaf: Any) -> Entry:
    """Returns an entry with the `type` of `leaf`, and with its `shape` if it is an array.

    If such a leaf cannot be stored, it raises a `TypeError` that mentions `name`.
    """
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Store its data and its mask as two arrays.")
    if isinstance(leaf, _ARRAYS) and _is_storable_dtype(leaf.dtype):
        return {"type": str(leaf.dtype), "shape": list(leaf.shape)}
    for kind in (*_JSON_SCALARS, bytes, History):
        if isinstance(leaf, kind):
            return {"type": kind.__name__}
    if _is_iterator(leaf):
        return {"type": "iterator"}
    kind_name = f"{leaf.dtype} array" if isinstance(leaf, _ARRAYS) else type(leaf).__name__
    advice = " If it is only code, wrap it in functools.partial." if callable(leaf) else ""
    raise TypeError(
        f"{name} is a {kind_name}, which cannot be stored. Use arrays of numbers, PRNG keys, "
        f"Python numbers, str, bytes, a History or a Grain iterator, as from iter(dataset).{advice}"
    )


@functools.cache
def _is_storable_dtype(dtype: Any) -> bool:
    """Whether `dtype` is of PRNG keys, booleans, or numbers but not timedeltas or long doubles."""
    if _is_key_dtype(dtype):
        return True
    is_number = jnp.issubdtype(dtype, jnp.number) and dtype.char not in "mgG"
    return is_number or dtype == np.bool_


def _is_key_dtype(dtype: Any) -> bool:
    """Whether `dtype` is that of a typed PRNG key."""
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def encode(name: str, leaf: Any) -> tuple[Entry, Any]:
    """Returns the entry of `leaf`, still without a checksum, and the array to store or `None`."""
    entry = describe(name, leaf)
    if "shape" not in entry and isinstance(leaf, _JSON_SCALARS):
        return entry | {"value": leaf}, None
    if entry["type"] == "iterator":
        encoding, leaf = _encode_iterator(name, leaf)
        entry |= encoding
    if isinstance(leaf, History):
        leaf = leaf.to_bytes()
    if isinstance(leaf, bytes):
        leaf = np.frombuffer(leaf, np.uint8)
    elif isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} is abstract, and has no value to store. Pass the array.")
    elif _is_key_dtype(leaf.dtype):
        leaf = jax.random.key_data(leaf)
    elif entry["type"] in _STORED_AS:
        leaf = leaf.astype(jnp.dtype(_STORED_AS[entry["type"]]))
    # In a multi-process run Orbax raises on a process-local jax.Array, but accepts NumPy's.
    if not isinstance(leaf, jax.Array) or (jax.process_count() > 1 and leaf.is_fully_addressable):
        leaf = np.asarray(leaf, leaf.dtype.newbyteorder("="))
    return entry | {"stored": [str(leaf.dtype), list(leaf.shape)]}, leaf


def decode(entry: Entry, array: Any, target: Any) -> Any:
    """Undoes `encode`, and returns a leaf of the same kind as `target`.

    `array` is what was loaded for `entry`, or `None`. For an iterator, the result is the state to
    pass to `target.set_state`.
    """
    if "value" in entry:
        is_array = isinstance(target, _ARRAYS) and not isinstance(target, str)
        return np.array(entry["value"], target.dtype) if is_array else entry["value"]
    if entry["type"] == "iterator":
        return _decode_iterator(entry, array.tobytes(), target)
    if isinstance(target, bytes):
        return array.tobytes()
    if isinstance(target, History):
        return History.from_bytes(array.tobytes())
    if not isinstance(target, _ARRAYS):
        return array.item()
    if isinstance(target, _JAX_ARRAYS) and committed_sharding(target) is None:
        array = jax.device_put(np.asarray(array))  # A copy from the host is uncommitted too.
    dtype: Any = target.dtype
    if _is_key_dtype(dtype):
        return jax.random.wrap_key_data(array, dtype=dtype)
    if array.dtype != dtype:  # It was stored wider, or in the machine's byte order.
        array = array.astype(dtype)
    return array[()] if isinstance(target, np.generic) else array


def stored_shape_and_dtype(entry: Entry) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the shape and the dtype, in native byte order, of the array stored for `entry`."""
    dtype, shape = entry["stored"]
    return tuple(shape), jnp.dtype(dtype).newbyteorder("=")


def sharding_to_load(entry: Entry, target: Any) -> jax.sharding.Sharding | None:
    """Returns the sharding with which to load `entry` for `target`, or `None` for the host.

    That is the sharding of a committed JAX array of the stored shape, and it raises `ValueError` if
    that does not divide the shape. Any other target is loaded on the host. The exception is an
    uncommitted array in a single process on a CPU, which is loaded on the first device.
    """
    if not isinstance(target, _JAX_ARRAYS) or entry["shape"] != list(target.shape):
        return None
    sharding: Any = committed_sharding(target)
    if sharding is None:  # On a CPU, an array that JAX has allocated needs no second copy.
        is_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
        return jax.sharding.make_single_device_sharding(jax.devices()[0]) if is_cpu else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return jax.NamedSharding(jax.sharding.get_mesh(), sharding.spec)
    # This raises if the sharding does not fit. Inside Orbax, the error would be taken for damage.
    sharding.shard_shape(target.shape)
    return sharding


def describe_mismatch(name: str, entry: Entry | None, target: Any, replica_ndim: int) -> str | None:
    """Returns a line that says why `entry` cannot be restored as `target`, or `None` if it can.

    `entry` is `None` if the checkpoint lacks the leaf. `target` may have `replica_ndim` leading
    axes from `pmap` that the stored leaf lacks.
    """
    wanted = describe(name, target)
    if entry is None:
        return f"{name}: not in the checkpoint, but {_format(wanted)} in the target"
    if "shape" in entry and "shape" in wanted:
        shapes = (wanted["shape"], wanted["shape"][replica_ndim:])
        fits = entry["type"] == wanted["type"] and entry["shape"] in shapes
    elif entry.get("shape") == []:  # jit turns a Python number into an array, and the reverse.
        fits = wanted["type"] == _python_type_name(entry["type"])
    elif wanted.get("shape") == [] and entry["type"] == _python_type_name(wanted["type"]):
        fits = _can_represent(target.dtype, entry["value"])
    else:
        fits = entry["type"] == wanted["type"] and ("shape" in entry) == ("shape" in wanted)
    if fits:
        return None
    return f"{name}: {_format(entry)} in the checkpoint, but {_format(wanted)} in the target"


def _python_type_name(dtype: str) -> str | None:
    """Returns "bool", "int" or "float" for the name of such a `dtype`, and otherwise `None`."""
    return next((kind for kind in ("bool", "int", "float") if kind in dtype), None)


def _can_represent(dtype: Any, value: Any) -> bool:
    """Whether `dtype` holds the Python number `value` exactly."""
    if jnp.issubdtype(dtype, jnp.integer):
        return bool(jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        rounded = np.array(value, dtype).item()
        return bool(np.array_equal(rounded, value, equal_nan=True))


def _format(entry: Entry) -> str:
    """Returns `entry` as text for an error message, such as "float32[2, 3]" or "int 640"."""
    if "shape" in entry:
        return f"{entry['type']}{entry['shape']}"
    return f"{entry['type']} {entry['value']!r}" if "value" in entry else entry["type"]


def _is_iterator(leaf: Any) -> bool:
    """Whether `leaf` is an iterator that saves its position as Grain's iterators do."""
    return all(hasattr(leaf, name) for name in ("__next__", "get_state", "set_state"))


def _encode_iterator(name: str, iterator: Any) -> tuple[Entry, bytes]:
    """Returns the keys of an entry that say how the iterator's state is encoded, and its bytes.

    It raises `TypeError` unless that state is bytes or JSON.
    """
    state = iterator.get_state()
    if isinstance(state, bytes):
        return {"json": False}, state
    try:
        return {"json": True, "typed": True}, json.dumps(_tag_containers(state)).encode()
    except TypeError as error:
        raise TypeError(f"{name}: `get_state` must return bytes or JSON. {error}") from None


def _decode_iterator(entry: Entry, data: bytes, iterator: Any) -> Any:
    """Returns the state to give `iterator`, from the `data` that was stored for `entry`."""
    if not entry["json"]:
        return data
    if entry.get("typed"):
        return json.loads(data, object_hook=_untag_container)
    return _restore_key_types(iterator.get_state(), json.loads(data))


def _tag_containers(state: Any) -> Any:
    """Returns `state` with its dicts and tuples tagged, so that JSON keeps their types.

    Plain JSON would turn every key into a string, and a tuple into a list. For example,
    `{1: (2,)}` becomes `{"dict": [[1, {"tuple": [2]}]]}`.
    """
    if isinstance(state, dict):
        return {"dict": [_tag_containers(list(item)) for item in state.items()]}
    if isinstance(state, tuple):
        return {"tuple": _tag_containers(list(state))}
    if isinstance(state, list):
        return [_tag_containers(item) for item in state]
    return state


def _untag_container(tagged: dict[str, list[Any]]) -> Any:
    """Returns the dict or tuple that one JSON object from `_tag_containers` stands for."""
    return dict(tagged["dict"]) if "dict" in tagged else tuple(tagged["tuple"])


def _restore_key_types(like: Any, state: Any) -> Any:
    """Returns `state` with each string key replaced by the key of `like` that it stands for.

    Format 2 stored plain JSON, so the keys' types are taken from a new iterator's state `like`.
    """
    if isinstance(like, dict) and isinstance(state, dict):
        json_keys = json.loads(json.dumps(dict.fromkeys(like)))
        typed_keys = dict(zip(json_keys, like))
        restored = {}
        for key, value in state.items():
            like_value = like.get(typed_keys.get(key))
            restored[typed_keys.get(key, key)] = _restore_key_types(like_value, value)
        return restored
    if isinstance(like, list | tuple) and isinstance(state, list) and len(like) == len(state):
        return list(map(_restore_key_types, like, state))
    return state
