"""A part of the corpus. `make corpus` scores all of it."""

import dataclasses
import functools
import re

import cudnn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from corpus import RECIPES, truth
from corpus.recipe import CAUSES, groups, parameters, text
from corpus.score import verdict
from helpers import make_batch, make_params, mean_loss, summed_loss

import optax_accum as oa

WRONG = [
    ("pretraining", "bfloat16"),  # 0.07% off, far below the rounding.
    ("pretraining_on_full_rows", "float32"),
    ("sft_with_dropout", "float32"),
    ("diffusion", "float32"),
    ("summed_sft", "float32"),
    ("detection", "bfloat16"),
    ("summed_sft_with_l2", "bfloat16"),
    ("expert_balance", "bfloat16"),
    ("expert_capacity", "float32"),
    ("batch_norm", "float32"),
    ("detection_by_boxes", "float32"),
    ("encoder", "bfloat16"),
    ("trimmed_dr_grpo", "float32"),
    ("stored_lengths", "float32"),
    ("trimmed_sft", "float32"),
    ("packed_recurrence", "float32"),
    ("packed_by_label_counts", "float32"),
]
RIGHT = [
    ("sft_with_ignored_labels", "float16"),
    ("sft_with_fractional_weights", "bfloat16"),
    ("sft_by_rows", "float32"),
    ("masked_language_model", "float32"),
    ("distillation", "bfloat16"),
    ("dice", "bfloat16"),
    ("mean_pooling", "bfloat16"),
]


@pytest.mark.parametrize(("name", "dtype"), WRONG)
def test_a_wrong_loss_raises_with_its_cause(name, dtype):
    assert verdict(RECIPES[name], True, dtype) == "named"


@pytest.mark.parametrize(("name", "dtype"), RIGHT)
def test_a_right_loss_passes(name, dtype):
    assert verdict(RECIPES[name], False, dtype) == "passed"


def test_those_cases_cover_every_cause():
    assert {RECIPES[name].cause for name, _ in WRONG} == set(CAUSES)


def test_the_corpus_is_labelled_as_float64_says():
    assert (
        truth.error(RECIPES["detection"], False)
        < 1e-12
        < 1e-3
        < truth.error(RECIPES["detection"], True)
    )


def refusal(loss_fn, batch=None, params=None, **keywords):
    params = make_params() if params is None else params
    with pytest.raises(AssertionError) as caught:
        oa.check_loss(loss_fn, params, make_batch(8) if batch is None else batch, **keywords)
    return str(caught.value)


def test_the_size_of_the_error_is_that_of_the_gradient_though_only_a_sketch_is_kept():
    rng = np.random.default_rng(0)
    params = rng.normal(size=(300, 200)).astype("f4")
    batch = {"x": rng.normal(size=(2, 5, 300)).astype("f4"), "mask": np.arange(5) < [[1], [5]]}

    def loss_fn(params, b):
        return jnp.mean(jnp.sin(b["x"] @ params).sum(-1), where=b["mask"]), len(b["x"])

    def grad(rows):
        return jax.grad(lambda p: loss_fn(p, jax.tree.map(lambda x: x[rows], batch))[0])(params)

    whole, parts = grad(slice(2)), (grad(slice(1)) + grad(slice(1, 2))) / 2
    percent = float(re.search(r"is (\d+)% off", refusal(loss_fn, batch, params))[1])
    wanted = 100 * np.linalg.norm(parts - whole) / np.linalg.norm(whole)
    assert percent == pytest.approx(wanted, rel=0.1)


def test_a_constant_weight_raises_though_it_is_right_for_equal_microbatches():
    message = refusal(lambda p, b: (jnp.mean(jnp.sin(b["x"] @ p["body"]["w"])), 1))
    assert "microbatches of 6 and 2 rows" in message and CAUSES["weight"] in message


def test_a_mean_among_summed_features_raises():
    loss = oa.whole_batch(lambda p, b: (mean_loss(p, b)[0], 1), lambda p, x: x, reduction="sum")
    assert "a feature is not what its reduction says" in refusal(loss)


def test_state_that_one_microbatch_passes_to_the_next_is_named():
    def loss_fn(params, b, model_state):
        loss, count = mean_loss(params, b)
        return loss * model_state, count, 0.5 * model_state

    assert "state that microbatches hand on" in refusal(loss_fn, model_state=1.0)


def test_a_built_in_number_of_rows_is_named():
    def loss_fn(params, b):
        return summed_loss(params, b | {"x": b["x"].reshape(8, 9, 8) * np.ones((8, 1, 1))})

    assert "does not take every number of rows" in refusal(loss_fn)


def test_buckets_that_can_trim_nothing_because_of_the_weight_raise():
    def loss_fn(params, b):
        return summed_loss(params, b)[0] / b["mask"].size, b["mask"].size

    buckets = oa.Buckets(lambda b: b["mask"].sum(1), (4, 9), 36)
    assert "the weight changes with the width" in refusal(loss_fn, buckets=buckets)


def test_the_rows_are_shortened_with_the_padding_value_that_is_passed_in():
    recipe = RECIPES["pretraining_on_full_rows"]

    def loss_fn(params, b, pad):
        return jnp.mean(params["head"][0][b["tokens"]] ** 2, where=b["tokens"] != pad), len(
            b["old"]
        )

    with pytest.raises(AssertionError, match="rows that the check has shortened"):
        oa.check_loss(loss_fn, parameters(), recipe.batch(), jnp.int32(0))


def packed(fault):
    def loss_fn(params, b, *, segment_ids, positions):
        tokens, ids = b["tokens"], segment_ids
        place = jnp.arange(tokens.shape[1]) if fault == "positions" else positions
        x = (params["embed"][tokens] + jnp.sin(place[..., None] * params["head"][0, :16]))[
            :, :, None
        ]
        same = (ids[:, None, :, None] == ids[:, None, None, :]) | (fault == "attention")
        x = jax.nn.dot_product_attention(x, x, x, mask=same, is_causal=True)[:, :-1, 0]
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], tokens[:, 1:])
        counted = ((ids[:, 1:] == ids[:, :-1]) | (fault == "label")) & (ids[:, 1:] != 0)
        if fault == "rows":
            means = (losses * counted).sum(1) / jnp.maximum(counted.sum(1), 1)
            return means.sum() / ids.max(1).sum(), ids.max(1).sum()
        if fault == "features":
            return jnp.where(counted, losses, 0), counted.sum()
        return losses.mean(where=counted), counted.sum()

    return loss_fn


PACK = oa.Buckets(lambda b: (b["tokens"] != 0).sum(-1), [96], 192, pack=True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("attention", "depends on the tokens before it"),
        ("label", "the weight changes when rows are packed"),
        ("positions", "depends on its columns"),
        ("rows", "changes when it shares a packed row"),
    ],
)
def test_a_fault_of_packing_is_named(fault, cause):
    assert cause in refusal(
        packed(fault), text(np.array([30, 9, 50, 17])), parameters(), buckets=PACK
    )


def test_a_mask_that_drops_the_prompt_is_pointed_out():
    buckets = dataclasses.replace(PACK, lengths=lambda b: b["answer"])
    with pytest.warns(UserWarning, match=r"batch\['tokens'\] holds more than padding"):
        oa.check_loss(packed(None), parameters(), text(np.array([40, 35, 50])), buckets=buckets)


@pytest.mark.slow
def test_right_losses_for_packed_rows_pass():
    report = oa.check_loss(
        packed(None), parameters(), text(), buckets=PACK, compute_dtype="bfloat16"
    )
    assert "packed into 96 columns" in str(report)
    pairs = oa.whole_batch(
        packed("features"), lambda p, x: jnp.tanh(0.01 * (x[:, 0] - x[:, 1]).sum(1)).mean()
    )
    buckets = dataclasses.replace(PACK, lengths=lambda b: b["tokens"] != 0, axis=2)
    assert oa.check_loss(pairs, parameters(), groups(), buckets=buckets).error < 1e-5


def test_dropout_in_attention_passes_with_buckets():
    def loss_fn(params, b, key):
        kept = jnp.tril(jax.random.bernoulli(key, 0.7, (b["x"].shape[1],) * 2))
        return mean_loss(params, b | {"x": kept.astype("f4") @ b["x"]})

    buckets = oa.Buckets(lambda b: b["mask"].sum(1), (4, 9), 36)
    batch, key = make_batch(4, lengths=[3, 4, 9, 6]), jax.random.key(0)
    assert oa.check_loss(loss_fn, make_params(), batch, key=key, buckets=buckets).error < 1e-6


def test_a_penalty_that_python_scales_by_the_rows_is_not_blamed():
    def loss_fn(params, b):
        total, count = summed_loss(params, b)
        return total / count + jnp.sum(params["head"] ** 2) * (len(b["x"]) / 1e3) / len(b["x"]), 1

    assert CAUSES["weight"] in refusal(loss_fn)


@pytest.mark.filterwarnings("ignore:Rounding could hide")
def test_a_leaf_that_the_cast_spoils_is_named():
    def loss_fn(params, x):
        angles = jnp.arange(1024.0)[:, None] * params["frequencies"].astype("f4")
        y = (x * jnp.cos(angles)).astype(params["w"].dtype) @ params["w"] * params["gain"]
        return jnp.square(y.astype("f4").mean(1) - 1).mean(), len(x)

    rng = np.random.default_rng(0)
    params = {
        "w": rng.normal(size=(8, 8)),
        "frequencies": 0.9 ** np.arange(8),
        "gain": np.ones(8) / 3,
    }
    params, batch = optax.tree.cast(params, "f4"), np.float32(rng.normal(size=(4, 1024, 8)))
    message = refusal(loss_fn, batch, params, compute_dtype="bfloat16")
    assert "mark params['frequencies'], and any like it, in keep_float32" in message
    keep = {name: name == "frequencies" for name in params}
    report = oa.check_loss(loss_fn, params, batch, compute_dtype="bfloat16", keep_float32=keep)
    assert report.error < 1e-5


def test_one_noise_level_for_each_packed_row_raises_and_its_fix_passes():
    def loss_fn(draw, params, b, *, key, segment_ids, positions):
        x = params["embed"][b["tokens"]].sum(-1) * draw(key, segment_ids)
        return jnp.sin(x).mean(where=segment_ids > 0), (segment_ids > 0).sum()

    def by_row(key, ids):
        return jax.random.uniform(key, (len(ids), 1))

    def by_segment(key, ids):
        return jnp.take_along_axis(jax.random.uniform(key, ids.shape), ids, 1)

    arguments = {"params": parameters(), "batch": text(), "buckets": PACK, "key": jax.random.key(0)}
    assert "a random number for each packed row" in refusal(
        functools.partial(loss_fn, by_row), **arguments
    )
    assert oa.check_loss(functools.partial(loss_fn, by_segment), **arguments).error < 1e-5


def test_a_right_cudnn_loss_passes_though_its_short_rows_have_odd_lengths(monkeypatch):
    def loss_fn(params, b):
        x = params["embed"][b["tokens"]].astype(jnp.bfloat16)[:, :, None]
        bias = jnp.zeros((1, 1, x.shape[1], x.shape[1]), x.dtype)
        y = jax.nn.dot_product_attention(x, x, x, bias, is_causal=True, implementation="cudnn")
        real = b["tokens"] != 0
        return jnp.square(y.astype("f4")).sum((2, 3)).mean(where=real), real.sum()

    cudnn.install(monkeypatch)
    buckets = oa.Buckets(lambda b: (b["tokens"] != 0).sum(1), (48, 96), 192)
    batch = text(np.array([33, 47, 95, 61]))
    assert "trimmed to 48 columns" in str(
        oa.check_loss(loss_fn, parameters(), batch, buckets=buckets)
    )


def test_a_model_that_rounds_too_much_is_not_called_exact():
    def loss_fn(params, b):
        return mean_loss(optax.tree.cast(params, jnp.bfloat16), b)

    with pytest.warns(UserWarning, match="Rounding could hide a fault"):
        assert "exactly" not in str(oa.check_loss(loss_fn, make_params(), make_batch(4)))
