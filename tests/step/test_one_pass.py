"""A `whole_batch` runs the model once where that is exact, twice where not, and is always exact."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from corpus import RECIPES, whole_forms
from helpers import assert_close, make_mesh, place, sweep

import optax_accum as oa
from optax_accum._step.objectives import features

SGD, RNG = optax.sgd(1.0), np.random.default_rng(0)
ROWS, PROMPT, COMPLETION, WORDS = 16, 4, 8, 11
PARAMS = {
    "embed": jnp.float32(RNG.normal(size=(WORDS, 4))),
    "head": jnp.float32(RNG.normal(size=(4, WORDS))),
}
ANSWER = np.arange(COMPLETION) < RNG.integers(1, COMPLETION + 1, (ROWS, 1))
IS_REAL = np.hstack([np.arange(PROMPT) >= RNG.integers(PROMPT, size=(ROWS, 1)), ANSWER])
# As trainers of policies keep it: prompts are padded on the left, and answers on the right.
BATCH = {
    "tokens": RNG.integers(1, WORDS, IS_REAL.shape) * IS_REAL,
    "answer": ANSWER,
    "old": np.float32(RNG.normal(size=ANSWER.shape) / 4 - 2.5),
    "reward": np.float32(RNG.normal(size=ROWS)),
}
PASSES = collections.Counter()


def counted(name, x):
    """Returns `x`, and counts each time that it is computed."""

    def count(_):
        PASSES[name] += 1
        return np.float32(0)

    return x + jax.pure_callback(count, jnp.float32(0), jax.lax.stop_gradient(x))


@jax.custom_vjp
def watched(x):
    return counted("forward", x)


watched.defvjp(lambda x: (watched(x), None), lambda _, cotangent: (counted("backward", cotangent),))


def log_probs(params, batch, *args, watch=lambda x: x, **segments):
    logits = watch(jnp.tanh(params["embed"][batch["tokens"][:, :-1]]) @ params["head"])
    return -optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])


def clipped(log_ratio, advantage):
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.28) * advantage)


def row_means(x, b):
    return (x * b["answer"]).sum(1) / b["answer"].sum(1)


def by_token(x, b):
    return clipped(x - b["old"], b["reward"][:, None]) * b["answer"]


def top_fifth(x, b):
    cutoff = jnp.nanquantile(jnp.where(b["answer"], jax.lax.stop_gradient(x), jnp.nan), 0.8)
    return x.mean(where=b["answer"] & (x >= cutoff))


def dpo(x, b):
    rewards = 0.1 * ((x - b["old"]) * b["answer"]).sum(1)
    return -jax.nn.log_sigmoid(rewards[:8] - rewards[8:]).mean()


ONE_PASS = {
    "dapo": lambda x, b: by_token(x, b).sum() / b["answer"].sum(),
    "grpo": lambda x, b: row_means(by_token(x, b), b).mean(),
    "dr_grpo": lambda x, b: by_token(x, b).sum() / (len(x) * COMPLETION),
    "gspo": lambda x, b: clipped(row_means(x - b["old"], b), b["reward"]).mean(),
    "token and row mean": lambda x, b: x.mean(where=b["answer"]) + row_means(x, b).mean(),
    "standardized": lambda x, b: (row_means(x, b) * jax.nn.standardize(b["reward"])).mean(),
    "on policy": lambda x, b: by_token(x - jax.lax.stop_gradient(x) + b["old"], b).sum() / 99,
}
TWO_PASSES = {
    "top fifth": top_fifth,
    "root mean square": lambda x, b: jnp.sqrt(jnp.square(x).mean(where=b["answer"])),
    "softmax over rows": lambda x, b: jax.nn.log_softmax(row_means(x, b))[3],
}
# Rows are mixed only where a log-probability is negative, which no random feature is.
UNFORESEEN = {"unforeseen": lambda x, b: jnp.square(jnp.minimum(x, 0).mean(where=b["answer"]))}
LOSSES = ONE_PASS | TWO_PASSES | UNFORESEEN | {"dpo": dpo}


def any_loss(params, values, which, *, batch):
    """One program serves for all losses."""
    return jax.lax.switch(which, list(LOSSES.values()), values[:, -COMPLETION:], batch)


def whole(name, batch=BATCH):
    def loss(params):
        return LOSSES[name](log_probs(params, batch)[:, -COMPLETION:], batch)

    return jax.jit(jax.value_and_grad(loss))(PARAMS)


def is_real(batch):
    return batch["tokens"] != 0


WAYS = {
    "microbatches": {"microbatch_size": 2},
    "trimmed": {"buckets": oa.Buckets(is_real, [8, 12], 24, check=False)},
    "packed": {"buckets": oa.Buckets(is_real, [24], 24, pack=True, check=False)},
    "trees": {"buckets": oa.Buckets(is_real, [24], 24, pack=True, prefix=True, check=False)},
}


@pytest.mark.parametrize("way", sweep(WAYS, ["microbatches"]))
def test_each_loss_is_exact_and_takes_the_passes_that_it_needs(way):
    encode, tx = functools.partial(log_probs, watch=watched), oa.accumulate(SGD, 1)
    step = jax.jit(oa.make_step(oa.whole_batch(encode, any_loss), tx, **WAYS[way]))
    for number, name in enumerate(LOSSES):
        PASSES.clear()
        new, _, m = jax.block_until_ready(step(PARAMS, tx.init(PARAMS), BATCH, number))
        assert_close((m.loss, optax.tree.sub(PARAMS, new)), whole(name), 1e-5)
        assert m.weight == (ROWS if way == "microbatches" else IS_REAL.sum())
        count = m.accumulation.total_micro_batches
        # Plain microbatches take every eighth row, and so hold the pairs of DPO.
        is_local = name in ONE_PASS or (name, way) == ("dpo", "microbatches")
        wanted = (1, 1) if is_local else (2, 2) if name in UNFORESEEN else (2, 1)
        assert (PASSES["forward"] / count, PASSES["backward"] / count) == wanted, name


@pytest.mark.slow
@pytest.mark.parametrize("way", ["microbatches", "packed"])
def test_devices_take_the_same_passes_and_all_get_the_whole_batch(way):
    options = {"microbatch_size": 6} if way == "microbatches" else WAYS[way]
    step = jax.jit(
        oa.make_step(oa.whole_batch(log_probs, any_loss), SGD, data_axis="data", **options)
    )
    params = place(PARAMS, make_mesh((3,)))
    for number, name in enumerate(LOSSES):
        new, _, m = jax.device_get(step(params, SGD.init(params), BATCH, number))
        assert_close((m.loss, optax.tree.sub(PARAMS, new)), whole(name), 1e-5)


@pytest.mark.slow
def test_a_pair_that_shares_its_prompt_takes_one_pass():
    tokens = BATCH["tokens"].copy()
    tokens[:, :PROMPT] = np.arange(ROWS)[:, None] % 8 + 1
    batch, loss = (
        BATCH | {"tokens": tokens},
        oa.whole_batch(functools.partial(log_probs, watch=watched), any_loss),
    )
    PASSES.clear()
    step = jax.jit(oa.make_step(loss, SGD, **WAYS["trees"]))
    new, _, m = jax.block_until_ready(
        step(PARAMS, SGD.init(PARAMS), batch, list(LOSSES).index("dpo"))
    )
    assert_close((m.loss, optax.tree.sub(PARAMS, new)), whole("dpo", batch), 1e-5)
    assert PASSES["forward"] == PASSES["backward"] == m.positions / 24


@pytest.mark.slow
def test_rows_of_length_0_are_not_computed_and_stay_in_the_denominator():
    batch = BATCH | {"reward": BATCH["reward"] * (np.arange(ROWS) < 4)}
    buckets = oa.Buckets(lambda b: is_real(b) & (b["reward"] != 0)[:, None], [24], 24, pack=True)
    step = jax.jit(oa.make_step(oa.whole_batch(log_probs, any_loss), SGD, buckets=buckets))
    new, _, m = step(PARAMS, SGD.init(PARAMS), batch, list(LOSSES).index("grpo"))
    assert_close((m.loss, optax.tree.sub(PARAMS, new)), whole("grpo", batch), 1e-5)
    assert m.positions <= 48 and not m.reason


@pytest.mark.parametrize("reduction", ["concat", "sum"])
def test_a_count_among_the_features_is_known_beforehand(reduction):
    def encode(params, batch):
        mask = jnp.float32(batch["tokens"][:, 1:] != 0)
        features = {"values": log_probs(params, batch, watch=watched) * mask, "mask": mask}
        return jax.tree.map(jnp.sum, features) if reduction == "sum" else features

    def loss(params, features):
        return features["values"].sum() / features["mask"].sum() + jnp.square(params["head"]).mean()

    step = jax.jit(oa.make_step(oa.whole_batch(encode, loss, reduction), SGD, microbatch_size=4))
    PASSES.clear()
    new = jax.block_until_ready(step(PARAMS, SGD.init(PARAMS), BATCH))[0]
    assert PASSES == {"forward": 4, "backward": 4}
    assert_close(optax.tree.sub(PARAMS, new), jax.grad(lambda p: loss(p, encode(p, BATCH)))(PARAMS))


@pytest.mark.slow
def test_a_second_attempt_has_the_same_dropout_state_and_loss_scale():
    def encode(params, batch, which, *, key, model_state):
        kept = jax.random.bernoulli(key, 0.7, (len(batch["tokens"]), PROMPT + COMPLETION - 1))
        return jnp.float32(log_probs(params, batch)) * kept, None, kept, model_state + 1

    tx = oa.dynamic_loss_scale(SGD, oa.LossScaleConfig(2.0**20))
    options = {"has_aux": True, "aux_reduction": "concat", "max_replays": 12, "microbatch_size": 4}
    step = jax.jit(oa.make_step(oa.whole_batch(encode, any_loss), tx, **options))
    for number in map(list(LOSSES).index, ["gspo", "root mean square", "unforeseen"]):
        new, _, m, calls = step(
            PARAMS, tx.init(PARAMS), BATCH, number, key=jax.random.key(0), model_state=0
        )
        grads = jax.grad(
            lambda p, n=number, m=m: any_loss(p, log_probs(p, BATCH) * m.aux, n, batch=BATCH)
        )(PARAMS)
        assert_close(optax.tree.sub(PARAMS, new), grads, 1e-2)
        assert calls == 4 and m.replays > 0


def test_large_features_get_a_second_forward_pass(monkeypatch):
    monkeypatch.setattr(features, "MOST_ENTRIES_FOR_ONE_PASS", 100)
    loss = oa.whole_batch(functools.partial(log_probs, watch=watched), lambda p, x: x.mean())
    PASSES.clear()
    jax.block_until_ready(
        jax.jit(oa.make_step(loss, SGD, microbatch_size=4))(PARAMS, SGD.init(PARAMS), BATCH)
    )
    assert PASSES == {"forward": 8, "backward": 4}


def test_a_mutable_array_is_written_once_whatever_the_passes():
    rows = jax.new_ref(jnp.int32(0))

    def encode(params, batch, which):
        rows[...] += len(batch["tokens"])
        return log_probs(params, batch)

    step = jax.jit(oa.make_step(oa.whole_batch(encode, any_loss), SGD, microbatch_size=4))
    new = step(PARAMS, SGD.init(PARAMS), BATCH, list(LOSSES).index("unforeseen"))[0]
    assert_close(optax.tree.sub(PARAMS, new), whole("unforeseen")[1])
    assert rows[...] == ROWS


def test_a_parameter_named_batch_that_an_argument_fills_is_left_alone():
    def loss(params, values, batch):
        return values.mean() * batch

    for function, args in (loss, [3.0]), (functools.partial(loss, batch=3.0), []):
        step = oa.make_eval_step(oa.whole_batch(lambda p, x, *_: p * x, function))
        assert step(2.0, jnp.ones(2), *args).loss == 6


def test_the_step_can_be_differentiated():
    def after_a_step(rate):
        tx, loss = (
            optax.sgd(rate),
            oa.whole_batch(lambda p, x: p * x, lambda p, y: jnp.square(y).mean()),
        )
        params = rate * jnp.ones(())
        return oa.make_step(loss, tx, microbatch_size=1)(
            params, tx.init(params), jnp.array([1.0, 3.0])
        )[0]

    assert jax.jit(jax.grad(after_a_step))(0.5) == pytest.approx(1 - 2 * 10 * 0.5)


@pytest.mark.slow
def test_scanned_layers_are_added_in_place_as_for_a_plain_loss():
    def values(layers, x):
        return jnp.square(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0]).sum(1)

    layers, x = jnp.zeros((16, 128, 128)), jnp.ones((8, 128))

    def temporaries(loss):
        step = jax.jit(oa.make_step(loss, SGD, microbatch_size=2), donate_argnums=0)
        return (
            step.lower(layers, SGD.init(layers), x).compile().memory_analysis().temp_size_in_bytes
        )

    plain = temporaries(lambda p, x: (values(p, x).mean(), len(x)))
    assert temporaries(oa.whole_batch(values, lambda p, y: y.mean())) < plain + layers.nbytes / 4


@pytest.mark.parametrize("name", sweep(whole_forms.WRONG_THROUGH_THE_SPLIT, ["sft_by_rows"]))
def test_a_loss_that_is_wrong_only_through_the_split_is_exact_as_a_whole_batch(name):
    assert whole_forms.error(RECIPES[name]) < 1e-4
