"""Causal attention on packed rows and prefix trees, without a square mask.

The queries are split into blocks. A block can see its own keys, and the ancestors of its first
position, of which there are fewer than `max_length`. So each block gets a short list of keys:

    segment_ids    1 1 1 2 | 2 2 3 3 | 3 4 4 4       prefix_ids: 1 for segments 2 and 3
    queries        0 1 2 3 | 4 5 6 7 | 8 9 10 11
    earlier keys   none    | 0 1 2 3 | 0 1 2 6 7

One call of `jax.nn.dot_product_attention` then takes the blocks as its batch. All shapes are
static, any of its kernels serves, and autodiff needs no rule of ours.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_accum._devices.array_types import with_auto_axes
from optax_accum._ops.ancestry import Ancestry, earlier_keys, visibility
from optax_accum._util import checks
from optax_accum._util.trees import Tree, widen

# These options of `jax.nn.dot_product_attention` refer to columns, which the blocks rearrange.
_BY_COLUMN = ("bias", "mask", "query_seq_lengths", "key_value_seq_lengths", "local_window_size")
# The numbers of queries and keys in a block are multiples of this. cuDNN needs them to be even.
_ALIGNMENT = 16


def attention_mask(
    segment_ids: ArrayLike, prefix_ids: ArrayLike | None = None, *, window: int | None = None
) -> jax.Array:
    """Returns the causal mask in which a position sees its own segment and all its ancestors.

    The mask has the shape `[packed rows, queries, keys]`. For `jax.nn.dot_product_attention` or
    Flax, add an axis of heads with `mask[:, None]`. Padding sees padding, so no query is without a
    key. The mask grows with the square of the width, so prefer `attention` for wide rows.

    Args:
        segment_ids: `[packed rows, positions]`, what the model gets under `Buckets(pack=True)`.
        prefix_ids: What it gets under `Buckets(prefix=True)`: the segment of each position's
            parent, or 0. The segments are in depth-first order.
        window: The number of keys that a query sees, itself included. It counts along the query's
            own sequence, so it skips other branches of a tree. `None` is no limit.

    Example:
        >>> import optax_accum as oa
        >>> print(oa.attention_mask([[1, 2, 3, 4]], [[0, 1, 2, 1]])[0].astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [1 1 1 0]
         [1 0 0 1]]
        >>> print(oa.attention_mask([[1, 2, 3, 4]], [[0, 1, 2, 1]], window=2)[0].astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [0 1 1 0]
         [1 0 0 1]]
    """
    segment_ids, prefix_ids = _as_ids(segment_ids, prefix_ids)
    if window is not None:
        checks.check_count("window", window)
    sharding = jax.typeof(segment_ids).sharding
    mask_sharding = sharding.update(spec=jax.P(*sharding.spec, None))
    square_mask = with_auto_axes(_square_mask, sharding.mesh, mask_sharding)
    return square_mask(segment_ids, prefix_ids, window)


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segment_ids: ArrayLike,
    prefix_ids: ArrayLike | None = None,
    *,
    max_length: int | None = None,
    window: int | None = None,
    **options: Any,
) -> Any:
    """Causal attention on packed rows, at a cost of their width times `max_length`.

    At every real position, it equals this code, whose cost is the square of the width:

        mask = attention_mask(segment_ids, prefix_ids, window=window)
        jax.nn.dot_product_attention(query, key, value, mask=mask[:, None], **options)

    It runs that very code where the rows are too narrow to gain from blocks. The output at padding
    is finite, and depends on padding only.

    Args:
        query: `[packed rows, positions, heads, features]`.
        key: `[packed rows, positions, key heads, features]`. The key heads divide the heads.
        value: Like `key`.
        segment_ids: `[packed rows, positions]`, what the model gets under `Buckets(pack=True)`.
            0 is padding. Only padding may lie between two positions of one segment.
        prefix_ids: What it gets under `Buckets(prefix=True)`, as in `attention_mask`.
        max_length: The most positions that any one sequence has, with its prefix. The width of the
            batch before packing is always enough. `None` is the packed width. If the value is too
            small, a query that would lose a key gives NaN.
        window: The number of keys that a query sees, itself included. It counts along the query's
            own sequence. Without `prefix_ids`, it bounds the cost as `max_length` does.
        **options: Passed on to `jax.nn.dot_product_attention`: `scale`, `implementation` and
            `return_residual`. Those that refer to columns, such as `bias`, raise `ValueError`.

    Returns:
        An array like `query`. With `return_residual=True`, also the log-sum-exp of the scores.

    Example:
        >>> import jax.numpy as jnp, optax_accum as oa
        >>> value = jnp.arange(4.0).reshape(1, 4, 1, 1)
        >>> query = key = jnp.zeros_like(value)  # Each query then averages the values that it sees.
        >>> print(oa.attention(query, key, value, [[1, 1, 2, 2]], max_length=2).ravel())
        [0.  0.5 2.  2.5]
    """
    query, key, value = jnp.asarray(query), jnp.asarray(key), jnp.asarray(value)
    segment_ids, prefix_ids = _as_ids(segment_ids, prefix_ids)
    _check_shapes(query, key, value, segment_ids)
    _check_static_count("max_length", max_length)
    _check_static_count("window", window)
    options = _without_masking(options)

    width = segment_ids.shape[-1]
    most_keys = width if max_length is None else int(max_length)
    # After a branch, a query's window reaches keys that the query before it had left behind.
    if window is not None and prefix_ids is None:
        most_keys = min(most_keys, int(window))
    block_size, earlier_count = _block_shape(most_keys)
    if _square_is_cheaper(width, block_size, earlier_count, options.get("implementation")):
        attend = functools.partial(_attend_whole_rows, window=window, options=options)
    else:
        attend = functools.partial(
            _attend_in_blocks,
            block_size=block_size,
            earlier_count=earlier_count,
            window=window,
            options=options,
        )

    sharding = jax.typeof(query).sharding
    out_sharding: Tree = sharding
    if options.get("return_residual"):  # The log-sum-exp has no axis of features.
        out_sharding = sharding, sharding.update(spec=jax.P(*sharding.spec[:-1]))
    with jax.named_scope("packed_attention"):
        attend_on_mesh = with_auto_axes(attend, sharding.mesh, out_sharding)
        return attend_on_mesh(query, key, value, segment_ids, prefix_ids)


def _block_shape(most_keys: int) -> tuple[int, int]:
    """Returns the number of queries in a block, and of the earlier keys that it gets.

    Each query pays for the scores of `earlier + block` keys, and for `earlier / block` copies of a
    key and a value. That sum is least if the block grows with the square root of `most_keys`.
    """
    block_size = max(64, 2 ** round(math.log2(8 * math.sqrt(most_keys))))
    return block_size, _round_up(max(most_keys - 1, 1), _ALIGNMENT)


def _square_is_cheaper(
    width: int, block_size: int, earlier_count: int, implementation: str | None
) -> bool:
    """Whether a square mask costs less than blocks, by the number of scores that each computes."""
    # cuDNN skips the half of a square that lies above the diagonal.
    square = width * width / (2 if implementation == "cudnn" else 1)
    return square <= _round_up(width, block_size) * (earlier_count + block_size)


def _attend_whole_rows(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array,
    prefix_ids: jax.Array | None,
    *,
    window: int | None,
    options: dict[str, Any],
) -> Tree:
    """Computes `attention` with one square mask for each row, for checked arguments.

    `options` go to `jax.nn.dot_product_attention`, whose array or pair of arrays is returned.
    """
    width = segment_ids.shape[1]
    multiple = 2 if options.get("implementation") == "cudnn" else 1
    query, key, value, segment_ids, prefix_ids = _pad_positions(
        (query, key, value, segment_ids, prefix_ids), multiple
    )
    mask = _square_mask(segment_ids, prefix_ids, window)[:, None]
    outputs = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, **options)
    return jax.tree.map(lambda x: x[:, :width], outputs)


def _attend_in_blocks(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array,
    prefix_ids: jax.Array | None,
    *,
    block_size: int,
    earlier_count: int,
    window: int | None,
    options: dict[str, Any],
) -> Tree:
    """Computes `attention` in blocks of `block_size` queries, for checked arguments.

    Each block sees its own keys and up to `earlier_count` earlier ones. `options` go to
    `jax.nn.dot_product_attention`, whose array or pair of arrays is returned.
    """
    rows, width = segment_ids.shape
    query, key, value, segment_ids, prefix_ids = _pad_positions(
        (query, key, value, segment_ids, prefix_ids), block_size
    )
    columns, mask, loses_key = _block_layout(
        segment_ids, prefix_ids, block_size, earlier_count, window
    )

    def split(x: jax.Array) -> jax.Array:
        """From `[rows, positions, ...]` to `[rows * blocks, block_size, ...]`."""
        return x.reshape(-1, block_size, *x.shape[2:])

    def with_earlier(x: jax.Array) -> jax.Array:
        """From `[rows, positions, ...]` to `[rows * blocks, earlier_count + block_size, ...]`."""
        # In float32, since the backward pass adds up a key's gradients from all blocks that see it.
        gather = jax.vmap(lambda row, index: row.at[index].get(mode="fill", fill_value=0))
        earlier = gather(widen(x), columns).astype(x.dtype)
        return jnp.concatenate([earlier.reshape(-1, *earlier.shape[2:]), split(x)], axis=1)

    def join(x: jax.Array) -> jax.Array:
        """From `[rows * blocks, block_size, ...]` to `[rows, width, ...]`."""
        # A product, so that the gradient is NaN as well.
        factor = jnp.where(split(loses_key), jnp.nan, 1).astype(x.dtype)
        x = x * jnp.expand_dims(factor, range(2, x.ndim))
        return x.reshape(rows, -1, *x.shape[2:])[:, :width]

    mask = mask.reshape(-1, 1, *mask.shape[2:])
    outputs = jax.nn.dot_product_attention(
        split(query), with_earlier(key), with_earlier(value), mask=mask, **options
    )
    return jax.tree.map(join, outputs)


@jax.jit
def _square_mask(
    segment_ids: jax.Array, prefix_ids: jax.Array | None, window: int | None
) -> jax.Array:
    """Returns the `[..., queries, keys]` mask of `attention_mask`, for checked arguments."""
    if prefix_ids is None and window is None:
        is_earlier = jnp.tri(segment_ids.shape[-1], dtype=bool)
        is_same = segment_ids[..., :, None] == segment_ids[..., None, :]
        return is_same & jnp.broadcast_to(is_earlier, is_same.shape)
    describe = Ancestry.from_segments
    for _ in segment_ids.shape[:-1]:
        describe = jax.vmap(describe)
    positions = describe(segment_ids, prefix_ids)
    return visibility(positions, positions, window)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _block_layout(
    segment_ids: jax.Array,
    prefix_ids: jax.Array | None,
    block_size: int,
    earlier_count: int,
    window: int | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Works out the keys of each block, for ids `[rows, blocks * block_size]`.

    Returns:
        The columns of the earlier keys, `[rows, blocks, earlier_count]`; the mask,
        `[rows, blocks, block_size, earlier_count + block_size]`; and for each position, whether it
        is real and lacks a key that it should see.
    """

    def one_row(segment_ids: jax.Array, prefix_ids: jax.Array | None) -> tuple[jax.Array, ...]:
        row, is_real = Ancestry.from_segments(segment_ids, prefix_ids), segment_ids != 0
        columns = earlier_keys(row, is_real, block_size, earlier_count)
        queries = jax.tree.map(lambda x: x.reshape(-1, block_size), row)
        keys = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), row.take(columns), queries)
        mask = visibility(queries, keys, window)
        needed = row.depth + 1 if window is None else jnp.minimum(row.depth + 1, window)
        return columns, mask, is_real & (mask.sum(-1, jnp.int32).ravel() < needed)

    columns, mask, loses_key = jax.vmap(one_row)(segment_ids, prefix_ids)
    return columns, mask, loses_key


def _pad_positions(arrays: Tree, multiple: int) -> Tree:
    """Appends zeros to each `[rows, positions, ...]`, up to a multiple of `multiple` positions."""

    def pad(x: jax.Array) -> jax.Array:
        extra = -x.shape[1] % multiple
        return jnp.pad(x, [(0, 0), (0, extra), *[(0, 0)] * (x.ndim - 2)]) if extra else x

    return jax.tree.map(pad, arrays)


def _round_up(count: int, multiple: int) -> int:
    """Returns the least multiple of `multiple` that is at least `count`."""
    return count + -count % multiple


def _as_ids(
    segment_ids: ArrayLike, prefix_ids: ArrayLike | None
) -> tuple[jax.Array, jax.Array | None]:
    """Returns both as arrays of one shape, or raises."""
    segments = jnp.asarray(segment_ids)
    prefixes = None if prefix_ids is None else jnp.asarray(prefix_ids)
    if not segments.ndim or (prefixes is not None and prefixes.shape != segments.shape):
        also = "" if prefixes is None else f" and prefix_ids {prefixes.shape}"
        raise ValueError(
            f"segment_ids has the shape {segments.shape}{also}, but they need an axis of "
            "positions, and the same shape. Pass both as the model gets them, or slice both alike."
        )
    return segments, prefixes


def _check_shapes(
    query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array
) -> None:
    """Raises `ValueError` unless all three are `[rows, positions, heads, features]`.

    `segment_ids` is `[rows, positions]`, and the heads of `key` and `value` divide those of
    `query`.
    """
    if query.ndim != 4 or key.ndim != 4 or key.shape != value.shape:
        fix = "Pass each of the three as [rows, positions, heads, features], and value like key."
    elif not query.shape[:2] == key.shape[:2] == segment_ids.shape:
        fix = (
            "All must begin with the same [rows, positions]. If you slice the tokens, slice the "
            "ids alike. If the heads come before the positions, swap those two axes."
        )
    elif query.shape[3] != key.shape[3] or query.shape[2] % key.shape[2]:
        fix = "A query needs as many features as a key, and a multiple of its heads."
    else:
        return
    raise ValueError(
        f"query has the shape {query.shape}, key {key.shape}, value {value.shape} and segment_ids "
        f"{segment_ids.shape}. {fix}"
    )


def _check_static_count(name: str, count: int | None) -> None:
    """Raises unless `count` is `None`, or a positive integer that is known while tracing."""
    if checks.is_traced(count):
        raise TypeError(
            f"{name} is a traced value, but it decides the shapes of arrays. Pass a Python int."
        )
    if count is not None:
        checks.check_count(name, count)


def _without_masking(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the `options` for `jax.nn.dot_product_attention`, without those that mask.

    `is_causal=True` and a value of `None` are dropped. A `bias`, a `mask`, sequence lengths, a
    `local_window_size` or `is_causal=False` raises `ValueError`.
    """
    if not options.get("is_causal", True):
        raise ValueError("is_causal=False cannot be met: `attention` is always causal.")
    for name in _BY_COLUMN:
        if options.get(name) is not None:
            fix = "Pass window=" if name == "local_window_size" else "Leave it out"
            raise ValueError(
                f"{name}= refers to the columns of a packed row, which `attention` rearranges. "
                f"{fix}, or call jax.nn.dot_product_attention with `attention_mask`."
            )
    return {name: x for name, x in options.items() if name not in (*_BY_COLUMN, "is_causal")}
