"""Losses whose batches are trimmed by buckets."""

import jax.numpy as jnp
import optax

from corpus.policies import clipped, log_ratios
from corpus.recipe import (
    LENGTH,
    buckets,
    hidden,
    mean,
    recipe,
    text,
    token_losses,
    widened,
)


def _classified(p, b, pooled):
    labels = (b["reward"] > 0).astype(jnp.int32)
    losses = optax.softmax_cross_entropy_with_integer_labels(widened(pooled @ p["four"]), labels)
    return losses.mean(), len(losses)


@recipe("padding", text, buckets=buckets())
def encoder(p, b, wrong):
    real = b["tokens"] != 0
    return _classified(p, b, hidden(p, b["tokens"], real | wrong)[:, 0])


@recipe("padding", text, buckets=buckets())
def mean_pooling(p, b, wrong):
    x = hidden(p, b["tokens"])
    return _classified(p, b, x.mean(1) if wrong else mean(x, b["tokens"][..., None] != 0, 1))


@recipe("width", text, buckets=buckets())
def trimmed_dr_grpo(p, b, wrong):
    ratios, answer = log_ratios(p, b)
    width = answer.shape[-1] if wrong else LENGTH
    return (clipped(ratios, b["reward"][:, None]) * answer).sum(1).mean() / width, len(ratios)


@recipe("lengths", text, buckets=lambda wrong: buckets(lambda b: b["length"] - wrong))
def stored_lengths(p, b, wrong):
    losses = mean(token_losses(p, b["tokens"]), b["answer"][:, 1:], 1)
    return losses.mean(), len(losses)


def _without_prompt(wrong):
    return buckets(lambda b: b["answer"].sum(1)) if wrong else buckets()


@recipe("lengths", text, buckets=_without_prompt)
def trimmed_sft(p, b, wrong):
    return mean(token_losses(p, b["tokens"]), b["answer"][:, 1:]), b["answer"][:, 1:].sum()
