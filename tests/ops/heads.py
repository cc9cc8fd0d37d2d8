"""Functions of a chunk, and the plain way to run them on everything."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa

RNG = np.random.default_rng(0)
SHAPES = {"embed": (12, 4), "bias": (12,), "a": (4, 2), "b": (2, 12), "body": (4, 4)}
PARAMS = {name: np.float32(0.7 * RNG.normal(size=shape)) for name, shape in SHAPES.items()}
TEACHER, HIDDEN = (np.float32(RNG.normal(size=shape)) for shape in ((12, 4), (8, 5, 4)))
TOKENS = np.int32(RNG.integers(12, size=(8, 5)))
# Some rows have no label, so that some microbatches and devices have none.
WHERE = RNG.random((8, 5)) < np.array([0, 0, 1, 0.3, 0.6, 0, 1, 1])[:, None]
LABELS = np.where(WHERE, TOKENS[::-1], -100)
BATCH = {"tokens": TOKENS, "labels": LABELS}


def cross_entropy(logits, labels):
    logits = logits.astype(jnp.float32)
    return jax.nn.logsumexp(logits, -1) - (logits * jax.nn.one_hot(labels, 12)).sum(-1)


def tied(params, x, labels):
    return cross_entropy(x @ params["embed"].T + params["bias"], labels)


def policy(params, x, labels):
    log_probs = jax.nn.log_softmax(x @ params["embed"].T)
    return {
        "log_prob": jnp.take_along_axis(log_probs, labels[:, None], 1)[:, 0],
        "entropy": -(jnp.exp(log_probs) * log_probs).sum(-1),
        "is_right": log_probs.argmax(-1) == labels,
    }


def capped(params, x, labels):
    logits = 3 * jnp.tanh(x @ params["embed"].T / 3)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return loss + 0.1 * jax.nn.logsumexp(logits, -1) ** 2, logits.argmax(-1) == labels


HEADS = {
    "tied, with a bias": tied,
    "a soft cap and a z-loss": capped,
    "log-probabilities and entropy": policy,
    "a frozen teacher": lambda p, x, _: optax.kl_divergence(
        jax.nn.log_softmax(x @ p["embed"].T),
        jax.lax.stop_gradient(jax.nn.softmax(x @ (TEACHER + p["b"][0, 0]).T)),
    ),
    "LoRA": lambda p, x, y: cross_entropy(x @ TEACHER.T + x @ p["a"] @ p["b"], y),
    "vectors": lambda p, x, _: x / jnp.linalg.norm(x @ p["body"], axis=-1, keepdims=True),
    "nested": lambda p, x, y: oa.map_where(
        lambda x, y: tied(p, x, y), x, y, where=y % 2 == 0, chunk_size=2
    ),
}


def plainly(function, *arrays, where, chunk_size=None, reduction=None):
    """`where` must be a NumPy array."""

    def result(x):
        if reduction:
            return x.sum(0)
        return jnp.zeros(where.shape + x.shape[1:], x.dtype).at[where].set(x)

    return jax.tree.map(result, function(*(jnp.asarray(x)[where] for x in arrays)))


def hidden(params, batch):
    return jnp.tanh(
        jax.nn.one_hot(batch["tokens"], 12, dtype=params["embed"].dtype) @ params["embed"] * 2
    )


def loss_fn(params, batch, reduction="sum", head=tied):
    where = batch["labels"] != -100
    actual = oa.map_where(
        lambda x, y: head(params, x, y),
        hidden(params, batch),
        batch["labels"],
        where=where,
        chunk_size=3,
        reduction=reduction,
    )
    return actual.sum() / where.sum(), where.sum()


def all_logits(params, batch):
    where = batch["labels"] != -100
    return tied(params, hidden(params, batch), batch["labels"]).mean(where=where)


def gradient():
    return jax.jit(jax.grad(all_logits))(PARAMS, BATCH)
