"""Packed rows, masks, groups and rows that move give the padded batch's update and values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, data_parallel, make_mesh, place, replicate, sweep, take

import optax_accum as oa
from optax_accum._batching import shards

COLUMNS, SGD = 12, optax.sgd(1.0)
PARAMS = {
    name: jnp.asarray(np.random.default_rng(0).normal(size=shape), "f4")
    for name, shape in {"embed": (10, 4), "place": (COLUMNS, 4), "head": (4, 10)}.items()
}
WAYS = ["one", "auto", "explicit", "data_axis", "explicit data_axis", "shard_map", "pmap", "2x2"]


def make_rows(rng, lead, left=False, lengths=None, gaps=False):
    if lengths is None:
        lengths = rng.choice(COLUMNS + 1, lead, p=rng.dirichlet(np.full(COLUMNS + 1, 0.4)))
        lengths.flat[rng.integers(lengths.size)] = rng.integers(2, COLUMNS + 1)
        lengths = np.sort(lengths, axis=0) if rng.random() < 0.5 else lengths
    starts = rng.integers(0, COLUMNS + 1 - lengths) * left
    columns = np.arange(COLUMNS) - starts[..., None]
    real = (columns >= 0) & (columns < lengths[..., None])
    if gaps:
        real &= (rng.random(real.shape) < 0.8) | (columns < 2)
    tokens = rng.integers(1, 10, real.shape, np.int32) * real
    return {"tokens": tokens, "advantage": rng.normal(size=lead).astype("f4")}


def packed_loss(params, batch, *, segment_ids, positions):
    """One layer of attention. Its `aux` is each prediction's loss."""
    tokens = batch["tokens"]
    x = (params["embed"][tokens] + params["place"][positions])[:, :, None]
    same = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    x = jax.nn.dot_product_attention(x, x, x, mask=same, is_causal=True)[:, :-1, 0]
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], tokens[:, 1:])
    counted = (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] != 0)
    losses = jnp.where(counted, losses * batch["advantage"][:, 1:], 0)
    return losses.sum() / counted.sum(), counted.sum(), losses


def with_gaps_closed(function, tokens):
    """Calls `function` on rows that have only their real tokens, from the first column on.

    Its value for each label is put back at that label's place. The first token is no label.
    """
    order = jnp.argsort(tokens == 0, axis=1)
    closed = jnp.take_along_axis(tokens, order, 1)
    values = jnp.pad(jnp.where(closed[:, 1:] != 0, function(closed), 0), ((0, 0), (1, 0)))
    return jnp.take_along_axis(values, jnp.argsort(order, axis=1), 1)[:, 1:]


def padded_loss(params, batch):
    """Of rows or groups of rows, with padding on either side or in between."""
    *lead, width = batch["tokens"].shape
    tokens, advantage = batch["tokens"].reshape(-1, width), batch["advantage"].reshape(-1, 1)

    def of_closed_rows(tokens):
        real = (tokens != 0).astype(jnp.int32)
        rows = {"tokens": tokens, "advantage": advantage.repeat(width, 1)}
        return packed_loss(params, rows, segment_ids=real, positions=real * jnp.arange(width))[2]

    losses, labels = (
        with_gaps_closed(of_closed_rows, tokens),
        ((tokens != 0).sum(1) - 1).clip(0).sum(),
    )
    return losses.sum() / labels, labels, losses.reshape(*lead, width - 1)


def one_hot_loss(params, batch, **segments):
    """As those, with no indexing and no attention, which Explicit axes would have to be told of."""
    tokens, advantage = batch["tokens"], batch["advantage"]
    ids = segments.get("segment_ids", tokens != 0)
    counted = (ids[..., 1:] == ids[..., :-1]) & (ids[..., 1:] != 0)
    x = jnp.tanh(jax.nn.one_hot(tokens, 10)[..., None] * params["embed"]).sum(-2)
    advantage = advantage[..., 1:] if segments else advantage[..., None]
    losses = jnp.where(counted, (x[..., 1:, :] * x[..., :-1, :]).sum(-1) * advantage, 0)
    return losses.sum() / counted.sum(), counted.sum(), losses


def count(batch):
    return (batch["tokens"] != 0).sum(-1)


def mask(batch):
    return batch["tokens"] != 0


def stepper(way, loss_fn, buckets, devices=4, **options):
    """`batch -> (gradient, metrics)`, on devices."""
    mapped, explicit = way in ("shard_map", "pmap"), "explicit" in way
    tx = oa.accumulate(SGD, axis_name="data" if mapped else None)
    options |= {"data_axis": "data"} if "data_axis" in way else {}
    step, args = oa.make_step(loss_fn, tx, buckets=buckets, **options), (PARAMS, tx.init(PARAMS))
    mesh = (
        make_mesh((2, 2), ("data", "model"))
        if way == "2x2"
        else make_mesh((devices,), explicit=explicit)
    )
    step = (
        jax.pmap(step, "data")
        if way == "pmap"
        else data_parallel(step, mesh)
        if mapped
        else jax.jit(step)
    )

    def run(batch):
        if way == "pmap":
            parts = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), batch)
            new, _, m = take(jax.device_get(step(*replicate(args, devices), parts)), 1)
        elif way in ("one", "shard_map"):
            new, _, m = step(*args, batch)
        else:
            with jax.set_mesh(mesh):
                new, _, m = step(*place(args, mesh), place(batch, mesh, "data"))
        return jax.tree.map(np.subtract, PARAMS, jax.device_get(new)), jax.device_get(m)

    return run


VALUES = {"has_aux": True, "aux_reduction": "concat"}


@pytest.mark.parametrize("seed", sweep([*range(8), 13, 19], [0, 3, 13]))
def test_any_lengths_masks_widths_budget_and_devices_give_the_padded_update_and_values(
    seed, monkeypatch
):
    rng, way, pack = np.random.default_rng(seed), WAYS[seed % 8], not 8 <= seed < 16
    if seed >= 16 and seed % 8:  # As for a batch that is too large to move.
        monkeypatch.setattr(shards, "MOST_BYTES", 0)
    devices = 4 if way == "2x2" else int(rng.choice([2, 4, 8]))
    lead = (devices * int(rng.integers(1, 6)), *rng.integers(2, 4, rng.integers(2)).tolist())
    left, widths = rng.random() < 0.6, rng.integers(2, 20 if pack else 12, rng.integers(1, 4))
    budget = int(rng.integers(1, 300))
    buckets = oa.Buckets(mask if left else count, widths, budget, pack=pack, axis=len(lead))
    padded = one_hot_loss if "explicit" in way else padded_loss
    loss_fn = packed_loss if pack and padded is padded_loss else padded
    run = stepper(way, loss_fn, buckets, devices, **VALUES)
    whole = jax.jit(lambda *x: (jax.grad(lambda p: padded(p, x[1])[0])(x[0]), padded(*x)))
    for _ in range(15):
        batch = make_rows(rng, lead, left, gaps=left and pack and padded is padded_loss)
        (grads, m), (wanted, (loss, weight, values)) = run(batch), whole(PARAMS, batch)
        assert_close(grads, wanted, 1e-4)
        assert m.weight == weight and np.isclose(m.loss, loss, atol=1e-5)
        np.testing.assert_allclose(m.aux, values, atol=1e-5)
        assert m.positions - m.padding == count(batch).sum()


@pytest.mark.slow
def test_a_large_batch_is_packed_in_parts_and_loses_no_token_and_little_room():
    rng = np.random.default_rng(0)
    batch = make_rows(rng, (1301,), lengths=rng.geometric(0.25, 1301).clip(1, COLUMNS + 1) - 1)
    grads, m = stepper("one", one_hot_loss, oa.Buckets(count, (16, 32), 64, pack=True), **VALUES)(
        batch
    )
    assert_close(grads, jax.grad(lambda p: one_hot_loss(p, batch)[0])(PARAMS), 1e-4)
    np.testing.assert_allclose(m.aux, one_hot_loss(PARAMS, batch)[2], atol=1e-5)
    assert m.positions < 1.03 * count(batch).sum()


def preference(params, features):
    scores = features.sum(-1)
    return jax.nn.softplus(scores[:, 0] - scores[:, 1]).mean() + (features * jnp.arange(11)).std()


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("way", sweep(["auto", "shard_map"], ["auto"]))
def test_a_loss_on_whole_sequences_gets_its_features_in_the_batchs_own_layout(way, pack):
    def encode(*args, **segments):
        return (packed_loss if pack else padded_loss)(*args, **segments)[:0:-1]

    batch = make_rows(np.random.default_rng(1), (8, 2), left=True)
    buckets = oa.Buckets(mask, (6, 16), 64, pack=pack, axis=2)
    grads, m = stepper(way, oa.whole_batch(encode, preference), buckets)(batch)
    loss, wanted = jax.value_and_grad(lambda p: preference(p, padded_loss(p, batch)[2]))(PARAMS)
    assert_close((grads, m.loss), (wanted, loss), 1e-4)


@pytest.mark.slow
def test_the_loss_gets_what_other_packers_give():
    seen = []

    def loss_fn(p, batch, *, segment_ids, positions):
        jax.debug.callback(
            lambda *x: seen.append(jax.tree.map(np.ndarray.tolist, jax.device_get(x))),
            batch,
            segment_ids,
            positions,
        )
        return p * batch["x"].sum(), (segment_ids != 0).sum()

    batch = {
        "x": np.array([[1, 2, -1], [3, 4, 5], [-1, -1, -1], [6, -1, -1]]),
        "id": np.arange(1, 5),
    }
    buckets = oa.Buckets(lambda b: (b["x"] > 0).sum(1), (7,), 7, pack=True, check=False)
    jax.block_until_ready(oa.make_eval_step(loss_fn, buckets=buckets)(1.0, batch))
    rows = {"x": [[6, 1, 2, 3, 4, 5, -1]], "id": [[4, 1, 1, 2, 2, 2, 0]]}
    assert seen == [(rows, [[1, 2, 2, 3, 3, 3, 0]], [[0, 0, 1, 0, 1, 2, 0]])]


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("way", sweep(["auto", "explicit", "data_axis", "shard_map"], ["auto"]))
def test_a_batch_that_is_sorted_by_length_costs_eight_devices_what_it_costs_one(way, pack):
    batch = make_rows(np.random.default_rng(0), (64,), lengths=np.repeat([3, 6, 12], [32, 16, 16]))
    budget = 12 if way == "shard_map" else 96
    buckets = oa.Buckets(count, (12,) if pack else (3, 6, 12), budget, pack=pack)
    _, m = stepper(way, one_hot_loss, buckets, 8, **VALUES)(batch)
    assert (m.positions, m.padding) == (384, 0) if pack else m.positions <= 480 < 64 * 12


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("data_axis", [None, "data"])
def test_rows_move_once_and_each_device_then_computes_only_its_own(data_axis, pack):
    mesh, batch = make_mesh((4,)), make_rows(np.random.default_rng(0), (40,))
    buckets = oa.Buckets(count, (6, 12), 4 * 5 * 12, pack=pack)
    loss_fn = packed_loss if pack else padded_loss
    step = oa.make_eval_step(
        lambda *x, **k: loss_fn(*x, **k)[:2], buckets=buckets, data_axis=data_axis
    )
    text = jax.jit(step).lower(place(PARAMS, mesh), place(batch, mesh, "data")).compile().as_text()
    moves = re.findall(r" (?:all-gather|all-to-all|collective-permute)\(.*", text)
    assert moves and not any("while" in line for line in moves)
    assert re.search(r"f32\[(1,)?5,11,10\]", text) and not re.search(r"f32\[(20|4,5),11,10\]", text)


@pytest.mark.parametrize("tie", ["argument", "index", "collective"])
def test_rows_stay_on_a_device_that_the_loss_can_tell_from_the_others(tie):
    def factor(row_values, rows):
        neighbours = jax.lax.psum((rows["advantage"] > 0).mean(), "data")
        return {
            "argument": row_values[0],
            "index": jax.lax.axis_index("data") + 1,
            "collective": neighbours,
        }[tie]

    def values(row_values, rows):
        return jnp.full(len(rows["tokens"]), jnp.float32(factor(row_values, rows)))

    rows = make_rows(np.random.default_rng(0), (4,), lengths=np.array([2, 2, 12, 12]))
    rows["advantage"] = np.array([1, -1, 1, -1], "f4")
    buckets = oa.Buckets(count, (2, 12), 1)
    step = oa.make_eval_step(
        lambda p, x, row_values: (0.0 * x["advantage"].sum(), 1, values(row_values, x)),
        buckets=buckets,
        axis_name="data",
        **VALUES,
    )
    specs = {"in_specs": (jax.P(), jax.P("data"), jax.P("data")), "out_specs": jax.P()}
    result = jax.jit(jax.shard_map(step, mesh=make_mesh((2,)), **specs))(
        {}, rows, np.array([1.0, 2.0])
    )
    assert result.aux.tolist() == ([2, 0, 2, 0] if tie == "collective" else [1, 1, 2, 2])


@pytest.mark.slow
@pytest.mark.parametrize("way", sweep(["auto", "data_axis", "shard_map"], ["data_axis"]))
def test_a_key_in_the_batch_draws_the_same_wherever_its_row_runs(way):
    def draws(keys, positions):
        return jnp.vectorize(lambda k, n: jax.random.uniform(jax.random.fold_in(k, n)))(
            keys, positions
        )

    def loss_fn(params, batch, **segments):
        return *one_hot_loss(params, batch, **segments)[:2], draws(
            batch["key"], segments["positions"]
        )

    batch = make_rows(np.random.default_rng(0), (8,))
    keys = jax.random.split(jax.random.key(0), 8)
    run = stepper(way, loss_fn, oa.Buckets(count, (16,), 64, pack=True), **VALUES)
    wanted = draws(keys[:, None], jnp.arange(COLUMNS)) * mask(batch)
    np.testing.assert_array_equal(run(batch | {"key": keys})[1].aux, wanted)


@pytest.mark.slow
def test_with_terms_keys_model_state_and_replay():
    def loss_fn(params, batch, *, key, model_state, **segments):
        loss, tokens, _ = packed_loss(params, batch, **segments)
        first = (segments["positions"] == 0) & (segments["segment_ids"] != 0)
        rows = params["embed"][batch["tokens"], 0].astype("f4").mean(where=first)
        return (
            {"text": loss.astype("f4"), "rows": rows},
            {"text": tokens, "rows": first.sum()},
            model_state + 1,
        )

    batch = make_rows(np.random.default_rng(0), (6,), lengths=np.array([12, 5, 1, 0, 7, 3]))
    tx = oa.accumulate(
        oa.dynamic_loss_scale(SGD, oa.LossScaleConfig(2.0**126), compute_dtype="float32")
    )
    step = oa.make_step(loss_fn, tx, buckets=oa.Buckets(count, (12,), 12, pack=True), max_replays=9)
    new, _, m, calls = jax.jit(step)(
        PARAMS, tx.init(PARAMS), batch, key=jax.random.key(0), model_state=0
    )

    def whole(p):
        return padded_loss(p, batch)[0] + p["embed"][batch["tokens"][:, 0], 0].mean(
            where=count(batch) > 0
        )

    assert_close(new, optax.tree.sub(PARAMS, jax.grad(whole)(PARAMS)), 1e-4, start=PARAMS)
    assert m.replays > 0 and (calls, m.positions, m.terms["rows"].weight) == (3, 36, 5)


@pytest.mark.slow
def test_nnx_and_evaluation_pack_too(nnx):
    def loss_fn(model, batch, *, segment_ids, positions):
        params = jax.tree.map(jnp.asarray, PARAMS) | {"head": model.head[...]}
        return packed_loss(params, batch, segment_ids=segment_ids, positions=positions)

    batch, model = (
        make_rows(np.random.default_rng(0), (9,)),
        nnx.Dict(head=nnx.Param(jnp.asarray(PARAMS["head"]))),
    )
    options = {"buckets": oa.Buckets(count, (16,), 32, pack=True), **VALUES}
    result = jax.jit(oa.make_eval_step(loss_fn, **options))(model, batch)
    nnx.jit(oa.nnx.make_step(loss_fn, **options))(
        model, nnx.Optimizer(model, SGD, wrt=nnx.Param), batch
    )
    params = jax.tree.map(jnp.asarray, PARAMS)
    assert_close((result.loss, result.weight, result.aux), padded_loss(params, batch))
    wanted = jax.grad(lambda p: padded_loss(p, batch)[0])(params)["head"]
    assert_close(PARAMS["head"] - model.head[...], wanted, 1e-4)


def reading(name):
    def loss_fn(params, batch, **segments):
        loss, *rest = packed_loss(params, batch, **segments)
        return loss * batch[name].sum(), *rest

    return loss_fn


@pytest.mark.parametrize(
    ("loss_fn", "more", "message"),
    [
        (padded_loss, {}, r"loss_fn\(params, microbatch, \*args, segment_ids, positions\)"),
        (lambda p, b, **_: (p["head"].sum(), len(b["tokens"]), 0), {}, "cannot be a constant"),
        (
            lambda *x, **k: (*packed_loss(*x, **k)[:2], x[1]["tokens"].sum(1)),
            {},
            "an entry for each position",
        ),
        (reading("labels"), {"labels": np.ones((4, 9))}, "the same number of columns"),
    ],
)
def test_mistakes_are_named(loss_fn, more, message):
    batch = make_rows(np.random.default_rng(0), (4,)) | more
    with pytest.raises((TypeError, ValueError), match=message):
        stepper("one", loss_fn, oa.Buckets(count, (12,), 12, pack=True), **VALUES)(batch)


def test_what_cannot_be_combined_raises():
    for options in ({"pack": True}, {"axis": 2}):
        with pytest.raises(ValueError, match="`trim` cannot be combined with"):
            oa.Buckets(count, (12,), 12, lambda b, w: b, **options)
    batch = make_rows(np.random.default_rng(0), (4, 2)) | {"prompt": np.ones((4, 5))}
    with pytest.raises(ValueError, match=r"batch\['prompt'\] has the shape \(4, 5\)"):
        stepper(
            "one", reading("prompt"), oa.Buckets(count, (12,), 12, pack=True, axis=2), **VALUES
        )(batch)
