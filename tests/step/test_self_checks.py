"""With buckets, a wrong mask or length gives the right update or a rejected batch, under `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from corpus import RECIPES, alone
from helpers import (
    assert_close,
    make_mesh,
    place,
    sweep,
)

import optax_accum as oa

SGD, RNG = optax.sgd(1.0), np.random.default_rng(0)
WRONG_WITH_BUCKETS = [
    name for name, x in RECIPES.items() if x.cause in ("padding", "width", "packing", "lengths")
]
QUICK = ["encoder", "trimmed_sft", "packed_short_convolution"]


@pytest.mark.parametrize("name", sweep(WRONG_WITH_BUCKETS, QUICK))
def test_a_loss_that_buckets_would_change_runs_without_them_or_is_rejected(name):
    assert alone.verdict(RECIPES[name], True) != "wrong"


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "tensorfloat32"])
@pytest.mark.parametrize("name", sweep(["mean_pooling", "packed_prefix_lm"], ["packed_prefix_lm"]))
def test_rounding_raises_no_alarm(name, precision):
    assert not alone.has_false_alarm(RECIPES[name], precision)


TABLE = np.float32(RNG.normal(size=12))
LENGTHS = np.array([5, 8, 3, 6, 4, 7])
REAL = np.arange(8) < LENGTHS[:, None]
TOKENS = np.int32(RNG.integers(2, 12, REAL.shape) * REAL)


def on_labels(table, rows, **segments):
    labels = rows["labels"][:, 1:]
    losses = (table[rows["tokens"][:, :-1]] - labels) ** 2
    return losses.mean(where=labels != -100), (labels != -100).sum()


def run(loss_fn, batch, lengths, key=None, **options):
    buckets = oa.Buckets(lengths, [16] if options.get("pack") else [4, 6, 8], 16, **options)
    step = jax.jit(oa.make_step(loss_fn, SGD, buckets=buckets))
    new, _, m = step(TABLE, SGD.init(TABLE), batch, key=key)
    return TABLE - new, m


def test_labels_of_minus_100_are_a_sufficient_mask_for_packing():
    batch = {"tokens": TOKENS, "labels": np.where(REAL & (np.arange(8) > 1), TOKENS, -100)}
    grads, m = run(on_labels, batch, lambda b: (b["tokens"] != 0).sum(1), pack=True)
    assert_close(grads, jax.grad(on_labels, has_aux=True)(jnp.array(TABLE), batch)[0])
    assert m.reason == 0 and m.positions == 48


def pooling(table, rows, **segments):
    x, labels = table[rows["tokens"]], rows["labels"]
    losses = jnp.square(x.mean(1, keepdims=True) - labels)
    return losses.mean(where=labels != -100), (labels != -100).sum()


@pytest.mark.parametrize("unlabelled", [0, 4])
@pytest.mark.parametrize(
    ("widths", "pack", "reason"),
    [([6, 8], False, "UNTRIMMED"), ([4, 8, 16], True, "UNPACKED"), ([16], True, "FILLING_COUNTS")],
)
def test_pooling_without_a_mask_is_right_or_rejected(widths, pack, reason, unlabelled):
    real = np.arange(8) < np.array([[5, 6, 3, 6, 4, 5]]).T
    has_labels = real & (real.sum(1, keepdims=True) > unlabelled)
    batch = {"tokens": TOKENS * real, "labels": np.where(has_labels, TOKENS, -100)}
    buckets = oa.Buckets(lambda b: (b["tokens"] != 0).sum(1), widths, 16, pack=pack)
    new, _, m = jax.jit(oa.make_step(pooling, SGD, buckets=buckets))(TABLE, SGD.init(TABLE), batch)
    whole = jax.grad(pooling, has_aux=True)(jnp.array(TABLE), batch)[0]
    assert m.reason == oa.Reason[reason]
    np.testing.assert_allclose(TABLE - new, whole * (reason != "FILLING_COUNTS"), atol=1e-5)


def test_a_leak_is_seen_although_the_shortest_long_row_has_no_labels():
    def loss_fn(table, rows, **segments):
        losses, labelled = jnp.sin(table[rows["tokens"]].cumsum(1)), rows["labels"] != -100
        return losses.mean(where=labelled), labelled.sum()

    real = np.arange(16) < np.array([[8, 3, 16, 10]]).T
    tokens = np.tile(TOKENS[:4] + 1, 2) % 11 * real + real
    batch = {"tokens": tokens, "labels": np.where(real & np.array([[0, 1, 0, 1]]).T, tokens, -100)}
    grads, m = run(loss_fn, batch, lambda b: (b["tokens"] != 0).sum(1), pack=True)
    assert m.reason == oa.Reason.UNPACKED
    assert_close(grads, jax.grad(loss_fn, has_aux=True)(jnp.array(TABLE), batch)[0])


def summed(table, rows, **segments):
    x = rows["x"].reshape(*rows["x"].shape[:2], -1).sum(-1)
    return (table[0] * x).sum() / (x != 0).sum(), (x != 0).sum()


WRONG_LENGTHS = {
    "one short": (TOKENS, LENGTHS - 1),
    "halved": (TOKENS, LENGTHS // 2),
    "padded on the left": (TOKENS[:, ::-1], LENGTHS),
    "the answer's mask": (TOKENS, REAL & (np.arange(8) > 1)),
}


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("name", WRONG_LENGTHS)
def test_lengths_that_cut_content_are_refused_by_the_step_and_by_check_loss(name, frames):
    x, lengths = WRONG_LENGTHS[name]
    batch = {"x": np.float32(x[..., None] * [1, 2]) if frames else x, "lengths": lengths}
    grads, m = run(summed, batch, lambda b: b["lengths"], pack=True)
    assert m.reason == oa.Reason.WRONG_LENGTHS and not grads.any()
    with pytest.raises(AssertionError, match="`lengths` cuts content"):
        oa.check_loss(
            summed, TABLE, batch, buckets=oa.Buckets(lambda b: b["lengths"], [16], 16, pack=True)
        )


def test_an_end_token_that_also_pads_is_not_lost():
    ended = np.arange(8) <= LENGTHS[:, None]
    batch = {"x": np.where(REAL, TOKENS, 1), "mask": ended}
    assert (
        run(summed, batch, lambda b: (b["x"] != 1).sum(1), pack=True)[1].reason
        == oa.Reason.WRONG_LENGTHS
    )


def test_position_numbers_constants_and_garbage_in_floats_are_no_content():
    columns = np.broadcast_to(np.arange(8), REAL.shape)
    batch = {
        "x": TOKENS,
        "columns": columns,
        "counted": REAL.cumsum(1),
        "task": 0 * columns + LENGTHS[:, None],
    }
    batch["old"] = np.float32(RNG.normal(size=REAL.shape))
    assert run(summed, batch, lambda b: (b["x"] != 0).sum(1), pack=True)[1].reason == 0


def noisy(scale, table, rows, key, **segments):
    x = table[rows] * jax.random.bernoulli(key, 0.8, rows.shape)
    x += scale(rows) * jax.random.normal(key, rows.shape)
    return (x**2).mean(where=rows != 0), (rows != 0).sum()


@pytest.mark.parametrize(
    ("scale", "options", "reason"),
    [
        (lambda rows: 0.5, {}, "NONE"),
        (lambda rows: 0.5, {"pack": True}, "NONE"),
        (lambda rows: rows.shape[1] ** -0.5, {}, "UNTRIMMED"),
        (lambda rows: rows.shape[1] ** -0.5, {"check": False}, "NONE"),
    ],
)
def test_noise_is_held_still_and_is_seen_if_it_follows_the_width(scale, options, reason):
    loss_fn, key = functools.partial(noisy, scale), jax.random.key(0)
    m = run(loss_fn, TOKENS, lambda x: (x != 0).sum(1), key, **options)[1]
    assert m.reason == oa.Reason[reason]


def leaky(table, tokens, *, segment_ids, positions):
    return jnp.where(segment_ids > 0, jnp.sin(table[tokens].cumsum(1)), 0), (segment_ids > 0).sum()


def of_features(table, features):
    return jnp.square(features.sum(1)).mean()


@pytest.mark.slow
@pytest.mark.parametrize("way", sweep(["auto", "data_axis", "explicit"], ["data_axis"]))
def test_features_that_leak_on_one_device_are_unpacked_on_all(way):
    mesh, tokens = make_mesh((2,), explicit=way == "explicit"), TOKENS.copy()
    tokens[:3], table = REAL[:3], TABLE * (np.arange(12) > 1)  # The token 1 leaks nothing.
    buckets = oa.Buckets(lambda x: (x != 0).sum(1), [16], 32, pack=True)
    axis = None if way == "auto" else "data"
    step = jax.jit(
        oa.make_step(oa.whole_batch(leaky, of_features), SGD, buckets=buckets, data_axis=axis)
    )
    new, _, m = step(place(table, mesh), SGD.init(table), place(tokens, mesh, "data"))
    apart = {"segment_ids": tokens != 0, "positions": None}
    whole = jax.grad(lambda p: of_features(p, leaky(p, tokens, **apart)[0]))(jnp.array(table))
    assert_close(table - np.asarray(new), whole)
    assert m.reason == oa.Reason.UNPACKED
