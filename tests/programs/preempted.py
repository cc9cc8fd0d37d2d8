"""Sends itself the signal of a preemption, in a run whose steps count tokens.

Usage: preempted.py PORT DIRECTORY
"""

import os
import signal
import sys
import time

import jax
from orbax.checkpoint import v1 as ocp

from optax_accum.checkpoint import Checkpointer

address = f"127.0.0.1:{sys.argv[1]}"
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address)
policy = ocp.training.save_decision_policies.PreemptionCheckpointingPolicy()
with Checkpointer(sys.argv[2], save_decision_policy=policy) as checkpointer:
    for step in range(0, 1_000_000, 1000):
        checkpointer.save(step, [step])
        if checkpointer.latest_step is not None:
            break
        if step == 5000:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.02)
