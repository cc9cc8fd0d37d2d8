"""The training loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer
from optax_accum.demo._model import Transformer, packed_loss
from optax_accum.demo._text import LENGTH, PAD, microbatches
from optax_accum.history import History

WINDOW, ROWS_PER_DEVICE, SAVE_EVERY = 4, 4, 20


def init_params(bfloat16: bool = False) -> optax.Params:
    row = np.zeros((1, 1), np.int32)
    variables = jax.jit(Transformer().init)(jax.random.key(0), row, row)
    dtype = jnp.bfloat16 if bfloat16 else jnp.float32
    return jax.tree.map(lambda x: np.array(x, dtype), variables["params"])


def make_optimizer(bfloat16: bool = False) -> optax.GradientTransformation:
    rate = optax.warmup_constant_schedule(0.0, 5e-3, warmup_steps=20)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    layers = functools.partial(oa.by_path, depth=1)
    if bfloat16:  # It has the range of float32, and needs no loss scale.
        tracked = oa.track_norms(oa.stochastic_rounding(optimizer), layers, learning_rates=rate)
        return oa.accumulate(tracked, accumulation_steps=WINDOW, dtype=jnp.bfloat16)
    return oa.accumulate(
        oa.dynamic_loss_scale(
            oa.track_norms(optimizer, groups=layers, learning_rates=rate),
            oa.LossScaleConfig(growth_interval=50),  # Short, for a short run to meet an overflow.
        ),
        accumulation_steps=WINDOW,
    )


def new_run(params: optax.Params, tx: optax.GradientTransformation) -> dict[str, Any]:
    """All that a checkpoint holds. `calls` rises with every call, and numbers the checkpoints."""
    run = {"params": params, "state": oa.init_sharded(tx, params), "history": History()}
    return run | {"epoch": 0, "row": 0, "calls": 0}


def train(
    params: optax.Params, rows: np.ndarray, updates: int, checkpointer: Checkpointer | None
) -> tuple[optax.Params, History]:
    bfloat16 = jax.tree.leaves(params)[0].dtype == jnp.bfloat16
    tx, mesh = make_optimizer(bfloat16), jax.sharding.Mesh(jax.local_devices(), "data")
    buckets = oa.Buckets(
        lengths=lambda rows: (rows != PAD).sum(1),
        widths=[LENGTH + 1],  # The start token, and the bytes.
        max_tokens=2 * (LENGTH + 1) * mesh.size,
        pack=True,
    )
    fused = oa.make_step(packed_loss, tx, buckets=buckets, data_axis="data")
    step = jax.jit(fused, donate_argnums=(0, 1))

    run = new_run(oa.shard_parameters(params, mesh, "data"), tx)
    held = sum(x.nbytes for x in jax.tree.leaves((run["params"], run["state"])))
    print(
        f"Parameters, moments and sum take {held / optax.tree.size(params):.0f} bytes a parameter."
    )
    if checkpointer and checkpointer.latest_step is not None:
        run = checkpointer.restore(run)
        print(f"Resumed at paragraph {run['row']} of epoch {run['epoch']}.")
    if run["row"] >= len(rows):
        raise SystemExit(
            f"The saved run is at paragraph {run['row']}, but this text has only {len(rows)} to "
            "train on. Pass the text that it was started with, or another --checkpoint-dir."
        )

    size, padding, saved = WINDOW * ROWS_PER_DEVICE * mesh.size, 0, 0
    done = int(optax.tree.get(run["state"], "total_updates"))
    with tqdm(initial=done, total=max(done, updates), unit="update", mininterval=0.5) as bar:
        while bar.n < updates:
            order = np.random.default_rng(run["epoch"]).permutation(len(rows))
            batch = microbatches(rows[order[run["row"] : run["row"] + size]], size)[0]
            sharded = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
            run["params"], run["state"], m = step(run["params"], run["state"], sharded)
            run["history"].record(m)
            last = run["row"] + size >= len(rows)
            run["epoch"], run["row"] = run["epoch"] + last, 0 if last else run["row"] + size
            run["calls"] += 1
            padding += (batch == PAD).sum()
            saved += batch.size - int(m.positions)

            status = f"loss {m.loss:.3f}"
            if m.precision:
                status += f", scale {m.precision.loss_scale:.0f}, skips {m.precision.total_skipped}"
            bar.set_postfix_str(status, refresh=False)
            bar.update(int(m.outcome == oa.Outcome.APPLIED))
            if checkpointer and (run["calls"] % SAVE_EVERY == 0 or bar.n == updates):
                checkpointer.save(run["calls"], run)
            if m.stalled:
                raise SystemExit(f"Training stalled.\n{run['history'].report()}")
    if padding:
        print(f"Packing saved {saved / padding:.0%} of the padding: {saved:,} positions.")
    return jax.device_get(run["params"]), run["history"]
