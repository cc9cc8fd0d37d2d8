import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    assert_close,
    full_batch,
    gradient_all_reduces,
    make_batch,
    make_mesh,
    make_params,
    mapped_step,
    mean_loss,
    micro_step,
    momentum,
    place,
    replicate,
    summed_loss,
    take,
)

import optax_accum as oa

SGD = optax.sgd(1.0)


def run(tx, batch, loss_fn=mean_loss, params=None, **options):
    params = make_params() if params is None else params
    return jax.jit(oa.make_step(loss_fn, tx, **options))(params, tx.init(params), batch)


def mapped(step, mesh, **options):
    specs = (jax.P(), jax.P(), jax.P("data"))
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=jax.P(), **options))


@pytest.mark.parametrize(
    ("rows", "steps", "size", "microbatches"),
    [
        (12, 4, None, 4),
        (14, 4, None, 4),
        (3, 8, None, 3),
        (14, 2, 4, 4),
        (5, 1, 2, 3),
        (5, 1, 9, 1),
    ],
)
def test_any_split_gives_the_full_batch_update(rows, steps, size, microbatches):
    batch = make_batch(rows, lengths=np.arange(rows) % 4 * 3)
    params, _, m = run(oa.accumulate(momentum(), steps), batch, microbatch_size=size)
    assert_close(params, full_batch(momentum(), make_params(), [batch]), start=make_params())
    assert (m.weight, m.accumulation.total_micro_batches) == (batch["mask"].sum(), microbatches)
    assert m.loss == pytest.approx(mean_loss(make_params(), batch)[0])


@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [
        (mean_loss, {"track_noise": True}),
        (summed_loss, {"reduction": "sum", "drop_nonfinite": True}),
    ],
)
def test_it_leaves_the_state_that_the_loop_leaves(loss_fn, options):
    config = oa.LossScaleConfig(8.0, growth_interval=1)
    inner = oa.track_norms(momentum(), learning_rates=0.5)
    tx = oa.accumulate(
        oa.dynamic_loss_scale(inner, config, compute_dtype=jnp.float32), 3, **options
    )
    fused = looped = (make_params(), tx.init(make_params()))
    step, single = jax.jit(oa.make_step(loss_fn, tx)), jax.jit(micro_step(tx, loss_fn))
    for seed in range(3):
        batch = make_batch(6, seed)
        batch["x"][0] *= INF if seed == 1 else 1
        fused = step(*fused, batch)[:2]
        for index in range(3):
            looped = single(*looped, take(batch, slice(index, None, 3)))
        # The buffer of an empty window means nothing.
        ours, theirs = ((p, s._replace(buffer=None)) for p, s in (fused, looped))
        chex.assert_trees_all_close(ours, theirs, rtol=1e-3, atol=1e-6)


def layered_loss(params, batch):
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), batch["x"], params)
    return jnp.sum(x.sum(-1) ** 2 * batch["mask"]) / batch["mask"].sum(), batch["mask"].sum()


@pytest.mark.parametrize("loss_fn", [layered_loss, jax.checkpoint(layered_loss)])
@pytest.mark.parametrize("where", ["one device", "auto", "explicit", "vmap", "vmap of jit"])
def test_scanned_layers_give_the_full_gradient_despite_nan_padding(loss_fn, where):
    params = 0.3 * jax.random.normal(jax.random.key(0), (3, 8, 8))
    batch = make_batch(12, lengths=[9, 0, 1] * 4)
    expected = params - jax.grad(layered_loss, has_aux=True)(params, batch)[0]
    tx = oa.accumulate(SGD, 3, loss_scale=4.0)
    step = oa.make_step(loss_fn, tx, direct_add=where != "vmap of jit")
    state = tx.init(params)._replace(buffer=params * INF)
    if "vmap" in where:
        step = jax.jit(step) if "jit" in where else step
        result = jax.vmap(step, (None, None, 0))(params, state, take(batch, None))[0][0]
    elif where == "one device":
        result = jax.jit(step)(params, state, batch)[0]
    else:
        mesh = make_mesh((4,), explicit=where == "explicit")
        with jax.set_mesh(mesh):
            result = jax.jit(step)(*place((params, state), mesh), place(batch, mesh, "data"))[0]
    assert_close(result, expected, start=params)


@pytest.mark.parametrize("pick", [lambda w: w, lambda w: w[:8], lambda w: w[::-1] + w[3]])
def test_sliced_and_shared_parameters_of_a_scanned_model(pick):
    def loss_fn(params, batch):
        x = batch["x"] + params["positions"][:9] + params["positions"][2::2][:9]
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ pick(w)), None), x, params["layers"])
        return layered_loss(params["layers"], batch | {"x": x})

    key, batch = jax.random.key(0), make_batch(6)
    params = {
        "positions": jax.random.normal(key, (20, 8)),
        "layers": jax.random.normal(key, (3, 8, 8)),
    }
    result = run(oa.accumulate(optax.identity(), 3), batch, loss_fn, params)[0]
    expected, _ = jax.grad(loss_fn, has_aux=True)(params, batch)
    assert_close(optax.tree.sub(result, params), expected, 1e-4)


@jax.custom_vjp
def clip_cotangent(x):
    return x


clip_cotangent.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def tied_loss(params, batch):
    @jax.jit
    def model(p):
        x, _ = jax.lax.scan(
            lambda x, w: (jnp.tanh(x @ w), None), batch["x"] @ p["embed"], p["layers"]
        )
        return x @ p["head"].T

    return jnp.mean((model(params | {"head": params["embed"]}) - 1) ** 2), len(batch["x"])


def clipping_loss(params, batch):
    def layer(x, w):
        return clip_cotangent(jnp.tanh(x @ w)), None

    x, _ = jax.lax.scan(layer, batch["x"][:, 0] @ params["embed"], params["layers"])
    return jnp.mean((x.sum(1) - 3) ** 2), len(x)


@pytest.mark.parametrize("loss_fn", [tied_loss, clipping_loss])
def test_a_tied_weight_and_a_backward_pass_that_clips_give_the_full_gradient(loss_fn):
    rng, batch = np.random.default_rng(0), make_batch(256)
    params = {"embed": rng.normal(size=(8, 8)), "layers": rng.normal(size=(3, 8, 8))}
    params = jax.tree.map(lambda x: jnp.float32(0.3 * x), params)
    result = run(oa.accumulate(optax.identity(), 2), batch, loss_fn, params)[0]
    assert_close(optax.tree.sub(result, params), jax.grad(loss_fn, has_aux=True)(params, batch)[0])


@pytest.mark.parametrize("loss_fn", [mean_loss, layered_loss])
def test_it_finishes_an_open_window(loss_fn):
    params = make_params() if loss_fn is mean_loss else jnp.full((2, 8, 8), 0.1)
    tx, batch = oa.accumulate(optax.identity(), 3), make_batch(8)
    _, state = micro_step(tx, loss_fn)(params, tx.init(params), take(batch, slice(2)))
    result, _, _ = oa.make_step(loss_fn, tx)(params, state, take(batch, slice(2, 8)))
    assert_close(optax.tree.sub(result, params), jax.grad(loss_fn, has_aux=True)(params, batch)[0])


@pytest.mark.parametrize("mode", ["pmap", "shard_map", "unchecked", "open window", "replay"])
def test_four_devices_give_the_full_batch_update_with_one_all_reduce(mode):
    inner = oa.dynamic_loss_scale(momentum(), compute_dtype=jnp.float32)
    tx, mesh = oa.accumulate(inner, 2, axis_name="data"), make_mesh((4,))
    batch = make_batch(12, lengths=[9, 9, 1, 0, 2, 1, 1, 1, 1, 0, 0, 0])
    step = oa.make_step(mean_loss, tx, max_replays=2 if mode == "replay" else 0)
    params, batches = make_params(), [batch]
    if mode == "pmap":
        args = (
            *replicate((params, tx.init(params)), 4),
            jax.tree.map(lambda x: x.reshape(4, 3, *x.shape[1:]), batch),
        )
        step = jax.pmap(step, "data")
    elif mode == "open window":
        placed, early = place(params, mesh), make_batch(4, seed=1)
        state = oa.init_sharded(tx, placed)
        args, specs = (
            (*mapped_step(tx, mesh, state)(placed, state, early), batch),
            oa.state_specs(state),
        )
        options = {
            "in_specs": (jax.P(), specs, jax.P("data")),
            "out_specs": (jax.P(), specs, jax.P()),
        }
        step = jax.jit(jax.shard_map(step, mesh=mesh, **options))
        batches = [jax.tree.map(lambda *x: np.concatenate(x), early, batch)]
    else:
        args, step = (
            (params, tx.init(params), batch),
            mapped(step, mesh, check_vma=mode != "unchecked"),
        )
    (where,) = gradient_all_reduces(step.lower(*args).compile().as_text())
    assert where == "ENTRY" or mode == "replay"
    result = step(*step(*args)[:2], args[2])[0]
    result = jax.tree.map(lambda x: x[3], result) if mode == "pmap" else result
    assert_close(result, full_batch(momentum(), params, [*batches, batch]), start=params)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(("rows", "size"), [(32, None), (28, None), (28, 8)])
def test_a_sharded_batch_is_not_moved(explicit, rows, size):
    tx, mesh, batch = oa.accumulate(SGD, 4), make_mesh((4,), explicit=explicit), make_batch(rows)
    params = place(make_params(), mesh)
    args = params, oa.init_sharded(tx, params), place(batch, mesh, "data")
    with jax.set_mesh(mesh):
        step = jax.jit(oa.make_step(mean_loss, tx, microbatch_size=size)).lower(*args).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", step.as_text())
    assert_close(step(*args)[0], full_batch(SGD, make_params(), [batch]), start=params)


def test_aux_is_reduced_as_asked_and_padding_takes_no_part():
    def loss_fn(params, batch):
        loss, tokens = mean_loss(params, batch)
        aux = {"half": 0.5, "loss": loss, "tokens": tokens, "top": {"x": -1.0 * tokens}}
        return loss, tokens, aux

    reductions = {"half": "mean", "loss": "mean", "tokens": "sum", "top": "max"}
    options = {"has_aux": True, "aux_reduction": reductions}
    batch, params = make_batch(8, lengths=[9, 0, 2, 3] * 2), make_params()
    tx = oa.accumulate(SGD, 2, axis_name="data")
    on_four = mapped(oa.make_step(loss_fn, tx, **options), make_mesh((4,)))(
        params, tx.init(params), batch
    )
    for m, top in [
        (run(oa.accumulate(SGD, 4), batch, loss_fn, **options)[2], -4),
        (on_four[2], -2),
    ]:
        assert (m.aux["half"], m.aux["tokens"], m.flat()["aux/top/x"]) == (0.5, 28, top)
        assert m.aux["loss"] == pytest.approx(mean_loss(params, batch)[0])


def test_each_microbatch_and_device_gets_a_key_of_its_own():
    def loss_fn(param, rows, key):
        return param, 1, jax.nn.one_hot(rows[0], 12) * jax.random.uniform(key)

    tx = oa.accumulate(SGD, 3, axis_name="data")
    step = oa.make_step(loss_fn, tx, has_aux=True, aux_reduction="sum")
    keyed = mapped(lambda *args: step(*args, key=jax.random.key(0)), make_mesh((4,)))
    draws = keyed(0.0, tx.init(0.0), jnp.arange(12))[2].aux
    assert len(set(draws.tolist()) - {0}) == 12


def running_mean_loss(param, rows, model_state):
    weight = (rows != 0).sum()
    new = {"mean": 0.5 * model_state["mean"] + 0.5 * rows.sum() / weight, "n": model_state["n"] + 1}
    return param * rows.sum(), weight, new


def test_model_state_is_carried_past_padding_and_kept_from_a_skipped_window():
    tx, start = oa.accumulate(oa.skip_spikes(SGD), 3), {"mean": 0.0, "n": 0}
    step = jax.jit(oa.make_step(running_mean_loss, tx))
    assert step(0.0, tx.init(0.0), jnp.array([4.0, 0, 8]), model_state=start)[3] == {
        "mean": 5,
        "n": 2,
    }
    assert step(0.0, tx.init(0.0), jnp.array([4.0, INF, 8]), model_state=start)[3] == start


def test_model_state_is_merged_over_devices_by_weight():
    tx = oa.accumulate(SGD, 1, axis_name="data")
    step = oa.make_step(running_mean_loss, tx)
    merged = mapped(lambda *args: step(*args, model_state={"mean": 0.0, "n": 0}), make_mesh((3,)))
    assert merged(0.0, tx.init(0.0), jnp.array([2.0, 2, 8, 0, 0, 0]))[3] == {"mean": 2, "n": 1}


def test_parameters_are_cast_once_a_window():
    tx, params = oa.accumulate(oa.dynamic_loss_scale(SGD), 4), make_params()
    jaxpr = jax.make_jaxpr(oa.make_step(mean_loss, tx))(params, tx.init(params), make_batch(8))

    def scans(jaxpr):
        for eqn in jaxpr.eqns:
            yield from [eqn] if eqn.primitive.name == "scan" else ()
            yield from scans(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else ()

    (scan,) = scans(jaxpr)
    assert "f16[8,12]" in str(scan)
    assert not re.search(r"f16\[8,12\] = convert_element_type", str(scan))


def scaled(scale, **config):
    return oa.accumulate(oa.dynamic_loss_scale(momentum(), oa.LossScaleConfig(scale, **config)), 2)


def test_replay_applies_the_update_that_a_low_enough_scale_would_have_given():
    batch = make_batch(6)
    params, _, m = run(scaled(2.0**24), batch, max_replays=20)
    found = float(m.precision.loss_scale)
    assert m.outcome == oa.Outcome.APPLIED
    assert m.replays == m.precision.total_skipped == 24 - np.log2(found) > 0
    assert (m.accumulation.total_micro_batches, int(m.lifetime_weight)) == (2, batch["mask"].sum())
    assert run(scaled(2 * found), batch)[2].outcome == oa.Outcome.NONFINITE
    assert_close(params, run(scaled(found), batch)[0], 1e-6, start=make_params())


@pytest.mark.parametrize(("floor", "replays"), [(1.0, 3), (512.0, 1)])
def test_replay_is_bounded_and_stops_at_the_floor(floor, replays):
    batch = make_batch(4)
    batch["x"][0] = INF
    params, _, m = run(scaled(1024.0, min_scale=floor), batch, max_replays=3)
    assert (m.outcome, m.replays) == (oa.Outcome.NONFINITE, replays)
    chex.assert_trees_all_equal(params, make_params())


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (SGD, {}, "outermost"),
        (oa.accumulate(SGD, target_weight=9), {}, "Pass microbatch_size"),
        (oa.accumulate(SGD, 2), {"microbatch_size": 0}, "microbatch_size=0"),
        (oa.accumulate(SGD, 2), {"aux_reduction": "min"}, "'mean', 'sum' or 'max'"),
        (oa.accumulate(SGD, 2), {"has_aux": True}, r"\(loss, weight, aux\)"),
        (oa.accumulate(SGD, 2), {"max_replays": 1}, "no scale to lower"),
        (
            oa.accumulate(oa.dynamic_loss_scale(SGD), 2, drop_nonfinite=True),
            {"max_replays": 1},
            "one",
        ),
    ],
)
def test_bad_arguments_are_refused(tx, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(tx, make_batch(4), **options)


def test_unequal_rows_are_named():
    with pytest.raises(ValueError, match=r"batch\['x'\] has 4, batch\['y'\] has 3"):
        run(oa.accumulate(SGD, 2), make_batch(4) | {"y": np.ones(3)})


@pytest.mark.parametrize(
    ("loss_fn", "keywords", "message"),
    [
        (lambda p, x: (len(x), p), {}, r"must return \(loss, weight\)"),
        (lambda p, x, rng=None: (p, 1), {"rng": 1}, "does not take rng="),
        (lambda p, x: (p, 1), {"weight": 1}, "does not take weight="),
        (lambda p, x, key: (p, 1), {"key": {"dropout": 1}}, "Pass one key"),
        (lambda p, x, model_state: (p, 1, {"n": 0.5}), {"model_state": {"n": 0}}, "got float"),
        (lambda p, x, model_state: (p, 1, {"m": 0}), {"model_state": {"n": 0}}, r"\['m'\]"),
    ],
)
def test_a_loss_or_keyword_that_would_be_misread_is_refused(loss_fn, keywords, message):
    tx = oa.accumulate(SGD, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        oa.make_step(loss_fn, tx)(0.0, tx.init(0.0), jnp.ones(4), **keywords)


def test_a_loss_that_is_reduced_over_devices_twice_or_never_is_refused():
    def trace(axis_name, reduce):
        tx = oa.accumulate(SGD, 2, axis_name=axis_name)
        step = oa.make_step(lambda p, x: (reduce((p * x).mean()), len(x)), tx)
        mapped(step, make_mesh((2,)))(0.0, tx.init(0.0), jnp.ones(4))

    with pytest.raises(ValueError, match="already reduced"):
        trace("data", lambda loss: jax.lax.pmean(loss, "data"))
    with pytest.raises(ValueError, match="as axis_name"):
        trace(None, lambda loss: loss)


def test_data_parallel_with_fsdp_gives_the_full_batch_update():
    tx, mesh = oa.accumulate(momentum(), 2, axis_name="data"), make_mesh((2, 2), ("data", "fsdp"))
    params, batch = (
        place(make_params(), mesh, "fsdp"),
        make_batch(8, lengths=[9, 9, 1, 2, 1, 0, 0, 0]),
    )
    state = oa.init_sharded(tx, params)
    specs = (jax.P(), oa.state_specs(state))
    step = jax.shard_map(
        oa.make_step(mean_loss, tx),
        mesh=mesh,
        axis_names={"data"},
        in_specs=(*specs, jax.P("data")),
        out_specs=(*specs, jax.P()),
    )
    result = jax.jit(step)(params, state, place(batch, mesh, ("data", "fsdp")))[0]
    assert_close(result, full_batch(momentum(), make_params(), [batch]), start=make_params())


def aux_of(values, reduction):
    tx = oa.accumulate(SGD, len(values))
    step = oa.make_step(lambda p, x: (p, 1, {"x": x[0]}), tx, has_aux=True, aux_reduction=reduction)
    return jax.jit(step)(0.0, tx.init(0.0), values)[2].aux["x"].item()


@pytest.mark.parametrize(
    ("values", "reduction", "expected"),
    [
        (np.float32([1, 5]), {"x": jnp.max}, 5),
        (np.float32([1, 5]), np.sum, 6),
        (np.float32([1, 5]), lambda aux: {"x": "max"}, 5),
        (np.int32([1.5e9, 1.5e9]), "sum", 3e9),
        (np.int32([2**31 - 1, -(2**31), 6]), "sum", 5),
        (np.uint32([3e9, 3e9]), "sum", 6e9),
        (np.int8([100, 100]), "sum", 200),
        (np.float16([6e4, 6e4]), "sum", 12e4),
    ],
)
def test_a_reduction_is_the_one_asked_for_and_does_not_wrap(values, reduction, expected):
    assert aux_of(values, reduction) == expected


@pytest.mark.parametrize("reduction", [{"x": jnp.min}, jnp.min, lambda aux: {"x": jnp.min}])
def test_any_other_function_as_a_reduction_is_refused(reduction):
    with pytest.raises(ValueError, match="'mean', 'sum' or 'max'"):
        aux_of(np.ones(2), reduction)


def test_a_key_in_the_model_state_goes_on_over_devices():
    def loss_fn(param, rows, model_state):
        return param * rows.sum(), 1, {"rng": jax.random.split(model_state["rng"])[0]}

    tx, key = oa.accumulate(SGD, 2, axis_name="data"), jax.random.key(3)
    step = mapped(
        lambda *args: oa.make_step(loss_fn, tx)(*args, model_state={"rng": key}), make_mesh((2,))
    )
    assert (
        step(0.0, tx.init(0.0), jnp.ones(4))[3]["rng"]
        == jax.random.split(jax.random.split(key)[0])[0]
    )


def test_keywords_reach_the_optimizer_and_a_loss_that_might_want_them_gets_a_warning():
    def update(grads, state, params=None, *, value, beta):
        return value * beta, state

    tx = oa.accumulate(optax.GradientTransformationExtraArgs(optax.init_empty_state, update), 2)
    args = 0.0, tx.init(0.0), jnp.array([2.0, 6.0])
    assert jax.jit(oa.make_step(lambda p, x: (p + x[0], 1), tx))(*args, beta=0.5)[0] == 2
    with pytest.warns(UserWarning, match="beta goes to the optimizer"):
        jax.eval_shape(oa.make_step(lambda p, x, **keywords: (p + x[0], 1), tx), *args, beta=0.5)


def test_keep_float32_spares_the_parameters_that_it_names():
    def loss_fn(params, rows):
        return (params["a"] + params["b"]) * 0, 1, jax.tree.map(lambda x: x.astype("f4"), params)

    tx, params = oa.accumulate(oa.dynamic_loss_scale(SGD), 2), {"a": 2049.0, "b": 2049.0}
    step = oa.make_step(loss_fn, tx, has_aux=True, keep_float32={"a": True, "b": False})
    assert jax.jit(step)(params, tx.init(params), jnp.ones(2))[2].aux == {"a": 2049, "b": 2048}


@pytest.mark.parametrize(
    ("options", "mean"), [({}, 5), ({"reduction": "sum"}, 2), ({"weighted": False}, 4)], ids=str
)
def test_the_gradient_and_the_loss_follow_the_reduction_on_every_path(options, mean):
    def loss_fn(param, rows):
        return param * rows[0, 0], rows[0, 1]

    tx, rows = oa.accumulate(optax.identity(), 2, **options), jnp.array([[2.0, 1], [6, 3]])
    params, _, m = jax.jit(oa.make_step(loss_fn, tx))(1.0, tx.init(1.0), rows)
    looped = 1.0, tx.init(1.0)
    for row in rows:
        looped = jax.jit(micro_step(tx, loss_fn))(*looped, row[None])
    assert params - 1 == m.loss == looped[0] - 1 == oa.metrics(looped[1]).loss == mean
