"""The optimizer step alone: the gradients are given."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks.accelerators import compilers
from benchmarks.hlo import Program
from benchmarks.measure import Json, compile_donating, optimizer, peak_bytes, size_in_bytes

STEPS = 8
# 128 MB each. A TPU keeps smaller leaves on the chip, which no real model's would all fit.
PARAMS = {name: jax.ShapeDtypeStruct((4096, 8192), jnp.float32) for name in "ab"}


def updating(tx: Any, params: Any, state: Any, grads: Any, weight: jax.Array) -> Any:
    updates, state = tx.update(grads, state, params, weight=weight)
    return optax.apply_updates(params, updates), state


def applying(tx: Any, params: Any, state: Any, grads: Any, weight: jax.Array) -> Any:
    return oa.apply_gradients(tx, grads, state, params, weight=weight)


def contenders() -> dict[str, tuple[Any, Callable[..., Any]]]:
    tracked = oa.track_norms(optimizer())
    ours = {
        "": oa.accumulate(optimizer(), STEPS),
        " + scaler + norms": oa.accumulate(oa.dynamic_loss_scale(tracked), STEPS),
        " + scaler + spikes + norms": oa.accumulate(
            oa.dynamic_loss_scale(oa.skip_spikes(tracked)), STEPS
        ),
        " + drop_nonfinite": oa.accumulate(optimizer(), STEPS, drop_nonfinite=True),
        ", scaler around": oa.dynamic_loss_scale(oa.accumulate(optimizer(), STEPS)),
    }
    return {"MultiSteps": (optax.MultiSteps(optimizer(), STEPS), updating)} | {
        path + name: (tx, step)
        for path, step in {"apply_gradients": applying, "tx.update": updating}.items()
        for name, tx in ours.items()
    }


def compile_step(compiler: str, tx: Any, step: Callable[..., Any], params: Any = PARAMS) -> Any:
    args = params, jax.eval_shape(tx.init, params), params, jax.ShapeDtypeStruct((), jnp.int32)
    placed = compilers.abstract(args, compilers.mesh(compiler, 1))
    return compile_donating(lambda *args: step(tx, *args), *placed)


def count(compiled: Any) -> Json:
    """The figures of one window, in units of the parameters' bytes."""
    program, unit = Program(compiled.as_text()), size_in_bytes(PARAMS)
    calls = [False] * (STEPS - 1) + [True]
    return {
        "memory traffic": sum(program.bytes_moved(closing) for closing in calls) / unit,
        "copied": sum(program.bytes_copied(unit // 100, closing) for closing in calls) / unit,
        "memory": peak_bytes(compiled) / unit,
    }


def run(compiler: str) -> Json:
    rows = {name: count(compile_step(compiler, *pair)) for name, pair in contenders().items()}
    tx = oa.accumulate(oa.stochastic_rounding(optimizer()), STEPS, dtype=jnp.bfloat16)
    half = {name: x.update(dtype=jnp.bfloat16) for name, x in PARAMS.items()}
    rows["apply_gradients, bfloat16 alone"] = count(compile_step(compiler, tx, applying, half))
    return rows
