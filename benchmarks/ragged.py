"""Real text padded to 512 bytes: buckets, against the padded batch and a loop that trims."""

import re
import time
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa
from benchmarks import transformer
from benchmarks.measure import Contender, Json, compile_donating, optimizer, race
from benchmarks.transformer import PAD, mean_loss, summed_loss
from benchmarks.whole_step import fused, one_call, summed_in_one_call

ROWS, LENGTH, WIDTHS, MAX_TOKENS = 64, 512, (64, 128, 256, 512), 1024
STEPS = ROWS * LENGTH // MAX_TOKENS


def paragraphs(rows: int = ROWS) -> np.ndarray:
    """Random paragraphs of Python's reference manual, as bytes after a start token of 0."""
    text = "\n\n".join(topics.values())
    found = sorted({" ".join(p.split()).encode() for p in re.split(r"\n\s*\n", text)} - {b""})
    batch = np.full((rows, LENGTH + 1), PAD, np.int32)
    for row, index in zip(batch, np.random.default_rng(0).permutation(len(found))):
        data = found[index][:LENGTH]
        row[: len(data) + 1] = [0, *data]
    return batch


def lengths(batch: Any) -> Any:
    return (batch[:, 1:] != PAD).sum(1)


def buckets(widths: tuple[int, ...] = WIDTHS) -> oa.Buckets:
    return oa.Buckets(lengths, widths, MAX_TOKENS, trim=lambda rows, width: rows[:, : width + 1])


def bucketed(params: Any, batch: np.ndarray, widths: tuple[int, ...] = WIDTHS) -> Contender:
    tx = oa.accumulate(optimizer())
    step = oa.make_step(mean_loss, tx, buckets=buckets(widths))
    return one_call(step, tx.init, params, jnp.asarray(batch))


def trimmed_on_the_host(batch: np.ndarray) -> list[np.ndarray]:
    """Sorted rows, in microbatches of as many as the budget allows at the least width that fits."""
    rows, parts = batch[np.argsort(lengths(batch))], []
    for width in WIDTHS:
        height = MAX_TOKENS // width
        while len(rows) >= height and lengths(rows[:height]).max() <= width:
            parts.append(rows[:height, : width + 1])
            rows = rows[height:]
    return parts


def host_loop(params: Any, batch: np.ndarray) -> Contender:
    """Plain JAX and Optax, with a program for each width that adds to a donated sum."""
    tx, start = optimizer(), time.perf_counter()

    def add(total: Any, params: Any, rows: jax.Array) -> Any:
        return optax.tree.add(total, jax.grad(summed_loss, has_aux=True)(params, rows))

    def close(params: Any, state: Any, total: Any) -> Any:
        updates, state = tx.update(optax.tree.scale(1 / total[1], total[0]), state, params)
        return optax.apply_updates(params, updates), (state, optax.tree.zeros_like(total))

    def init(params: Any) -> Any:
        return tx.init(params), (optax.tree.zeros_like(params), jnp.int32(0))

    state, total = jax.eval_shape(init, params)
    shapes = {part.shape: part for part in trimmed_on_the_host(batch)}
    adds = {s: compile_donating(add, total, params, x, donate=(0,)) for s, x in shapes.items()}
    finish = compile_donating(close, params, state, total, donate=(0, 1, 2))

    def window(params: Any, carried: Any) -> Any:
        state, total = carried
        for part in trimmed_on_the_host(batch):
            total = adds[part.shape](total, params, part)
        return finish(params, state, total)

    extra = {"compile_seconds": time.perf_counter() - start}
    resident = [(program, state) for program in adds.values()]
    return Contender(window, init, [finish], extra, beside=resident)


def positions(batch: np.ndarray, devices: int, widths: tuple[int, ...] = WIDTHS) -> float:
    """The share of the padded batch that is computed, with its rows dealt to devices at random."""
    evaluate = oa.make_eval_step(
        lambda _, rows: (0.0, len(rows), rows[:, 1:].size),
        buckets=buckets(widths),
        has_aux=True,
        aux_reduction="sum",
        axis_name="data",
    )
    shards = batch.reshape(devices, -1, batch.shape[1])
    counted = jax.jit(jax.vmap(lambda x: evaluate({}, x).aux, axis_name="data"))(shards)
    return round(float(counted[0]) / batch[:, 1:].size, 3)


def run(size: transformer.Size, rounds: int) -> Json:
    batch, params = paragraphs(), transformer.init(size, scanned=False)
    chosen = oa.Buckets.choose_widths([*lengths(paragraphs(1024)), LENGTH], 4, multiple=32)
    contenders = {
        "optax.microbatch": summed_in_one_call(params, jnp.asarray(batch), STEPS, by_hand=False),
        "host loop that trims": host_loop(params, batch),
        "make_step + buckets": bucketed(params, batch),
        "make_step + buckets, chosen widths": bucketed(params, batch, chosen),
    }
    return {
        "parameters": optax.tree.size(params),
        "padding": round(float((batch[:, 1:] == PAD).mean()), 3),
        "chosen widths": chosen,
        "share computed, by devices": {n: positions(batch, n) for n in (1, 2, 4, 8)},
        "the same with 64 rows on each": {n: positions(paragraphs(64 * n), n) for n in (2, 4, 8)},
        "contenders": race(contenders, params, rounds),
    }


def run_without_padding(size: transformer.Size, rounds: int, rows: int = 16) -> Json:
    text = paragraphs(4 * rows)
    batch = np.resize(text[text != PAD], (rows, LENGTH + 1))
    params = transformer.init(size, scanned=False)
    contenders = {
        "make_step": fused(params, jnp.asarray(batch), rows * LENGTH // MAX_TOKENS),
        "make_step + buckets": bucketed(params, batch),
    }
    return {"parameters": optax.tree.size(params), "contenders": race(contenders, params, rounds)}
