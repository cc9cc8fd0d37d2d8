"""The communication and peak memory of each of 8 or 64 devices in a window, for scanned layers."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import data_parallel, transformer
from benchmarks.accelerators import compilers
from benchmarks.hlo import Program
from benchmarks.measure import Json, peak_bytes, size_in_bytes

STEPS, TOKENS_PER_DEVICE, WIDTH = 8, 128, 2048
LONGER = "make_step with data_axis, split, 32 microbatches"
EXPLICIT = "make_step with data_axis, split, Explicit mesh"


def count(
    compiler: str, model: str, devices: int, name: str, steps: int = STEPS, explicit: bool = False
) -> Json:
    loss: Any
    if model == "MLP":
        size, loss = TOKENS_PER_DEVICE * devices, data_parallel.mlp_loss
        shapes = data_parallel.mlp_shapes(WIDTH)
        batch: Any = {
            "x": jax.ShapeDtypeStruct((steps * size, WIDTH), jnp.float32),
            "mask": jax.ShapeDtypeStruct((steps * size,), bool),
        }
    else:
        size, loss = devices, transformer.summed_loss
        shapes = jax.eval_shape(lambda: transformer.init(transformer.Size(32768, WIDTH, 8), True))
        batch = jax.ShapeDtypeStruct((steps * size, TOKENS_PER_DEVICE + 1), jnp.int32)
    mesh, half = compilers.mesh(compiler, devices), data_parallel.Model(loss, jnp.bfloat16)
    if explicit:
        mesh = mesh.update(axis_types=(jax.sharding.AxisType.Explicit,))
    compiled = data_parallel.compile_step(name, half, size, mesh, shapes, batch)
    program = Program(compiled.as_text())
    counts = {"communication": program.bytes_sent(devices), "memory": peak_bytes(compiled)}
    counts["memory traffic"] = program.bytes_moved()
    return {column: value / size_in_bytes(shapes) for column, value in counts.items()}


def run(compiler: str, model: str, devices: int) -> Json:
    rows = {name: count(compiler, model, devices, name) for name in data_parallel.CONTENDERS}
    if (model, devices) == ("MLP", 8):
        split = compiler, model, devices, "make_step with data_axis, split"
        rows |= {LONGER: count(*split, steps=32), EXPLICIT: count(*split, explicit=True)}
    return rows
