"""What `check_loss` costs on SmolLM2, against one gradient and one training step.

Each runs once, in a process of its own, so that its compiling and its peak memory count.
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks import smollm
from benchmarks.measure import optimizer

JOBS = ("gradient", "step", "check", "check of a wrong loss")


def run(job: str, dtype: str) -> None:
    params, batch = smollm.load(jnp.float32), smollm.paragraphs(8, 64)
    compiles: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: compiles.append(f"{event} {fun_name}")
    )

    def timed(function: Any, *args: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        print(f"{time.perf_counter() - start:.1f} s, ", end="")
        return result

    def check(loss_fn: Any) -> Any:
        with contextlib.suppress(AssertionError):
            return oa.check_loss(loss_fn, params, batch, compute_dtype=dtype)

    report = ""
    if job == "gradient":
        grad = jax.grad(lambda p: smollm.mean_loss(optax.tree.cast(p, dtype), batch)[0])
        timed(jax.jit(grad), params)
    elif job == "step":
        step = oa.make_step(smollm.mean_loss, optimizer(), microbatch_size=2, compute_dtype=dtype)
        step, carried = jax.jit(step, donate_argnums=(0, 1)), (params, optimizer().init(params))
        for _ in range(2):
            carried = timed(step, *carried, batch)[:2]
    elif job == "check":
        report = timed(check, smollm.mean_loss)
    else:  # It counts the inputs, and not the labels.
        passed = timed(check, lambda p, x: (smollm.mean_loss(p, x)[0], (x != smollm.PAD).sum()))
        report = "missed" if passed else "found"
    programs = sum("backend_compile" in x and "_without_randomness" in x for x in compiles)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{peak:.2f} GiB" + f", {programs} programs" * bool(programs), report, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checking", description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--job", choices=JOBS, help="default: each in turn")
    args = parser.parse_args()
    for dtype in args.dtype:
        if args.job:
            print(f"{dtype}, {args.job}: ", end="")
            run(args.job, dtype)
        for job in () if args.job else JOBS:
            command = ["-m", "benchmarks.checking", "--dtype", dtype, "--job", job]
            subprocess.run([sys.executable, *command], check=True)


if __name__ == "__main__":
    main()
