"""The attention mask of packed rows."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def attention_mask(segment_ids: ArrayLike, prefix_ids: ArrayLike | None = None) -> jax.Array:
    """The causal mask in which a position sees its own segment, and that segment's prefix.

    It has the shape `[packed rows, queries, keys]`. For `jax.nn.dot_product_attention` or Flax, add
    an axis of heads with `mask[:, None]`. Padding sees padding, so no query is without a key.

    Args:
        segment_ids: What the loss gets under `Buckets(pack=True)`.
        prefix_ids: What it gets under `Buckets(prefix=...)`.

    Example:
        >>> import optax_accum as oa
        >>> print(oa.attention_mask([[1, 2, 2, 3]], [[0, 1, 1, 1]])[0].astype(int))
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
    keys, columns = segments[..., None, :], jnp.arange(segments.shape[-1])
    sees = segments[..., None] == keys
    if prefix_ids is not None:
        sees |= (jnp.asarray(prefix_ids)[..., None] == keys) & (keys != 0)
    return sees & (columns[:, None] >= columns)
