"""Two models to train on Python's reference manual."""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_accum.demo import _model, _text

PAD = _text.PAD


class Task(NamedTuple):
    """`init(seed)` gives float32 parameters. `loss_fn` gives a mean loss and its tokens."""

    init: Callable[[int], Any]
    loss_fn: Callable[[Any, jax.Array], tuple[jax.Array, jax.Array]]
    rows: np.ndarray
    held_out: np.ndarray
    rates: tuple[float, ...]
    updates: int
    microbatches: int
    microbatch_size: int


def demo() -> Task:
    def init(seed: int) -> Any:
        row = np.zeros((1, 1), np.int32)
        return jax.jit(_model.Transformer().init)(jax.random.key(seed), row, row)["params"]

    held_out, rows = _split(_text.read_paragraphs(None))
    return Task(init, _model.loss_fn, rows, held_out, (2e-4, 5e-3), 200, 4, 4)


def pretrained(length: int = 32) -> Task:
    """DistilGPT2, with only those rows of its embedding whose tokens are in the text."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    download = functools.partial(hf_hub_download, "distilbert/distilgpt2")
    tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
    paragraphs = sorted({" ".join(p.split()) for x in topics.values() for p in x.split("\n\n")})
    encoded = [tokenizer.encode(p).ids[: length + 1] for p in paragraphs]
    rows = np.array([x + [PAD] * (length + 1 - len(x)) for x in encoded if len(x) > length // 2])
    used = np.unique(rows[rows != PAD])
    held_out, rows = _split(np.where(rows == PAD, PAD, np.searchsorted(used, rows)))

    params = {
        name.removeprefix("transformer."): x
        for name, x in load_file(download("model.safetensors")).items()
        if not name.endswith(".attn.bias")  # A stored causal mask.
    }
    params |= {
        "wte.weight": params["wte.weight"][used],
        "wpe.weight": params["wpe.weight"][:length],
    }
    return Task(lambda _: params, _gpt2_loss, rows, held_out, (1e-5, 3e-4), 60, 2, 2)


def _split(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(np.random.default_rng(0).permutation(rows), [128])


def _gpt2_loss(params: Any, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    def norm(x: jax.Array, name: str) -> jax.Array:
        x = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5).astype(x.dtype)
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    tokens, labels = jnp.maximum(rows[:, :-1], 0), rows[:, 1:]
    x = params["wte.weight"][tokens] + params["wpe.weight"]
    for layer in (f"h.{number}" for number in range(6)):
        qkv = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(*tokens.shape, 36, 64)
        mixed = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += dense(mixed.reshape(x.shape), f"{layer}.attn.c_proj")
        hidden = jax.nn.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        x += dense(hidden, f"{layer}.mlp.c_proj")
    logits = jnp.einsum(
        "btd,vd->btv", norm(x, "ln_f"), params["wte.weight"], preferred_element_type=jnp.float32
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return losses.mean(where=labels != PAD), (labels != PAD).sum()
