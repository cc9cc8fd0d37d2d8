"""A small model on ragged rows, and the oracles that the tests compare with."""

import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_accum as oa

ROOT = pathlib.Path(__file__).parent.parent
NAN, INF = float("nan"), float("inf")


def make_params(seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    shapes = {"body": {"w": (8, 12), "b": (12,)}, "head": (12, 4)}
    return jax.tree.map(
        lambda shape: jnp.asarray(0.3 * rng.normal(size=shape).astype(dtype)),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def make_batch(rows, seed=0, dtype=np.float32, lengths=None):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([1, 1, 2, 9], rows) if lengths is None else np.asarray(lengths)
    return {
        "x": rng.normal(size=(rows, 9, 8)).astype(dtype),
        "y": rng.normal(size=(rows, 9, 4)).astype(dtype),
        "mask": np.arange(9) < lengths[:, None],
    }


def take(batch, rows):
    return jax.tree.map(lambda x: x[rows], batch)


def summed_loss(params, batch):
    x = batch["x"].astype(params["head"].dtype)
    out = jnp.tanh(x @ params["body"]["w"] + params["body"]["b"]) @ params["head"]
    errors = ((out.astype(batch["y"].dtype) - batch["y"]) ** 2).mean(-1)
    return jnp.sum(errors * batch["mask"].astype(errors.dtype)), batch["mask"].sum()


def mean_loss(params, batch):
    """NaN, with NaN gradients, on a microbatch that is all padding."""
    total, tokens = summed_loss(params, batch)
    return total / tokens.astype(total.dtype), tokens


def momentum():
    """Stateful and not linear, yet sensitive to the size of the gradient, unlike Adam."""
    return optax.chain(optax.clip_by_global_norm(5.0), optax.sgd(0.5, momentum=0.9))


def full_batch(optimizer, params, batches):
    """The parameters after plain Optax has taken one step on each whole batch."""
    state = optimizer.init(params)
    for batch in batches:
        grads, _ = jax.jit(jax.grad(mean_loss, has_aux=True))(params, batch)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params


def micro_step(tx, loss_fn=mean_loss):
    def step(params, state, batch):
        (loss, tokens), grads = oa.value_and_grad(loss_fn, state, has_aux=True)(params, batch)
        updates, state = tx.update(grads, state, params, weight=tokens, value=loss)
        return optax.apply_updates(params, updates), state

    return step


def flatten(tree):
    return np.concatenate([np.asarray(x, np.complex128).ravel() for x in jax.tree.leaves(tree)])


def assert_close(actual, expected, tolerance=1e-5, start=None):
    """Compares in norm. With `start`, the error is relative to the distance moved from there."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    size = np.linalg.norm(flatten(expected) - (0 if start is None else flatten(start)))
    assert size > 0
    assert np.linalg.norm(flatten(actual) - flatten(expected)) <= tolerance * size


def feed(tx, calls, state=None, params=0.0, jit=True):
    """Feeds scalar gradients, or `(gradient, weight[, keywords])`. Returns updates and states."""
    params = jnp.asarray(params, float)
    state = tx.init(params) if state is None else state
    update, updates, states = jax.jit(tx.update) if jit else tx.update, [], []
    for call in calls:
        grad, *rest = call if isinstance(call, tuple) else (call,)
        keywords = {"weight": rest[0], **dict(*rest[1:])} if rest else {}
        out, state = update(jnp.asarray(grad, float), state, params, **keywords)
        updates.append(float(out))
        states.append(state)
    return updates, states


def outcomes(states):
    return [oa.Outcome(int(oa.metrics(state).outcome)).name for state in states]


def need_devices(count):
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices; JAX_PLATFORMS=cpu gives 8")


def make_mesh(shape, names=("data",), explicit=False):
    need_devices(np.prod(shape))
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=devices)


def place(tree, mesh, *spec):
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(*spec)))


def replicate(tree, devices):
    need_devices(devices)
    stacked = jax.tree.map(lambda x: np.stack([x] * devices), tree)
    return jax.pmap(lambda x: x)(stacked)


def mapped_step(tx, mesh, state, **options):
    specs = (jax.P(), oa.state_specs(state))
    step = jax.shard_map(
        micro_step(tx), mesh=mesh, in_specs=(*specs, jax.P("data")), out_specs=specs, **options
    )
    return jax.jit(step)


def hlo_computations(text):
    """The instructions of each computation of a compiled program, by its name."""
    return dict(re.findall(r"^(ENTRY|%[\w.\-]+) .*?\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))


def gradient_all_reduces(text):
    """The computation of each all-reduce that carries `body/w`."""
    return [
        name
        for name, body in hlo_computations(text).items()
        for line in body.splitlines()
        if re.search(r"\[(1,)?(8,12|12,8|4,12|12,4)\].* all-reduce(-start)?\(", line)
    ]


def start_python(*args, devices=1, before=(), **options):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*map(str, before), sys.executable, *map(str, args)]
    return subprocess.Popen(command, env=env, **pipes, **options)


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == code, err[-3000:]
    return out


def run_step(tx, batch, loss_fn=mean_loss, params=None, **options):
    params = make_params() if params is None else params
    return jax.jit(oa.make_step(loss_fn, tx, **options))(params, tx.init(params), batch)


def data_parallel(step, mesh, **options):
    specs = (jax.P(), jax.P(), jax.P("data"))
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=jax.P(), **options))


def sweep(cases, quick):
    """Parameters, which are marked as slow unless they are in `quick`."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]
