"""How a compiled program grows with the number of leaves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks.accelerators import optimizer_step
from benchmarks.hlo import Program
from benchmarks.measure import Json, optimizer

LEAVES = (12, 36)


def _fused(tx: Any, params: Any, state: Any, grads: Any, weight: jax.Array) -> Any:
    def loss_fn(params: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        for w in params.values():
            x = jnp.tanh(x @ w)
        return x.mean(), weight

    return oa.make_step(loss_fn, tx)(params, state, grads["w0"])[:2]


def contenders() -> dict[str, tuple[Any, Callable[..., Any]]]:
    """Between them, these have every option that looks at all leaves at once."""
    guarded = oa.skip_spikes(oa.track_norms(optimizer(), oa.by_path))
    scaled = oa.dynamic_loss_scale(guarded, compute_dtype=jnp.float32)
    inside = oa.accumulate(scaled, 8, drop_nonfinite=True, track_noise=True)
    around = oa.dynamic_loss_scale(oa.accumulate(optimizer(), 8))
    return {
        "MultiSteps": (optax.MultiSteps(optimizer(), 8), optimizer_step.updating),
        "apply_gradients": (oa.accumulate(optimizer(), 8), optimizer_step.applying),
        "tx.update, every option": (inside, optimizer_step.updating),
        "tx.update, scaler around": (around, optimizer_step.updating),
        "make_step, every option": (inside, _fused),
    }


def instructions(compiler: str, tx: Any, step: Callable[..., Any], leaves: int) -> int:
    params = {f"w{i}": jax.ShapeDtypeStruct((128, 128), jnp.float32) for i in range(leaves)}
    return len(Program(optimizer_step.compile_step(compiler, tx, step, params).as_text()))


def run(compiler: str) -> Json:
    results = {}
    for name, (tx, step) in contenders().items():
        few, many = (instructions(compiler, tx, step, leaves) for leaves in LEAVES)
        results[name] = {"instructions": many, "growth": many / few}
    return results
