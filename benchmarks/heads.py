"""A step whose logits are large, where only a share of the positions has a label."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa
from benchmarks import transformer
from benchmarks.measure import Json, optimizer, race
from benchmarks.transformer import PAD
from benchmarks.whole_step import one_call, summed_in_one_call

STEPS, ROWS, LENGTH, CHUNK = 4, 8, 128, 128
# (the table, the hidden states, the labels, the size of a chunk) -> the summed loss
Head = Callable[[jax.Array, jax.Array, jax.Array, int], jax.Array]


def token_losses(table: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ table.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))


def all_logits(table: jax.Array, x: jax.Array, labels: jax.Array, _: int) -> jax.Array:
    return token_losses(table, x, labels).sum(where=labels != PAD)


def scanned_chunks(table: jax.Array, x: jax.Array, labels: jax.Array, size: int) -> jax.Array:
    one = jax.checkpoint(lambda chunk: all_logits(table, *chunk, size))
    return jax.lax.map(one, (x.reshape(-1, size, x.shape[-1]), labels.reshape(-1, size))).sum()


def selected(
    table: jax.Array, x: jax.Array, labels: jax.Array, size: int, reduction: Any = "sum"
) -> jax.Array:
    losses, where = functools.partial(token_losses, table), labels != PAD
    return oa.map_where(losses, x, labels, where=where, chunk_size=size, reduction=reduction).sum()


HEADS: dict[str, Head] = {
    "all logits": all_logits,
    "a scan of checkpointed chunks": scanned_chunks,
    "map_where": functools.partial(selected, reduction=None),
    "map_where, summed": selected,
}


def summed_loss(
    head: Head, size: int, params: Any, rows: jax.Array, pin: transformer.Pin = lambda x: x
) -> tuple[jax.Array, jax.Array]:
    """`rows` is `[rows, 2, positions]`: the tokens and the labels."""
    x = transformer.hidden(params, rows[:, 0], pin)
    return head(params["embed"], x, rows[:, 1], size), jnp.sum(rows[:, 1] != PAD)


def chat_batch(vocabulary: int, share: float) -> jax.Array:
    """Each row's answer is at its end. Their lengths differ, and make up `share` on average."""
    rng = np.random.default_rng(0)
    rows = rng.integers(vocabulary, size=(STEPS * ROWS, 2, LENGTH))
    spread = min(share, 1 - share) * rng.permutation(np.linspace(-0.75, 0.75, len(rows)))
    rows[:, 1][np.arange(LENGTH) < np.round(LENGTH * (1 - share + spread))[:, None]] = PAD
    return jnp.asarray(rows)


def run(size: transformer.Size, share: float, rounds: int) -> Json:
    params, batch = transformer.init(size, True), chat_batch(size.vocabulary, share)
    losses = {name: functools.partial(summed_loss, head, CHUNK) for name, head in HEADS.items()}

    def fused(summed: Any) -> Any:
        def mean(params: Any, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
            total, count = summed(params, rows)
            return total / count, count

        tx = optimizer()
        return one_call(oa.make_step(mean, tx, microbatch_size=ROWS), tx.init, params, batch)

    def peer(name: str) -> Any:
        return summed_in_one_call(params, batch, STEPS, by_hand=False, loss=losses[name])

    contenders = {
        "optax.microbatch": peer("all logits"),
        "optax.microbatch, a scan of checkpointed chunks": peer("a scan of checkpointed chunks"),
        **{f"make_step, {name}": fused(losses[name]) for name in HEADS if "map_where" in name},
    }
    return {"parameters": optax.tree.size(params), "contenders": race(contenders, params, rounds)}
