"""The public function `map_where`, the checks of its arguments, and its trace for one chunk."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_accum._devices import array_types
from optax_accum._jaxpr import random_samples
from optax_accum._jaxpr.traced import Traced
from optax_accum._ops.map_where.blocks import Blocks
from optax_accum._ops.map_where.passes import Passes
from optax_accum._util import checks, trees
from optax_accum._util.trees import Tree


@jax.named_scope("map_where")
def map_where(
    function: Callable[..., Tree],
    *arrays: Tree,
    where: ArrayLike | None = None,
    chunk_size: int,
    reduction: Literal["sum"] | None = None,
) -> Tree:
    """Applies `function` to the entries that `where` selects, a chunk at a time.

    It equals the following, but works under `jax.jit`, and holds only one chunk's temporaries,
    also in the backward pass:

        values = function(*(x[where] for x in arrays))
        result = jnp.zeros(where.shape + values.shape[1:]).at[where].set(values)

    The number of chunks follows `where` inside one compiled program. What is left out never
    matters, even if it is NaN. It has first derivatives in reverse mode, such as `jax.grad`'s.

    Args:
        function: It gets each array with one leading axis of entries, and must treat each entry by
            itself. It returns a tree of arrays with the same leading axis. It may close over
            parameters and modules, whose gradients are added up in float32. For random numbers,
            pass a key for each entry among the `arrays`. Drawing the same numbers in every chunk
            raises `ValueError`.
        *arrays: Arrays, or trees of them, whose shapes begin with that of `where`.
        where: A boolean array. By default everything is selected, and the array with the fewest
            axes, such as the labels, gives the shape. If all have as many, their first axis does.
        chunk_size: How many entries a device takes at a time.
        reduction: With `"sum"`, the result is the total over the entries, in at least float32.
            If it has only one floating-point number, that is faster than adding them up yourself.

    Returns:
        The function's values, with the shape of `where` in front and zeros where that is false.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> head, hidden = jnp.zeros((8, 100)), jnp.ones((2, 3, 8))
        >>> labels = jnp.array([[-100, 4, 7], [-100, -100, 9]])
        >>> def token_loss(hidden, labels):
        ...     return optax.softmax_cross_entropy_with_integer_labels(hidden @ head, labels)
        >>> losses = oa.map_where(token_loss, hidden, labels, where=labels != -100, chunk_size=2)
        >>> print(losses.astype(int))
        [[0 4 4]
         [0 0 4]]
    """
    if checks.is_traced(chunk_size):
        raise TypeError("`chunk_size` sets a shape, so it cannot be traced. Pass a Python int.")
    checks.check_count("chunk_size", chunk_size)
    if reduction not in ("sum", None):
        raise ValueError(
            f"reduction={reduction!r} is unknown. Pass 'sum' or None. For a mean, divide the sum "
            "by where.sum()."
        )
    arrays, where = _checked(arrays, where)
    leaves = jax.tree.leaves(arrays)
    # Under `shard_map`, all arguments vary along an axis if one of them does.
    varying = frozenset().union(*map(array_types.varying_axes, (where, *leaves)))
    where, *leaves = (array_types.add_varying(x, varying) for x in (where, *leaves))

    blocks = Blocks.from_arrays(where, leaves)
    entries = [blocks.split(x) for x in leaves]
    selection = blocks.select(where, int(chunk_size))
    chunk = selection.take(entries, 0)  # Only its types are read.
    traced, shared = _trace_chunk(lambda x: function(*trees.unflatten_like(arrays, x)), chunk)
    results = Passes(traced, adds_up=reduction == "sum")(selection, shared, entries)
    return trees.unflatten_like(
        traced.result_types, results if reduction else map(blocks.merge, results)
    )


def _checked(arrays: tuple[Tree, ...], where: Any) -> tuple[tuple[Tree, ...], jax.Array]:
    """Returns `arrays` and `where` as JAX arrays, or raises if their shapes do not agree.

    A `where` of `None` becomes all true.
    """
    named = {
        f"arrays{jax.tree_util.keystr(path)}": x for path, x in jax.tree.leaves_with_path(arrays)
    }
    for name, x in named.items() or [("what follows the function", None)]:
        if not getattr(x, "shape", ()):
            raise TypeError(
                f"`map_where` takes arrays with one entry for each of `where`, but {name} is "
                f"{x!r:.60}. Let the function close over what all entries share."
            )
    if where is None:
        fewest = min(named.values(), key=np.ndim)
        alike = all(x.ndim == fewest.ndim for x in named.values())
        where, origin = np.ones(fewest.shape[: 1 if alike else None], bool), "the entries have"
    else:
        where, origin = jnp.asarray(where), "`where` has"
    if where.dtype != bool or not where.ndim:
        raise TypeError(
            f"`where` is {where.dtype}{list(where.shape)}. Pass a boolean for each entry, as in "
            "where=labels != -100."
        )
    for name, x in named.items():
        if x.shape[: where.ndim] != where.shape:
            raise ValueError(
                f"{name} has the shape {x.shape}, but {origin} {where.shape}. Pass a `where` whose "
                "shape every array begins with, and let the function close over any other array."
            )
    return jax.tree.map(jnp.asarray, arrays), jnp.asarray(where)


def _trace_chunk(function: Callable[[Any], Tree], chunk: Sequence[Any]) -> tuple[Traced, list[Any]]:
    """Returns a traced function of `(shared, chunk)`, and the `shared` arrays that it captures.

    It raises `ValueError` if a result lacks the chunk's first axis, or if every chunk would draw
    the same random numbers.
    """
    traced = Traced.from_function(function, chunk)
    _check_results(traced.result_types, len(chunk[0]))
    if random_samples.repeated_samples(traced, True):
        raise ValueError(
            "The function of `map_where` draws random numbers, and every chunk would get the same. "
            "Draw them before, or pass a key for each entry: jax.random.split(key, where.shape). "
            "If they are a Linen module's first parameters, call it once before, when "
            "self.is_initializing()."
        )
    # Under `shard_map`, the gradient of a shared array is all-reduced once, after the loop.
    return traced.closure_converted(hoist_marks=True)


def _check_results(types: Tree, size: int) -> None:
    """Raises `ValueError` unless each result has a first axis of the chunk's `size`."""
    for path, x in jax.tree.leaves_with_path(types):
        if x.shape[:1] != (size,):
            raise ValueError(
                f"For a chunk of {size} entries, the function's result{jax.tree_util.keystr(path)} "
                f"has the shape {x.shape}. Return one value for each entry, on the first axis. "
                "For their total, pass reduction='sum'."
            )
