"""A step whose optimizer keeps its moments in host memory: its peak memory and its transfers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
from jaxlib import xla_client

import optax_accum as oa
from benchmarks import data_parallel
from benchmarks.accelerators import compilers, low_memory
from benchmarks.accelerators.low_memory import ROWS_PER_DEVICE, STEPS, WIDTH
from benchmarks.hlo import Program
from benchmarks.measure import Json, optimizer, size_in_bytes

BY_HAND, FUSED, LOOP = "optax.microbatch, moved by hand", "make_step", "apply_gradients"


class Contender(NamedTuple):
    """`build(tx, rows, data_axis)` makes a step, which takes `microbatches` in each call."""

    tx: Any
    build: Callable[..., Callable[..., Any]]
    microbatches: int = STEPS
    devices: int = 1


def by_hand(tx: Any, rows: int, _: str) -> Callable[..., Any]:
    """Fetches the moments after the last microbatch, and stores them after the update."""

    def moved(state: Any, space: jax.memory.Space) -> Any:
        return jax.tree.map(lambda x: jax.device_put(x, space) if x.ndim else x, state)

    def step(params: Any, state: Any, batch: Any) -> Any:
        def gradient(params: Any, rows: Any) -> Any:
            grads, count = jax.grad(low_memory.summed_loss, has_aux=True)(params, rows)
            return optax.tree.cast(grads, jnp.float32), count

        total, count = optax.microbatch(gradient, 1, rows)(
            optax.tree.cast(params, jnp.bfloat16), batch
        )
        # Without the barrier, the compiler fetches them before the first microbatch.
        total, state = jax.lax.optimization_barrier((total, state))
        state = moved(state, jax.memory.Space.Device)
        updates, state = tx.update(optax.tree.scale(1 / count, total), state, params)
        return optax.apply_updates(params, updates), moved(state, jax.memory.Space.Host)

    return step


CONTENDERS = {
    BY_HAND: Contender(optimizer(), by_hand),
    FUSED: Contender(optimizer(), low_memory.fused),
    f"{FUSED} + spikes + norms": Contender(
        oa.skip_spikes(oa.track_norms(optimizer())), low_memory.fused
    ),
    f"{FUSED}, split over 8 devices": Contender(optimizer(), low_memory.fused, devices=8),
    LOOP: Contender(oa.accumulate(optimizer(), STEPS), low_memory.applying, microbatches=1),
}


def _compile(compiler: str, contender: Contender) -> Any:
    """Returns XLA's own executable.

    A sharding on a device that is not there forgets its memory kind, and the moments would enter in
    device memory. So the step is lowered for an abstract mesh, and handed to the compiler directly.
    """
    tx, build, microbatches, devices = contender
    mesh = compilers.mesh(compiler, devices)
    shapes, rows = data_parallel.mlp_shapes(WIDTH), ROWS_PER_DEVICE * devices
    params = oa.shard_parameters(shapes, mesh.abstract_mesh, "data")
    shardings = oa.state_shardings(tx, params, memory_kind="pinned_host")
    state = jax.tree.map(
        lambda x, sharding: x.update(sharding=sharding), jax.eval_shape(tx.init, shapes), shardings
    )
    batch = {
        "x": jax.ShapeDtypeStruct((microbatches * rows, WIDTH), jnp.float32),
        "mask": jax.ShapeDtypeStruct((microbatches * rows,), bool),
    }
    placed = jax.tree.map(lambda x: x.sharding, params), shardings
    step = jax.jit(build(tx, rows, "data"), out_shardings=placed, donate_argnums=(0, 1))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = step.trace(params, state, compilers.abstract(batch, mesh.abstract_mesh, "data"))
        module = traced.lower(lowering_platforms=compilers.platforms(mesh)).compiler_ir()
    targets = tuple(mesh.devices.flat)
    options = jax.extend.backend.get_compile_options(
        1, devices, np.array([[x.id for x in targets]])
    )
    return targets[0].client.compile(module, xla_client.DeviceList(targets), options)


def count(compiler: str, contender: Contender) -> Json:
    """In units of the parameters, for one device and one window."""
    executable = _compile(compiler, contender)
    stats = executable.get_compiled_memory_stats()
    program = Program(executable.hlo_modules()[0].to_string())
    results = stats.output_size_in_bytes - stats.alias_size_in_bytes
    closes_window = [False] * (STEPS // contender.microbatches - 1) + [True]
    counts = {
        "memory": stats.argument_size_in_bytes + results + stats.temp_size_in_bytes,
        "in host memory": stats.host_argument_size_in_bytes + stats.host_temp_size_in_bytes,
        "transferred": sum(map(program.bytes_to_and_from_host, closes_window)),
    }
    return {name: x / size_in_bytes(data_parallel.mlp_shapes(WIDTH)) for name, x in counts.items()}


def run(compiler: str) -> Json:
    return {name: count(compiler, contender) for name, contender in CONTENDERS.items()}
