"""A window on two processes of one CPU device each, between which an all-reduce takes time."""

import json
import os
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_accum as oa
from benchmarks import data_parallel, loopback
from benchmarks.measure import Contender, Json, optimizer, race

ROWS_PER_DEVICE = 32


def run(width: int, steps: int, rounds: int) -> Json:
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    arguments = map(str, (width, steps, rounds, loopback.free_port()))
    command = [sys.executable, "-m", "benchmarks.two_processes", *arguments]
    with subprocess.Popen([*command, "1"], env=env, stdout=subprocess.DEVNULL) as other:
        try:
            out = subprocess.check_output([*command, "0"], env=env, text=True)
        except BaseException:
            other.kill()
            raise
    return json.loads(out.splitlines()[-1])


def _race(width: int, steps: int, rounds: int) -> Json:
    mesh, rng = jax.sharding.Mesh(jax.devices(), "data"), np.random.default_rng(0)
    shapes, size = data_parallel.mlp_shapes(width), ROWS_PER_DEVICE * mesh.size
    start = jax.tree.map(lambda x: np.float32(0.02 * rng.normal(size=x.shape)), shapes)
    rows = {"x": rng.normal(size=(steps * size, width)).astype("f4")}
    rows["mask"] = rng.random(steps * size) < 0.8
    batch = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("data")))
    model = data_parallel.Model(data_parallel.mlp_loss, jnp.float32)

    def contender(name: str) -> Contender:
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), rows)
        program = data_parallel.compile_step(name, model, size, mesh, shapes, abstract)

        def placed(params: Any) -> Any:  # It moves them on the first call only.
            return jax.device_put(params, program.input_shardings[0][0])

        return Contender(
            lambda params, state: program(placed(params), state, batch),
            lambda params: oa.init_sharded(optimizer(), placed(params)),
            [program],
        )

    params = jax.device_put(start, jax.NamedSharding(mesh, jax.P()))
    contenders = race({name: contender(name) for name in data_parallel.CONTENDERS}, params, rounds)
    return {"parameters": sum(x.size for x in start.values()), "contenders": contenders}


if __name__ == "__main__":
    *sizes, port, index = map(int, sys.argv[1:])
    loopback.join(port, index, devices=1)
    print(json.dumps(_race(*sizes)), flush=True)
    jax.distributed.shutdown()
