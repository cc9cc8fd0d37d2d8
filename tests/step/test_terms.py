import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
from helpers import (
    assert_close,
    data_parallel,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    micro_step,
    place,
    replicate,
    run_step,
    sweep,
    take,
)

import optax_accum as oa
from optax_accum.history import History

SGD = optax.sgd(1.0)


def make_data(rows=16, seed=0):
    """Some rows have only boxes, some only text, and the first four neither."""
    rng = np.random.default_rng(seed)
    batch = make_batch(rows, seed, lengths=rng.choice([0, 1, 9], rows))
    batch |= {"boxes": np.arange(3) < rng.choice([0, 0, 3], (rows, 1)), "rated": rng.random(rows)}
    for name in ("mask", "boxes", "rated"):
        batch[name][:4] = 0
    return batch


def three_terms(params, batch):
    """Each is a mean of its own kind, and each of those is NaN if it is empty."""
    text, tokens = mean_loss(params, batch)
    hidden = jnp.tanh(batch["x"].astype(params["head"].dtype) @ params["body"]["w"]).astype("f4")
    boxes, rated = batch["boxes"], batch["rated"]
    losses = {
        "text": text,
        "boxes": 0.1 * (hidden[:, :3, 0] ** 2 * boxes / boxes.sum()).sum(),
        "rows": jnp.average(hidden.mean((1, 2)) ** 2, weights=rated),
    }
    return losses, {"text": tokens, "boxes": boxes.sum(), "rows": rated.sum()}


def summed_terms(params, batch):
    losses, weights = three_terms(params, batch)
    return {k: jnp.where(w > 0, losses[k] * w, 0) for k, w in weights.items()}, weights


def whole(batch, names=("text", "boxes", "rows"), loss_fn=three_terms):
    def total(params):
        losses, weights = loss_fn(params, batch)
        return sum(losses[name] for name in names), (losses, weights)

    (loss, terms), grads = jax.jit(jax.value_and_grad(total, has_aux=True))(make_params())
    return optax.tree.sub(make_params(), grads), loss, *terms


def check(result, batch, tolerance=1e-5):
    (params, _, m), (expected, loss, losses, weights) = result, whole(batch)
    assert_close(params, expected, tolerance, start=make_params())
    np.testing.assert_allclose([m.loss, m.weight], [loss, sum(weights.values())], rtol=tolerance)
    for name, term in m.terms.items():
        np.testing.assert_allclose(term, [losses[name], weights[name]], rtol=tolerance)


@pytest.mark.parametrize(("reduction", "size"), [("mean", 1), ("sum", 5)])
def test_each_term_is_divided_by_its_own_total(reduction, size):
    loss_fn = three_terms if reduction == "mean" else summed_terms
    tx = oa.accumulate(SGD, 4, reduction=reduction)
    check(run_step(tx, make_data(), loss_fn, microbatch_size=size), make_data())


@pytest.mark.parametrize("how", sweep(["shard_map", "unchecked", "pmap", "jit"], ["shard_map"]))
def test_four_devices_of_which_one_has_only_padding(how):
    mesh, batch, params = make_mesh((4,)), make_data(), make_params()
    tx = oa.accumulate(SGD, 2, axis_name=None if how == "jit" else "data")
    step, state = oa.make_step(three_terms, tx), tx.init(params)
    if how == "pmap":
        parts = jax.tree.map(lambda x: x.reshape(4, 4, *x.shape[1:]), batch)
        result = take(jax.pmap(step, "data")(*replicate((params, state), 4), parts), 3)
    elif how == "jit":
        result = jax.jit(step)(params, state, place(batch, mesh, "data"))
    else:
        result = data_parallel(step, mesh, check_vma=how == "shard_map")(params, state, batch)
    check(result, batch)


def test_terms_of_a_model_whose_gradients_cross_devices():
    def mixed(params, batch, total=lambda x: x):
        center = total(jnp.tanh(batch["x"] @ params["body"]["w"])[..., :8].sum(0)) / 16
        return three_terms(params, batch | {"x": batch["x"] + center})

    tx, params = oa.accumulate(SGD, 1, axis_name="data"), make_params()
    step = oa.make_step(lambda p, x: mixed(p, x, lambda x: jax.lax.psum(x, "data")), tx)
    new, _, _ = data_parallel(step, make_mesh((4,)))(params, tx.init(params), make_data())
    assert_close(new, whole(make_data(), loss_fn=mixed)[0], start=params)


def test_a_term_that_is_empty_in_the_whole_window_adds_nothing():
    tx, params, batch = oa.accumulate(SGD, 4), make_params(), make_data()
    step = jax.jit(oa.make_step(three_terms, tx))
    new, state, m = step(params, tx.init(params), batch | {"boxes": batch["boxes"] & False})
    expected, loss, *_ = whole(batch, ("text", "rows"))
    assert_close(new, expected, start=params)
    assert np.isclose(m.loss, loss) and m.terms["boxes"].weight == 0
    assert np.isnan(m.flat()["loss/boxes"]) and m.flat()["weight/text"] == batch["mask"].sum()

    same, _, m = step(new, state, take(batch, np.zeros(16, int)))
    chex.assert_trees_all_equal(same, new)
    assert m.outcome == oa.Outcome.EMPTY

    batch["rated"][5] = -100
    same, _, m = step(params, tx.init(params), batch)
    chex.assert_trees_all_equal(same, params)
    assert m.total_rejected == 4


def test_float16_with_replay_and_a_rare_term_keeps_its_scale():
    def scaled(loss_fn):
        tx = oa.accumulate(oa.dynamic_loss_scale(SGD, oa.LossScaleConfig(2.0**24)), 16)
        return run_step(tx, make_data(), loss_fn, max_replays=20)

    result = scaled(three_terms)
    check(result, make_data(), 5e-3)
    assert 0 < result[2].replays <= scaled(mean_loss)[2].replays


def test_counting_costs_no_forward_pass_unless_the_weights_need_one():
    def confident(params, batch):
        losses, weights = three_terms(params, batch)
        scores = jnp.tanh(batch["x"] @ params["body"]["w"])[..., 0]
        sure = scores > 0.5
        return losses | {"rows": scores.mean(where=sure)}, weights | {"rows": sure.sum()}

    def compiled(loss_fn):
        return jax.jit(oa.make_step(loss_fn, tx)).lower(*args).compile()

    tx = oa.accumulate(SGD, 4)
    args = make_params(), tx.init(make_params()), make_data()
    one = compiled(lambda p, x: (sum(three_terms(p, x)[0].values()), 1))
    counts = [x.cost_analysis()["transcendentals"] for x in (one, compiled(three_terms))]
    assert counts[0] == counts[1] > 0
    expected = whole(make_data(), loss_fn=confident)[0]
    assert_close(compiled(confident)(*args)[0], expected, start=args[0])


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_an_open_window_raises_and_is_kept(devices):
    params, batch, mesh = make_params(), make_data(), make_mesh((devices,))
    inner = oa.dynamic_loss_scale(SGD, compute_dtype=jnp.float32)
    tx = oa.accumulate(inner, 2, axis_name="data" if devices > 1 else None)
    step, state = oa.make_step(three_terms, tx, max_replays=devices - 1), tx.init(params)
    if devices > 1:
        state = oa.init_sharded(tx, place(params, mesh))

    def run(fn, *args):
        specs = jax.P(), oa.state_specs(state)
        mapped = jax.shard_map(fn, mesh=mesh, in_specs=(*specs, jax.P("data")), out_specs=specs)
        return jax.jit(mapped if devices > 1 else fn)(*args)

    def rejected(params, state, batch):
        params, state, m = step(params, state, batch)
        told = jnp.isnan(m.loss) & (m.outcome == oa.Outcome.ACCUMULATING) & (m.total_rejected == 2)
        return jax.tree.map(lambda x: jnp.where(told, x, jnp.nan), params), state

    state = run(micro_step(tx), params, state, batch)[1]
    if devices == 1:
        with pytest.raises(ValueError, match=r"open window.*flush"):
            step(params, state, batch)
    same, state = run(rejected, params, state, batch)
    chex.assert_trees_all_equal(same, params)
    assert_close(run(micro_step(tx), params, state, batch)[0], whole(batch, ["text"])[0])


@pytest.mark.parametrize(
    ("losses", "weights", "options", "message"),
    [
        ({"a": 1.0}, {"b": 1}, {}, r"keys \['a'\], but the weight has the keys \['b'\]"),
        ({"a": 1.0}, 1, {}, "weight is no dict"),
        (1.0, {"a": 1}, {}, "loss is no dict"),
        ({}, {}, {}, "one or more"),
        ({"a": np.ones(2)}, {"a": 1}, {}, r"loss\['a'\]` must be a real scalar"),
        ({"a": 1.0}, {"a": np.ones(2)}, {}, r"weight\['a'\]` must be a real scalar"),
        ({"a": 1.0}, {"a": 1}, {"drop_nonfinite": True}, "drop_nonfinite, but a loss with terms"),
        ({"a": 1.0}, {"a": 1}, {"weighted": False}, "weighted=False, but"),
    ],
)
def test_mistakes_are_named(losses, weights, options, message):
    with pytest.raises(ValueError, match=message):
        run_step(oa.accumulate(SGD, 2, **options), make_data(), lambda *_: (losses, weights))


def test_evaluations_merge_term_by_term():
    evaluate, batch = jax.jit(oa.make_eval_step(three_terms, microbatch_size=3)), make_data()
    result = sum(evaluate(make_params(), take(batch, x)) for x in np.arange(16).reshape(4, 4))
    check((whole(batch)[0], None, result), batch)


def test_terms_reach_the_history_its_bytes_and_its_plot():
    tx, history = oa.accumulate(SGD, 4), History()
    params, state, m = run_step(tx, make_data())
    history.record(m)

    def renamed(params, batch):
        return [{f"_${k}$": x for k, x in part.items()} for part in three_terms(params, batch)]

    m = jax.jit(oa.make_step(renamed, tx))(params, state, make_data())[2]
    history.record(m)
    frame = pandas.DataFrame(History.from_bytes(history.to_bytes()))
    np.testing.assert_array_equal(frame["loss/_$text$"], [np.nan, m.terms["_$text$"].loss])
    assert frame["weight/_$boxes$"].tolist() == [0, make_data()["boxes"].sum()]
    legend = history.plot().axes[1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == sorted(m.terms)


@pytest.mark.parametrize(
    "mean",
    [
        lambda x, mask: (x * (mask / mask.sum())).sum(),
        lambda x, mask: (x * (mask / mask.mean())).mean(),
        lambda x, mask: jnp.average(x, weights=mask),
        lambda x, mask: (x * mask).sum() * (1 / jnp.maximum(mask.sum(), 1)),
    ],
)
def test_each_usual_masked_mean_may_be_empty(mean):
    def loss(p, batch):
        x, mask = (p * batch[0]) ** 2, batch[1]
        return {"a": x.mean(), "b": mean(x, mask)}, {"a": len(x), "b": mask.sum()}

    batch = jnp.arange(1.0, 5.0), jnp.array([1.0, 0, 0, 0])
    new, _, m = run_step(oa.accumulate(optax.identity(), 2), batch, loss, jnp.ones(()))
    assert (new, m.loss) == (1 + 17, 8.5)
