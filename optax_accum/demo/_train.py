"""The training loop."""

import functools

import jax
import numpy as np
import optax
from tqdm import tqdm

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer
from optax_accum.demo._model import Transformer, loss_fn
from optax_accum.demo._text import microbatches
from optax_accum.history import History

WINDOW, ROWS_PER_DEVICE, SAVE_EVERY = 4, 4, 50


def init_params() -> optax.Params:
    variables = jax.jit(Transformer().init)(jax.random.key(0), np.zeros((1, 1), np.int32))
    return jax.tree.map(np.array, variables["params"])


def train(
    params: optax.Params, rows: np.ndarray, updates: int, checkpointer: Checkpointer | None
) -> tuple[optax.Params, History]:
    rate = optax.warmup_constant_schedule(0.0, 5e-3, warmup_steps=20)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    layers = functools.partial(oa.by_path, depth=1)
    tx = oa.accumulate(
        oa.dynamic_loss_scale(
            oa.track_norms(optimizer, groups=layers, learning_rates=rate),
            oa.LossScaleConfig(growth_interval=50),  # Short, for a short run to meet an overflow.
        ),
        accumulation_steps=WINDOW,
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        params: optax.Params, state: optax.OptState, batch: jax.Array, last: bool
    ) -> tuple[optax.Params, optax.OptState, oa.Metrics]:
        (loss, tokens), grads = oa.value_and_grad(loss_fn, state, has_aux=True)(params, batch)
        params, state = oa.apply_gradients(
            tx, grads, state, params, weight=tokens, value=loss, flush=last
        )
        return params, state, oa.metrics(state)

    mesh = jax.sharding.Mesh(jax.local_devices(), "data")
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    run = {"params": params, "state": oa.init_sharded(tx, params), "history": History()}
    run |= {"epoch": 0, "row": 0, "calls": 0}
    if checkpointer and checkpointer.latest_step is not None:
        run = checkpointer.restore(run)
        print(f"Resumed after microbatch {run['calls']}.")

    size, done = ROWS_PER_DEVICE * mesh.size, int(optax.tree.get(run["state"], "total_updates"))
    with tqdm(initial=done, total=max(done, updates), unit="update", mininterval=0.5) as bar:
        while bar.n < updates:
            order = np.random.default_rng(run["epoch"]).permutation(len(rows))
            batch = microbatches(rows[order[run["row"] : run["row"] + size]], size)[0]
            batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
            last = run["row"] + size >= len(rows)
            run["params"], run["state"], m = step(run["params"], run["state"], batch, last)
            run["history"].record(m)
            run["epoch"], run["row"] = run["epoch"] + last, 0 if last else run["row"] + size
            run["calls"] += 1

            loss, scale, skips = m.loss, m.precision.loss_scale, m.precision.total_skipped
            bar.set_postfix_str(f"loss {loss:.3f}, scale {scale:.0f}, skips {skips}", refresh=False)
            bar.update(int(m.outcome == oa.Outcome.APPLIED))
            if checkpointer and (run["calls"] % SAVE_EVERY == 0 or bar.n == updates):
                checkpointer.save(run["calls"], run)
            if m.stalled:
                raise SystemExit(f"Training stalled.\n{run['history'].report()}")
    return jax.device_get(run["params"]), run["history"]
