"""The user's function on one chunk, with what it closes over made its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from optax_accum._core.trees import Tree
from optax_accum._jaxpr import draws
from optax_accum._jaxpr.traced import Traced


def trace_chunk(function: Callable[[Any], Tree], chunk: Sequence[Any]) -> tuple[Traced, list[Any]]:
    """Returns a traced function of `(shared, chunk)`, and the `shared` arrays that it captures."""
    traced = Traced.from_function(function, chunk)
    _check_results(traced.result_types, len(chunk[0]))
    if draws.repeated_samples(traced, True):
        raise ValueError(
            "The function of `map_where` draws random numbers, and every chunk would get the same. "
            "Draw them before, or pass a key for each entry: jax.random.split(key, where.shape). "
            "If they are a Linen module's first parameters, call it once before, when "
            "self.is_initializing()."
        )
    # Under `shard_map`, the gradient of a shared array is all-reduced once, after the loop.
    return traced.closure_converted(hoist_marks=True)


def _check_results(types: Tree, size: int) -> None:
    for path, x in jax.tree.leaves_with_path(types):
        if x.shape[:1] != (size,):
            raise ValueError(
                f"For a chunk of {size} entries, the function's result{jax.tree_util.keystr(path)} "
                f"has the shape {x.shape}. Return one value for each entry, on the first axis. "
                "For their total, pass reduction='sum'."
            )
