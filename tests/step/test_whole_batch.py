import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, data_parallel, make_mesh, place, replicate, sweep, take

import optax_accum as oa

SGD = optax.sgd(1.0)
RNG = np.random.default_rng(0)
PARAMS = {name: jnp.asarray(RNG.normal(size=(6, 4)) / 2, "f4") for name in ("left", "right")}
PARAMS["heat"] = jnp.float32(1.0)
BATCH = {name: RNG.normal(size=(28, 6)).astype("f4") for name in "ab"}
BATCH |= {"label": RNG.integers(0, 4, 28), "real": (np.arange(28) >= 7) & (RNG.random(28) < 0.7)}


def towers(params, batch):
    left = batch["a"].astype(params["left"].dtype) @ params["left"]
    right = batch["b"].astype(params["right"].dtype) @ params["right"]
    return {"left": jnp.tanh(left), "right": jnp.tanh(right)}, len(left)


def info_nce(params, features):
    logits = features["left"] @ features["right"].T * jnp.exp(params["heat"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


def experts(params, batch):
    real, gates = batch["real"], jax.nn.softmax(batch["a"] @ params["left"])
    logits = gates.max(1, keepdims=True) * (batch["b"] @ params["right"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    sums = {
        "entropy": (losses * real).sum() / real.sum() * real.sum(),  # NaN without a real row.
        "chosen": (jax.nn.one_hot(gates.argmax(1), 4, dtype=int) * real[:, None]).sum(0),
        "gates": gates.sum(0, where=real[:, None]),
        "tokens": real.sum(),
    }
    return sums, real.sum()


def balanced(params, sums):
    balance = 4 * jnp.vdot(sums["chosen"], sums["gates"]) / sums["tokens"] ** 2
    return {"entropy": sums["entropy"] / sums["tokens"], "balance": balance}


def risks(params, batch):
    risk = jnp.tanh(batch["a"] @ params["left"]).sum(1)
    return (risk, batch["b"][:, 0], batch["real"]), batch["real"].sum()


def cox(params, features):
    """Censored rows have no weight, but are in the others' risk sets."""
    risk, time, died = features
    at_risk = jax.nn.logsumexp(jnp.where(time >= time[:, None], risk, -jnp.inf), axis=1)
    return (at_risk - risk).mean(where=died)


def moments(params, batch):
    z = towers(params, batch)[0]["left"]
    return {"rows": z, "sums": (z.T @ z, len(z))}, len(z)


def whitening(params, features):
    """Depends on the order of the rows."""
    (products, count), steps = features["sums"], jnp.diff(features["rows"], axis=0)
    return ((products / count - params["heat"] * jnp.eye(4)) ** 2).sum() + (steps**2).mean()


LOSSES = {
    "info_nce": oa.whole_batch(towers, info_nce),
    "experts": oa.whole_batch(experts, balanced, "sum"),
    "cox": oa.whole_batch(risks, cox),
    "whitening": oa.whole_batch(moments, whitening, {"rows": "concat", "sums": "sum"}),
}


@functools.cache
def whole(name):
    def total(params):
        features, _ = LOSSES[name].encode(params, BATCH)
        return sum(jax.tree.leaves(LOSSES[name].loss(params, features)))

    loss, grads = jax.jit(jax.value_and_grad(total))(PARAMS)
    return optax.tree.sub(PARAMS, grads), loss


def run(objective, how="one", inner=SGD, **options):
    mapped = how in ("shard_map", "unchecked", "pmap")
    tx = oa.accumulate(inner, 3, axis_name="data" if mapped else None)
    step, state = oa.make_step(objective, tx, **options), tx.init(PARAMS)
    if how == "one":
        return jax.jit(step)(PARAMS, state, BATCH)
    mesh = make_mesh((4,), explicit=how == "explicit")
    if how == "pmap":
        parts = jax.tree.map(lambda x: x.reshape(4, 7, *x.shape[1:]), BATCH)
        return take(jax.pmap(step, "data")(*replicate((PARAMS, state), 4), parts), 3)
    if mapped:
        return data_parallel(step, mesh, check_vma=how == "shard_map")(PARAMS, state, BATCH)
    with jax.set_mesh(mesh):
        return jax.jit(step)(*place((PARAMS, state), mesh), place(BATCH, mesh, "data"))


CASES = [(x, how) for x in LOSSES for how in ("one", "shard_map", "unchecked", "pmap", "jit")]
QUICK = [("info_nce", "pmap"), ("experts", "shard_map"), ("cox", "shard_map"), ("whitening", "one")]


@pytest.mark.parametrize(("name", "how"), sweep(CASES, QUICK))
def test_the_update_and_the_loss_are_the_whole_batchs(name, how):
    (params, _, m), (expected, loss) = run(LOSSES[name], how), whole(name)
    assert_close(params, expected, start=PARAMS)
    np.testing.assert_allclose([params["heat"], m.loss], [expected["heat"], loss], rtol=1e-5)
    assert m.weight == LOSSES[name].encode(PARAMS, BATCH)[1]
    if name == "experts":
        assert np.isclose(m.terms["entropy"].loss + m.flat()["loss/balance"], loss)


def test_an_explicit_mesh():
    def replicated(params, features):
        return info_nce(params, jax.sharding.reshard(features, jax.P()))

    params, _, _ = run(oa.whole_batch(towers, replicated), "explicit")
    assert_close(params, whole("info_nce")[0], start=PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize("devices", sweep([1, 4], [1]))
def test_both_passes_drop_out_alike_and_the_state_advances_once(devices):
    def encode(params, batch, shift, *, key, model_state):
        kept = jax.random.bernoulli(key, 0.7, batch["a"].shape)
        inputs = batch["a"] * kept + shift * model_state
        return *towers(params, batch | {"a": inputs}), inputs, model_state + 1

    objective = oa.whole_batch(encode, lambda params, x, shift: info_nce(params, x))
    tx = oa.accumulate(SGD, 3, axis_name="data")
    fused = oa.make_step(objective, tx, has_aux=True, aux_reduction="concat")
    step = data_parallel(
        lambda *x: fused(*x, 0.1, key=jax.random.key(0), model_state=0), make_mesh((devices,))
    )
    params, _, m, calls = step(PARAMS, tx.init(PARAMS), BATCH)
    grads = jax.grad(lambda p: info_nce(p, towers(p, BATCH | {"a": m.aux})[0]))(PARAMS)
    assert_close(params, optax.tree.sub(PARAMS, grads), start=PARAMS)
    assert calls == 3 and 0.15 < np.mean(np.isin(m.aux, np.float32([0, 0.1, 0.2]))) < 0.45


@pytest.mark.parametrize("how", sweep(["one", "shard_map"], ["one"]))
def test_float16_with_replay_reaches_the_loss_in_float32(how):
    def loss(params, features):
        chex.assert_type([params["heat"], features["left"]], jnp.float32)
        return info_nce(params, features)

    inner = oa.dynamic_loss_scale(SGD, oa.LossScaleConfig(2.0**24))
    params, _, m = run(oa.whole_batch(towers, loss), how, inner, max_replays=20)
    assert_close(params, whole("info_nce")[0], 3e-3, start=PARAMS)
    assert m.replays > 0 and m.precision.loss_scale >= 2**12


def test_many_microbatches_do_not_push_float16_cotangents_to_zero():
    tiny = oa.whole_batch(lambda p, x: (p * x.astype(p.dtype), 1), lambda p, y: y.mean() / 2**20)
    tx = oa.accumulate(oa.dynamic_loss_scale(SGD, oa.LossScaleConfig(1.0)), 256)
    params = jnp.zeros(())
    assert jax.jit(oa.make_step(tiny, tx))(params, tx.init(params), np.ones(256))[0] == -(2**-20)


def test_a_parameter_that_is_split_and_gathered_by_the_loss_alone():
    def loss(params, features):
        return jnp.mean((features @ jax.lax.all_gather(params["b"], "data", tiled=True)) ** 2)

    params, specs = {"a": PARAMS["left"], "b": jnp.arange(4.0)}, {"a": jax.P(), "b": jax.P("data")}
    tx = oa.accumulate(SGD, 1, axis_name="data")
    step = oa.make_step(oa.whole_batch(lambda p, x: (x @ p["a"], 1), loss), tx, microbatch_size=2)
    mapped = jax.shard_map(
        lambda p, x: step(p, tx.init(p), x)[0],
        mesh=make_mesh((4,)),
        in_specs=(specs, jax.P("data")),
        out_specs=specs,
    )
    grads = jax.grad(lambda p: jnp.mean((BATCH["a"] @ p["a"] @ p["b"]) ** 2))(params)
    assert_close(jax.jit(mapped)(params, BATCH["a"]), optax.tree.sub(params, grads))


def test_nnx_with_dropout_and_a_counter(nnx):
    class Towers(nnx.Module):
        def __init__(self):
            self.weights = nnx.Dict(jax.tree.map(nnx.Param, PARAMS))
            self.dropout, self.calls = nnx.Dropout(0.3, rngs=nnx.Rngs(0)), nnx.Variable(0)

        def arrays(self):
            return {name: self.weights[name][...] for name in PARAMS}

    def encode(model, batch):
        model.calls[...] += 1
        inputs = model.dropout(batch["a"])
        return *towers(model.arrays(), batch | {"a": inputs}), inputs

    def train(loss):
        objective = oa.whole_batch(encode, loss)
        step = oa.nnx.make_step(objective, has_aux=True, aux_reduction="concat")
        return nnx.jit(step)(model, optimizer, BATCH)

    model = Towers()
    optimizer = nnx.Optimizer(model, oa.accumulate(SGD, 4), wrt=nnx.Param)
    m = train(lambda model, features: info_nce(model.arrays(), features))
    grads = jax.grad(lambda p: info_nce(p, towers(p, BATCH | {"a": m.aux})[0]))(PARAMS)
    assert_close(model.arrays(), optax.tree.sub(PARAMS, grads), start=PARAMS)
    assert model.calls[...] == 4 and (m.aux == 0).any()
    with pytest.raises(ValueError, match="Change variables in `encode`"):
        train(lambda model, features: encode(model, BATCH)[0]["left"].sum())


def test_aux_of_the_loss_reaches_the_metrics_and_evaluation():
    def loss(params, features):
        return info_nce(params, features), {"rows": len(features["left"])}

    objective = oa.whole_batch(towers, loss)
    assert run(objective, "shard_map", has_aux=True)[2].aux == {"rows": 28}
    evaluate = oa.make_eval_step(objective, microbatch_size=5, has_aux=True, aux_reduction="sum")
    result = jax.jit(evaluate)(PARAMS, BATCH)
    result += result
    assert np.isclose(result.loss, whole("info_nce")[1]) and result.aux == {"rows": 56}


def test_one_invalid_weight_rejects_the_whole_batch():
    objective = oa.whole_batch(
        lambda p, x: (towers(p, x)[0], 9.5 - jnp.isfinite(x["a"][:, 0]).sum()), info_nce
    )
    params, _, m = run(objective)
    chex.assert_trees_all_equal(params, PARAMS)
    assert (m.outcome, m.total_rejected) == (oa.Outcome.EMPTY, 3)


@pytest.mark.parametrize(
    ("encode", "loss", "reduction", "message"),
    [
        (towers, info_nce, "mean", "Use 'concat', 'sum'"),
        (towers, info_nce, {"other": "sum"}, "`reduction` does not fit"),
        (
            experts,
            balanced,
            "concat",
            r"features\['chosen'\] has shape \(4,\).*reduction 'sum'",
        ),
        (towers, info_nce, "sum", "mixes unrelated rows"),
        (lambda p, x: (x["a"], x["b"]), info_nce, "concat", "several features as a dict"),
        (lambda p, x: (x["a"],), info_nce, "concat", r"return \(features, weight\)"),
        (towers, lambda p, x: (info_nce(p, x), 1), "concat", "loss alone, with no weight"),
        (towers, lambda p, x: x["left"][0], "concat", "`loss` must be a real scalar"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*mixes unrelated rows")
def test_mistakes_are_named(encode, loss, reduction, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(oa.whole_batch(encode, loss, reduction))


@pytest.mark.slow
def test_uses_that_would_be_wrong_raise():
    with pytest.raises(TypeError, match="one microbatch only"):
        run(lambda *args: LOSSES["cox"](*args))
    for option in ("track_noise", "drop_nonfinite"):
        tx = oa.accumulate(SGD, 2, **{option: True})
        with pytest.raises(ValueError, match=option):
            oa.make_step(LOSSES["cox"], tx)(PARAMS, tx.init(PARAMS), BATCH)
    tx = oa.accumulate(SGD, 2)
    state = tx.update(PARAMS, tx.init(PARAMS), weight=1)[1]
    step = oa.make_step(LOSSES["info_nce"], tx)
    with pytest.raises(ValueError, match="open window, but whole_batch"):
        step(PARAMS, state, BATCH)
    for name in ("info_nce", "cox"):  # The second is tried in one pass.
        params, after, _ = jax.jit(oa.make_step(LOSSES[name], tx))(PARAMS, state, BATCH)
        chex.assert_trees_all_equal((params, after.buffer), (PARAMS, state.buffer))


@pytest.mark.every_case
@pytest.mark.parametrize(
    "loss", [lambda values, batch: values * batch, lambda p, values, rows: 0.0]
)
def test_a_loss_with_other_parameters_is_told_its_signature(loss):
    step = oa.make_eval_step(oa.whole_batch(lambda p, x: p["w"] * x, loss))
    with pytest.raises(TypeError, match=r"calls loss\(params, features, \*args\)"):
        jax.eval_shape(step, {"w": 1.0}, jnp.ones(2))
