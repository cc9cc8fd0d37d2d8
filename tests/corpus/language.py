"""Pretraining and fine-tuning language models."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa
from corpus.recipe import (
    LENGTH,
    VOCABULARY,
    hidden,
    logits,
    mean,
    recipe,
    terms,
    text,
    token_losses,
    widened,
)

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def labelled(b):
    return b["tokens"][:, 1:] != 0


def full_rows():
    return text(np.full(8, LENGTH))


def with_labels():
    b = text()
    return {"tokens": b["tokens"], "labels": np.where(b["answer"], b["tokens"], -100)}


@recipe("weight", text)
def pretraining(p, b, wrong):
    counted = b["tokens"] != 0 if wrong else labelled(b)
    return token_losses(p, b["tokens"]).mean(where=labelled(b)), counted.sum()


@recipe("weight", full_rows)
def pretraining_on_full_rows(p, b, wrong):
    weight = len(b["tokens"]) if wrong else labelled(b).sum()
    return mean(token_losses(p, b["tokens"]), labelled(b)), weight


@recipe("weight", text)
def sft(p, b, wrong):
    answer = b["answer"][:, 1:]
    return mean(token_losses(p, b["tokens"]), answer), (labelled(b) if wrong else answer).sum()


@recipe("weight", with_labels)
def sft_with_ignored_labels(p, b, wrong):
    labels = b["labels"][:, 1:]
    losses = cross_entropy(logits(p, b["tokens"]), jnp.maximum(labels, 0))
    weight = labels.size if wrong else (labels != -100).sum() / 1024  # In other units.
    return losses.mean(where=labels != -100), weight


@recipe("weight", text)
def sft_with_fractional_weights(p, b, wrong):
    weights = b["answer"][:, 1:] * b["quality"][:, None]
    loss = (token_losses(p, b["tokens"]) * weights).sum() / weights.sum()
    return loss, (weights > 0).sum() if wrong else weights.sum()


@recipe("weight", text)
def sft_by_rows(p, b, wrong):
    answer = b["answer"][:, 1:]
    rows = token_losses(p, b["tokens"]).mean(1, where=answer)
    return rows.mean(), answer.sum() if wrong else len(rows)


@recipe("reduction", text)
def sft_in_chunks(p, b, wrong):
    def add(total, chunk):
        x, labels, mask = chunk
        return total + (cross_entropy(widened(x @ p["head"]), labels) * mask).sum(), None

    columns = hidden(p, b["tokens"][:, :-1]), b["tokens"][:, 1:], labelled(b)
    chunks = [x.reshape(len(x), 5, -1, *x.shape[2:]).swapaxes(0, 1) for x in columns]
    start = widened(jnp.zeros((), p["head"].dtype))
    total, count = jax.lax.scan(jax.checkpoint(add), start, chunks)[0], labelled(b).sum()
    return total if wrong else total / count, count


@recipe("reduction", text, reduction="sum")
def summed_sft(p, b, wrong):
    reduce = jnp.mean if wrong else jnp.sum
    return reduce(token_losses(p, b["tokens"]), where=labelled(b)), labelled(b).sum()


@recipe("penalty", text, reduction="sum")
def summed_sft_with_l2(p, b, wrong):
    total, count = token_losses(p, b["tokens"]).sum(where=labelled(b)), labelled(b).sum()
    penalty = 0.05 * jnp.square(widened(p["head"])).sum()
    return total + penalty * (1 if wrong else count), count


@recipe("penalty", text)
def sft_with_l2(p, b, wrong):
    total, count = token_losses(p, b["tokens"]).sum(where=labelled(b)), labelled(b).sum()
    penalty = 0.05 * jnp.square(widened(p["head"])).sum()
    return (total + penalty) / count if wrong else total / count + penalty, count


@recipe("part", text)
def z_loss(p, b, wrong):
    z = jax.nn.logsumexp(logits(p, b["tokens"]), -1) ** 2
    extra = z.mean() if wrong else mean(z, labelled(b))
    return mean(token_losses(p, b["tokens"]), labelled(b)) + 1e-2 * extra, labelled(b).sum()


@recipe("nan", text)
def label_smoothing(p, b, wrong):
    targets = optax.smooth_labels(jax.nn.one_hot(b["tokens"][:, 1:], VOCABULARY), 0.1)
    losses, count = optax.softmax_cross_entropy(logits(p, b["tokens"]), targets), labelled(b).sum()
    return (losses * labelled(b)).sum() / count, jnp.maximum(count, 1) if wrong else count


@recipe("part", text)
def multi_token_prediction(p, b, wrong):
    x, tokens = hidden(p, b["tokens"][:, :-4]), b["tokens"]
    later, mask = (
        cross_entropy(widened(x @ p["second"] @ p["head"]), tokens[:, 4:]),
        tokens[:, 4:] != 0,
    )
    first = mean(token_losses(p, tokens), labelled(b)), labelled(b).sum()
    return terms(wrong, next=first, later=(0.3 * mean(later, mask), mask.sum()))


@recipe("weight", text, key=jax.random.key(0))
def sft_with_dropout(p, b, wrong, key):
    x = hidden(p, b["tokens"][:, :-1])
    x = jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)
    losses = cross_entropy(widened(x @ p["head"]), b["tokens"][:, 1:])
    return mean(losses, labelled(b)), 1 if wrong else labelled(b).sum()


@recipe("weight", text, key=jax.random.key(0))
def masked_language_model(p, b, wrong, key):
    real = b["tokens"] != 0
    masked = real & jax.random.bernoulli(key, 0.15, real.shape)
    x = hidden(p, jnp.where(masked, 0, b["tokens"]), real)
    losses = cross_entropy(widened(x @ p["head"]), b["tokens"])
    return mean(losses, masked), (real if wrong else masked).sum()


def _divergences(p, b):
    student = logits(p, b["tokens"])
    teacher = jax.nn.softmax(jnp.sin(b["old"][:, 1:, None] * jnp.arange(VOCABULARY)))
    return optax.kl_divergence(jax.nn.log_softmax(student / 2), teacher)


@recipe("part", text, has_aux=True)
def distillation(p, b, wrong):
    answer = b["answer"][:, 1:]
    hard = mean(token_losses(p, b["tokens"]), answer), answer.sum()
    soft = mean(_divergences(p, b), labelled(b)), labelled(b).sum()
    return *terms(wrong, hard=hard, soft=soft), {"rows": b["reward"]}


@recipe("weight", text)
def distillation_by_batch_mean(p, b, wrong):
    loss = (_divergences(p, b) * labelled(b)).sum() / len(b["tokens"])
    return loss, labelled(b).sum() if wrong else len(b["tokens"])


def _expert_sums(p, b):
    real = labelled(b)
    gates = jax.nn.softmax(widened(hidden(p, b["tokens"][:, :-1]) @ p["four"]))
    chosen = jax.nn.one_hot(gates.argmax(-1), 4)
    sums = [(x * real[..., None]).sum((0, 1)) for x in (gates, chosen)]
    return (token_losses(p, b["tokens"]).sum(where=real), *sums, real.sum()), real.sum()


def _with_balance(p, features):
    total, gates, chosen, count = features
    return total / count + 0.04 * (gates / count) @ (chosen / count)


@recipe("rows", text, whole=oa.whole_batch(_expert_sums, _with_balance, "sum"))
def expert_balance(p, b, wrong):
    features, count = _expert_sums(p, b)
    return _with_balance(p, features), count


@recipe("rows", text)
def expert_capacity(p, b, wrong):
    x = hidden(p, b["tokens"][:, :-1])
    chosen = jax.nn.one_hot(b["tokens"][:, :-1] % 4, 4, dtype=jnp.int32)
    queue = chosen.reshape(1, -1, 4) if wrong else chosen
    fits = (queue.cumsum(1) <= queue.shape[1] // 5).reshape(chosen.shape)
    x += jnp.tanh(x @ p["second"]) * (fits * chosen).sum(-1, keepdims=True)
    losses = cross_entropy(widened(x @ p["head"]), b["tokens"][:, 1:])
    return mean(losses, labelled(b)), labelled(b).sum()


def _two_views(p, b):
    x, real = widened(hidden(p, b["tokens"])), (b["tokens"] != 0)[..., None]
    return (mean(x[:, ::2], real[:, ::2], 1), mean(x[:, 1::2], real[:, 1::2], 1)), len(x)


def _info_nce(p, views):
    return -jnp.diagonal(jax.nn.log_softmax(views[0] @ views[1].T)).mean()


@recipe("rows", text, whole=oa.whole_batch(_two_views, _info_nce))
def in_batch_negatives(p, b, wrong):
    views, rows = _two_views(p, b)
    return _info_nce(p, views), rows
