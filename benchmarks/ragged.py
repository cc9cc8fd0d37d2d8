"""Real text padded to 512 bytes: trimming and packing, against padded rows and the host."""

import dataclasses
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
from benchmarks.measure import Contender, Json, compile_donating, optimizer, quartiles, race
from benchmarks.transformer import PAD, mean_loss, summed_loss, summed_packed_loss
from benchmarks.whole_step import fused, one_call, summed_in_one_call

ROWS, LENGTH, WIDTHS, MAX_TOKENS = 64, 512, (64, 128, 256, 512), 1024
PACKED = (LENGTH,), WIDTHS
STEPS = ROWS * LENGTH // MAX_TOKENS


def paragraphs(rows: int = ROWS) -> np.ndarray:
    """Random paragraphs of Python's reference manual, as bytes after a start token of 0."""
    text = "\n\n".join(topics.values())
    texts = sorted({" ".join(p.split()).encode() for p in re.split(r"\n\s*\n", text)} - {b""})
    batch = np.full((rows, LENGTH + 1), PAD, np.int32)
    for row, index in zip(batch, np.random.default_rng(0).permutation(len(texts))):
        data = texts[index][:LENGTH]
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
        row_count = MAX_TOKENS // width
        while len(rows) >= row_count and lengths(rows[:row_count]).max() <= width:
            parts.append(rows[:row_count, : width + 1])
            rows = rows[row_count:]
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


def packing(widths: tuple[int, ...], devices: int = 1) -> oa.Buckets:
    """A packed row has one column more than the model sees, for its last label."""
    budget = MAX_TOKENS // min(widths) * (min(widths) + 1) * devices
    return oa.Buckets(lambda x: (x != PAD).sum(1), [n + 1 for n in widths], budget, pack=True)


def packed(params: Any, batch: np.ndarray, widths: tuple[int, ...]) -> Contender:
    step = oa.make_step(mean_loss, optimizer(), buckets=packing(widths))
    return one_call(step, optimizer().init, params, jnp.asarray(batch))


def packed_on_the_host(batch: np.ndarray) -> np.ndarray:
    """First fit, longest first, as `[rows, tokens or segments, LENGTH + 1]`."""
    bins: list[list[np.ndarray]] = []
    for row in sorted((row[row != PAD] for row in batch), key=len, reverse=True):
        fitting = (x for x in bins if sum(map(len, x)) + len(row) <= LENGTH + 1)
        if (chosen := next(fitting, None)) is None:
            bins.append(chosen := [])
        chosen.append(row)
    result = np.zeros((len(bins) + -len(bins) % (MAX_TOKENS // LENGTH), 2, LENGTH + 1), np.int32)
    for out, rows in zip(result, bins):
        ids = np.repeat(np.arange(len(rows)) + 1, [*map(len, rows)])
        out[:, : len(ids)] = np.concatenate(rows), ids
    return result


def prepacked(params: Any, batch: np.ndarray) -> Contender:
    """`optax.microbatch` on rows whose packing is not timed."""
    grad = jax.grad(lambda p, x: summed_packed_loss(p, x[:, 0], x[:, 1]), has_aux=True)

    def step(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any]:
        total, tokens = optax.microbatch(grad, 1, MAX_TOKENS // LENGTH)(params, rows)
        updates, state = optimizer().update(optax.tree.scale(1 / tokens, total), state, params)
        return optax.apply_updates(params, updates), state

    return one_call(step, optimizer().init, params, jnp.asarray(packed_on_the_host(batch)))


def no_model(split: oa.Buckets, devices: int = 1) -> Any:
    """A step that only splits its batch, and gives the positions. The budget is each device's."""

    def loss_fn(param: Any, rows: Any, segment_ids: Any = None, positions: Any = None) -> Any:
        is_real = rows != PAD if segment_ids is None else segment_ids != 0
        return param * rows.mean(where=is_real), is_real.sum()

    tx = oa.accumulate(optax.identity(), axis_name="data")
    step = oa.make_step(loss_fn, tx, buckets=split)
    mapped = jax.vmap(lambda x: step(0.0, tx.init(0.0), x)[2].positions, axis_name="data")
    return jax.jit(lambda batch: mapped(batch.reshape(devices, -1, batch.shape[1]))[0])


def run_positions() -> Json:
    """Counts, as shares of the padded batch. The rows are sorted by length, the hard case."""
    results: Json = {}
    for rows in (64, 512):
        batch = paragraphs(rows)
        batch, labels, shares = batch[np.argsort(lengths(batch))], rows * LENGTH, {}
        for devices in (1, 8):
            shares[f"trimmed, {devices}"] = no_model(buckets(), devices)(batch) / labels
            for widths in PACKED:
                computed = no_model(packing(widths), devices)(batch)
                shares[f"packed to {widths}, {devices}"] = computed / batch.size
        shares["real"] = (batch != PAD).mean()
        for devices in (1, 8):
            unit = devices * MAX_TOKENS // LENGTH * (LENGTH + 1)
            least = -(-(batch != PAD).sum() // unit) * unit
            shares[f"real, rounded up to a microbatch, {devices}"] = least / batch.size
        results |= {f"{rows} rows, {name}": quartiles([float(x)]) for name, x in shares.items()}
    return {"figures": results}


def run_planning(rounds: int) -> Json:
    """Milliseconds for a step with no model: packing, checking the weight, and picking the rows."""
    step, text, results = no_model(packing(PACKED[0])), paragraphs(1024), {}
    for rows in (64, 1024, 4096, 16384):
        batch, seconds = jnp.asarray(np.resize(text, (rows, LENGTH + 1))), []
        for _ in range(rounds + 1):
            start = time.perf_counter()
            step(batch).block_until_ready()
            seconds.append(time.perf_counter() - start)
        results[f"{rows} rows, ms"] = quartiles(1e3 * np.array(seconds[1:]))
    return {"figures": results}


def run(size: transformer.Size, rounds: int) -> Json:
    batch, params = paragraphs(), transformer.init(size, scanned=False)
    chosen = oa.Buckets.choose_widths([*lengths(paragraphs(1024)), LENGTH], 4, multiple=32)
    contenders = {
        "optax.microbatch": summed_in_one_call(params, jnp.asarray(batch), STEPS, by_hand=False),
        "host loop that trims": host_loop(params, batch),
        "make_step + buckets": bucketed(params, batch),
        "make_step + buckets, chosen widths": bucketed(params, batch, chosen),
        "packed on the host": prepacked(params, batch),
        **{f"make_step, packed to {x}": packed(params, batch, x) for x in PACKED},
    }
    return {
        "parameters": optax.tree.size(params),
        "padding": round(float((batch[:, 1:] == PAD).mean()), 3),
        "chosen widths": chosen,
        "contenders": race(contenders, params, rounds),
    }


def run_checks(size: transformer.Size, rounds: int, row_counts: tuple[int, ...]) -> Json:
    """The speed of a step of 8 microbatches with its check, as a share of that without.

    `row_counts` has the numbers of packed rows in a microbatch to try.
    """
    params, text, figures = transformer.init(size, scanned=False), paragraphs(512), {}

    def token_losses(params: Any, rows: Any, *, segment_ids: Any, positions: Any) -> jax.Array:
        x = transformer.hidden(params, rows, attend=lambda *x: oa.attention(*x, segment_ids))
        logits = x[:, :-1] @ params["embed"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(rows[:, 1:], 0))

    whole = oa.whole_batch(token_losses, lambda _, x, batch: x.mean(where=batch[:, 1:] != PAD))
    cases = {"trimmed": (mean_loss, buckets(), 40)}
    for rows in row_counts:
        split = oa.Buckets(lambda x: x != PAD, [LENGTH + 1], rows * (LENGTH + 1), pack=True)
        count = np.searchsorted((text != PAD).sum(1).cumsum(), 7.7 * split.max_tokens)
        cases[f"packed, a weight, {rows} rows a microbatch"] = mean_loss, split, count
        cases[f"packed, whole_batch, {rows} rows a microbatch"] = whole, split, count
    for name, (loss_fn, split, count) in cases.items():
        batch, contenders = jnp.asarray(text[:count]), {}
        for check in (False, True):
            tx = oa.accumulate(optimizer(), 1)
            step = oa.make_step(loss_fn, tx, buckets=dataclasses.replace(split, check=check))
            contenders[str(check)] = one_call(step, tx.init, params, batch)
        (program,) = contenders["True"].programs
        _, _, m = program(jax.tree.map(jnp.copy, params), tx.init(params), batch)
        assert not m.reason, oa.Reason(m.reason)
        label = f"{name} ({m.accumulation.total_micro_batches} microbatches)"
        figures[label] = race(contenders, params, rounds)["True"]["speedup"]["False"]
    return {"figures": figures}


def run_without_padding(size: transformer.Size, rounds: int, rows: int = 16) -> Json:
    text = paragraphs(4 * rows)
    batch = np.resize(text[text != PAD], (rows, LENGTH + 1))
    params = transformer.init(size, scanned=False)
    contenders = {
        "make_step": fused(params, jnp.asarray(batch), rows * LENGTH // MAX_TOKENS),
        "make_step + buckets": bucketed(params, batch),
    }
    return {"parameters": optax.tree.size(params), "contenders": race(contenders, params, rounds)}
