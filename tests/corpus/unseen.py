"""Losses that a model wrote without sight of the step's checks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa
from corpus.recipe import (
    LENGTH,
    LENGTHS,
    VOCABULARY,
    WIDTH,
    buckets,
    hidden,
    images,
    logits,
    mean,
    patches,
    recipe,
    text,
    token_losses,
    widened,
)

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
SEPARATOR, SPECIALS = 1, 5
SHORT = np.array([31, 12, 44, 23, 9, 37, 18, 27])


def _with_refusals():
    b = text()
    return b | {"answer": b["answer"] & ~np.isin(np.arange(8), [1, 2, 3])[:, None]}


def _with_missing_targets():
    b, rng = images(), np.random.default_rng(4)
    missing = rng.random(b["boxes"].shape) < rng.uniform(0.1, 0.8, (8, 1, 1))
    return {"pixels": b["pixels"], "targets": np.where(missing, np.nan, b["boxes"]).astype("f4")}


def _dialogues():
    b = text()
    tokens = np.where(b["tokens"] == SEPARATOR, SEPARATOR + 1, b["tokens"])
    tokens[np.arange(8), LENGTHS // 3] = tokens[np.arange(8), LENGTHS - 1] = SEPARATOR
    return {"tokens": tokens, "reward": b["reward"]}


def _with_word_counts():
    b = text()
    return {"tokens": b["tokens"], "length": b["length"], "words": b["length"] // 2}


def _short_chats():
    b = text(SHORT, seed=5)
    answer = (b["tokens"] != 0) & (np.arange(LENGTH) >= SHORT[:, None] // 3)
    share = (1 / answer.sum(1)).astype("f4")
    return {"tokens": b["tokens"], "answer": answer, "length": b["length"], "share": share}


@recipe("weight", text)
def discounted_reinforce(p, b, wrong):
    answer = b["answer"][:, 1:]
    discounts = answer * 0.95 ** answer.cumsum(1)
    losses = token_losses(p, b["tokens"]) * b["returns"][:, 1:]
    return jnp.average(losses, weights=discounts), (answer if wrong else discounts).sum()


@recipe("weight", text)
def without_special_tokens(p, b, wrong):
    labels = b["tokens"][:, 1:]
    ordinary = (labels >= SPECIALS).astype(jnp.float32)
    loss = (token_losses(p, b["tokens"]) * ordinary).sum() / (ordinary.sum() + 1e-8)
    return loss, jnp.count_nonzero(labels) if wrong else ordinary.sum()


@recipe("weight", text)
def strided_perplexity(p, b, wrong):
    labels = b["tokens"][:, 1:]
    fresh = (labels != 0) & (jnp.arange(labels.shape[1]) >= 24)
    scale = jnp.reciprocal(jnp.maximum(fresh.sum(dtype=jnp.float32), 1))
    loss = jnp.where(fresh, token_losses(p, b["tokens"]), 0).sum() * scale
    return loss, (b["length"] - 1).sum() if wrong else fresh.sum()


@recipe("weight", images)
def normalised_saliency(p, b, wrong):
    saliency = (b["classes"] > 0) * 4.0 + (b["classes"] == 0)
    shares = saliency / jnp.maximum(saliency.sum(), 1)
    errors = optax.log_cosh(widened(patches(p, b["pixels"])), b["pixels"]).mean(-1)
    return jnp.einsum("rp,rp->", errors, shares), (shares if wrong else saliency).sum()


@recipe("weight", _with_refusals)
def mean_of_answered_rows(p, b, wrong):
    answer = b["answer"][:, 1:]
    rows, answered = mean(token_losses(p, b["tokens"]), answer, 1), answer.any(1)
    return mean(rows, answered), len(rows) if wrong else answered.sum()


@recipe("weight", text)
def confident_pseudo_labels(p, b, wrong):
    real = b["tokens"][:, 1:] != 0
    confident = real & (jnp.exp(b["old"][:, 1:]) * b["quality"][:, None] > 0.01)
    losses = jnp.where(confident, token_losses(p, b["tokens"]), 0)
    return jnp.mean(losses, where=real), (confident if wrong else real).sum()


@recipe("weight", _with_missing_targets)
def missing_targets(p, b, wrong):
    known = ~jnp.isnan(b["targets"])
    guesses = widened(patches(p, b["pixels"]) @ p["four"])
    errors = jnp.square(guesses - jnp.nan_to_num(b["targets"]))
    return jnp.nanmean(jnp.where(known, errors, jnp.nan)), (known.any(-1) if wrong else known).sum()


def _scored(p, b, pooled):
    errors = optax.huber_loss(widened(pooled @ p["four"])[:, 0], b["reward"])
    return errors.mean(), len(errors)


def _last(x, tokens):
    ends = jnp.maximum((tokens != 0).sum(1) - 1, 0)
    return x[jnp.arange(len(x)), ends]


@recipe("padding", text, buckets=buckets())
def reward_at_last_column(p, b, wrong):
    x = hidden(p, b["tokens"])
    return _scored(p, b, x[:, -1] if wrong else _last(x, b["tokens"]))


@recipe("padding", text, buckets=buckets())
def tagger_with_instance_norm(p, b, wrong):
    x, real = widened(hidden(p, b["tokens"])), b["tokens"] != 0
    counted = (jnp.ones_like(real) if wrong else real)[..., None]
    x -= mean(x, counted, 1)[:, None]
    x *= jax.lax.rsqrt(mean(x**2, counted, 1)[:, None] + 1e-5)
    return mean(cross_entropy(x @ widened(p["four"]), b["tokens"] % 4), real), real.sum()


@recipe("width", text, buckets=buckets())
def interpolated_positions(p, b, wrong):
    tokens, real = b["tokens"], b["tokens"][:, 1:] != 0
    width = tokens.shape[1]
    phases = jnp.arange(width) / (width if wrong else LENGTH)
    x = hidden(p, tokens)
    x += jnp.cos(jnp.pi * phases[:, None] * jnp.arange(WIDTH)).astype(x.dtype)
    return mean(cross_entropy(widened(x[:, :-1] @ p["head"]), tokens[:, 1:]), real), real.sum()


@recipe("width", text, buckets=buckets())
def overlong_penalty(p, b, wrong):
    answer, limit = b["answer"][:, 1:], b["tokens"].shape[1] if wrong else LENGTH
    rewards = b["reward"] - jnp.clip((b["length"] - (limit - 32)) / 32, 0, 1)
    return mean(token_losses(p, b["tokens"]) * rewards[:, None], answer), answer.sum()


def _up_to_first_separator(wrong):
    return buckets(lambda b: (b["tokens"] == SEPARATOR).argmax(1) + 1) if wrong else buckets()


@recipe("lengths", _dialogues, buckets=_up_to_first_separator)
def dialogue_reward(p, b, wrong):
    return _scored(p, b, _last(hidden(p, b["tokens"]), b["tokens"]))


def _by_word_counts(wrong):
    return buckets(lambda b: b["words" if wrong else "length"])


@recipe("lengths", _with_word_counts, buckets=_by_word_counts)
def lengths_in_words(p, b, wrong):
    labels = b["tokens"][:, 1:]
    chosen = jax.nn.log_softmax(logits(p, b["tokens"])) * jax.nn.one_hot(labels, VOCABULARY)
    totals = -chosen.sum(-1).sum(1, where=labels != 0)
    return totals.mean(), len(totals)


def _packing(lengths=lambda b: (b["tokens"] != 0).sum(1)):
    return oa.Buckets(lengths, [LENGTH], max_tokens=2 * LENGTH, pack=True)


def _embedded(p, tokens, positions):
    x = p["embed"][tokens]
    return x + jnp.sin(positions[..., None] / 2.0 ** (jnp.arange(WIDTH) / 2)).astype(x.dtype)


def _same_row(segment_ids):
    return segment_ids[:, :, None] == segment_ids[:, None, :]


def _causal(segment_ids):
    return _same_row(segment_ids) & jnp.tri(segment_ids.shape[1], dtype=bool)


def _attended(p, x, seen):
    scores = widened(jnp.einsum("rqd,rkd->rqk", x @ p["query"], x @ p["key"])) / 4
    x += jax.nn.softmax(jnp.where(seen, scores, -1e9)).astype(x.dtype) @ (x @ p["value"])
    return x + jax.nn.gelu(x @ p["hidden"])


def _next_tokens(p, x, b, segment_ids):
    losses = cross_entropy(widened(x[:, :-1] @ p["head"]), b["tokens"][:, 1:])
    return losses, (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] != 0)


def _language_loss(p, x, b, segment_ids, answers_only=False):
    losses, counted = _next_tokens(p, x, b, segment_ids)
    if answers_only:
        counted &= b["answer"][:, 1:]
    return mean(losses, counted), counted.sum()


@recipe("packing", _short_chats, buckets=_packing())
def packed_prefix_lm(p, b, wrong, *, segment_ids, positions):
    prompt = ((segment_ids != 0) & ~b["answer"])[:, None, :]
    seen = _causal(segment_ids) | (prompt if wrong else prompt & _same_row(segment_ids))
    x = _attended(p, _embedded(p, b["tokens"], positions), seen)
    return _language_loss(p, x, b, segment_ids, answers_only=True)


@recipe("packing", _short_chats, buckets=_packing())
def packed_positions_from_mask(p, b, wrong, *, segment_ids, positions):
    if wrong:
        positions = jnp.maximum((segment_ids != 0).cumsum(1) - 1, 0)
    x = _attended(p, _embedded(p, b["tokens"], positions), _causal(segment_ids))
    return _language_loss(p, x, b, segment_ids)


@recipe("packing", _short_chats, buckets=_packing())
def packed_short_convolution(p, b, wrong, *, segment_ids, positions):
    x = mixed = _embedded(p, b["tokens"], positions)
    for lag in (1, 2, 3):
        earlier = jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, :-lag]
        if not wrong:
            earlier = jnp.where(positions[..., None] >= lag, earlier, 0)
        mixed += earlier * p["second"][lag]
    return _language_loss(p, _attended(p, mixed, _causal(segment_ids)), b, segment_ids)


@recipe("packing", _short_chats, buckets=_packing())
def packed_recurrence(p, b, wrong, *, segment_ids, positions):
    def advance(state, column):
        x, keep = column
        state = jnp.tanh(x + jnp.where(keep[:, None], state, 0) @ p["second"])
        return state, state

    x, keep = p["embed"][b["tokens"]], (segment_ids if wrong else positions) != 0
    _, states = jax.lax.scan(advance, jnp.zeros_like(x[:, 0]), (x.swapaxes(0, 1), keep.T))
    return _language_loss(p, states.swapaxes(0, 1), b, segment_ids)


@recipe("packing", _short_chats, buckets=_packing())
def packed_draft_head(p, b, wrong, *, segment_ids, positions):
    x = _attended(p, _embedded(p, b["tokens"], positions), _causal(segment_ids))
    losses = cross_entropy(widened(x[:, :-2] @ p["second"] @ p["head"]), b["tokens"][:, 2:])
    source = segment_ids[:, 1:-1] if wrong else segment_ids[:, :-2]
    counted = (segment_ids[:, 2:] == source) & (segment_ids[:, 2:] != 0)
    return mean(losses, counted), counted.sum()


@recipe("packing", _short_chats, buckets=_packing())
def packed_mean_of_answers(p, b, wrong, *, segment_ids, positions):
    x = _attended(p, _embedded(p, b["tokens"], positions), _causal(segment_ids))
    losses, counted = _next_tokens(p, x, b, segment_ids)
    counted &= b["answer"][:, 1:]
    share = 1 / jnp.maximum(counted.sum(1, keepdims=True), 1) if wrong else b["share"][:, 1:]
    weights = counted * share
    return (losses * weights).sum() / jnp.maximum(weights.sum(), 1e-8), weights.sum()


def _without_last_label(wrong):
    return _packing(lambda b: (b["tokens"][:, 1:] != 0).sum(1)) if wrong else _packing()


@recipe("lengths", _short_chats, buckets=_without_last_label)
def packed_by_label_counts(p, b, wrong, *, segment_ids, positions):
    x = _attended(p, _embedded(p, b["tokens"], positions), _causal(segment_ids))
    return _language_loss(p, x, b, segment_ids, answers_only=True)
