"""SmolLM2-135M in plain JAX, and real text for it. It needs the `notebooks` extra."""

import re
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

NAME, LAYERS, HEAD, PAD = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 64, 0


def load(dtype: Any) -> dict[str, Any]:
    tensors = load_file(hf_hub_download(NAME, "model.safetensors"))
    parts = [x.removeprefix("model.layers.0.") for x in tensors if x.startswith("model.layers.0.")]
    layers = {
        part: jnp.stack([tensors.pop(f"model.layers.{i}.{part}") for i in range(LAYERS)])
        for part in parts
    }
    ends = {"embed": tensors["model.embed_tokens.weight"], "gain": tensors["model.norm.weight"]}
    return optax.tree.cast(ends | {"layers": layers}, dtype)


def paragraphs(rows: int, length: int) -> np.ndarray:
    """Random paragraphs of Python's reference manual, cut or padded to `length` tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()
    found = {" ".join(x.split()) for x in re.split(r"\n\s*\n", "\n\n".join(topics.values()))}
    texts = np.random.default_rng(0).permutation(sorted(x for x in found if len(x) > 60))
    batch = np.full((rows, length), PAD, np.int32)
    for row, text in zip(batch, texts):
        tokens = tokenizer.encode(str(text)).ids[:length]
        row[: len(tokens)] = tokens
    return batch


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * gain


def _rotate(x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e5 ** -(jnp.arange(0, HEAD, 2) / HEAD)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _layer(x: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[f"{name}_proj.weight"].T

    y = _norm(x, weights["input_layernorm.weight"])
    q, k, v = (dense(y, f"self_attn.{name}").reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    mixed = jax.nn.dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True)
    x += dense(mixed.reshape(x.shape), "self_attn.o")
    y = _norm(x, weights["post_attention_layernorm.weight"])
    return x + dense(jax.nn.silu(dense(y, "mlp.gate")) * dense(y, "mlp.up"), "mlp.down"), None


def mean_loss(params: dict[str, Any], tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, _ = jax.lax.scan(_layer, params["embed"][tokens[:, :-1]], params["layers"])
    logits = (_norm(x, params["gain"]) @ params["embed"].T).astype(jnp.float32)
    labels = tokens[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(where=labels != PAD), (labels != PAD).sum()
