"""The attention mask of packed rows."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike


def attention_mask(segment_ids: ArrayLike, prefix_ids: ArrayLike | None = None) -> jax.Array:
    """Returns the causal mask in which a position sees its own segment and all its ancestors.

    The mask has the shape `[packed rows, queries, keys]`. For `jax.nn.dot_product_attention` or
    Flax, add an axis of heads with `mask[:, None]`. Padding sees padding, so no query is without a
    key.

    Args:
        segment_ids: `[packed rows, positions]`, what the model gets under `Buckets(pack=True)`.
        prefix_ids: What it gets under `Buckets(prefix=True)`: the segment of each position's
            parent, or 0. The segments are in depth-first order.

    Example:
        >>> import optax_accum as oa
        >>> print(oa.attention_mask([[1, 2, 3, 4]], [[0, 1, 2, 1]])[0].astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [1 1 1 0]
         [1 0 0 1]]
    """
    segments = jnp.asarray(segment_ids)
    if not segments.ndim or (
        prefix_ids is not None and jnp.asarray(prefix_ids).shape != segments.shape
    ):
        raise ValueError(
            f"segment_ids has the shape {segments.shape}, but it needs an axis of positions, and "
            "prefix_ids the same shape. Pass both as the loss gets them, or cut both alike."
        )
    columns = jnp.arange(segments.shape[-1], dtype=jnp.int32)
    queries, keys = segments[..., None], segments[..., None, :]
    is_earlier = columns[:, None] >= columns
    if prefix_ids is None:
        return (queries == keys) & is_earlier
    # In depth-first order, a key is seen up to the end of its subtree. That is the first later
    # segment whose parent comes before the key's own segment.
    parents = jnp.asarray(prefix_ids)[..., None]
    leaves_subtree = (queries != keys) & (queries != 0) & (parents < keys)
    ends = jnp.where(leaves_subtree & is_earlier, columns[:, None], len(columns)).min(-2)
    # Without the barrier, the compiler may repeat that search for each query.
    is_inside = columns[:, None] < lax.optimization_barrier(ends)[..., None, :]
    return ((queries == keys) | (is_inside & (queries != 0) & (keys != 0))) & is_earlier
