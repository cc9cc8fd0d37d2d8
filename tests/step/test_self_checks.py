"""A wrong weight, mask or length gives the right update or a rejected batch, under `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from corpus import RECIPES, alone
from helpers import (
    assert_close,
    data_parallel,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    place,
    sweep,
)

import optax_accum as oa

SGD, RNG = optax.sgd(1.0), np.random.default_rng(0)
MENDED = [
    name for name, x in RECIPES.items() if x.cause not in ("reduction", "part", "penalty", "rows")
]
MENDED.remove("missing_targets")  # Its count comes from the model's output: a stated limit.
QUICK = ["class_weights", "dpo", "encoder", "trimmed_sft", "packed_short_convolution"]


@pytest.mark.parametrize("name", sweep(MENDED[::3] + QUICK, QUICK))
def test_a_wrong_loss_of_the_corpus_is_mended_or_rejected(name):
    assert alone.verdict(RECIPES[name], True) != "wrong"


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "tensorfloat32"])
@pytest.mark.parametrize("name", sweep(["mean_pooling", "packed_prefix_lm"], ["packed_prefix_lm"]))
def test_rounding_raises_no_alarm(name, precision):
    assert not alone.has_false_alarm(RECIPES[name], precision)


X, MASK = np.float32(RNG.normal(size=(7, 4))), np.arange(4) < np.array([[1, 4, 0, 2, 3, 1, 4]]).T
# Each takes the values and their mask. All are means over the mask.
MEANS = {
    "where": lambda x, m: x.mean(where=m),
    "a floor": lambda x, m: (x * m).sum() / jnp.maximum(m.sum(), 1),
    "an epsilon": lambda x, m: (x * m).sum() / (m.sum() + 1e-9),
    "a guard": lambda x, m: jnp.where(m.any(), (x * m).sum() / jnp.where(m.any(), m.sum(), 1), 0),
    "a branch": lambda x, m: jax.lax.cond(m.any(), lambda: (x * m).sum() / m.sum(), lambda: 0.0),
    "average": lambda x, m: jnp.average(x, weights=m * 0.25),
    "a reciprocal": lambda x, m: -2 * (x * m).sum() * (1 / m.sum()),
    "two means": lambda x, m: (x * m).mean() / m.mean(),
    "shares": lambda x, m: (x * (m / m.sum())).sum(),
    "scaled shares": lambda x, m: (x * m / m.mean()).mean(),
    "a product": lambda x, m: x.ravel() @ m.ravel() / m.sum(),
    "two parts": lambda x, m: x.mean(where=m) + 0.1 * (x**2).mean(where=m),
}


@pytest.mark.parametrize("is_right", [False, True])
@pytest.mark.parametrize("name", MEANS)
def test_any_way_to_write_a_mean_gives_the_whole_batchs_update(name, is_right):
    def loss_fn(p, rows):
        x, mask = rows
        return MEANS[name](jnp.sin(p * x), mask) + p**2, mask.sum() if is_right else len(x)

    (loss, weight), grad = jax.value_and_grad(loss_fn, has_aux=True)(1.0, (X, MASK))
    new, _, m = jax.jit(oa.make_step(loss_fn, SGD, microbatch_size=3))(
        1.0, SGD.init(1.0), (X, MASK)
    )
    result = jax.jit(oa.make_eval_step(loss_fn, microbatch_size=3))(1.0, (X, MASK))
    np.testing.assert_allclose([1 - new, m.loss, result.loss], [grad, loss, loss], rtol=1e-5)
    assert m.weight == result.weight == weight


@pytest.mark.parametrize("unit", [lambda m: m.sum(), lambda m: m.size])
def test_a_divisor_that_is_no_plain_count_leaves_a_right_weight_alone(unit):
    def loss_fn(p, rows):
        x, mask = rows
        return jnp.average(jnp.sin(p * x), weights=mask / unit(mask)), mask.sum()

    new = jax.jit(oa.make_step(loss_fn, SGD, microbatch_size=3))(1.0, SGD.init(1.0), (X, MASK))[0]
    np.testing.assert_allclose(
        1 - new, jax.grad(loss_fn, has_aux=True)(1.0, (X, MASK))[0], rtol=1e-5
    )


def by_rows(params, batch):
    return mean_loss(params, batch)[0], len(batch["x"])


def with_terms(params, batch):
    late = batch | {"mask": batch["mask"] & (jnp.arange(9) > 3)}
    losses = {"all": by_rows(params, batch)[0], "late": by_rows(params, late)[0]}
    return losses, dict.fromkeys(losses, len(batch["x"]))


@pytest.mark.parametrize("loss_fn", [by_rows, with_terms])
@pytest.mark.parametrize("way", ["data_axis", "shard_map"])
def test_devices_combine_by_the_divisor_too(way, loss_fn):
    start, mesh, batch = (
        make_params(),
        make_mesh((4,)),
        make_batch(14 if way == "data_axis" else 16),
    )
    tx = oa.accumulate(SGD, 2, axis_name="data" if way == "shard_map" else None)
    step = oa.make_step(loss_fn, tx, data_axis="data" if way == "data_axis" else None)
    step = jax.jit(step) if way == "data_axis" else data_parallel(step, mesh)
    found = step(*place((start, tx.init(start)), mesh), batch)[0]
    whole = jax.grad(lambda p: sum(jax.tree.leaves(loss_fn(p, batch)[0])))(start)
    assert_close(jax.device_get(found), optax.tree.sub(start, whole), start=start)


def test_an_open_window_stays_in_the_users_units():
    tx, start, batch = oa.accumulate(SGD, 4), make_params(), make_batch(6)
    ones, whole = optax.tree.ones_like(start), jax.grad(by_rows, has_aux=True)(start, batch)[0]
    state = tx.update(ones, tx.init(start), weight=2)[1]
    found, _, m = jax.jit(oa.make_step(by_rows, tx))(start, state, batch)
    assert m.weight == 8
    assert_close(found, jax.tree.map(lambda p, g: p - (2 + 6 * g) / 8, start, whole), start=start)


def test_a_right_weight_costs_no_trace_and_no_loop():
    def loops(loss_fn):
        calls = []
        step = oa.make_step(lambda *x: calls.append(1) or loss_fn(*x), SGD, microbatch_size=2)
        text = str(jax.make_jaxpr(step)(make_params(), SGD.init(make_params()), make_batch(8)))
        return len(calls), text.count("scan[")

    assert (loops(mean_loss), loops(by_rows)) == ((1, 1), (1, 2))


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
