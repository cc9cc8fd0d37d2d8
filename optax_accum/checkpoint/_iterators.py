"""The position of a data iterator, as bytes."""

import json
from typing import Any

from optax_accum.checkpoint._manifest import Entry


def is_iterator(leaf: Any) -> bool:
    """Whether it saves its position as Grain's iterators do."""
    return all(hasattr(leaf, name) for name in ("__next__", "get_state", "set_state"))


def encode(name: str, iterator: Any) -> tuple[Entry, bytes]:
    state = iterator.get_state()
    if isinstance(state, bytes):
        return {"json": False}, state
    try:
        return {"json": True, "typed": True}, json.dumps(_typed(state)).encode()
    except TypeError as error:
        raise TypeError(f"{name}: `get_state` must return bytes or JSON. {error}") from None


def decode(entry: Entry, data: bytes, iterator: Any) -> Any:
    """The state to give `iterator`."""
    if not entry["json"]:
        return data
    if entry.get("typed"):
        return json.loads(data, object_hook=lambda x: dict(x["dict"]) if "dict" in x else _tuple(x))
    return _with_keys_of(iterator.get_state(), json.loads(data))


def _typed(state: Any) -> Any:
    """Plain JSON would turn every key into a string, and a tuple into a list."""
    if isinstance(state, dict):
        return {"dict": [_typed(list(item)) for item in state.items()]}
    if isinstance(state, tuple):
        return {"tuple": _typed(list(state))}
    return list(map(_typed, state)) if isinstance(state, list) else state


def _tuple(stored: dict[str, list[Any]]) -> tuple[Any, ...]:
    return tuple(stored["tuple"])


def _with_keys_of(like: Any, state: Any) -> Any:
    """Format 2 stored plain JSON, so the keys' types are taken from a new iterator's state."""
    if isinstance(like, dict) and isinstance(state, dict):
        keys = dict(zip(json.loads(json.dumps(dict.fromkeys(like))), like))
        return {keys.get(k, k): _with_keys_of(like.get(keys.get(k)), x) for k, x in state.items()}
    if isinstance(like, list | tuple) and isinstance(state, list) and len(like) == len(state):
        return list(map(_with_keys_of, like, state))
    return state
