"""GRPO and DPO on answers that share a prompt: with `prefix`, without, and packed on the host."""

import functools
import time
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
from optax_accum._step.options import Options


def rollout(
    prompts: int, answers: int, vocabulary: int, pad: int = PAD, seed: int = 0
) -> dict[str, Any]:
    """Prompts of 96 to 256 tokens and answers of 8 to 96, padded to the longest row."""
    rng = np.random.default_rng(seed)
    starts = rng.permutation(96 + (np.arange(prompts) + 0.5) * 160 / prompts).astype(np.int32)
    ends = starts[:, None, None] + rng.integers(8, 97, (prompts, answers, 1))
    columns = np.arange(ends.max())
    tokens = rng.integers(1, vocabulary, (prompts, answers, len(columns)), np.int32)
    in_prompt = columns < starts[:, None, None]
    answer = ~in_prompt & (columns < ends)
    return {
        "tokens": np.where(in_prompt, tokens[:, :1], np.where(answer, tokens, pad)),
        "answer": answer,
        "advantage": rng.normal(size=(prompts, answers)).astype(np.float32),
        "prompt": starts,
    }


def packing(width: int, shared: bool, rows: int = 1, pad: int = PAD) -> oa.Buckets:
    prefix = (lambda batch: batch["prompt"]) if shared else None
    real = functools.partial(_is_real, pad)
    return oa.Buckets(real, [width], rows * width, pack=True, axis=2, prefix=prefix)


def _is_real(pad: int, batch: Any) -> jax.Array:
    return batch["tokens"] != pad


def log_probs(params: Any, rows: Any, segment_ids: Any, prefix_ids: Any) -> jax.Array:
    """The model has no position embeddings."""
    mask = oa.attention_mask(segment_ids, prefix_ids)[:, None]
    logits = transformer.hidden(params, rows["tokens"], mask=mask)[:, :-1] @ params["embed"].T
    labels = jnp.maximum(rows["tokens"][:, 1:], 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.where(rows["answer"][:, 1:], -losses, 0)


def summed_grpo(params: Any, packed: Any) -> tuple[jax.Array, jax.Array]:
    """At the first update on a rollout, where every ratio is 1."""
    rows, segment_ids, _, prefix_ids = packed
    gains = log_probs(params, rows, segment_ids, prefix_ids) * rows["advantage"][:, 1:]
    return -gains.sum(), rows["answer"][:, 1:].sum()


def grpo(params: Any, rows: Any, *, segment_ids: Any, positions: Any, prefix_ids: Any) -> Any:
    total, count = summed_grpo(params, (rows, segment_ids, positions, prefix_ids))
    return total / count, count


def encode(params: Any, rows: Any, *, segment_ids: Any, positions: Any, prefix_ids: Any) -> Any:
    return log_probs(params, rows, segment_ids, prefix_ids), rows["answer"].sum()


def dpo(params: Any, values: jax.Array) -> jax.Array:
    return -jax.nn.log_sigmoid(0.01 * (values[:, 0].sum(-1) - values[:, 1].sum(-1))).mean()


def fused(loss_fn: Any, params: Any, batch: Any, buckets: oa.Buckets) -> Contender:
    step = oa.make_step(loss_fn, optimizer(), buckets=buckets)
    found = one_call(step, optimizer().init, params, batch)
    m = found.programs[0](jax.tree.map(jnp.copy, params), optimizer().init(params), batch)[2]
    assert not m.reason, oa.Reason(m.reason)
    found.extra["positions"] = int(m.positions)
    return found


def prepacked(params: Any, batch: Any, buckets: oa.Buckets) -> Contender:
    """`optax.microbatch` on the very rows that the step makes. Making them is not timed."""
    stacks = jax.jit(lambda x: Options(buckets=buckets).cut(x).loop(lambda *y: (0, y[1].rows), 0))
    packed = stacks(batch)[1]
    used = np.asarray(packed.segment_ids.any((1, 2)))
    rows = jax.tree.map(lambda x: jnp.concatenate(x[used]), packed)
    return summed_in_one_call(params, rows, int(used.sum()), by_hand=False, loss=summed_grpo)


def _results(contenders: dict[str, Contender], params: Any, batch: Any, rounds: int) -> Json:
    return {
        "padded": batch["tokens"].size,
        "distinct": distinct(batch),
        "positions": {name: x.extra.get("positions") for name, x in contenders.items()},
        "contenders": race(contenders, params, rounds),
    }


def distinct(batch: Any) -> int:
    return int(batch["prompt"].sum() + batch["answer"].sum())


def run_grpo(size: transformer.Size, rounds: int) -> Json:
    params, batch = transformer.init(size, False), rollout(8, 8, size.vocabulary)
    contenders = {
        "make_step": fused(grpo, params, batch, packing(512, False)),
        **{
            f"make_step, prefix, packed to {width}": fused(
                grpo, params, batch, packing(width, True)
            )
            for width in (512, 768, 2048)
        },
        "packed on the host": prepacked(params, batch, packing(768, True)),
    }
    return _results(contenders, params, batch, rounds)


def run_dpo(size: transformer.Size, rounds: int) -> Json:
    params, batch = transformer.init(size, False), rollout(16, 2, size.vocabulary)
    contenders = {
        name: fused(oa.whole_batch(encode, dpo), params, batch, packing(512, shared))
        for name, shared in {"make_step": False, "make_step, prefix": True}.items()
    }
    return _results(contenders, params, batch, rounds)


def run_planning(rounds: int, counts: tuple[int, ...] = (64, 640, 6400)) -> Json:
    """A step with no model: it packs 8 answers to each prompt, checks that, and picks rows."""

    def loss_fn(param: Any, rows: Any, **_: Any) -> Any:
        return param * (rows["tokens"] * rows["answer"]).mean(where=rows["answer"]), rows[
            "answer"
        ].sum()

    tx, results = optax.identity(), {}
    step = jax.jit(oa.make_step(loss_fn, tx, buckets=packing(2048, True)))
    for prompts in counts:
        batch, seconds = jax.device_put(rollout(prompts, 8, 256)), []
        program = step.lower(0.0, tx.init(0.0), batch).compile()
        for _ in range(rounds + 1):
            start = time.perf_counter()
            m = jax.block_until_ready(program(0.0, tx.init(0.0), batch))[2]
            seconds.append(time.perf_counter() - start)
        assert not m.reason, oa.Reason(m.reason)
        results[f"{prompts} prompts, ms"] = quartiles(1e3 * np.array(seconds[1:]))
        results[f"{prompts} prompts, MiB"] = quartiles([peak_bytes(program) / 2**20])
        results[f"{prompts} prompts, positions"] = quartiles([m.positions / distinct(batch)])

    def share(batch: Any) -> float:
        wide = {
            k: np.pad(batch[k], ((0, 0), (0, 0), (0, 352 - batch[k].shape[2])), constant_values=x)
            for k, x in (("tokens", PAD), ("answer", False))
        }
        return step(0.0, tx.init(0.0), batch | wide)[2].positions / distinct(batch)

    shares = [share(rollout(counts[0], 8, 256, seed=seed)) for seed in range(20)]
    results[f"{counts[0]} prompts, positions in 20 batches"] = quartiles(shares)
    results[f"{counts[0]} prompts, positions in the worst of them"] = quartiles([max(shares)])
    return {"figures": results}
