"""What a `History` costs: recording beside a tiny step, and reports on long runs."""

import io
import json
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_accum as oa
from benchmarks.measure import Json, optimizer, quartiles
from optax_accum.history import History


def synthetic(updates: int) -> History:
    """A run of any length with a noisy, falling loss, written in the stored format."""
    rng, steps, ones = np.random.default_rng(0), np.arange(1, updates + 1), np.ones(updates)
    with np.load(io.BytesIO(History(updates).to_bytes())) as empty:
        header = json.loads(str(empty["header"])) | {"groups": ["all"]}
    loss = 2 + steps**-0.3 + 0.05 * rng.normal(size=updates)
    events = [steps, ones * oa.Outcome.APPLIED, loss, ones, ones, ones * np.nan, steps, steps]
    archive = io.BytesIO()
    np.savez(
        archive,
        header=json.dumps(header),
        updates=np.stack(events, axis=1),
        vectors=rng.uniform(0.5, 1, (updates, 4, 1)).astype("f4") * [[1e-3], [1], [10], [1e-2]],
        skips=np.empty(0),
    )
    return History.from_bytes(archive.getvalue())


def recording(name: str, tx: Any, rounds: int, calls: int = 1000) -> Json:
    """A step on one 32 x 32 layer, and then `record` on its metrics, reading them included."""
    params = {"w": jnp.eye(32), "b": jnp.zeros(32)}
    batch = jax.random.normal(jax.random.key(0), (8, 32))

    def loss_fn(params: Json, x: jax.Array) -> tuple[jax.Array, int]:
        return jnp.mean((x @ params["w"] + params["b"] - 1) ** 2, dtype=jnp.float32), len(x)

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Json, state: Any, x: jax.Array) -> Any:
        (loss, rows), grads = oa.value_and_grad(loss_fn, state, has_aux=True)(params, x)
        params, state = oa.apply_gradients(tx, grads, state, params, weight=rows, value=loss)
        return params, state, oa.metrics(state)

    state = tx.init(params)
    history, seconds = History(), []
    for _ in range(rounds + 1):
        start, all_metrics = time.perf_counter(), []
        for _ in range(calls):
            params, state, m = step(params, state, batch)
            all_metrics.append(m)
        jax.block_until_ready(params)
        middle = time.perf_counter()
        for m in all_metrics:
            history.record(m)
        len(history)  # Reads what is still on the device.
        seconds.append((middle - start, time.perf_counter() - middle))
    steps, records = np.array(seconds[1:]).T
    return {
        f"{name}: step, in microseconds": quartiles(1e6 * steps / calls),
        f"{name}: record, as a share of the step": quartiles(records / steps),
    }


def reporting(sizes: tuple[int, ...], rounds: int) -> Json:
    histories, seconds = {size: synthetic(size) for size in sizes}, {}
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(rounds):
            for size, history in histories.items():
                for name, args in {"report": (), "plot": (f"{directory}/run.png",)}.items():
                    start = time.perf_counter()
                    getattr(history, name)(*args)
                    title = f"{name} of {size:,} updates, in seconds"
                    seconds.setdefault(title, []).append(time.perf_counter() - start)
    return {title: quartiles(times) for title, times in seconds.items()}


def run(sizes: tuple[int, ...], rounds: int) -> Json:
    wrapped = oa.dynamic_loss_scale(oa.track_norms(optimizer(), oa.by_path))
    figures = recording("accumulate", oa.accumulate(optimizer(), 4), rounds)
    figures |= recording("with scaler and norms", oa.accumulate(wrapped, 4), rounds)
    return {"figures": figures | reporting(sizes, max(1, rounds // 3))}
