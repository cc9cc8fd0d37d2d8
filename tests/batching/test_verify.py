"""With buckets, the step notices what would change the update, and leaves a right batch alone."""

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
# The loss of this one counts by segments, so its weight cannot show what `lengths` leaves out.
FOR_CHECK_LOSS = "packed_by_label_counts"
WRONG_WITH_BUCKETS = [
    name
    for name, x in RECIPES.items()
    if x.cause in ("padding", "width", "packing", "lengths") and name != FOR_CHECK_LOSS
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
    "padded on the left": (TOKENS[:, ::-1], LENGTHS),
    "the answer's mask": (TOKENS, REAL & (np.arange(8) > 1)),
}


@pytest.mark.parametrize(
    ("name", "frames"), [*((x, False) for x in WRONG_LENGTHS), ("one short", True)]
)
def test_lengths_that_drop_what_the_weight_counts_get_the_batch_rejected(name, frames):
    x, lengths = WRONG_LENGTHS[name]
    batch = {"x": np.float32(x[..., None] * [1, 2]) if frames else x, "lengths": lengths}
    grads, m = run(summed, batch, lambda b: b["lengths"], pack=True)
    assert m.reason == oa.Reason.WRONG_LENGTHS and not grads.any()


def with_loss_mask(table, rows, **segments):
    losses, mask = (table[rows["tokens"][:, :-1]] - rows["tokens"][:, 1:]) ** 2, rows["mask"][:, 1:]
    return (losses * mask).sum() / mask.sum(), mask.sum()


def test_an_end_token_that_also_pads_is_not_lost_and_check_loss_says_so():
    counted = (np.arange(8) > 0) & (np.arange(8) <= LENGTHS[:, None])
    batch = {"tokens": np.where(REAL, TOKENS, 1), "mask": np.float32(counted)}
    buckets = oa.Buckets(lambda b: b["tokens"] != 1, [16], 16, pack=True)
    assert (
        run(with_loss_mask, batch, buckets.lengths, pack=True)[1].reason == oa.Reason.WRONG_LENGTHS
    )
    with pytest.raises(AssertionError, match="`lengths` cuts content"):
        oa.check_loss(with_loss_mask, TABLE, batch, buckets=buckets)


def of_the_guide(table, rows, *, segment_ids, positions=None):
    labels = rows["labels"][:, 1:]
    counted = (labels != -100) & (segment_ids[:, 1:] == segment_ids[:, :-1])
    return ((table[rows["tokens"][:, :-1]] - labels) ** 2).mean(where=counted), counted.sum()


def padded_gradient(loss_fn, batch, **segments):
    return jax.grad(lambda table: loss_fn(table, batch, **segments)[0])(jnp.array(TABLE))


def test_labels_that_copy_the_tokens_are_packed_whether_or_not_a_row_has_padding():
    buckets = oa.Buckets(lambda b: b["tokens"] != 0, [20], 20, pack=True)
    step, rng = jax.jit(oa.make_step(of_the_guide, SGD, buckets=buckets)), np.random.default_rng(0)
    for seed in range(40):
        real = np.arange(8) < np.where(rng.random((6, 1)) < 0.85, 8, rng.integers(2, 8, (6, 1)))
        tokens = rng.integers(1, 12, real.shape) * real
        masked = {"tokens": tokens, "labels": np.where(real, tokens, -100)}
        labels = masked["labels"], tokens, np.where(real, tokens, rng.integers(1, 12, real.shape))
        new, _, m = step(TABLE, SGD.init(TABLE), masked | {"labels": labels[seed % 3]})
        assert_close(TABLE - new, padded_gradient(of_the_guide, masked, segment_ids=real))
        assert not m.reason


@pytest.mark.parametrize("side", ["right", "left", "between"])
def test_what_the_loss_ignores_outside_the_lengths_may_be_anything(side):
    def loss_fn(table, rows, **segments):
        errors = table[rows["inputs"]] * rows["routes"].sum(-1) - rows["targets"]
        return jnp.square(errors).mean(where=rows["mask"]), rows["mask"].sum()

    real = {"right": REAL, "left": REAL[:, ::-1], "between": REAL & (np.arange(8) != 1)}[side]
    inputs = RNG.integers(1, 12, real.shape)  # Masked tokens follow the end token.
    batch = {
        "inputs": inputs,
        "targets": np.roll(inputs, -1, 1),
        "mask": real,
        "routes": RNG.integers(0, 4, (*real.shape, 2)),
        "teacher": RNG.integers(0, 12, (*real.shape, 3)),
        "unread": RNG.integers(0, 12, (len(real), 3)),
        "wide": RNG.normal(size=(len(real), 40)),
    }
    grads, m = run(loss_fn, batch, lambda b: b["mask"], pack=True)
    assert_close(grads, padded_gradient(loss_fn, batch))
    assert not m.reason and m.positions - m.padding == real.sum()


def test_a_label_after_a_gap_is_predicted_from_the_token_before_it():
    tokens = np.array(
        [[3, 4, 0, 0, 5, 6, 0, 0], [7, 0, 8, 0, 0, 9, 2, 0], [0, 1, 2, 3, 4, 0, 0, 5]]
    )
    closed = np.take_along_axis(tokens, np.argsort(tokens == 0, 1, kind="stable"), 1)
    given, wanted = ({"tokens": x, "labels": np.where(x > 4, x, -100)} for x in (tokens, closed))
    grads, m = run(of_the_guide, given, lambda b: b["tokens"] != 0, pack=True)
    assert_close(grads, padded_gradient(of_the_guide, wanted, segment_ids=closed != 0))
    assert not m.reason and m.weight == 5


def test_a_label_with_one_column_is_not_trimmed():
    def loss_fn(table, rows):
        pooled = (table[rows["tokens"]] * (rows["tokens"] != 0)).sum(1, keepdims=True)
        return jnp.square(pooled - rows["label"]).mean(), len(pooled)

    batch = {"tokens": TOKENS, "label": np.float32(LENGTHS[:, None])}
    grads, m = run(loss_fn, batch, lambda b: (b["tokens"] != 0).sum(1))
    assert_close(grads, padded_gradient(loss_fn, batch))
    assert not m.reason and m.positions < TOKENS.size


def test_a_temperature_for_each_row_is_not_0_in_the_padding():
    def encode(table, rows, **segments):
        return jnp.tanh(
            table[rows["tokens"]] / rows["temperature"].reshape(len(rows["tokens"]), -1)
        )

    batch = {"tokens": TOKENS, "temperature": np.float32(LENGTHS / 4)}
    loss = oa.whole_batch(encode, lambda table, values: values.mean(where=REAL))
    grads, m = run(loss, batch, lambda b: b["tokens"] != 0, pack=True)
    assert_close(grads, jax.grad(lambda p: encode(p, batch).mean(where=REAL))(jnp.array(TABLE)))
    assert not m.reason


@pytest.mark.slow
def test_check_loss_points_out_a_loss_that_reads_what_packing_sets_to_0():
    def check(lengths, tokens, where):
        loss = oa.whole_batch(lambda p, x, **_: p[x[:, :-1]], lambda p, x: x.mean(where=where))
        return oa.check_loss(loss, TABLE, tokens, buckets=oa.Buckets(lengths, [16], 16, pack=True))

    with pytest.warns(UserWarning, match="return all columns if you need a row's last position"):
        assert "exactly" not in str(check(lambda x: x != 0, TOKENS, REAL[:, :-1]))
    with pytest.raises(AssertionError, match="`lengths` cuts content"):
        check(lambda x: (x != 0).sum(1), TOKENS[:, ::-1], REAL[:, :0:-1])


def test_features_of_padding_may_follow_the_width_if_the_loss_masks_them():
    def encode(table, tokens):  # A query in the padding on the left has no key, and so sees all.
        x, sees = table[tokens], (tokens != 0)[:, None] & jnp.tri(tokens.shape[1], dtype=bool)
        return (jax.nn.softmax(jnp.where(sees, x[:, None], -1e9)) * x[:, None]).sum(2)

    def loss(table, values, batch):
        return values.mean(where=batch != 0)

    tokens = TOKENS[:, ::-1] * (np.arange(8) > 4)
    grads, m = run(oa.whole_batch(encode, loss), tokens, lambda x: x != 0)
    assert_close(grads, jax.grad(lambda p: loss(p, encode(p, tokens), tokens))(jnp.array(TABLE)))
    assert not m.reason and m.positions < tokens.size


def test_the_check_runs_only_listed_widths_and_writes_to_no_mutable_array():
    counter = jax.new_ref(jnp.int32(0))

    def loss_fn(table, rows, *, segment_ids, positions):
        if segment_ids.shape[1] % 16:  # As Splash attention does, for its own block size.
            raise ValueError("The kernel takes only multiples of 16.")
        counter[...] += (segment_ids > 0).sum()
        return of_the_guide(table, rows, segment_ids=segment_ids)

    batch = {"tokens": TOKENS, "labels": np.where(REAL, TOKENS, -100)}
    assert not run(loss_fn, batch, lambda b: b["tokens"] != 0, pack=True)[1].reason
    assert counter[...] == REAL.sum()


def test_check_loss_takes_a_model_that_runs_only_at_a_listed_width_and_points_out_content():
    def loss_fn(table, rows, *, segment_ids, positions):
        assert segment_ids.shape[1] % 16 == 0
        return of_the_guide(table, rows, segment_ids=segment_ids)

    batch = {"tokens": TOKENS, "labels": np.where(REAL & (np.arange(8) > 2), TOKENS, -100)}
    buckets = oa.Buckets(lambda b: b["labels"] != -100, [16], 16, pack=True)
    with pytest.warns(UserWarning, match=r"batch\['tokens'\] holds more than padding"):
        assert oa.check_loss(loss_fn, TABLE, batch, buckets=buckets).error < 1e-5


def new_transformer(params, tokens, positions, mask):
    """Two layers with weights of 0.02, in which a leak hardly moves the loss."""
    x = params["embed"][tokens] + params["place"][positions]
    for layer in params["layers"]:
        q, k, v = jnp.split(
            (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 6, 32), 3, 2
        )
        x += (
            jax.nn.dot_product_attention(q, k, v, mask=mask[:, None]).reshape(x.shape)
            @ layer["out"]
        )
    logits = jnp.float32(jax.nn.standardize(x) * params["scale"] @ params["embed"].T)
    return -optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])


def with_a_mask(params, tokens, fault, *, segment_ids, positions):
    columns, right = jnp.arange(tokens.shape[1]), oa.attention_mask(segment_ids)
    masks = (
        right,
        right | (columns[:, None] >= columns),
        right & (columns[:, None] // 32 == columns // 32),
    )
    return new_transformer(params, tokens, positions, jnp.stack(masks)[fault])


def on_policy(params, tokens, fault, *, segment_ids, positions):
    """Its value is 1, whatever the model does."""
    values = with_a_mask(params, tokens, fault, segment_ids=segment_ids, positions=positions)
    counted = (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] > 0)
    return jnp.exp(values - jax.lax.stop_gradient(values)).mean(where=counted), counted.sum()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["a weight", "whole_batch"])
def test_in_bfloat16_each_leak_of_a_new_model_is_seen_and_no_right_batch_is_blamed(form):
    rng = np.random.default_rng(0)
    shapes = {
        "embed": (50, 64),
        "place": (70, 64),
        "layers": [{"qkv": (64, 192), "out": (64, 64)}] * 2,
    }
    params = jax.tree.map(
        lambda x: jnp.float32(0.02 * rng.normal(size=x)),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )
    params["scale"] = jnp.ones(64)
    loss = (
        on_policy if form == "a weight" else oa.whole_batch(with_a_mask, lambda p, x, _: x.mean())
    )
    buckets = oa.Buckets(lambda x: x != 0, [140], 140, pack=True)
    step = jax.jit(oa.make_step(loss, SGD, buckets=buckets, compute_dtype=jnp.bfloat16))
    for _ in range(40):
        tokens = rng.integers(1, 50, (8, 70)) * (np.arange(70) < rng.integers(20, 71, (8, 1)))
        reasons = [step(params, SGD.init(params), tokens, fault)[2].reason for fault in range(3)]
        assert reasons == [0, oa.Reason.UNPACKED, oa.Reason.UNPACKED]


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
