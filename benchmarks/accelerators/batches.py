"""Whole-batch losses, buckets and the memory budget, on one device."""

from typing import Any

import jax
import jax.numpy as jnp

import optax_accum as oa
from benchmarks import losses
from benchmarks.accelerators import compilers, whole_step
from benchmarks.hlo import Program
from benchmarks.measure import Json, compile_donating, optimizer, peak_bytes, size_in_bytes
from benchmarks.transformer import Size

ROWS, WIDTHS, MAX_TOKENS = 64, (32, 64, 128, 256), 1024


def contrastive(compiler: str) -> Json:
    mesh = compilers.mesh(compiler, 1)
    return losses.memory(
        Size(256, 256, 2), lambda tree: compilers.abstract(tree, mesh), unsplit=False
    )


def _loss(params: Any, batch: Any) -> Any:
    flat = {"x": batch["x"].reshape(-1, whole_step.WIDTH), "mask": batch["mask"].ravel()}
    return whole_step.mean_loss(params, flat)


def _arguments(compiler: str, tx: Any, scanned: bool, rows: int) -> tuple[Any, Any, Any]:
    mesh = compilers.mesh(compiler, 1)
    params = whole_step.abstract_params(mesh, scanned, fsdp=False)
    batch = {
        "x": jax.ShapeDtypeStruct((rows, WIDTHS[-1], whole_step.WIDTH), jnp.bfloat16),
        "mask": jax.ShapeDtypeStruct((rows, WIDTHS[-1]), bool),
    }
    return params, *compilers.abstract((jax.eval_shape(tx.init, params), batch), mesh)


def buckets(compiler: str) -> Json:
    """In units of the parameters' bytes. `copied` is what is copied or filled between the loops."""
    tx, results = oa.accumulate(optimizer(), 8), {}
    splits = {
        "make_step": {"microbatch_size": MAX_TOKENS // WIDTHS[-1]},
        "buckets": {"buckets": oa.Buckets(lambda b: b["mask"].sum(1), WIDTHS, MAX_TOKENS)},
    }
    for layers in ("scanned", "unrolled"):
        arguments = _arguments(compiler, tx, layers == "scanned", ROWS)
        unit = size_in_bytes(arguments[0])
        for name, split in splits.items():
            compiled = compile_donating(oa.make_step(_loss, tx, **split), *arguments)
            copied = Program(compiled.as_text()).bytes_copied_outside_loops(unit // 40)
            results[f"{name}, {layers}"] = {
                "memory": peak_bytes(compiled) / unit,
                "copied": copied / unit,
            }
    return results


def budget(compiler: str) -> Json:
    """Sizes a step for a device that is not attached, where the whole batch is far too large."""
    tx, compiled_for, limit = oa.accumulate(optimizer()), set(), 12 * 2**30
    arguments = _arguments(compiler, tx, True, 1024)

    def build(size: int) -> Any:
        compiled_for.add(size)
        return jax.jit(oa.make_step(_loss, tx, microbatch_size=size), donate_argnums=(0, 1))

    size = oa.fit_microbatch_size(build, *arguments, memory_limit=limit)
    figures = {"rows": size, "compilations": len(compiled_for)}
    figures["share of the limit"] = peak_bytes(build(size).lower(*arguments).compile()) / limit
    return {"fit_microbatch_size": figures}
