"""The decoder of `benchmarks.transformer` with fused attention, and batches for it.

A batch has `tokens` and `labels`, both `[rows, positions]`. The labels are shifted already, and
are `PAD` wherever there is no loss.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_accum as oa
from benchmarks import heads, policies, ragged, transformer
from benchmarks.transformer import PAD

Batch = dict[str, Any]
HEAD_SIZE = 64


def hidden(
    params: Any,
    batch: Batch,
    segment_ids: Any = None,
    prefix_ids: Any = None,
    positions: Any = None,
    max_length: int | None = None,
) -> jax.Array:
    """Returns the last layer's `[rows, positions, width]`, for padded or packed rows.

    The model has no position embeddings. Devices other than a GPU use XLA's attention.
    """
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"

    def attend(*arrays: jax.Array) -> jax.Array:
        qkv = [x.reshape(*x.shape[:2], -1, HEAD_SIZE) for x in arrays]
        if segment_ids is None:
            return transformer.causal(*qkv, implementation=kernel)
        return oa.attention(
            *qkv, segment_ids, prefix_ids, max_length=max_length, implementation=kernel
        )

    return transformer.hidden(params, batch["tokens"], attend=attend)


def summed_loss(
    params: Any, batch: Batch, head: heads.Head = heads.all_logits, chunk_size: int = 0, **ids: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns the sum of the labels' losses, and their number. `ids` go to `hidden`."""
    total = head(params["embed"], hidden(params, batch, **ids), batch["labels"], chunk_size)
    return total, jnp.sum(batch["labels"] != PAD)


def mean_loss(params: Any, batch: Batch, **options: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the mean of the labels' losses, and their number. `options` go to `summed_loss`."""
    total, count = summed_loss(params, batch, **options)
    return total / jnp.maximum(count, 1), count


def token_losses(params: Any, batch: Batch, **ids: Any) -> jax.Array:
    """Returns the `[rows, positions]` losses, for `whole_batch`. `ids` go to `hidden`."""
    return heads.token_losses(params["embed"], hidden(params, batch, **ids), batch["labels"])


def token_mean(params: Any, losses: jax.Array, batch: Batch) -> jax.Array:
    """Returns the mean of `token_losses` over the labels of the whole batch."""
    return losses.mean(where=batch["labels"] != PAD)


def _shifted(rows: np.ndarray) -> Batch:
    """Returns the batch for padded `[rows, positions + 1]` tokens that all have a loss."""
    return {"tokens": np.where(rows[:, 1:] == PAD, PAD, rows[:, :-1]), "labels": rows[:, 1:]}


def random_text(rows: int, length: int, vocabulary: int, labelled: float = 1.0) -> Batch:
    """Returns full rows of random tokens. Labels end each row, and are `labelled` of all."""
    rng = np.random.default_rng(0)
    batch = _shifted(rng.integers(vocabulary, size=(rows, length + 1), dtype=np.int32))
    spread = min(labelled, 1 - labelled) * rng.permutation(np.linspace(-0.75, 0.75, rows))
    is_prompt = np.arange(length) < np.round(length * (1 - labelled + spread))[:, None]
    return batch | {"labels": np.where(is_prompt, PAD, batch["labels"])}


def paragraphs(rows: int) -> Batch:
    """Returns paragraphs of Python's manual, as bytes that are padded to 512."""
    return _shifted(ragged.paragraphs(rows))


def rollouts(prompts: int, vocabulary: int, scale: int) -> Batch:
    """Returns `policies.rollouts` with 8 answers to each prompt. Only the answers have labels."""
    source = policies.rollouts(prompts, 8, vocabulary, scale=scale)
    answers = np.where(source["answer"], source["tokens"], PAD)
    labels = np.pad(answers[:, 1:], [(0, 0), (0, 1)], constant_values=PAD)
    return {"tokens": source["tokens"], "labels": labels}


def packed_on_the_host(batch: Batch, multiple: int) -> Batch:
    """Packs the rows at their own width, first fit and longest first, and adds `segment_ids`.

    Empty rows are appended up to a multiple of `multiple` rows.
    """
    lengths, width = (batch["tokens"] != PAD).sum(1), batch["tokens"].shape[1]
    packed = {name: np.full_like(x, PAD) for name, x in batch.items()}
    segment_ids, used = np.zeros_like(batch["tokens"]), np.zeros(len(lengths), int)
    for row in np.argsort(-lengths):
        target = np.argmax(used + lengths[row] <= width)
        columns = slice(used[target], used[target] + lengths[row])
        for name in batch:
            packed[name][target, columns] = batch[name][row, : lengths[row]]
        segment_ids[target, columns] = segment_ids[target].max() + 1
        used[target] += lengths[row]
    count = np.count_nonzero(used)
    count += -count % multiple
    return {name: x[:count] for name, x in (packed | {"segment_ids": segment_ids}).items()}
