"""A plain decoder, with its layers scanned or unrolled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

PAD = -1
# What a caller does to the activations, such as to constrain their sharding.
Pin = Callable[[jax.Array], jax.Array]
# A function of the queries, keys and values.
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)


class Size(NamedTuple):
    vocabulary: int
    width: int
    layers: int


def init(size: Size, scanned: bool) -> dict[str, Any]:
    width = size.width
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    keys = jax.random.split(jax.random.key(0), 5)
    layers: Any = {
        name: 0.02 * jax.random.normal(key, (size.layers, rows * width, columns * width))
        for key, (name, (rows, columns)) in zip(keys, shapes.items())
    }
    if not scanned:
        layers = [{name: x[i] for name, x in layers.items()} for i in range(size.layers)]
    return {"embed": 0.02 * jax.random.normal(keys[4], (size.vocabulary, width)), "layers": layers}


def _block(
    x: jax.Array, layer: dict[str, jax.Array], pin: Pin, attend: Attend
) -> tuple[jax.Array, None]:
    qkv = pin(jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], -1, 32)
    mixed = attend(*jnp.split(qkv, 3, axis=2))
    x = pin(x + mixed.reshape(x.shape) @ layer["out"])
    return pin(x + pin(jax.nn.gelu(jax.nn.standardize(x) @ layer["up"])) @ layer["down"]), None


def hidden(
    params: dict[str, Any], tokens: jax.Array, pin: Pin = lambda x: x, attend: Attend = causal
) -> jax.Array:
    x = pin(params["embed"][jnp.maximum(tokens, 0)])
    if isinstance(params["layers"], list):
        for layer in params["layers"]:
            x, _ = _block(x, layer, pin, attend)
    else:
        x, _ = jax.lax.scan(lambda x, layer: _block(x, layer, pin, attend), x, params["layers"])
    return jax.nn.standardize(x)


def summed_loss(
    params: dict[str, Any], rows: jax.Array, pin: Pin = lambda x: x
) -> tuple[jax.Array, jax.Array]:
    """The loss summed over the tokens of `rows[:, 1:]`, and their number."""
    return next_token(params, hidden(params, rows[:, :-1], pin), rows[:, 1:], pin)


def next_token(
    params: Any, x: jax.Array, labels: jax.Array, pin: Pin = lambda x: x
) -> tuple[jax.Array, jax.Array]:
    logits = pin(x @ params["embed"].T).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return jnp.sum(losses, where=labels != PAD), jnp.sum(labels != PAD)


def summed_packed_loss(params: Any, rows: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    same = ids[:, None, :-1, None] == ids[:, None, None, :-1]
    labels = jnp.where((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != 0), rows[:, 1:], PAD)
    attend = functools.partial(causal, mask=same)
    return next_token(params, hidden(params, rows[:, :-1], attend=attend), labels)


def mean_loss(
    params: dict[str, Any], rows: jax.Array, segment_ids: Any = None, positions: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The model has no position embeddings."""
    if segment_ids is None:
        total, tokens = summed_loss(params, rows)
    else:
        total, tokens = summed_packed_loss(params, rows, segment_ids)
    return total / jnp.maximum(tokens, 1), tokens
