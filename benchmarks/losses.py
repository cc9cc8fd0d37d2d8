"""What exactness costs for a loss with terms, and for a contrastive loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks import transformer
from benchmarks.measure import Contender, Json, compile_donating, optimizer, peak_bytes, race
from benchmarks.whole_step import one_call, random_batch

STEPS, LENGTH = 8, 16


def two_terms(params: Any, rows: jax.Array) -> tuple[Json, Json]:
    x = transformer.hidden(params, rows[:, :-1])
    total, tokens = transformer.next_token(params, x, rows[:, 1:])
    losses = {"tokens": total / tokens, "rows": jnp.mean(x[:, 0, 0] ** 2)}
    return losses, {"tokens": tokens, "rows": len(rows)}


def one_loss(params: Any, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same work, with a single weight that is wrong for the second term."""
    losses, weights = two_terms(params, rows)
    return sum(losses.values()), weights["tokens"]


def encode(params: Any, pairs: jax.Array) -> tuple[jax.Array, int]:
    x = transformer.hidden(params, pairs.reshape(-1, LENGTH)).mean(1).reshape(len(pairs), 2, -1)
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True), len(pairs)


def info_nce(_: Any, x: jax.Array) -> jax.Array:
    return -jnp.diagonal(jax.nn.log_softmax(20 * x[:, 0] @ x[:, 1].T)).mean()


def within_microbatch(params: Any, pairs: jax.Array) -> tuple[jax.Array, int]:
    return info_nce(params, encode(params, pairs)[0]), len(pairs)


def _fused(loss_fn: Any, params: Any, batch: jax.Array) -> Contender:
    tx = oa.accumulate(optimizer(), STEPS)
    return one_call(oa.make_step(loss_fn, tx), tx.init, params, batch)


def run_terms(size: transformer.Size, rounds: int) -> Json:
    params, batch = transformer.init(size, False), random_batch(STEPS * 8, 64, size.vocabulary)
    contenders = {
        "make_step": _fused(one_loss, params, batch),
        "make_step, two terms": _fused(two_terms, params, batch),
    }
    return {
        "parameters": optax.tree.size(params),
        "contenders": race(contenders, params, rounds, agree=False),
    }


def run_contrastive(size: transformer.Size, rounds: int) -> Json:
    params = transformer.init(size, scanned=False)
    batch = jax.random.randint(jax.random.key(0), (STEPS * 32, 2, LENGTH), 0, size.vocabulary)
    contenders = {
        "make_step": _fused(within_microbatch, params, batch),
        "make_step, whole_batch": _fused(oa.whole_batch(encode, info_nce), params, batch),
    }
    return {
        "parameters": optax.tree.size(params),
        "MiB": {k: {n: round(x, 1) for n, x in row.items()} for k, row in memory(size).items()},
        "contenders": race(contenders, params, rounds, agree=False),
    }


def memory(
    size: transformer.Size, place: Callable[[Any], Any] = lambda tree: tree, unsplit: bool = True
) -> Json:
    """The compiler's account in MiB, for microbatches of 32 pairs. Nothing is run."""
    tx = oa.accumulate(optimizer(), STEPS)
    params = jax.eval_shape(lambda: transformer.init(size, scanned=True))
    params, state = place((params, jax.eval_shape(tx.init, params)))

    def step(loss_fn: Any, rows: int, microbatch_size: int) -> Any:
        batch = place(jax.ShapeDtypeStruct((rows, 2, LENGTH), jnp.int32))
        fused = oa.make_step(loss_fn, tx, microbatch_size=microbatch_size)
        return compile_donating(fused, params, state, batch)

    def loss_alone(rows: int) -> Any:
        features = place(jax.ShapeDtypeStruct((rows, 2, size.width), jnp.float32))
        return compile_donating(jax.value_and_grad(info_nce, 1), None, features, donate=())

    programs = {
        "whole_batch": lambda rows: step(oa.whole_batch(encode, info_nce), rows, 32),
        "the features and the loss alone": loss_alone,
    }
    if unsplit:
        programs["no accumulation"] = lambda rows: step(within_microbatch, rows, rows)
    results = {}
    for name, program in programs.items():
        small, large = (peak_bytes(program(rows)) / 2**20 for rows in (256, 4096))
        results[name] = {"256 rows": small, "4096 rows": large, "growth": large - small}
    return results
