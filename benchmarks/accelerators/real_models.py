"""The communication of each of 8 devices in a window, for convolutions, attention and experts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks import data_parallel
from benchmarks.accelerators import compilers
from benchmarks.hlo import Program
from benchmarks.measure import Json, size_in_bytes

DEVICES, STEPS, ROWS_PER_DEVICE, LENGTH, WIDTH = 8, 8, 4, 128, 512


def convolutions(params: Any, x: jax.Array) -> jax.Array:
    for kernel in params:
        numbers = "NWC", "WIO", "NWC"
        x = jax.nn.gelu(lax.conv_general_dilated(x, kernel, [1], "SAME", dimension_numbers=numbers))
    return x


def attention(params: Any, x: jax.Array) -> jax.Array:
    query, key, value = ((x @ w).reshape(*x.shape[:2], -1, 64) for w in params[:3])
    return jax.nn.dot_product_attention(query, key, value, params[3], implementation="cudnn")


def experts(params: Any, x: jax.Array) -> jax.Array:
    (router, weights), tokens = params, x.reshape(-1, WIDTH)
    gates = jax.nn.softmax(tokens @ router)
    order, sizes = jnp.argsort(gates.argmax(1)), jnp.bincount(gates.argmax(1), length=len(weights))
    y = lax.ragged_dot(tokens[order], weights, sizes)[jnp.argsort(order)]
    return y * gates.max(1, keepdims=True)


MODELS = {
    "three convolutions": (convolutions, [(3, WIDTH, WIDTH)] * 3),
    "cuDNN attention with a bias": (attention, [(WIDTH, WIDTH)] * 3 + [(1, 8, LENGTH, LENGTH)]),
    "a mixture of experts": (experts, [(WIDTH, 8), (8, WIDTH, WIDTH)]),
}


def summed_loss(model: Any, params: Any, rows: jax.Array, pin: Any) -> tuple[jax.Array, int]:
    y = model(params, pin(rows.astype(jnp.bfloat16)))
    return (y.astype(jnp.float32) ** 2).sum(), len(rows)


def count(compiler: str, name: str) -> Json:
    (model, sizes), size = MODELS[name], DEVICES * ROWS_PER_DEVICE
    shapes = [jax.ShapeDtypeStruct(x, jnp.float32) for x in sizes]
    batch = jax.ShapeDtypeStruct((STEPS * size, LENGTH, WIDTH), jnp.float32)
    half = data_parallel.Model(functools.partial(summed_loss, model), jnp.bfloat16)
    mesh = compilers.mesh(compiler, DEVICES)
    with compilers.cudnn_of_an_h100():
        compiled = data_parallel.compile_step(
            "make_step with data_axis", half, size, mesh, shapes, batch
        )
    return {
        "communication": Program(compiled.as_text()).bytes_sent(DEVICES) / size_in_bytes(shapes)
    }


def run(compiler: str) -> Json:
    return {name: count(compiler, name) for name in MODELS}
