"""SmolLM2-135M in plain JAX, and real text for it. It needs the `notebooks` extra."""

import functools
import importlib
import inspect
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

from benchmarks.transformer import Attend, causal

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


@functools.cache
def _tokenizer() -> Any:
    return Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()


def chats(rows: int, length: int) -> dict[str, np.ndarray]:
    """Questions about Python's functions, each answered by its docstring's first paragraph."""
    system = "<|im_start|>system\nYou explain Python's standard library.<|im_end|>\n"
    dialogues = []
    for module in map(
        importlib.import_module, ["math", "operator", "os.path", "random", "statistics"]
    ):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            if not name.startswith("_") and function.__doc__:
                question = f"<|im_start|>user\nWhat is {module.__name__}.{name}?<|im_end|>\n"
                answer = str(inspect.getdoc(function)).split("\n\n")[0] + "<|im_end|>"
                texts = system + question + "<|im_start|>assistant\n", answer
                dialogues.append([_tokenizer().encode(x).ids for x in texts])
    dialogues = [(a, b) for a, b in dialogues if len(a + b) <= length]
    tokens, labels = np.full((rows, length), PAD), np.full((rows, length), -100)
    for row, index in enumerate(np.random.default_rng(0).permutation(len(dialogues))[:rows]):
        prompt, answer = dialogues[index]
        tokens[row, : len(prompt + answer)] = prompt + answer
        labels[row, len(prompt) : len(prompt + answer)] = answer
    return {"tokens": tokens, "labels": labels}


def paragraphs(rows: int, length: int) -> np.ndarray:
    """Random paragraphs of Python's reference manual, truncated or padded to `length` tokens."""
    distinct = {" ".join(x.split()) for x in re.split(r"\n\s*\n", "\n\n".join(topics.values()))}
    texts = np.random.default_rng(0).permutation(sorted(x for x in distinct if len(x) > 60))
    batch = np.full((rows, length), PAD, np.int32)
    for row, text in zip(batch, texts):
        tokens = _tokenizer().encode(str(text)).ids[:length]
        row[: len(tokens)] = tokens
    return batch


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * gain


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[..., None, None] * 1e5 ** -(jnp.arange(0, HEAD, 2) / HEAD)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _layer(
    positions: jax.Array, attend: Attend, x: jax.Array, weights: Any
) -> tuple[jax.Array, None]:
    def dense(x: jax.Array, name: str) -> jax.Array:
        y = x @ weights[f"{name}_proj.weight"].T
        return y + x @ weights[name][0] @ weights[name][1] if name in weights else y

    y = _norm(x, weights["input_layernorm.weight"])
    q, k, v = (dense(y, f"self_attn.{name}").reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    q, k = _rotate(q, positions), _rotate(k, positions)
    mixed = attend(q, k, v)
    x += dense(mixed.reshape(x.shape), "self_attn.o")
    y = _norm(x, weights["post_attention_layernorm.weight"])
    return x + dense(jax.nn.silu(dense(y, "mlp.gate")) * dense(y, "mlp.up"), "mlp.down"), None


def adapters(rank: int = 8) -> Any:
    """LoRA for the queries and the values. Neither factor is zero, so both have a gradient."""
    rng = np.random.default_rng(0)
    return {
        f"self_attn.{name}": [
            jnp.float32(0.02 * rng.normal(size=(LAYERS, *x))) for x in ((576, rank), (rank, width))
        ]
        for name, width in {"q": 576, "v": 3 * HEAD}.items()
    }


def hidden(
    params: Any, tokens: jax.Array, positions: Any = None, attend: Attend = causal, lora: Any = ()
) -> jax.Array:
    positions = jnp.arange(tokens.shape[1]) if positions is None else positions
    layer = functools.partial(_layer, positions, attend)
    x, _ = jax.lax.scan(layer, params["embed"][tokens], params["layers"] | dict(lora))
    return _norm(x, params["gain"])


def mean_loss(params: dict[str, Any], tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = (hidden(params, tokens[:, :-1]) @ params["embed"].T).astype(jnp.float32)
    labels = tokens[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(where=labels != PAD), (labels != PAD).sum()
