"""Starts a run again and again on a disk with room for three steps, and kills it each time.

Usage: small_disk.py DIRECTORY. It prints what each SIGKILL has left, and then "done".
"""

import multiprocessing
import os
import pathlib
import signal
import sys
import threading

import numpy as np

from optax_accum.checkpoint import Checkpointer


def tree(step):
    return {"noise": np.frombuffer(np.random.default_rng(step).bytes(2_800_000), np.uint8).copy()}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_when_written(directory):
    while not any(len(files) and root.endswith("/d") and "writing" in root
                  for root, _, files in os.walk(directory)):  # fmt: skip
        pass
    die()


def die_at_move(number):
    """Counts the renames and removals of one save, from its commit to the end of its pruning."""
    moves = []

    def watch(event, arguments):
        is_commit = event == "os.rename" and pathlib.Path(arguments[1]).parent.name == "run"
        if (moves or is_commit) and event in ("os.rename", "os.remove", "os.rmdir"):
            moves.append(event)
            if len(moves) > number:
                die()

    sys.addaudithook(watch)


def run(directory, moment):
    with Checkpointer(directory, keep_last=2) as checkpointer:
        step = checkpointer.latest_step or 0
        if step:
            np.testing.assert_equal(checkpointer.restore(tree(0)), tree(step))
        for step in (step + 1, step + 2):  # noqa: B020
            checkpointer.save(step, tree(step))
        checkpointer.wait()
        if moment == "writing":
            threading.Thread(target=die_when_written, args=[directory]).start()
        elif moment is not None:
            die_at_move(moment)
        checkpointer.save(step + 1000, tree(step + 1000))  # Far beyond the next run's first step.


def main(directory):
    # Each run is forked from a process that has imported everything, and has no threads.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["optax_accum.checkpoint"])
    for moment in ["writing", 0, 1, 2, 3, "writing", 5, 7, 9, 11, 13, "writing", None]:
        process = processes.Process(target=run, args=[directory, moment])
        process.start()
        process.join()
        assert process.exitcode == (0 if moment is None else -signal.SIGKILL), moment
        left = {"draft": "*.writing-*/*/state", "pruning": "*/_OPTAX_ACCUM_INCOMPLETE"}
        if moment is not None:
            print(moment, *(name for name, x in left.items() if any(directory.glob(x))))
    assert len(list(directory.iterdir())) == 2
    print("done")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]) / "run")
