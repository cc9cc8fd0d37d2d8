"""The temporaries, in MiB, of a step on wide packed rows and on one long sequence."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

import optax_accum as oa
from benchmarks import transformer
from benchmarks.accelerators import compilers
from benchmarks.measure import Json, optimizer

MAX_LENGTH, NARROW, LONG, CHUNK = 1024, 4096, 32768, 2048
BLOCKS, SQUARE = "oa.attention", "a square mask"
PLAIN, TILED = "checkpointed layers", "with a tiled MLP"
OFFLOADED, SPLIT = "and offloaded inputs", "and positions split over 4 devices"


def attention(compiler: str) -> Json:
    """The gradient of one attention layer in bfloat16, with 16 heads and 4 key heads of size 64."""

    def temporaries(width: int, max_length: int | None, implementation: str) -> float:
        def total(arrays: list[jax.Array], ids: jax.Array, parents: jax.Array) -> jax.Array:
            outputs = oa.attention(
                *arrays, ids, parents, max_length=max_length, implementation=implementation
            )
            return jnp.square(outputs.astype(jnp.float32)).sum()

        arrays = [jax.ShapeDtypeStruct((1, width, n, 64), jnp.bfloat16) for n in (16, 4, 4)]
        ids = jax.ShapeDtypeStruct((1, width), jnp.int32)
        arguments = compilers.abstract((arrays, ids, ids), compilers.mesh(compiler, 1))
        with compilers.cudnn_of_an_h100():
            compiled = jax.jit(jax.grad(total)).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes / 2**20

    rows = {}
    kernel = "cudnn" if compiler == "H100" else "xla"
    cases = {BLOCKS: (MAX_LENGTH, kernel), f"{BLOCKS}, XLA": (MAX_LENGTH, "xla")}
    for name, options in (cases | {SQUARE: (None, kernel)}).items():
        narrow, wide = (temporaries(width, *options) for width in (NARROW, 10 * NARROW))
        rows[name] = {"4,096": narrow, "40,960": wide, "growth": wide / narrow}
    return rows


def _long_loss(name: str, kernel: Any, params: Any, rows: jax.Array) -> tuple[jax.Array, int]:
    """The recipe of docs/guide/wide-rows.md, up to the step that `name` gives."""
    by_position, by_head = jax.P(None, "positions"), jax.P(None, None, "positions")

    def pinned(x: jax.Array, spec: jax.P) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, spec) if name == SPLIT else x

    def mlp(x: jax.Array, weights: Any) -> jax.Array:
        return jax.nn.gelu(x @ weights["up"]) @ weights["down"]

    def tiled(x: jax.Array, weights: Any) -> jax.Array:
        where = jnp.ones(x.shape[:2], bool)
        return oa.map_where(lambda chunk: mlp(chunk, weights), x, where=where, chunk_size=CHUNK)

    feed_forward: Callable[..., jax.Array] = mlp if name == PLAIN else tiled
    if name == SPLIT:
        feed_forward = jax.shard_map(
            tiled, in_specs=(by_position, jax.P()), out_specs=by_position, axis_names={"positions"}
        )

    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        x = checkpoint_name(pinned(x, by_position), "layer_input")
        parts = jnp.split(x @ weights["qkv"], 3, -1)
        query, key, value = (pinned(y.reshape(*x.shape[:2], -1, 64), by_head) for y in parts)
        mixed = transformer.causal(query, key, value, implementation=kernel)
        x += pinned(mixed.reshape(x.shape), by_position) @ weights["out"]
        return x + feed_forward(x, weights), None

    offloading = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["layer_input"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    policy = offloading if name in (OFFLOADED, SPLIT) else None
    x, _ = jax.lax.scan(jax.checkpoint(layer, policy=policy), rows, params)
    return jnp.square(x.astype(jnp.float32)).mean(), len(rows)


def long_sequence(compiler: str) -> Json:
    """A step on two sequences of 32,768 positions, with 8 layers of width 512 in bfloat16."""
    size = transformer.Size(vocabulary=1, width=512, layers=8)
    shapes = jax.eval_shape(lambda: transformer.init(size, scanned=True)["layers"])
    batch = jax.ShapeDtypeStruct((2, LONG, size.width), jnp.bfloat16)
    rows = {}
    for name in (PLAIN, TILED, OFFLOADED, SPLIT):
        devices = compilers.devices(compiler)[: 4 if name == SPLIT else 1]
        mesh = jax.sharding.Mesh(np.array(devices), "positions")
        loss = functools.partial(_long_loss, name, "cudnn" if compiler == "H100" else None)
        step = oa.make_step(loss, optimizer(), microbatch_size=1, compute_dtype=jnp.bfloat16)
        run = compilers.abstract((shapes, jax.eval_shape(optimizer().init, shapes)), mesh)
        with compilers.cudnn_of_an_h100(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            traced = jax.jit(step, donate_argnums=(0, 1)).trace(
                *run, compilers.abstract(batch, mesh, None, "positions")
            )
            compiled = traced.lower(lowering_platforms=compilers.platforms(mesh)).compile()
        rows[name] = {"temporaries": compiled.memory_analysis().temp_size_in_bytes / 2**20}
    return rows
