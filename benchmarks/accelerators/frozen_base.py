"""A LoRA step on a frozen base of a billion parameters, sharded over four devices."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import optax_accum as oa
import optax_accum.nnx
from benchmarks.accelerators import compilers
from benchmarks.measure import Json, optimizer, peak_bytes, size_in_bytes

LAYERS, WIDTH, RANK, ROWS = 60, 4096, 4, 256


def loss_fn(lora: Any, rows: jax.Array, base: jax.Array) -> tuple[jax.Array, int]:
    # Without the checkpoint, the backward pass would keep each layer as it was gathered and cast.
    @jax.checkpoint
    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        w, a, b = (w.astype(x.dtype) for w in weights)
        return x + jnp.tanh(x @ w + x @ a @ b), None

    x, _ = jax.lax.scan(layer, rows, (base, lora["a"], lora["b"]))
    return jnp.mean(x.astype(jnp.float32) ** 2), len(rows)


def lower(compiler: str, dtype: str, module: bool, width: int) -> Any:
    mesh, tx = compilers.mesh(compiler, 4), oa.accumulate(optimizer(), 8)
    shapes = {"a": (LAYERS, width, RANK), "b": (LAYERS, RANK, width)}
    lora = compilers.abstract(
        {name: jax.ShapeDtypeStruct(x, "float32") for name, x in shapes.items()}, mesh
    )
    base = compilers.abstract(
        jax.ShapeDtypeStruct((LAYERS, width, width), dtype), mesh, None, "data"
    )
    rows = compilers.abstract(jax.ShapeDtypeStruct((ROWS, width), "bfloat16"), mesh, "data")
    if not module:
        state = compilers.abstract(jax.eval_shape(tx.init, lora), mesh)
        return jax.jit(oa.make_step(loss_fn, tx), donate_argnums=(0, 1)).lower(
            lora, state, rows, base
        )

    def module_loss(model: Any, rows: jax.Array) -> tuple[jax.Array, int]:
        return loss_fn({"a": model.a[...], "b": model.b[...]}, rows, model.base[...])

    def build(lora: Any, base: jax.Array) -> Any:
        model = nnx.Dict(base=nnx.Param(base), **jax.tree.map(nnx.LoRAParam, lora))
        return model, nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)

    model, nnx_optimizer = compilers.abstract(jax.eval_shape(build, lora, base), mesh)
    model.base = nnx.Param(base)
    return nnx.jit(oa.nnx.make_step(module_loss), donate_argnums=(0, 1)).lower(
        model, nnx_optimizer, rows
    )


def run(compiler: str) -> Json:
    """One device's memory over the base's bytes, and the program's size over a smaller base's."""
    results = {}
    for dtype, module in [
        ("bfloat16", False),
        ("int8", False),
        ("float8_e4m3fn", False),
        ("bfloat16", True),
    ]:
        large, small = (lower(compiler, dtype, module, width) for width in (WIDTH, 1024))
        unit = size_in_bytes(jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), dtype))
        results[f"{'nnx.make_step' if module else 'make_step'}, {dtype}"] = {
            "memory": peak_bytes(large.compile()) / unit,
            "program": len(large.as_text()) / len(small.as_text()),
        }
    return results
