"""Preferences and reinforcement learning."""

import jax
import jax.numpy as jnp

import optax_accum as oa
from corpus.recipe import (
    LENGTH,
    groups,
    hidden,
    mean,
    recipe,
    terms,
    text,
    token_losses,
    widened,
)


def log_ratios(p, b):
    return -token_losses(p, b["tokens"]) - b["old"][..., 1:], b["answer"][..., 1:]


def clipped(log_ratio, advantage):
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.28) * advantage)


def _preferences(p, b):
    ratios, answer = log_ratios(p, b)
    rewards = 0.1 * (ratios * answer).sum(-1)
    return -jax.nn.log_sigmoid(rewards[:, 0] - rewards[:, 1])


@recipe("weight", groups)
def dpo(p, b, wrong):
    return _preferences(p, b).mean(), b["answer"].sum() if wrong else len(b["answer"])


@recipe("part", groups)
def dpo_with_sft(p, b, wrong):
    chosen = b["answer"][:, 0, 1:]
    sft = mean(token_losses(p, b["tokens"][:, 0]), chosen), chosen.sum()
    return terms(wrong, dpo=(_preferences(p, b).mean(), len(chosen)), sft=sft)


@recipe("rows", text)
def dpo_with_pairs_in_rows(p, b, wrong):
    if wrong:
        return _preferences(
            p, jax.tree.map(lambda x: x.reshape(-1, 2, *x.shape[1:]), b)
        ).mean(), len(b["old"])
    other = b | {"tokens": b["tokens"] // 2}
    return _preferences(p, jax.tree.map(lambda *x: jnp.stack(x, 1), b, other)).mean(), len(b["old"])


def _kto_rewards(p, b):
    ratios, answer = log_ratios(p, b)
    return (mean(ratios, answer, 1), jnp.sign(b["reward"])), len(ratios)


def _kto(p, features):
    rewards, signs = features
    return (1 - jax.nn.sigmoid(signs * (rewards - jax.lax.stop_gradient(rewards.mean())))).mean()


@recipe("rows", text, whole=oa.whole_batch(_kto_rewards, _kto))
def kto(p, b, wrong):
    features, rows = _kto_rewards(p, b)
    return _kto(p, features), rows


@recipe("rows", groups)
def grpo(p, b, wrong):
    (ratios, answer), rewards = log_ratios(p, b), b["reward"]
    spread = rewards.std() if wrong else rewards.std(1, keepdims=True)
    advantage = (rewards - rewards.mean(1, keepdims=True)) / (spread + 1e-4)
    return mean(clipped(ratios, advantage[..., None]), answer, -1).mean(), len(rewards)


@recipe("part", text)
def grpo_with_kl(p, b, wrong):
    ratios, answer = log_ratios(p, b)
    policy = mean(clipped(ratios, b["reward"][:, None]), answer, 1).mean(), len(ratios)
    kl = 0.04 * mean(jnp.exp(-ratios) + ratios - 1, answer), answer.sum()
    return terms(wrong, policy=policy, kl=kl)


@recipe("weight", text)
def dapo(p, b, wrong):
    ratios, answer = log_ratios(p, b)
    kept = answer & (b["length"] < LENGTH)[:, None]  # An answer that was cut off is left out.
    return mean(clipped(ratios, b["reward"][:, None]), kept), (answer if wrong else kept).sum()


@recipe("reduction", text)
def dr_grpo(p, b, wrong):
    ratios, answer = log_ratios(p, b)
    rows = 8 if wrong else len(ratios)  # The configured size of the batch.
    return (clipped(ratios, b["reward"][:, None]) * answer).sum() / (rows * LENGTH), len(ratios)


@recipe("weight", text)
def gspo(p, b, wrong):
    ratios, answer = log_ratios(p, b)
    loss = clipped(mean(ratios, answer, 1), b["reward"]).mean()
    return loss, answer.sum() if wrong else len(ratios)


@recipe("rows", text)
def ppo(p, b, wrong):
    (ratios, answer), advantage = log_ratios(p, b), b["returns"][:, 1:]
    if wrong:
        advantage -= mean(advantage, answer)
        advantage *= jax.lax.rsqrt(mean(advantage**2, answer) + 1e-8)
    values = widened(hidden(p, b["tokens"][:, :-1]) @ p["four"])[..., 0]
    losses = clipped(ratios, advantage) + 0.5 * (values - b["returns"][:, 1:]) ** 2
    return mean(losses, answer), answer.sum()
