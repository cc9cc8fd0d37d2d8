"""Linen, NNX and Equinox, end to end in float16, stopped and resumed in mid-window."""

import functools
import itertools

import chex
import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_batch, make_mesh, momentum, place, sweep, take
from orbax.checkpoint import v1

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer
from optax_accum.linen import TrainState

BATCH = make_batch(10, lengths=[9, 9, 1, 0, 2, 1, 9, 3, 1, 1])
PARTS = [take(BATCH, slice(i, i + 2)) for i in range(0, 10, 2)]
WINDOWS = [take(BATCH, slice(6)), take(BATCH, slice(6, 10))]


def make_tx(steps=3, groups=oa.by_path):
    inner = oa.skip_spikes(oa.track_norms(momentum(), groups))
    return oa.accumulate(oa.dynamic_loss_scale(inner, oa.LossScaleConfig(512.0)), steps)


def masked_loss(out, batch):
    errors = ((out.astype(jnp.float32) - batch["y"]) ** 2).mean(-1)
    return errors.mean(where=batch["mask"]), batch["mask"].sum()


def reference(forward, params):
    """Plain Optax in float32, on a full window and then a partial one."""
    state = momentum().init(params)
    for batch in WINDOWS:
        grads = jax.grad(lambda p, b=batch: masked_loss(forward(p, b["x"]), b)[0])(params)
        updates, state = momentum().update(grads, state)
        params = optax.apply_updates(params, updates)
    return params


def through_checkpointer(path, tree, target):
    with Checkpointer(path) as ckpt:
        ckpt.save(0, tree)
        return ckpt.restore(target)


@pytest.mark.parametrize("storage", sweep(["flax", "orbax", "ours"], ["ours"]))
def test_linen(tmp_path, storage):
    model, tx = nn.Sequential([nn.Dense(12), nn.tanh, nn.Dense(4)]), make_tx()
    start = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), BATCH["x"]), tx=tx
    )
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def step(state, batch):
        def loss_fn(params):
            out = state.apply_fn(params, batch["x"].astype(jnp.float16))
            assert out.dtype == jnp.float16
            return masked_loss(out, batch)

        (loss, tokens), grads = oa.value_and_grad(loss_fn, state, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, weight=tokens, value=loss)

    state, steps = start, []
    for index, part in enumerate(PARTS):
        state = step(state, part)
        steps.append(int(state.step))
        if index == 3 and storage == "flax":
            state = flax.serialization.from_bytes(start, flax.serialization.to_bytes(state))
        elif index == 3 and storage == "orbax":
            v1.save(tmp_path / "saved", state)
            state = v1.load(tmp_path / "saved", start)
        elif index == 3:
            state = through_checkpointer(tmp_path, state, start)
    state = state.flush().flush()
    assert [*steps, state.step] == [0, 0, 1, 1, 1, 2]
    assert_close(state.params, reference(model.apply, start.params), 1e-2, start=start.params)


def test_train_state_counts_no_skip_forwards_flush_and_takes_plain_optimizers():
    state = TrainState.create(apply_fn=None, params={"w": 0.0}, tx=make_tx())
    state = state.apply_gradients(grads={"w": np.inf}, weight=1, flush=True)
    assert (state.step, oa.metrics(state).outcome) == (0, oa.Outcome.NONFINITE)
    plain = TrainState.create(apply_fn=None, params={"w": 0.0}, tx=optax.sgd(1.0))
    plain = plain.apply_gradients(grads={"w": 2.0}, weight=3)
    assert (plain.step, plain.params["w"]) == (1, -2)


def test_train_state_reports_the_weighted_mean_of_the_losses():
    state = TrainState.create(apply_fn=None, params={"w": 0.0}, tx=oa.accumulate(momentum(), 2))
    for weight, value in [(1, 8.0), (3, 4.0)]:
        state = state.apply_gradients(grads={"w": 1.0}, weight=weight, value=value)
    assert oa.metrics(state).loss == 5


class WithStatistics(TrainState):
    batch_stats: dict
    key: jax.Array
    note: float = 0.0


@pytest.mark.parametrize("bad", ["overflow", "padding"])
@pytest.mark.parametrize("around", [False, True], ids=["inside", "around"])
def test_batchnorm_is_as_if_a_microbatch_that_does_not_count_had_never_come(bad, around):
    model = nn.BatchNorm(use_running_average=False, momentum=0.5, dtype=jnp.float16)
    rows = np.float32([[[1], [3]], [[7e4 if bad == "overflow" else 9], [0]], [[4], [8]]])
    scale = lambda tx: oa.dynamic_loss_scale(tx, oa.LossScaleConfig(1.0))  # noqa: E731
    tx = scale(oa.accumulate(momentum(), 2)) if around else oa.accumulate(scale(momentum()), 2)

    @jax.jit
    def step(state, x, weight):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            out, new = model.apply(variables, x.astype(jnp.float16), mutable="batch_stats")
            return out.astype(jnp.float32)[0, 0], new["batch_stats"]

        (_, new), grads = oa.value_and_grad(loss_fn, state, has_aux=True)(state.params)
        fields = {"batch_stats": new, "key": state.key + 1, "note": state.note + 1}
        return state.apply_gradients(grads=grads, weight=weight, **fields)

    variables = jax.jit(model.init)(jax.random.key(0), rows[0])
    state = WithStatistics.create(apply_fn=None, tx=tx, key=jnp.int32(0), **variables)
    for x, weight in zip(rows, [2, 2 * (bad == "overflow"), 2]):
        state = step(state, x, weight)
    assert (state.batch_stats["mean"], state.batch_stats["var"]) == (3.5, 2.5)
    assert (state.key, state.note) == (3, 3)


def test_a_shared_equinox_layer_gets_both_gradients():
    shared = eqx.nn.Shared(
        {"a": jnp.ones(()), "b": jnp.ones(())}, lambda p: p["b"], lambda p: p["a"]
    )

    def loss_fn(model, rows):
        x, _ = jax.lax.scan(lambda x, _: (x, None), rows[0], length=1)
        return x * jax.jit(lambda p: 3 * p["a"] + 5 * p["b"])(model()), 1

    tx = oa.accumulate(optax.sgd(1.0), 2)
    state = tx.init(eqx.filter(shared, eqx.is_array))
    assert eqx.filter_jit(oa.make_step(loss_fn, tx))(shared, state, jnp.ones(2))[0]()["a"] == -7


def nnx_model(nnx, seed, dtype=jnp.float16):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Linear(8, 12, dtype=dtype, rngs=rngs),
        jnp.tanh,
        nnx.Linear(12, 4, dtype=dtype, rngs=rngs),
    )


def nnx_step(nnx, model, optimizer, batch):
    def loss_fn(model):
        loss, tokens = masked_loss(model(batch["x"]), batch)
        return oa.scale_loss(loss, optimizer.opt_state), (loss, tokens)

    grads, (loss, tokens) = nnx.grad(loss_fn, has_aux=True)(model)
    optimizer.update(model, grads, weight=tokens, value=loss)
    return oa.metrics(optimizer.opt_state)


@pytest.mark.parametrize("jit", [True, False], ids=["jit", "eager"])
def test_nnx(nnx, tmp_path, jit):
    def fresh(seed):
        model = nnx_model(nnx, seed)
        return model, nnx.Optimizer(model, make_tx(), wrt=nnx.Param)

    def flush(model, optimizer):
        params = nnx.state(model, nnx.Param)
        updates, state = oa.flush(optimizer.tx, optimizer.opt_state, params)
        nnx.update(model, optax.apply_updates(params, updates))
        nnx.update(optimizer.opt_state, nnx.state(state))

    run, step = fresh(0), functools.partial(nnx_step, nnx)
    step, flush = (nnx.jit(step), nnx.jit(flush)) if jit else (step, flush)
    for index, part in enumerate(PARTS):
        m = step(*run, part)
        if index == 3:
            saved, run = nnx.state(run), fresh(1)
            nnx.update(run, through_checkpointer(tmp_path, saved, nnx.state(run)))
    flush(*run)
    assert m.group_names == ("layers/0/bias", "layers/0/kernel", "layers/2/bias", "layers/2/kernel")
    assert oa.metrics(run[1]).accumulation.total_updates == 2
    graph, start = nnx.split(nnx_model(nnx, 0, jnp.float32))
    expected = reference(lambda p, x: nnx.merge(graph, p)(x), start)
    assert_close(jax.tree.leaves(nnx.state(run[0])), jax.tree.leaves(expected), 1e-2, start=start)


def test_nnx_with_one_step_and_a_tree_of_labels(nnx):
    model = nnx_model(nnx, 0)
    labels = jax.tree.map(lambda x: f"rank {x.ndim}", nnx.state(model, nnx.Param))
    step = nnx.jit(functools.partial(nnx_step, nnx))
    m = step(model, nnx.Optimizer(model, make_tx(1, labels), wrt=nnx.Param), BATCH)
    assert (m.group_names, m.outcome, m.step.parameter_norms[0]) == (("rank 1", "rank 2"), 1, 0)


def test_nnx_through_make_step(nnx):
    graph, start = nnx.split(nnx_model(nnx, 0))
    tx = make_tx()
    step = jax.jit(oa.make_step(lambda p, b: masked_loss(nnx.merge(graph, p)(b["x"]), b), tx))
    params, state = start, tx.init(start)
    for batch in WINDOWS:
        params, state, _ = step(params, state, batch)
    plain = nnx.graphdef(nnx_model(nnx, 0, jnp.float32))
    assert_close(params, reference(lambda p, x: nnx.merge(plain, p)(x), start), 1e-2, start=start)


@pytest.mark.parametrize("style", ["value_and_grad", "filter_grad", "make_step"])
def test_equinox(tmp_path, style):
    def fresh(seed):
        model = eqx.nn.MLP(8, 4, 12, 1, jnp.tanh, key=jax.random.key(seed))
        return model, tx.init(eqx.filter(model, eqx.is_inexact_array))

    def forward(model, x):
        return jax.vmap(jax.vmap(model))(x.astype(model.layers[0].weight.dtype))

    def loss_fn(model, batch):
        assert model.layers[0].weight.dtype == jnp.float16
        return masked_loss(forward(model, batch["x"]), batch)

    def scaled(model, state, batch):
        half = jax.tree.map(lambda x: x.astype(jnp.float16) if eqx.is_array(x) else x, model)
        loss, tokens = loss_fn(half, batch)
        return oa.scale_loss(loss, state), (loss, tokens)

    @eqx.filter_jit
    def step(model, state, batch):
        if style == "filter_grad":
            grads, (loss, tokens) = eqx.filter_grad(scaled, has_aux=True)(model, state, batch)
        else:
            (loss, tokens), grads = oa.value_and_grad(loss_fn, state, has_aux=True)(model, batch)
        updates, state = tx.update(grads, state, model, weight=tokens, value=loss)
        return eqx.apply_updates(model, updates), state

    tx = make_tx()
    run = fresh(0)
    for part in PARTS[:4]:
        run = step(*run, part)
    run = through_checkpointer(tmp_path, run, fresh(1))
    if style == "make_step":
        model = eqx.filter_jit(oa.make_step(loss_fn, tx))(*run, PARTS[4])[0]
    else:
        model, state = step(*run, PARTS[4])
        model = eqx.apply_updates(model, oa.flush(tx, state, model)[0])
    start, static = eqx.partition(fresh(0)[0], eqx.is_array)
    expected = reference(lambda p, x: forward(eqx.combine(p, static), x), start)
    assert_close(eqx.filter(model, eqx.is_array), expected, 1e-2, start=start)


def test_equinox_dropout_and_masks_take_the_whole_model():
    model = {"w": jnp.ones(2), "dropout": eqx.nn.Dropout(0.5, inference=True), "f": jnp.square}
    decay = optax.add_decayed_weights(1.0, lambda p: jax.tree.map(lambda _: True, p))
    tx = oa.accumulate(decay, 1)
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))
    _, grads = oa.value_and_grad(lambda m: m["f"](m["dropout"](m["w"])).sum(), state)(model)
    assert tx.update(grads, state, model, weight=1)[0]["w"].tolist() == [3, 3]


def test_an_nnx_module_whose_state_would_be_lost_raises(nnx):
    with pytest.raises(TypeError, match="scale_loss"):
        oa.value_and_grad(lambda m: 0.0, ())(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))


class Counting(eqx.Module):
    layer: eqx.nn.Linear
    tokens: eqx.nn.StateIndex

    def __init__(self):
        self.layer, self.tokens = (
            eqx.nn.Linear(8, 4, key=jax.random.key(0)),
            eqx.nn.StateIndex(jnp.int32(0)),
        )

    def __call__(self, x):
        return jax.vmap(jax.vmap(self.layer))(x.astype(self.layer.weight.dtype))


FUSED = itertools.product(["equinox", "linen"], [1, 4], ["float32", "float16"])


@pytest.mark.parametrize(
    ("framework", "devices", "dtype"),
    sweep(FUSED, [("equinox", 4, "float16"), ("linen", 1, "float32")]),
)
def test_a_stateful_equinox_model_and_a_train_state_take_the_fused_step(framework, devices, dtype):
    tx = oa.accumulate(
        oa.dynamic_loss_scale(momentum(), oa.LossScaleConfig(256.0), compute_dtype=dtype), 2
    )
    mesh, whole = make_mesh((devices,)), make_batch(16)
    batch = place(whole, mesh, "data")
    if framework == "equinox":
        start, counts = eqx.nn.make_with_state(Counting)()
        forward = Counting.__call__

        def loss_fn(model, batch, model_state):
            loss, tokens = masked_loss(model(batch["x"]), batch)
            return (
                loss,
                tokens,
                model_state.set(model.tokens, model_state.get(model.tokens) + tokens),
            )

        model = place(start, mesh, "data")
        params, _, _, counts = eqx.filter_jit(oa.make_step(loss_fn, tx))(
            model, tx.init(model), batch, model_state=counts
        )
        assert counts.get(start.tokens) == whole["mask"].sum()
    else:
        start = jax.jit(nn.Dense(4).init)(jax.random.key(0), whole["x"])
        forward = nn.Dense(4).apply
        state = TrainState.create(apply_fn=forward, params=place(start, mesh, "data"), tx=tx)
        step = oa.make_step(
            lambda p, b: masked_loss(state.apply_fn(p, b["x"].astype(dtype)), b), state.tx
        )
        params, opt_state, m = jax.jit(step)(state.params, state.opt_state, batch)
        assert (
            state.replace(
                params=params, opt_state=opt_state, step=m.accumulation.total_updates
            ).step
            == 1
        )
    grads = jax.jit(jax.grad(lambda p: masked_loss(forward(p, whole["x"]), whole)[0]))(start)
    expected = optax.apply_updates(start, momentum().update(grads, momentum().init(start))[0])
    assert_close(params, expected, 1e-5 if dtype == "float32" else 5e-3, start=start)
