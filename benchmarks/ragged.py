"""Real ragged text: microbatches grouped by length and trimmed, against padded ones."""

import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import transformer
from benchmarks.measure import Json, race
from benchmarks.whole_step import fused, our_loop, summed_in_one_call
from optax_accum.demo._text import PAD, read_paragraphs

WIDTHS = (64, 128, 192, 256)


def by_length(batch: np.ndarray, steps: int) -> list[np.ndarray]:
    """Sorts the rows, cuts them into microbatches, and trims each to the least width that fits."""
    lengths = (batch[:, 1:] != PAD).sum(axis=1)
    groups = np.split(np.argsort(lengths), steps)
    return [batch[g, : 1 + min(w for w in WIDTHS if w >= lengths[g].max())] for g in groups]


def run(size: transformer.Size, rounds: int, steps: int = 8) -> Json:
    batch = np.random.default_rng(0).permutation(read_paragraphs(None))[: 2 * steps]
    params, parts = transformer.init(size, scanned=False), by_length(batch, steps)
    contenders = {
        "optax.microbatch": summed_in_one_call(params, jnp.asarray(batch), steps, by_hand=False),
        "make_step": fused(params, jnp.asarray(batch), steps),
        "apply_gradients, by length": our_loop(params, [jnp.asarray(part) for part in parts]),
    }
    return {
        "parameters": optax.tree.size(params),
        "padding": float((batch[:, 1:] == PAD).mean()),
        "widths": [part.shape[1] - 1 for part in parts],
        "contenders": race(contenders, params, rounds),
    }
