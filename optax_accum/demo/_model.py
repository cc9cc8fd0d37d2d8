"""A small byte-level transformer, which computes in the dtype of its parameters, and its loss.

A packed row holds several paragraphs. Its `segment_ids` tell them apart, with 0 for padding:

    tokens       START  H  i  START  o  PAD
    segment_ids  1      1  1  2      2  0

A token attends only to its own segment, and predicts the next token only within that segment.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from optax_accum.demo._text import PAD, START

WIDTH = 64
LAYERS = 2
HEADS = 2


class Block(nn.Module):
    """One pre-norm transformer layer: causal self-attention, and then a feed-forward network."""

    @nn.compact
    def __call__(self, x: jax.Array, segment_ids: jax.Array) -> jax.Array:
        """Maps `[rows, length, WIDTH]` to the same shape. `segment_ids` is `[rows, length]`."""
        # Flax numbers the layers in the order of their creation, and checkpoints hold those names.
        to_qkv = nn.Dense(3 * WIDTH)
        attention_output = nn.Dense(WIDTH)
        mlp_output = nn.Dense(WIDTH)
        mlp_hidden = nn.Dense(4 * WIDTH)

        qkv = to_qkv(nn.LayerNorm()(x))
        qkv = qkv.reshape(*x.shape[:2], 3 * HEADS, -1)
        queries, keys, values = jnp.split(qkv, 3, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys).astype(jnp.float32)
        scores *= queries.shape[-1] ** -0.5
        probabilities = nn.softmax(scores + _attention_bias(segment_ids)).astype(x.dtype)
        attended = jnp.einsum("bhqk,bkhd->bqhd", probabilities, values)
        x += attention_output(attended.reshape(x.shape))

        hidden = nn.relu(mlp_hidden(nn.LayerNorm()(x)))
        return x + mlp_output(hidden)


class Transformer(nn.Module):
    """A decoder that predicts the next byte."""

    @nn.compact
    def __call__(self, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
        """Returns `[rows, length, 256]` logits for `[rows, length]` tokens and segment ids."""
        x = nn.Embed(START + 1, WIDTH, name="embed")(tokens)
        for index in range(LAYERS):
            x = Block(name=f"block{index}")(x, segment_ids)
        x = nn.LayerNorm(name="norm")(x)
        return nn.Dense(START, name="head")(x)


def packed_loss(
    params: optax.Params, rows: jax.Array, *, segment_ids: jax.Array, positions: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean cross-entropy per predicted byte, and the number of those bytes.

    `rows` and `segment_ids` are `[rows, length]`. `make_step` also passes `positions` when it
    packs, but this model does not need them.
    """
    tokens = jnp.maximum(rows, 0)  # `PAD` is not a valid index of the embedding.
    input_segments = segment_ids[:, :-1]
    logits = Transformer().apply({"params": params}, tokens[:, :-1], input_segments)
    has_label = (segment_ids[:, 1:] == input_segments) & (input_segments != 0)
    labels = jnp.where(has_label, tokens[:, 1:], 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(jnp.asarray(logits, "float32"), labels)
    label_count = has_label.sum()
    return jnp.sum(losses, where=has_label) / jnp.maximum(label_count, 1), label_count


def loss_fn(params: optax.Params, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the mean loss and the number of bytes for padded, unpacked `[rows, length]` rows."""
    return packed_loss(params, rows, segment_ids=rows != PAD, positions=None)


def _attention_bias(segment_ids: jax.Array) -> jax.Array:
    """Returns the `[rows, HEADS, length, length]` bias of the scores for `[rows, length]` ids.

    It masks later tokens and other segments. Elsewhere it is ALiBi: each head penalizes distance
    with a different slope, so the model needs no position embedding.
    """
    indices = jnp.arange(segment_ids.shape[1])
    distance = indices[:, None] - indices
    same_segment = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    slopes = 0.2 ** jnp.arange(HEADS)[:, None, None]
    return jnp.where((distance >= 0) & same_segment, -distance * slopes, -1e9)
