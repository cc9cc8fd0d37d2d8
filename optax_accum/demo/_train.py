"""The demo's optimizer and training loop, which is the part to copy.

Each iteration passes one padded batch to a step from `make_step`. The step packs the batch's rows,
accumulates the gradient over microbatches, and applies one update unless the gradient overflows.
"""

import functools
from collections.abc import Callable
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

# A batch has `WINDOW * ROWS_PER_DEVICE` rows for each device.
WINDOW = 4
ROWS_PER_DEVICE = 4
SAVE_EVERY = 20  # The number of calls of the step between checkpoints.


def init_params(bfloat16: bool = False) -> optax.Params:
    """Returns the model's initial parameters as NumPy arrays, in bfloat16 or else in float32."""
    row = np.zeros((1, 1), np.int32)
    variables = jax.jit(Transformer().init)(jax.random.key(0), row, row)
    dtype = jnp.bfloat16 if bfloat16 else jnp.float32
    return jax.tree.map(lambda x: np.array(x, dtype), variables["params"])


def make_optimizer(bfloat16: bool = False) -> optax.GradientTransformation:
    """Returns AdamW with clipping, accumulation and norms for each layer.

    It uses stochastic rounding with `bfloat16`, and otherwise a dynamic loss scale for float16.
    """
    schedule = optax.warmup_constant_schedule(0.0, 5e-3, warmup_steps=20)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    by_layer = functools.partial(oa.by_path, depth=1)
    if bfloat16:  # Bfloat16 has the range of float32, so it needs no loss scale.
        optimizer = oa.stochastic_rounding(optimizer)
        optimizer = oa.track_norms(optimizer, groups=by_layer, learning_rates=schedule)
        return oa.accumulate(optimizer, accumulation_steps=WINDOW, dtype=jnp.bfloat16)
    optimizer = oa.track_norms(optimizer, groups=by_layer, learning_rates=schedule)
    # The interval is short so that even a short run meets an overflow.
    optimizer = oa.dynamic_loss_scale(optimizer, oa.LossScaleConfig(growth_interval=50))
    return oa.accumulate(optimizer, accumulation_steps=WINDOW)


def make_train_step(tx: optax.GradientTransformation, device_count: int) -> Callable[..., Any]:
    """Returns the jitted `step(params, state, batch) -> (params, state, metrics)` for `tx`.

    `batch` is `[rows, LENGTH + 1]`, sharded along the mesh axis "data". The step donates `params`
    and `state`.
    """
    buckets = oa.Buckets(
        lengths=lambda rows: (rows != PAD).sum(1),
        widths=[LENGTH + 1],  # A row has the start token and the bytes.
        max_tokens=2 * (LENGTH + 1) * device_count,
        pack=True,
    )
    step = oa.make_step(packed_loss, tx, buckets=buckets, data_axis="data")
    return jax.jit(step, donate_argnums=(0, 1))


def new_run(params: optax.Params, tx: optax.GradientTransformation) -> dict[str, Any]:
    """Returns everything that a checkpoint holds, for a run that starts from sharded `params`."""
    return {
        "params": params,
        "state": oa.init_sharded(tx, params),
        "history": History(),
        "epoch": 0,
        "row": 0,  # The position of the next batch in this epoch's shuffled rows.
        "calls": 0,  # This counts skipped updates too, so it can number the checkpoints.
    }


def train(
    params: optax.Params, rows: np.ndarray, updates: int, checkpointer: Checkpointer | None
) -> tuple[optax.Params, History]:
    """Trains on all local devices, and returns the final parameters on the host and the history.

    Args:
        params: The initial parameters. Their dtype selects the optimizer.
        rows: The training text, as `[rows, LENGTH + 1]` tokens.
        updates: The number of applied updates at which to stop, including those before a resume.
        checkpointer: Where to save the run and to resume it from, or `None`.
    """
    is_bfloat16 = jax.tree.leaves(params)[0].dtype == jnp.bfloat16
    tx = make_optimizer(is_bfloat16)
    mesh = jax.sharding.Mesh(jax.local_devices(), "data")
    step = make_train_step(tx, mesh.size)

    run = new_run(oa.shard_parameters(params, mesh, "data"), tx)
    total_bytes = sum(x.nbytes for x in jax.tree.leaves((run["params"], run["state"])))
    bytes_per_parameter = total_bytes / optax.tree.size(params)
    print(f"Parameters, moments and sum take {bytes_per_parameter:.0f} bytes a parameter.")
    if checkpointer and checkpointer.latest_step is not None:
        run = checkpointer.restore(run)
        print(f"Resumed at paragraph {run['row']} of epoch {run['epoch']}.")
    if run["row"] >= len(rows):
        raise SystemExit(
            f"The saved run is at paragraph {run['row']}, but this text has only {len(rows)} to "
            "train on. Pass the text that it was started with, or another --checkpoint-dir."
        )

    batch_size = WINDOW * ROWS_PER_DEVICE * mesh.size
    padding_positions = 0
    saved_positions = 0
    done = int(optax.tree.get(run["state"], "total_updates"))
    with tqdm(initial=done, total=max(done, updates), unit="update", mininterval=0.5) as progress:
        while progress.n < updates:
            batch = _take_batch(run, rows, batch_size)
            sharded_batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
            run["params"], run["state"], metrics = step(run["params"], run["state"], sharded_batch)
            run["history"].record(metrics)
            run["calls"] += 1
            padding_positions += (batch == PAD).sum()
            saved_positions += batch.size - int(metrics.positions)

            progress.set_postfix_str(_status_text(metrics), refresh=False)
            progress.update(int(metrics.outcome == oa.Outcome.APPLIED))
            if checkpointer and (run["calls"] % SAVE_EVERY == 0 or progress.n == updates):
                checkpointer.save(run["calls"], run)
            if metrics.stalled:
                raise SystemExit(f"Training stalled.\n{run['history'].report()}")
    if padding_positions:
        share = saved_positions / padding_positions
        print(f"Packing saved {share:.0%} of the padding: {saved_positions:,} positions.")
    return jax.device_get(run["params"]), run["history"]


def _take_batch(run: dict[str, Any], rows: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns the next `[batch_size, LENGTH + 1]` rows, and advances `run`'s row and epoch.

    The order depends only on the epoch, so a resumed run repeats it. Rows of padding complete the
    last batch of an epoch.
    """
    order = np.random.default_rng(run["epoch"]).permutation(len(rows))
    end = run["row"] + batch_size
    (batch,) = microbatches(rows[order[run["row"] : end]], batch_size)
    if end >= len(rows):
        run["epoch"] += 1
        run["row"] = 0
    else:
        run["row"] = end
    return batch


def _status_text(metrics: oa.Metrics) -> str:
    """Returns the text beside the progress bar: the loss, and any loss scale and skips."""
    text = f"loss {metrics.loss:.3f}"
    if precision := metrics.precision:
        text += f", scale {precision.loss_scale:.0f}, skips {precision.total_skipped}"
    return text
