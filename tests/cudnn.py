"""cuDNN's attention on a CPU: its real tracing and gradient rules, with `jnp` for its kernels."""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir


def _attention(query, key, value, bias, lengths, scale, mask_type):
    width, group = key.shape[1], query.shape[2] // key.shape[2]
    key, value = key.repeat(group, 2), value.repeat(group, 2)
    logits = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type="f4") * scale
    logits += bias.astype("f4") if bias.size else 0
    if "CAUSAL" in mask_type.name:
        logits = jnp.where(jnp.tri(width, dtype=bool), logits, -1e30)
    if lengths.size:
        logits = jnp.where(jnp.arange(width) < lengths[:, None, None, None], logits, -1e30)
    mixed = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits), value.astype("f4"))
    return mixed.astype(query.dtype), jax.nn.logsumexp(logits, -1)


def _forward(query, key, value, bias, _, lengths, *rest, scale, mask_type, is_training, **options):
    return _attention(query, key, value, bias, lengths, scale, mask_type)[: 1 + is_training]


def _backward(query, key, value, bias, _, lengths, *rest, scale, mask_type, **options):
    def output(*x):
        return _attention(*x, lengths, scale, mask_type)[0]

    grads = jax.vjp(output, query, key, value, bias)[1](rest[-1])
    return grads[: 3 + options["variadic_args"][1]]


def install(monkeypatch):
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused, "is_cuda_compute_capability_equal", lambda version: version == "9.0")
    monkeypatch.setattr(fused, "check_compute_capability", lambda version: True)
    for name, kernel in {"fwd": _forward, "bwd": _backward}.items():
        primitive = getattr(fused, f"_dot_product_attention_{name}_p_wrapper")
        mlir.register_lowering(primitive, mlir.lower_fun(kernel), platform="cpu")
