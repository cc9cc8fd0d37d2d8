"""Losses of reinforcement learning: one pass against two, and prefix trees against padded rows."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa
from benchmarks import transformer
from benchmarks.measure import Contender, Json, optimizer, peak_bytes, quartiles, race
from benchmarks.transformer import PAD
from benchmarks.whole_step import one_call, summed_in_one_call

Batch = dict[str, Any]
# The width of a padded batch, and so the most positions that a row has.
COLUMNS = 352


def _as_batch(rows: list[list[int]], prompts: list[int], pad: int, columns: int) -> Batch:
    """Returns padded rows. All that follows a row's prompt has a loss."""
    rng = np.random.default_rng(0)
    tokens = np.array([row + [pad] * (columns - len(row)) for row in rows], np.int32)
    return {
        "tokens": tokens,
        "answer": (tokens != pad) & (np.arange(columns) >= np.array(prompts)[:, None]),
        "advantage": rng.normal(size=len(rows)).astype(np.float32),
    }


def rollouts(
    prompts: int, answers: int, vocabulary: int, pad: int = PAD, seed: int = 0, scale: int = 1
) -> Batch:
    """Prompts of 96 to 256 tokens and answers of 8 to 96, or `scale` times as many."""
    rng, rows, lengths = np.random.default_rng(seed), [], []
    for length in rng.permutation(96 + (np.arange(prompts) + 0.5) * 160 / prompts).astype(int):
        prompt = rng.integers(1, vocabulary, scale * length).tolist()
        for count in rng.integers(8, 97, answers):
            rows.append(prompt + rng.integers(1, vocabulary, scale * count).tolist())
            lengths.append(len(prompt))
    return _as_batch(rows, lengths, pad, scale * COLUMNS)


def dialogues(trees: int, vocabulary: int, seed: int = 0) -> Batch:
    """A system prompt of 100 tokens, and four levels of turns of 25 to 63. A tree has 64 rows."""
    rng = np.random.default_rng(seed)
    rows = [rng.integers(1, vocabulary, 100).tolist()]
    for branches in (4 * trees, 4, 2, 2):
        turn = lambda: rng.integers(1, vocabulary, rng.integers(25, 64)).tolist()  # noqa: E731
        rows = [row + turn() for row in rows for _ in range(branches)]
    return _as_batch([rows[n] for n in rng.permutation(len(rows))], [100] * len(rows), PAD, COLUMNS)


def distinct(tokens: np.ndarray, pad: int = PAD) -> int:
    """The number of nodes in the prefix tree of single tokens."""
    rows = np.array(sorted(tokens.tolist()))
    is_shared = np.logical_and.accumulate(rows[1:] == rows[:-1], axis=1) & (rows[1:] != pad)
    return int((rows != pad).sum() - is_shared.sum())


def packing(width: int, shared: bool, pad: int = PAD, check: bool = True) -> oa.Buckets:
    return oa.Buckets(
        lambda x: x["tokens"] != pad, [width], width, pack=True, prefix=shared, check=check
    )


def _of_tokens(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    logits = x @ params["embed"].T
    return -optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))


def attention(
    segment_ids: Any = None, prefix_ids: Any = None, max_length: int | None = COLUMNS, **_: Any
) -> transformer.Attend:
    """For padded or packed rows. With `max_length=None`, packed rows get a square mask."""
    if segment_ids is None:
        return transformer.causal
    return lambda *x: oa.attention(*x, segment_ids, prefix_ids, max_length=max_length)


def _hidden(params: Any, rows: Batch, **segments: Any) -> jax.Array:
    """The model has no position embeddings."""
    return transformer.hidden(params, rows["tokens"], attend=attention(**segments))[:, :-1]


def log_probs(params: Any, rows: Batch, **segments: Any) -> jax.Array:
    return _of_tokens(params, _hidden(params, rows, **segments), rows["tokens"][:, 1:])


def dapo(params: Any, values: jax.Array, batch: Batch) -> jax.Array:
    """At the first update on a rollout, where every ratio is 1."""
    return -(values * batch["advantage"][:, None]).mean(where=batch["answer"][:, 1:])


def _summed_dapo(params: Any, rows: Batch) -> tuple[jax.Array, jax.Array]:
    count = rows["answer"][:, 1:].sum()
    return dapo(params, log_probs(params, rows), rows) * count, count


def _gspo(
    row_sums: Callable[[jax.Array], jax.Array], params: Any, values: jax.Array, batch: Batch
) -> jax.Array:
    answer = batch["answer"][:, 1:]
    ratio = jnp.exp(row_sums(values * answer) / answer.sum(1) + 5.5)
    return -jnp.minimum(
        ratio * batch["advantage"], ratio.clip(0.8, 1.2) * batch["advantage"]
    ).mean()


def _dpo(
    row_sums: Callable[[jax.Array], jax.Array], params: Any, values: jax.Array, batch: Batch
) -> jax.Array:
    totals = row_sums(values * batch["answer"][:, 1:])
    return -jax.nn.log_sigmoid(0.01 * (totals[::2] - totals[1::2])).mean()


def fused(loss_fn: Any, params: Any, batch: Batch, buckets: oa.Buckets) -> Contender:
    contender = one_call(
        oa.make_step(loss_fn, optimizer(), buckets=buckets), optimizer().init, params, batch
    )
    m = contender.programs[0](jax.tree.map(jnp.copy, params), optimizer().init(params), batch)[2]
    assert not m.reason, oa.Reason(m.reason)
    contender.extra["positions"] = int(m.positions)
    return contender


def run_passes(size: transformer.Size, rounds: int) -> Json:
    """The speed of one pass against two. A loss that multiplies matrices always gets two."""
    params, figures = transformer.init(size, False), {}
    sums = {"one": lambda x: x.sum(1), "two": lambda x: x @ jnp.ones(x.shape[1])}
    cases = {
        "GSPO, packed": (_gspo, rollouts(4, 8, size.vocabulary), packing(512, False)),
        "DPO, prefix trees": (_dpo, rollouts(24, 2, size.vocabulary), packing(512, True)),
    }
    for name, (loss, batch, buckets) in cases.items():
        losses = {k: oa.whole_batch(log_probs, functools.partial(loss, x)) for k, x in sums.items()}
        contenders = {k: fused(x, params, batch, buckets) for k, x in losses.items()}
        figures[name] = race(contenders, params, rounds)["one"]["speedup"]["two"]
    return {"figures": figures}


def run_token_mean(size: transformer.Size, rounds: int) -> Json:
    """The speed of a token mean as `whole_batch`, against the same as `(loss, weight)`."""
    batch, figures = rollouts(16, 1, size.vocabulary), {}

    def selected(reduction: str | None, params: Any, rows: Batch, **segments: Any) -> jax.Array:
        x = _hidden(params, rows, **segments)
        labels, where = rows["tokens"][:, 1:], rows["answer"][:, 1:]
        head = functools.partial(_of_tokens, params)
        return oa.map_where(head, x, labels, where=where, chunk_size=64, reduction=reduction)

    def with_weight(function: Any) -> Any:
        def loss_fn(params: Any, rows: Batch, **segments: Any) -> tuple[jax.Array, jax.Array]:
            values, answer = function(params, rows, **segments), rows["answer"][:, 1:]
            total = values.sum(where=answer) if values.ndim else values
            return -total / answer.sum(), answer.sum()

        return loss_fn

    def mean(params: Any, values: jax.Array, batch: Batch) -> jax.Array:
        answer = batch["answer"][:, 1:]
        return -(values.sum(where=answer) if values.ndim else values) / answer.sum()

    each, total = functools.partial(selected, None), functools.partial(selected, "sum")
    cases = {
        "all logits": (size, log_probs, {"": oa.whole_batch(log_probs, mean)}),
        "map_where, a vocabulary of 8,192": (
            size._replace(vocabulary=8192),
            total,
            {
                ", each position": oa.whole_batch(each, mean),
                ", summed": oa.whole_batch(total, mean, "sum"),
            },
        ),
    }
    for name, (model, plain, wholes) in cases.items():
        params, losses = transformer.init(model, False), {"weight": with_weight(plain), **wholes}
        results = race(
            {k: fused(x, params, batch, packing(512, False)) for k, x in losses.items()},
            params,
            rounds,
        )
        figures |= {name + k: results[k]["speedup"]["weight"] for k in wholes}
    return {"figures": figures}


def run_trees(size: transformer.Size, rounds: int, turns: bool) -> Json:
    """64 rows, in microbatches of 2 when they are padded."""
    params, loss = transformer.init(size, False), oa.whole_batch(log_probs, dapo)
    square = oa.whole_batch(functools.partial(log_probs, max_length=None), dapo)
    batch = dialogues(1, size.vocabulary) if turns else rollouts(8, 8, size.vocabulary)
    contenders = {
        "optax.microbatch": summed_in_one_call(params, batch, 32, by_hand=False, loss=_summed_dapo),
        "make_step, packed to 768": fused(loss, params, batch, packing(768, False)),
        **{
            f"make_step, trees in {n}": fused(loss, params, batch, packing(n, True))
            for n in (512, 768, 2048)
        },
        "make_step, trees in 2048, square mask": fused(square, params, batch, packing(2048, True)),
    }
    return {
        "padded": batch["tokens"].size,
        "real": int((batch["tokens"] != PAD).sum()),
        "distinct": distinct(batch["tokens"]),
        "positions": {name: x.extra.get("positions") for name, x in contenders.items()},
        "contenders": race(contenders, params, rounds),
    }


def run_widths(size: transformer.Size, rounds: int, prompts: int, widths: Sequence[int]) -> Json:
    """One batch of rollouts in packed rows of several widths. Speeds are against the first."""
    params, loss = transformer.init(size, False), oa.whole_batch(log_probs, dapo)
    batch = rollouts(prompts, 8, size.vocabulary)
    contenders = {f"trees in {n}": fused(loss, params, batch, packing(n, True)) for n in widths}
    return {
        "distinct": distinct(batch["tokens"]),
        "positions": {name: x.extra["positions"] for name, x in contenders.items()},
        "contenders": race(contenders, params, rounds),
    }


def run_planning(rounds: int, factor: int) -> Json:
    """`make_map` and a step with no model. Both find the trees, and pack and check them."""
    tx, figures = optax.identity(), {}
    loss = oa.whole_batch(lambda p, rows, **_: p * rows["tokens"][:, 1:], dapo)

    def step_for(width: int) -> Any:
        return jax.jit(oa.make_step(loss, tx, buckets=packing(width, True)))

    def planner_for(width: int) -> Any:
        mapped = oa.make_map(
            lambda p, rows, **_: p * rows["tokens"][:, 1:], buckets=packing(width, True)
        )
        return jax.jit(lambda params, _, batch: mapped(params, batch))

    sizes = {"": (1, 1), ", 10 times the rows": (factor, 1), ", 10 times the columns": (1, factor)}
    for name, (rows, columns) in sizes.items():
        batch = jax.device_put(rollouts(64 * rows, 8, 256, scale=columns))
        for job, make in {"planning": planner_for, "step": step_for}.items():
            program, seconds = make(2048 * columns).lower(1.0, (), batch).compile(), []
            for _ in range(rounds + 1):
                start = time.perf_counter()
                jax.block_until_ready(program(1.0, (), batch))
                seconds.append(time.perf_counter() - start)
            figures[f"{job} of 512 x 352{name}, ms"] = quartiles(1e3 * np.array(seconds[1:]))
            figures[f"{job} of 512 x 352{name}, MiB"] = quartiles([peak_bytes(program) / 2**20])

    for trees, width in (1, 6144), (8, 8192):
        step, shares = step_for(width), []
        for seed in range(2 * factor):
            batch = dialogues(trees, 256, seed)
            shares.append(step(1.0, (), batch)[2].positions / distinct(batch["tokens"]))
        figures[f"{trees} trees in rows of {width}, positions for each distinct token"] = quartiles(
            shares
        )
        figures[f"{trees} trees in rows of {width}, the worst batch"] = quartiles([max(shares)])
    return {"figures": figures}


def run_compiling(size: transformer.Size, rounds: int) -> Json:
    """The time to trace and compile a step, as a multiple of that of `jax.grad` with Optax."""
    params, batch, tx = transformer.init(size, False), rollouts(8, 8, size.vocabulary), optimizer()

    def plain(params: Any, state: Any, batch: Batch) -> Any:
        grads = jax.grad(lambda p: _summed_dapo(p, jax.tree.map(lambda x: x[:2], batch))[0])(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def with_weight(params: Any, rows: Batch, **segments: Any) -> tuple[jax.Array, jax.Array]:
        answer = rows["answer"][:, 1:]
        return -log_probs(params, rows, **segments).mean(where=answer), answer.sum()

    whole = oa.whole_batch(log_probs, dapo)
    steps = {
        "plain": plain,
        "a weight, packed, no check": oa.make_step(
            with_weight, tx, buckets=packing(768, False, check=False)
        ),
        "a weight, packed": oa.make_step(with_weight, tx, buckets=packing(768, False)),
        "whole_batch, packed": oa.make_step(whole, tx, buckets=packing(768, False)),
        "whole_batch, trees": oa.make_step(whole, tx, buckets=packing(768, True)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            jax.clear_caches()
            seconds[name].append(one_call(step, tx.init, params, batch).extra["compile_seconds"])
    figures = {name: quartiles(np.divide(x, seconds["plain"])) for name, x in seconds.items()}
    return {"figures": figures | {"plain, in seconds": quartiles(seconds["plain"])}}
