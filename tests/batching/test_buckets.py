import itertools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    data_parallel,
    full_batch,
    hlo_computations,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    place,
    replicate,
    run_step,
    sweep,
    take,
)

import optax_accum as oa
from optax_accum._batching import shards

SGD = optax.sgd(1.0)


def lengths_of(batch):
    return batch["mask"].sum(1)


BUCKETS = oa.Buckets(lengths_of, (2, 9), 18)


def with_ids(batch):
    return batch | {"id": np.arange(len(batch["x"]))}


def counting(params, batch):
    """Says how often it saw each row, in all how many positions, and the most at once."""
    size = batch["mask"].size
    seen = jax.nn.one_hot(batch["id"], 64).sum(0)
    return *mean_loss(params, batch), {"seen": seen, "positions": size, "most": size}


COUNTING = {"has_aux": True, "aux_reduction": {"seen": "sum", "positions": "sum", "most": "max"}}


@pytest.mark.parametrize("seed", sweep(range(16), [0, 1]))
def test_any_lengths_widths_budget_and_row_count_give_the_padded_update(seed):
    rng, params = np.random.default_rng(seed), make_params()
    rows, budget = rng.integers(1, 40), int(rng.integers(1, 70))
    buckets = oa.Buckets(lengths_of, rng.integers(1, 12, rng.integers(1, 4)), budget)
    tx = oa.accumulate(SGD)
    step = jax.jit(oa.make_step(counting, tx, buckets=buckets, **COUNTING))
    reference = jax.jit(jax.value_and_grad(mean_loss, has_aux=True))
    for trial in range(25):
        lengths = rng.choice(10, rows, p=rng.dirichlet(np.full(10, 0.3)))
        lengths[rng.integers(rows)] = rng.integers(1, 10)
        batch = with_ids(make_batch(rows, trial, lengths=lengths))
        new, _, m = step(params, tx.init(params), batch)
        (loss, tokens), grads = reference(params, batch)
        assert_close(new, optax.tree.sub(params, grads), start=params)
        assert np.isclose(m.loss, loss) and m.weight == tokens
        assert (m.aux["seen"][:rows] >= (lengths > 0)).all() and m.aux["seen"].max() == 1
        assert m.aux["most"] <= max(budget, 9)
    assert step._cache_size() == 1


def test_short_rows_cost_little_and_empty_ones_nothing_unless_they_have_weight():
    batch = with_ids(make_batch(40, lengths=[0] * 28 + [2] * 8 + [9] * 4))
    tx = oa.accumulate(SGD)
    _, _, m = run_step(tx, batch, counting, buckets=BUCKETS, **COUNTING)
    # The first 24 rows are left out. 8 go at width 2; the other 8 go at width 9, in twos.
    assert (m.accumulation.total_micro_batches, m.aux["positions"]) == (5, 8 * 2 + 8 * 9)

    def by_row(params, batch):
        return (params["head"][0, 0] * batch["id"]).mean(), len(batch["id"])

    params, _, m = run_step(tx, batch, by_row, buckets=BUCKETS)
    assert m.weight == 40 and np.isclose(params["head"][0, 0], make_params()["head"][0, 0] - 19.5)


def by_token(params, batch):
    return *mean_loss(params, batch), {"id": batch["id"], "x": batch["x"][..., 0] * batch["mask"]}


@pytest.mark.parametrize(
    "how", sweep(["auto", "explicit", "shard_map", "unchecked", "pmap"], ["auto", "shard_map"])
)
def test_no_row_of_a_large_batch_leaves_its_device_and_values_come_back_in_order(how, monkeypatch):
    monkeypatch.setattr(shards, "MOST_BYTES", 13_000)  # Its inputs alone would fit.
    mesh, params = make_mesh((4,), explicit=how == "explicit"), make_params()
    batch = with_ids(make_batch(28, lengths=[0] * 7 + [1] * 7 + [9, 1, 2, 0, 2, 1, 1] * 2))
    under_jit = how in ("auto", "explicit")
    tx = oa.accumulate(SGD, axis_name=None if under_jit else "data")
    buckets = oa.Buckets(lengths_of, (2, 9), 72 if under_jit else 18)
    step = oa.make_step(by_token, tx, buckets=buckets, has_aux=True, aux_reduction="concat")
    args = params, tx.init(params)
    if how == "pmap":
        parts = jax.tree.map(lambda x: x.reshape(4, 7, *x.shape[1:]), batch)
        new, _, m = take(jax.pmap(step, "data")(*replicate(args, 4), parts), 3)
    elif under_jit:
        args = *place(args, mesh), place(batch, mesh, "data")
        with jax.set_mesh(mesh):
            compiled = jax.jit(step).lower(*args).compile()
            new, _, m = compiled(*args)
        assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    else:
        new, _, m = data_parallel(step, mesh, check_vma=how == "shard_map")(*args, batch)
    assert_close(new, full_batch(SGD, params, [batch]), start=params)
    chex.assert_trees_all_equal(jax.device_get(m.aux), jax.device_get(by_token(params, batch)[2]))


def test_devices_stay_in_step_for_a_model_with_collectives():
    def gathering(params, batch):
        head = jax.lax.all_gather(params["head"], "data", tiled=True)
        return mean_loss(params | {"head": head}, batch)

    params, batch = make_params(), make_batch(16, lengths=[0] * 4 + [1] * 4 + [9, 1, 2, 1] * 2)
    tx, specs = oa.accumulate(SGD, 1, axis_name="data"), {"body": jax.P(), "head": jax.P("data")}
    step = oa.make_step(gathering, tx, buckets=oa.Buckets(lengths_of, (2, 9), 4))
    mapped = jax.shard_map(
        lambda p, x: step(p, tx.init(p), x)[0],
        mesh=make_mesh((4,)),
        in_specs=(specs, jax.P("data")),
        out_specs=specs,
    )
    assert_close(jax.jit(mapped)(params, batch), full_batch(SGD, params, [batch]), start=params)


@pytest.mark.slow
def test_with_terms_keys_model_state_and_replay():
    def loss_fn(params, batch, *, key, model_state):
        text, tokens = mean_loss(params, batch)
        first = (batch["x"][:, 0] @ params["body"]["w"]).mean()
        draws = jnp.full(len(batch["x"]), jax.random.uniform(key))
        losses, weights = {"text": text, "row": first}, {"text": tokens, "row": len(draws)}
        return losses, weights, draws, model_state + 1

    params, batch, key = (
        make_params(),
        make_batch(13, lengths=[0, 1, 2] * 4 + [9]),
        jax.random.key(0),
    )
    tx = oa.accumulate(oa.dynamic_loss_scale(SGD, oa.LossScaleConfig(2.0**20)))
    options = {"has_aux": True, "aux_reduction": "concat", "max_replays": 9}
    step = jax.jit(oa.make_step(loss_fn, tx, buckets=BUCKETS, **options))
    new, _, m, calls = step(params, tx.init(params), batch, key=key, model_state=0)
    grads = jax.grad(lambda p: sum(loss_fn(p, batch, key=key, model_state=0)[0].values()))(params)
    assert_close(new, optax.tree.sub(params, grads), 3e-3, start=params)
    assert m.replays > 0
    assert calls == len(set(m.aux.tolist())) == m.accumulation.total_micro_batches == 4


def test_with_a_whole_batch_loss_over_positions_and_with_its_evaluation():
    def encode(params, batch):
        tokens = jnp.tanh(batch["x"] @ params["body"]["w"]) * batch["mask"][..., None]
        return {"tokens": tokens, "total": tokens.sum((0, 1))}, batch["mask"].sum()

    def loss(params, features):
        steps = jnp.diff(features["tokens"], axis=0) * jnp.arange(9)[:, None]
        return (steps**2).mean() + (features["total"] ** 2).mean()

    params, batch = make_params(), make_batch(12, lengths=[0, 1, 2, 9, 1, 1] * 2)
    objective = oa.whole_batch(encode, loss, {"tokens": "concat", "total": "sum"})
    new, _, m = run_step(oa.accumulate(SGD), batch, objective, buckets=BUCKETS)
    value, grads = jax.value_and_grad(lambda p: loss(p, encode(p, batch)[0]))(params)
    assert_close(new, optax.tree.sub(params, grads), start=params)
    result = jax.jit(oa.make_eval_step(objective, buckets=BUCKETS))(params, batch)
    np.testing.assert_allclose([m.loss, result.loss], value, rtol=1e-5)


def test_nnx_and_evaluation_trim_too(nnx):
    def loss_fn(model, batch):
        return counting(make_params() | {"head": model.head[...]}, batch)

    batch = with_ids(make_batch(10, lengths=[1, 2] * 4 + [9, 9]))
    model = nnx.Dict(head=nnx.Param(make_params()["head"]))
    result = jax.jit(oa.make_eval_step(loss_fn, buckets=BUCKETS, **COUNTING))(model, batch)
    optimizer = nnx.Optimizer(model, oa.accumulate(SGD), wrt=nnx.Param)
    m = nnx.jit(oa.nnx.make_step(loss_fn, buckets=BUCKETS, **COUNTING))(model, optimizer, batch)
    assert_close(model.head[...], full_batch(SGD, make_params(), [batch])["head"])
    assert m.aux["positions"] == result.aux["positions"] == 8 * 2 + 2 * 9
    assert np.isclose(result.loss, mean_loss(make_params(), batch)[0])


def test_a_trim_of_ones_own_never_truncates_a_row_that_is_longer_than_every_width():
    batch = jax.tree.map(lambda x: x[:, ::-1], make_batch(9, lengths=[1, 2, 9] * 3))
    buckets = oa.Buckets(lengths_of, (2, 4), 8, lambda b, w: jax.tree.map(lambda x: x[:, -w:], b))
    new, _, _ = run_step(oa.accumulate(SGD), batch, buckets=buckets)
    assert_close(new, full_batch(SGD, make_params(), [batch]), start=make_params())


@pytest.mark.parametrize(
    ("buckets", "options", "message"),
    [
        ((lengths_of, (), 8), {}, "Pass ints"),
        ((lengths_of, (0, 4), 8), {}, "width=0"),
        ((lengths_of, (4,), 0.5), {}, "max_tokens=0.5"),
        (([1, 2], (4,), 8), {}, "must be functions"),
        ((lambda b: b["mask"] * 1, (4,), 8), {}, r"gave int32\[6, 9\] for 6 rows.*boolean mask"),
        ((lambda b: lengths_of(b).astype("bfloat16"), (4,), 8), {}, "rounds"),
        ((lengths_of, (4,), 8, lambda b, w: take(b, slice(w))), {}, "all their rows"),
        ((lengths_of, (4,), 8), {"microbatch_size": 2}, "both say how to split"),
        ((lengths_of, (4,), 18), {"has_aux": True, "aux_reduction": "mean"}, "mixes unrelated"),
        (
            (
                lengths_of,
                (4,),
                9,
                lambda b, w: jax.tree.map(lambda x: x[:, -w:] if x.ndim > 1 else x, b),
            ),
            {"has_aux": True, "aux_reduction": "concat"},
            "Pad it to the batch's width",
        ),
    ],
)
def test_mistakes_are_named(buckets, options, message):
    loss_fn, batch = by_token if options.get("has_aux") else mean_loss, with_ids(make_batch(6))
    with pytest.raises((TypeError, ValueError), match=message):
        run_step(oa.accumulate(SGD), batch, loss_fn, buckets=oa.Buckets(*buckets), **options)


def test_arrays_of_different_widths_need_a_trim():
    def loss_fn(params, batch):
        return mean_loss(params, batch)[0] * batch["z"].sum(), batch["mask"].sum()

    batch = make_batch(6) | {"z": np.ones((6, 3))}
    with pytest.raises(ValueError, match=r"batch\['z'\] has the shape \(6, 3\).*them with trim="):
        run_step(oa.accumulate(SGD), batch, loss_fn, buckets=BUCKETS)


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_chosen_widths_leave_the_least_padding(count):
    lengths = np.append(np.random.default_rng(count).geometric(0.1, 200).clip(0, 30), [0, 31])

    def positions(widths):
        return np.take(widths, np.searchsorted(widths, lengths[lengths > 0])).sum()

    options = itertools.combinations(range(4, 31, 4), min(count - 1, 7))
    widths = oa.Buckets.choose_widths(lengths, count, multiple=4)
    assert positions(widths) == min(positions((*x, 31)) for x in options)
    assert len(widths) <= count and widths[-1] == 31


def test_a_width_that_could_hold_all_rows_is_not_run_unless_it_does():
    tx, params = oa.accumulate(SGD), make_params()
    buckets = oa.Buckets(lambda batch: batch["mask"].sum(1), widths=(2, 9), max_tokens=9)
    step = jax.jit(oa.make_step(mean_loss, tx, buckets=buckets))
    text = step.lower(params, tx.init(params), make_batch(4)).compile().as_text()
    outside_loops = hlo_computations(text)["ENTRY"]
    assert "[4,2,12]" in text and "[4,2,12]" not in outside_loops and "[8,4]" not in outside_loops
