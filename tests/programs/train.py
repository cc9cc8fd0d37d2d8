"""Trains with a checkpoint after every microbatch, resumes by itself, and prints a digest.

Usage: train.py DIRECTORY [CALL MOMENT]. With the last two, it sends itself SIGKILL at that call:
"after" its save, "at once" when the save has begun, or "mid-save" once files are being written.
"""

import hashlib
import os
import pathlib
import signal
import sys
import time

import jax
import optax
from helpers import INF, make_batch, make_params, micro_step

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer

CALLS, OVERFLOW = 12, 4


def main(directory, last_call=None, moment=None):
    inner = oa.skip_spikes(oa.track_norms(optax.adamw(0.01), learning_rates=0.01))
    config = oa.LossScaleConfig(1024.0, growth_interval=2)
    tx = oa.accumulate(oa.dynamic_loss_scale(inner, config), 3, track_noise=True)
    step = jax.jit(micro_step(tx), donate_argnums=(0, 1))
    run = {
        "params": make_params(),
        "state": tx.init(make_params()),
        "key": jax.random.key(0),
        "call": 0,
    }
    with Checkpointer(directory, keep_last=2) as checkpointer:
        if checkpointer.latest_step is not None:
            run = checkpointer.restore(run)
        print("start", run["call"], flush=True)
        while run["call"] < CALLS:
            batch = make_batch(3, run["call"])
            run["key"], key = jax.random.split(run["key"])
            batch["x"] += jax.random.normal(key, (8,)) * (INF if run["call"] == OVERFLOW else 0.1)
            run["params"], run["state"] = step(run["params"], run["state"], batch)
            run["call"] += 1
            checkpointer.save(run["call"], run)
            if str(run["call"]) == last_call:
                die(checkpointer, pathlib.Path(directory), moment)
    leaves = jax.tree.leaves((run["params"], run["state"]))
    print("skips", oa.metrics(run["state"]).precision.total_skipped)
    print("digest", hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest())


def die(checkpointer, directory, moment):
    if moment == "after":
        checkpointer.wait()
    deadline = time.monotonic() + 2
    while moment == "mid-save" and time.monotonic() < deadline:
        if any("tmp" in root and "ocdbt" in root for root, _, _ in os.walk(directory)):
            break
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
