"""The fused step on NNX modules."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import INF, assert_close, make_batch, make_mesh, momentum, place, sweep

import optax_accum as oa
import optax_accum.nnx

SGD = optax.sgd(1.0)


class Quantized(nnx.Variable):
    pass


class Adapted(nnx.Module):
    """A frozen base with one adapter that is used twice, under two names."""

    def __init__(self, dtype=jnp.float32, names=None):
        rngs, annotation = nnx.Rngs(0), {"out_sharding": names} if names else {}
        self.base = nnx.Param(jax.random.normal(rngs(), (8, 8), jnp.bfloat16) / 4, **annotation)
        self.head = Quantized(
            jax.random.randint(rngs(), (8, 4), -3, 4).astype(jnp.int8), **annotation
        )
        self.first = self.second = nnx.LoRAParam(
            jax.random.normal(rngs(), (8, 8)) / 4, **annotation
        )
        self.dtype = dtype

    def __call__(self, x):
        assert (self.base.dtype, self.head.dtype, self.first.dtype) == (
            jnp.bfloat16,
            jnp.int8,
            self.dtype,
        )
        x = jnp.tanh(x.astype(self.dtype) @ (self.base[...].astype(self.dtype) + self.first[...]))
        return jnp.tanh(x @ self.second[...]) @ self.head[...].astype(self.dtype) / 4


def loss_fn(model, batch, factor):
    errors = ((model(batch["x"]).astype(jnp.float32) - batch["y"]) ** 2).mean(-1)
    return factor * errors.mean(where=batch["mask"]), batch["mask"].sum()


@pytest.mark.parametrize(
    ("devices", "dtype"),
    sweep(itertools.product([1, 4], ["float32", "float16"]), [(1, "float32"), (4, "float16")]),
)
def test_lora_gets_the_full_batch_update_and_the_base_is_left_alone(devices, dtype):
    reference, batch = Adapted(), make_batch(16)
    start, plain = reference.first[...], nnx.Optimizer(reference, momentum(), wrt=nnx.LoRAParam)

    @nnx.jit
    def plain_step(model, optimizer):
        grad_fn = nnx.grad(loss_fn, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True)
        optimizer.update(model, grad_fn(model, batch, 0.5)[0])

    tx = oa.accumulate(
        oa.dynamic_loss_scale(momentum(), oa.LossScaleConfig(256.0), compute_dtype=dtype), 2
    )
    step = nnx.jit(oa.nnx.make_step(loss_fn), donate_argnums=(0, 1))
    with jax.set_mesh(mesh := make_mesh((devices,))):
        model = Adapted(jnp.dtype(dtype), ("data", None))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
        for _ in range(2):
            m = step(model, optimizer, place(batch, mesh, "data"), 0.5)
        evaluate = nnx.jit(oa.make_eval_step(loss_fn, microbatch_size=8, compute_dtype=dtype))
        held_out = evaluate(model, place(batch, mesh, "data"), 0.5)
    for _ in range(2):
        plain_step(reference, plain)

    tolerance = 1e-5 if dtype == "float32" else 5e-3
    assert_close(model.first[...], reference.first[...], tolerance, start=start)
    assert held_out.loss == pytest.approx(float(loss_fn(reference, batch, 0.5)[0]), rel=tolerance)
    assert (optimizer.step[...], m.accumulation.registered_params, model.first is model.second) == (
        2,
        1,
        True,
    )
    for name in ("base", "head"):
        np.testing.assert_array_equal(
            getattr(model, name)[...], getattr(reference, name)[...], strict=True
        )
    for variable in (model.base, model.head, model.first, optimizer.opt_state.buffer["first"]):
        assert variable[...].addressable_data(0).shape[0] == 8 // devices
        assert variable.get_metadata()["out_sharding"] == ("data", None)


@pytest.mark.parametrize("axis", [None, "data"])
def test_random_streams_draw_anew_for_each_call_microbatch_device_and_step(axis):
    def drawing(model, rows):
        draws = [model.dropout(jnp.ones(64)) @ jnp.linspace(0, 1, 64) ** 3.3 for _ in range(2)]
        layers = jax.vmap(jax.random.uniform)(model.layers.key[...])
        return model.w * 1.0, 1, jnp.array([[*draws, *layers]])

    layers = nnx.RngStream(jax.random.split(jax.random.key(1), 2), tag="layers")
    model = nnx.Dict(
        w=nnx.Param(jnp.zeros(())), dropout=nnx.Dropout(0.5, rngs=nnx.Rngs(0)), layers=layers
    )
    optimizer = nnx.Optimizer(model, oa.accumulate(SGD, 1, axis_name=axis), wrt=nnx.Param)
    step = oa.nnx.make_step(drawing, microbatch_size=1, has_aux=True, aux_reduction="concat")
    if axis:
        specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
        step = nnx.shard_map(step, mesh=make_mesh((2,)), **specs)
    step = nnx.jit(step)
    draws = np.array([step(model, optimizer, jnp.ones(4)).aux for _ in range(3)])
    assert len(np.unique(draws)) == draws.size == 48


class Counter(nnx.Variable):
    pass


def test_statistics_and_other_variables_are_carried_and_a_skip_leaves_them():
    def normalizing(model, rows):
        model.calls[...] += 1
        return model.norm(rows[0, :, None])[0, 0], (rows != 0).sum()

    norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    model = nnx.Dict(norm=norm, calls=Counter(jnp.int32(0)))
    optimizer = nnx.Optimizer(model, oa.accumulate(oa.skip_spikes(SGD), 3), wrt=nnx.Param)
    step = nnx.jit(oa.nnx.make_step(normalizing))
    for last in (8, INF):
        step(model, optimizer, jnp.array([[1.0, 3], [0, 0], [4, last]]))
        assert (norm.mean[0], norm.var[0], model.calls[...], optimizer.step[...]) == (
            3.5,
            2.5,
            2,
            1,
        )


def scale_by_beta():
    def update(grads, state, params=None, *, beta, **_):
        return optax.tree.scale(beta, grads), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def test_replay_keep_float32_a_key_and_the_optimizers_keywords_are_passed_on():
    def keyed(model, rows, key):
        assert (model.a.dtype, model.b.dtype, key.shape) == (jnp.float32, jnp.float16, ())
        return model.a[...] + model.b[...].astype(jnp.float32), 1

    inner = oa.dynamic_loss_scale(scale_by_beta())
    model = nnx.Dict(a=nnx.Param(jnp.zeros(())), b=nnx.Param(jnp.zeros(())))
    optimizer = nnx.Optimizer(model, oa.accumulate(inner, 2), wrt=nnx.Param)
    keep = lambda params: jax.tree.map_with_path(lambda path, _: path[0].key == "a", params)  # noqa: E731
    step = nnx.jit(oa.nnx.make_step(keyed, max_replays=3, keep_float32=keep))
    m = step(model, optimizer, jnp.ones(2), key=jax.random.key(0), beta=7.0)
    assert (m.replays, model.a[...], model.b[...]) == (1, 7, 7)


def test_flush_applies_an_open_window_once():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
    optimizer = nnx.Optimizer(model, oa.accumulate(optax.sgd(1.0, momentum=0.5), 4), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: 3 * model.w)(model), weight=7)
    seen = [nnx.jit(oa.nnx.flush)(model, optimizer).outcome for _ in range(2)]
    chex.assert_equal((*seen, model.w[...]), (oa.Outcome.APPLIED, oa.Outcome.EMPTY, -3))


def test_flush_passes_the_optimizers_keywords_on():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
    optimizer = nnx.Optimizer(model, oa.accumulate(scale_by_beta(), 4), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: 3 * model.w)(model), weight=7, beta=1.0)
    oa.nnx.flush(model, optimizer, beta=5.0)
    assert model.w[...] == 15


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": SGD}, "Pass nnx.Optimizer"),
        ({"wrt": nnx.LoRAParam}, "selects nothing"),
        ({"tx": SGD}, "outermost"),
        ({"loss": lambda model, x: model.w[...]}, r"must return \(loss, weight\),"),
        ({"keywords": {"model_state": {}}}, "holds its own state"),
    ],
)
def test_misuse_is_named(change, message):
    model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
    optimizer = nnx.Optimizer(
        model, change.get("tx", oa.accumulate(SGD, 2)), wrt=change.get("wrt", nnx.Param)
    )
    step = oa.nnx.make_step(change.get("loss", lambda model, x: (model.w[...], 1)))
    with pytest.raises((TypeError, ValueError), match=message):
        step(model, change.get("optimizer", optimizer), jnp.ones(2), **change.get("keywords", {}))


def test_a_module_that_is_only_read_may_use_nnx_transformations():
    def rematerialized(model, rows, reference):
        apply = nnx.remat(lambda module, x: module.w[...] * x.mean())
        return apply(model, rows) * apply(reference, rows), len(rows)

    model, reference = (nnx.Dict(w=nnx.Param(jnp.array(w))) for w in (1.0, 3.0))
    optimizer = nnx.Optimizer(model, oa.accumulate(SGD, 2), wrt=nnx.Param)
    nnx.jit(oa.nnx.make_step(rematerialized))(model, optimizer, jnp.full(2, 2.0), reference)
    result = nnx.jit(oa.make_eval_step(rematerialized))(model, jnp.ones(2), reference)
    assert (model.w[...], result.loss) == (-11, -33)


@pytest.mark.filterwarnings("error")
def test_evaluation_with_dropout_on_raises():
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    evaluate = nnx.jit(
        oa.make_eval_step(lambda model, rows: (model(rows).mean(), len(rows)), microbatch_size=4)
    )
    with pytest.raises(ValueError, match="Turn dropout off"):
        evaluate(model, jnp.ones(8))
    assert evaluate(nnx.view(model, deterministic=True), jnp.ones(8)).loss == 1


class Shifted(nnx.Param):
    def get_value(self, **options):
        return super().get_value(**options) + 1


@pytest.mark.parametrize("rate", [0.0, 1.0])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_getter_or_a_setter_is_not_applied_to_the_stored_value(hooked, rate):
    def make():
        hooks = {"on_get_value": lambda _, x: x + 1, "on_set_value": lambda _, x: 2 * x}
        w = nnx.Param(jnp.zeros(()), **hooks) if hooked else Shifted(jnp.zeros(()))
        return nnx.Dict(w=w)

    def loss_fn(model, x):
        return (model.w.get_value() * x).mean() ** 2, len(x)

    model, x = make(), jnp.ones(2)
    optimizer = nnx.Optimizer(model, oa.accumulate(optax.sgd(rate), 2), wrt=nnx.Param)
    nnx.jit(oa.nnx.make_step(loss_fn))(model, optimizer, x)
    assert model.w.get_raw_value() == -2 * rate
    oa.nnx.flush(model, optimizer)
    assert model.w.get_raw_value() == -2 * rate


def assigning(model, x):
    model.w[...] += 1
    return model.w[...] * model.adapter[...] * x.mean(), len(x)


def two_kinds(wrt):
    model = nnx.Dict(w=nnx.Param(jnp.zeros(())), adapter=nnx.LoRAParam(jnp.zeros(())))
    return model, nnx.Optimizer(model, oa.accumulate(SGD, 2), wrt=wrt)


@pytest.mark.filterwarnings("error")
def test_an_assignment_to_a_frozen_parameter_is_kept_and_one_that_cannot_be_raises():
    model, optimizer = two_kinds(nnx.LoRAParam)
    nnx.jit(oa.nnx.make_step(assigning))(model, optimizer, jnp.ones(2))
    assert (model.w[...], model.adapter[...]) == (1, -1)
    whole = oa.whole_batch(lambda _, x: (x, len(x)), lambda model, x: assigning(model, x)[0])

    def by_rows(model, x):
        model.w[...] = x.mean()
        return assigning(model, x)

    for loss_fn in (by_rows, whole):
        with pytest.raises(ValueError, match=r"assigns to an nnx.Param"):
            nnx.jit(oa.nnx.make_step(loss_fn))(*two_kinds(nnx.Param), jnp.ones(2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("axis", [0, 1])
def test_frozen_layers_that_nnx_scans_are_not_taken_for_changed(axis):
    def loss_fn(model, x):
        layer = nnx.remat(lambda x, module: jnp.tanh(x @ module.w[...] * module.gain[...]))
        return nnx.scan(layer, in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)(x, model).mean(), 1

    w, gain = (jnp.moveaxis(jnp.ones(shape), 0, axis) for shape in [(3, 7, 7), (3, 7)])
    model = nnx.Dict(w=nnx.Param(w), gain=nnx.LoRAParam(gain))
    optimizer = nnx.Optimizer(model, oa.accumulate(SGD, 2), wrt=nnx.LoRAParam)
    nnx.jit(oa.nnx.make_step(loss_fn))(model, optimizer, jnp.ones((2, 7)))
    before = model.w.get_raw_value()
    oa.nnx.make_step(loss_fn)(model, optimizer, jnp.ones((2, 7)))
    assert model.w.get_raw_value() is before


def test_plain_jit_raises_unless_the_changed_objects_are_returned():
    step = oa.nnx.make_step(lambda model, x: (model.adapter[...] * x.mean(), len(x)))
    for losing in (step, lambda *x: step(*x), lambda *x: step(*x).loss):
        with pytest.raises(TypeError, match=r"Use nnx.jit"):
            jax.jit(losing)(*two_kinds(nnx.Param), jnp.ones(2))
    keeping = jax.jit(lambda model, optimizer, x: (step(model, optimizer, x), model, optimizer))
    assert keeping(*two_kinds(nnx.Param), jnp.ones(2))[1].adapter[...] == -1


@pytest.mark.parametrize("impl", ["threefry2x32", "unsafe_rbg"])
def test_every_microbatch_of_every_update_draws_its_own_mask(impl):
    model = nnx.Dict(w=nnx.Param(jnp.zeros(())), rngs=nnx.Rngs(jax.random.key(0, impl=impl)))
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)

    def loss_fn(model, x):
        return model.w[...] * x.sum(), 1, jax.random.bits(model.rngs(), (1,))

    step = oa.nnx.make_step(loss_fn, microbatch_size=1, has_aux=True, aux_reduction="concat")
    step = nnx.jit(step)
    draws = [step(model, optimizer, jnp.ones(8)).aux for _ in range(8)]
    assert len(np.unique(draws)) == 64


def normalized(kind, wrt=nnx.Param):
    rngs = nnx.Rngs(0)
    layer = getattr(nnx, kind)(nnx.Linear(8, 6, rngs=rngs), rngs=rngs)
    model = nnx.Sequential(layer, jnp.tanh, nnx.Linear(6, 4, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adamw(0.05, eps=0.1, weight_decay=0.5), wrt=wrt)


def masked_error(model, rows):
    errors = ((model(rows["x"]) - rows["y"]) ** 2).mean(-1)
    return errors.mean(where=rows["mask"]), rows["mask"].sum()


def is_normalized(params):
    return jax.tree.map_with_path(lambda path, _: "layer_instance" in str(path), params)


NORMALIZING = {
    "plain": {},
    "frozen": {},
    "bfloat16": {"compute_dtype": jnp.bfloat16},
    "data_axis": {"data_axis": "data"},
}


@pytest.mark.parametrize("way", NORMALIZING)
@pytest.mark.parametrize("kind", ["WeightNorm", "SpectralNorm"])
def test_a_layer_that_normalizes_its_kernel_in_place_trains_as_in_plain_nnx(kind, way):
    @nnx.jit
    def plain_step(model, optimizer, batch):
        gradient = nnx.grad(masked_error, argnums=nnx.DiffState(0, wrt), has_aux=True)
        optimizer.update(model, gradient(model, batch)[0])

    wrt = nnx.All(nnx.Param, nnx.PathContains(2)) if way == "frozen" else nnx.Param
    ours, plain = normalized(kind, wrt), normalized(kind, wrt)
    options = NORMALIZING[way] | {
        "keep_float32": is_normalized if kind == "SpectralNorm" else False
    }
    step = nnx.jit(oa.nnx.make_step(masked_error, microbatch_size=2, **options))
    for seed in range(3):
        batch = make_batch(8, seed)
        plain_step(*plain, batch)
        step(*ours, place(batch, make_mesh((2,)), "data") if way == "data_axis" else batch)
    states = [jax.device_get(nnx.state(model)) for model, _ in (ours, plain)]
    assert_close(*states, 2e-3 if way == "bfloat16" else 1e-5)

    result = nnx.jit(oa.make_eval_step(masked_error, microbatch_size=2))(plain[0], batch)
    np.testing.assert_allclose(result.loss, masked_error(plain[0], batch)[0], rtol=1e-5)


def test_a_skipped_step_does_not_normalize_the_kernel_either():
    (model, optimizer), batch = normalized("SpectralNorm"), make_batch(8)
    batch["x"][0], before = np.nan, jax.device_get(nnx.state(model))
    m = nnx.jit(oa.nnx.make_step(masked_error, microbatch_size=2))(model, optimizer, batch)
    assert m.outcome == oa.Outcome.NONFINITE
    chex.assert_trees_all_equal(jax.device_get(nnx.state(model)), before)


def test_a_scan_of_steps_may_return_only_their_losses():
    step = oa.nnx.make_step(lambda model, x: (model.adapter[...] * x.mean(), len(x)))

    @nnx.jit
    @nnx.scan
    def steps(carry, batch):
        return carry, step(*carry, batch).loss

    losses = nnx.jit(lambda *x: steps(x, jnp.ones((3, 2)))[1])(*(run := two_kinds(nnx.Param)))
    assert losses.tolist() == [0, -1, -2] and run[0].adapter[...] == -3


def test_nnx_can_scan_the_step_itself():
    step = oa.nnx.make_step(lambda model, x: (model.adapter[...] * x.mean(), len(x)))
    carried, run = nnx.StateAxes({...: nnx.Carry}), two_kinds(nnx.Param)
    m = nnx.scan(step, in_axes=(carried, carried, 0), out_axes=0)(*run, jnp.ones((3, 2)))
    assert m.loss.tolist() == [0, -1, -2] and run[0].adapter[...] == -3
