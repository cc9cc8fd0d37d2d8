"""Saving and restoring a run in mid-window, against plain Orbax on the same tree."""

import concurrent.futures
import multiprocessing
import pathlib
import re
import shutil
import tempfile
import time
from typing import Any

import jax
import numpy as np
import optax
from orbax.checkpoint import v1 as ocp

import optax_accum as oa
from benchmarks.measure import Json, quartiles
from optax_accum.checkpoint import Checkpointer

# The parameters' leaves and the entries of each. The buffer and two moments make four times that.
CASES = {"40 MB": (10, 250_000), "400 MB": (25, 1_000_000), "1,000 leaves": (250, 1024)}
_run: Any = None


def _start(leaves: int, size: int) -> None:
    global _run
    rng = np.random.default_rng(0)
    params = {f"w{i}": jax.ShapeDtypeStruct((size,), np.float32) for i in range(leaves)}
    shapes = params, jax.eval_shape(oa.accumulate(optax.adam(1e-3), 4).init, params)

    def fill(x: Any) -> jax.Array:
        return jax.device_put(rng.random(x.shape, x.dtype) if x.ndim else np.ones((), x.dtype))

    _run = jax.block_until_ready(jax.tree.map(fill, shapes))


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])


def _measure(ours: bool, saving: bool, directory: str) -> tuple[float, int]:
    """Seconds until it is on disk or on the device, and the process's peak memory meanwhile."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Linux then starts its peak anew.
    start = time.perf_counter()
    with (Checkpointer if ours else ocp.training.Checkpointer)(directory) as checkpointer:
        if saving:
            (checkpointer.save if ours else checkpointer.save_async)(1, _run)
        else:
            restored = checkpointer.restore(_run) if ours else checkpointer.load(1, _run)
            jax.block_until_ready(restored)
    return time.perf_counter() - start, _kilobytes("VmHWM")


def _case(leaves: int, size: int, rounds: int) -> Json:
    """Each contender saves in one process and restores in another, so no peak hides another."""
    context = multiprocessing.get_context("spawn")
    pools = {
        (ours, saving): concurrent.futures.ProcessPoolExecutor(1, context, _start, (leaves, size))
        for ours in (True, False)
        for saving in (True, False)
    }
    measurements: dict[tuple[bool, bool], list[Any]] = {key: [] for key in pools}
    with tempfile.TemporaryDirectory() as directory:
        for number in range(rounds + 1):
            for ours in (bool(number % 2), not number % 2):
                for saving in (True, False):
                    job = pools[ours, saving].submit(_measure, ours, saving, f"{directory}/run")
                    measurements[ours, saving].append(job.result())
                shutil.rmtree(f"{directory}/run")
    for pool in pools.values():
        pool.shutdown()
    figures = {}
    for saving, name in [(True, "save"), (False, "restore")]:
        mine, theirs = (np.array(measurements[ours, saving]) for ours in (True, False))
        ratios = (mine / theirs)[1:]
        figures[f"{name}, Orbax's seconds"] = quartiles(theirs[1:, 0])
        figures[f"{name}, time against Orbax"] = quartiles(ratios[:, 0])
        figures[f"{name}, first time against Orbax"] = quartiles(mine[0, 0] / theirs[0, 0])
        figures[f"{name}, peak memory against Orbax"] = quartiles(ratios[:, 1])
    return figures


def run(shrink: int, rounds: int) -> Json:
    figures = {}
    for case, (leaves, size) in CASES.items():
        of_case = _case(max(1, leaves // shrink), size, rounds)
        figures |= {f"{case}: {name}": value for name, value in of_case.items()}
    return {"figures": figures}
