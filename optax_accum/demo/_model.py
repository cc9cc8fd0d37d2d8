"""A small byte-level transformer, which computes in the dtype of its parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from optax_accum.demo._text import PAD, START

WIDTH, LAYERS, HEADS = 64, 2, 2


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, segment_ids: jax.Array) -> jax.Array:
        qkv = nn.Dense(3 * WIDTH)(nn.LayerNorm()(x)).reshape(*x.shape[:2], 3 * HEADS, -1)
        q, k, v = jnp.split(qkv, 3, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
        # ALiBi: each head prefers near bytes, at a slope of its own. It needs no positions.
        distance = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
        seen = (distance >= 0) & (segment_ids[:, None, :, None] == segment_ids[:, None, None, :])
        bias = jnp.where(seen, -distance * 0.2 ** jnp.arange(HEADS)[:, None, None], -1e9)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores + bias).astype(x.dtype), v)
        x += nn.Dense(WIDTH)(mixed.reshape(x.shape))
        return x + nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
        x = nn.Embed(START + 1, WIDTH, name="embed")(tokens)
        for index in range(LAYERS):
            x = Block(name=f"block{index}")(x, segment_ids)
        return nn.Dense(START, name="head")(nn.LayerNorm(name="norm")(x))


def packed_loss(
    params: optax.Params, rows: jax.Array, *, segment_ids: jax.Array, positions: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The mean loss a byte, and the number of bytes."""
    tokens, segments = jnp.maximum(rows, 0), segment_ids[:, :-1]
    logits = Transformer().apply({"params": params}, tokens[:, :-1], segments)
    mask = (segment_ids[:, 1:] == segments) & (segments != 0)  # No label is another paragraph's.
    labels = jnp.where(mask, tokens[:, 1:], 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(jnp.asarray(logits, "float32"), labels)
    return jnp.sum(losses, where=mask) / jnp.maximum(mask.sum(), 1), mask.sum()


def loss_fn(params: optax.Params, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same for padded rows."""
    return packed_loss(params, rows, segment_ids=rows != PAD, positions=None)
