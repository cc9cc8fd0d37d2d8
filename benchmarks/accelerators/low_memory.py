"""A step's memory, traffic and communication in bfloat16 alone, in float32 parameters' bytes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks import data_parallel
from benchmarks.accelerators import compilers
from benchmarks.hlo import Program
from benchmarks.measure import Json, optimizer, peak_bytes, size_in_bytes

STEPS, ROWS_PER_DEVICE, WIDTH = 8, 128, 2048
PEER, OURS = "optax.microbatch, plain bfloat16", "make_step, both"
CASTING = "make_step, each layer casts"
LOOP_PEER, LOOPS = "MultiSteps, plain bfloat16", ("apply_gradients, both", "tx.update, both")


class Contender(NamedTuple):
    """`build(tx, rows, data_axis)` makes a step, which takes `microbatches` in each call."""

    dtype: Any
    tx: Any
    build: Callable[..., Callable[..., Any]]
    microbatches: int = STEPS
    split: bool = True
    explicit: bool = False


def summed_loss(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
    return data_parallel.mlp_loss(params, batch, data_parallel.pinned)


def mean_loss(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
    total, count = summed_loss(params, batch)
    return total / count, count


def microbatch(tx: Any, rows: int, _: str | None, loss: Any = summed_loss) -> Callable[..., Any]:
    def step(params: Any, state: Any, batch: Any) -> Any:
        total, count = optax.microbatch(jax.grad(loss, has_aux=True), 1, rows)(params, batch)
        mean = jax.tree.map(lambda x: x / count.astype(x.dtype), total)
        updates, state = tx.update(mean, state, params)
        return optax.apply_updates(params, updates), state

    return step


def fused(tx: Any, rows: int, data_axis: str | None) -> Callable[..., Any]:
    options: Any = {"microbatch_size": rows, "compute_dtype": jnp.bfloat16, "data_axis": data_axis}
    return lambda *arguments: oa.make_step(mean_loss, tx, **options)(*arguments)[:2]


def casting_loss(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
    """The same MLP, whose layers cast their own weights under `jax.checkpoint`."""

    @jax.checkpoint
    def block(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        return x + jax.nn.gelu(x @ w["up"].astype(x.dtype)) @ w["down"].astype(x.dtype), None

    x, _ = jax.lax.scan(block, batch["x"].astype(jnp.bfloat16), params)
    return jnp.sum((x.astype(jnp.float32) ** 2).mean(1), where=batch["mask"]), batch["mask"].sum()


def casting(tx: Any, rows: int, _: str | None) -> Callable[..., Any]:
    def loss(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        total, count = casting_loss(params, batch)
        return total / count, count

    return lambda *arguments: oa.make_step(loss, tx, microbatch_size=rows)(*arguments)[:2]


def fsdp(tx: Any, rows: int, data_axis: str | None) -> Callable[..., Any]:
    return fused(tx, rows, None)


def applying(tx: Any, *_: Any) -> Callable[..., Any]:
    def step(params: Any, state: Any, batch: Any) -> Any:
        grads, count = jax.grad(mean_loss, has_aux=True)(params, batch)
        return oa.apply_gradients(tx, grads, state, params, weight=count)

    return step


def updating(tx: Any, *_: Any) -> Callable[..., Any]:
    def step(params: Any, state: Any, batch: Any) -> Any:
        grads, count = jax.grad(mean_loss, has_aux=True)(params, batch)
        updates, state = tx.update(grads, state, params, weight=count)
        return optax.apply_updates(params, updates), state

    return step


def contenders(devices: int) -> dict[str, Contender]:
    half, rounding = jnp.bfloat16, oa.stochastic_rounding(optimizer())
    both, looped = (oa.accumulate(rounding, steps, dtype=half) for steps in (1, STEPS))
    guarded = oa.accumulate(oa.skip_spikes(oa.track_norms(rounding)), 1, dtype=half)
    common = {
        "make_step, float32": Contender(jnp.float32, optimizer(), fused),
        "make_step, bfloat16 sum": Contender(
            jnp.float32, oa.accumulate(optimizer(), 1, dtype=half), fused
        ),
        "make_step, stochastic_rounding": Contender(half, rounding, fused),
        OURS: Contender(half, both, fused),
        PEER: Contender(half, optimizer(), microbatch),
    }
    if devices > 1:
        return common | {
            f"{OURS}, Explicit mesh": Contender(half, both, fused, explicit=True),
            f"{OURS}, whole parameters": Contender(half, both, fused, split=False),
            f"{OURS}, whole parameters, a stored sum": Contender(half, looped, fused, split=False),
            f"{OURS}, FSDP": Contender(half, both, fsdp),
        }
    return common | {
        CASTING: Contender(jnp.float32, optimizer(), casting),
        "optax.microbatch, each layer casts": Contender(
            jnp.float32, optimizer(), functools.partial(microbatch, loss=casting_loss)
        ),
        f"{OURS}, a stored sum": Contender(half, looped, fused),
        f"{OURS} + spikes + norms": Contender(half, guarded, fused),
        LOOPS[0]: Contender(half, looped, applying, 1),
        LOOPS[1]: Contender(half, looped, updating, 1),
        LOOP_PEER: Contender(half, optax.MultiSteps(optimizer(), STEPS), updating, 1),
    }


def compile_step(compiler: str, devices: int, contender: Contender) -> Any:
    dtype, tx, build, microbatches, split, explicit = contender
    mesh = compilers.mesh(compiler, devices)
    if explicit:
        mesh = mesh.update(axis_types=(jax.sharding.AxisType.Explicit,))
    shapes = jax.tree.map(lambda x: x.update(dtype=dtype), data_parallel.mlp_shapes(WIDTH))
    params = (
        oa.shard_parameters(shapes, mesh, "data") if split else compilers.abstract(shapes, mesh)
    )
    rows = ROWS_PER_DEVICE * devices
    batch = {
        "x": jax.ShapeDtypeStruct((microbatches * rows, WIDTH), jnp.float32),
        "mask": jax.ShapeDtypeStruct((microbatches * rows,), bool),
    }
    placed = jax.tree.map(lambda x: x.sharding, params), oa.state_shardings(tx, params)
    step = jax.jit(
        build(tx, rows, "data"),
        in_shardings=(*placed, None),
        out_shardings=placed,
        donate_argnums=(0, 1),
    )
    state = jax.tree.map(
        lambda x, y: x.update(sharding=y), jax.eval_shape(tx.init, shapes), placed[1]
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = step.trace(params, state, compilers.abstract(batch, mesh, "data"))
    return traced.lower(lowering_platforms=compilers.platforms(mesh)).compile()


def count(compiler: str, devices: int, contender: Contender) -> Json:
    compiled = compile_step(compiler, devices, contender)
    program, unit = Program(compiled.as_text()), size_in_bytes(data_parallel.mlp_shapes(WIDTH))
    calls = [False] * (STEPS // contender.microbatches - 1) + [True]
    return {
        "memory": peak_bytes(compiled) / unit,
        "memory traffic": sum(map(program.bytes_moved, calls)) / unit,
        "communication": program.bytes_sent(devices) / unit,
    }


def run(compiler: str, devices: int) -> Json:
    return {name: count(compiler, devices, x) for name, x in contenders(devices).items()}
