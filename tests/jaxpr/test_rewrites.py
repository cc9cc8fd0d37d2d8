"""What each rewrite must leave as it is, on programs that are correct but unusual."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, data_parallel, make_mesh, place
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from layers import tpu_kernel

import optax_accum as oa
from optax_accum._jaxpr import replica, walk
from optax_accum._jaxpr.backward import Backward

RNG, SGD = np.random.default_rng(0), optax.sgd(1.0)
LENGTHS = np.array([6, 2, 0, 3, 1, 6, 2, 4])
TOKENS = np.int32(RNG.integers(1, 6, (8, 6)) * (np.arange(6) < LENGTHS[:, None]))
TABLE = np.float32(RNG.normal(size=(6, 4)))
STACK = np.float32(RNG.normal(size=(3, 4, 4)) / 2)
TRIMMING = oa.Buckets(lambda x: (x > 0).sum(1), (2, 4, 6), 12)


@contextlib.contextmanager
def upgraded(flag):
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


def step_gradient(loss_fn, params=TABLE, key=None, **options):
    options = options if "buckets" in options else options | {"microbatch_size": 2}
    step = jax.jit(oa.make_step(loss_fn, SGD, **options))
    new, _, m = step(params, SGD.init(params), TOKENS, key=key)
    assert (m.outcome, m.reason) == (oa.Outcome.APPLIED, 0)
    return optax.tree.sub(params, new)


def plain_gradient(loss_fn, params=TABLE):
    def total(params):
        return sum(jax.tree.leaves(loss_fn(params, TOKENS)[0]))

    return jax.jit(jax.grad(total))(params)


def two_terms(table, tokens):
    """The second is 0 / 0 in some microbatches."""
    values, masks = jnp.sin(table[tokens]).sum(-1), {"all": tokens > 0, "ones": tokens == 1}
    counts = {name: mask.sum() for name, mask in masks.items()}
    return {name: (values * masks[name]).sum() / counts[name] for name in masks}, counts


@pytest.mark.parametrize("kind", ["terms", "a collective"])
def test_a_checkpointed_layer_with_a_frozen_argument_runs_under_shard_map(kind):
    def losses(table, tokens, frozen, gather):
        @jax.checkpoint
        def layer(table, frozen):
            if kind == "terms":
                return two_terms(table @ frozen, tokens)
            x = jnp.sin(table[tokens] @ frozen)
            return (x * gather(x).mean(0)).mean(), len(tokens)

        return layer(table, frozen)

    def on_a_device(table, tokens, frozen):
        return losses(table, tokens, frozen, lambda x: lax.all_gather(x, "data", tiled=True))

    tx = oa.accumulate(SGD, 2 if kind == "terms" else 1, axis_name="data")
    step = oa.make_step(on_a_device, tx)
    mapped = data_parallel(lambda *x: step(*x, jnp.asarray(STACK[0])), make_mesh((2,)))
    new = mapped(TABLE, tx.init(TABLE), TOKENS)[0]
    assert_close(TABLE - new, plain_gradient(lambda *x: losses(*x, STACK[0], lambda x: x)))


def counted_in_a_ref(table, tokens):
    losses, counts = two_terms(table, tokens)
    count = jax.new_ref(jnp.int32(0))
    for row in tokens:
        count[...] += (row == 1).sum()
    return losses, counts | {"ones": count[...]}


def added_in_a_ref(table, tokens):
    def mean(mask):
        return (jnp.sin(values[...]) * mask).sum() / mask.sum()

    values = jax.new_ref(table[tokens].sum(-1))
    masks = {"all": tokens > 0, "ones": tokens == 1}
    return jax.tree.map(mean, masks), jax.tree.map(jnp.sum, masks)


def by_platform(table, tokens):
    def branch(double):
        return lambda table: two_terms(double(table), tokens)

    return lax.platform_dependent(table, tpu=branch(tpu_kernel), default=branch(lambda x: 2 * x))


def in_one_shard_map(table, tokens):
    specs = {"in_specs": jax.P(), "out_specs": jax.P()}
    return jax.shard_map(two_terms, mesh=make_mesh((1,)), **specs)(table, tokens)


@pytest.mark.parametrize(
    "loss_fn", [counted_in_a_ref, added_in_a_ref, by_platform, in_one_shard_map]
)
def test_terms_keep_the_effects_and_parameters_of_what_holds_them(loss_fn):
    assert_close(step_gradient(loss_fn), plain_gradient(loss_fn))


@pytest.mark.parametrize("options", [{}, {"buckets": TRIMMING}], ids=["rows", "buckets"])
def test_counting_and_checking_do_not_write_to_a_ref_that_the_loss_closes_over(options):
    seen = jax.new_ref(jnp.int32(0))

    def loss_fn(table, tokens):
        before = seen[...]
        seen[...] += (tokens > 0).sum()
        losses, counts = two_terms(table, tokens)
        return losses, counts | {"all": seen[...] - before}

    assert_close(step_gradient(loss_fn, **options), plain_gradient(two_terms))
    assert seen[...] == LENGTHS.sum()


def test_a_bfloat16_lookup_is_added_up_in_float32_without_jit():
    def loss_fn(table, tokens):
        return table[tokens].astype("f4").mean(), tokens.size

    step = oa.make_step(loss_fn, SGD, microbatch_size=1, compute_dtype=jnp.bfloat16)
    with jax.disable_jit():
        new = step(jnp.zeros(2), SGD.init(0), jnp.zeros((1, 1024), int))[0]
    assert new.tolist() == [-1, 0]


@pytest.mark.parametrize("flag", [None, "jax_custom_vjp3"])
def test_a_custom_gradient_that_clips_gets_its_real_cotangent_in_map_where(flag):
    with upgraded(flag) if flag else contextlib.nullcontext():
        clipped = jax.custom_vjp(lambda x: x)
        clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.02, 0.02),))
        x, where = TABLE[TOKENS], TOKENS > 0

        def head(matrix, x):
            return jnp.sin(clipped(x @ matrix)).sum(-1)

        def ours(matrix):
            options = {"where": where, "chunk_size": 4, "reduction": "sum"}
            return oa.map_where(lambda x: head(matrix, x), x, **options) / where.sum()

        expected = jax.grad(lambda matrix: head(matrix, x[where]).mean())(STACK[0])
        assert_close(jax.jit(jax.grad(ours))(STACK[0]), expected)


def test_a_replaced_scan_may_hold_a_high_level_primitive():
    def loss_fn(bias, tokens):
        def layer(x, _):  # Its backward pass calls the custom function again.
            return doubled(x + bias), None

        return lax.scan(layer, tokens.astype(bias.dtype), length=2)[0].astype("f4").mean(), 1

    with upgraded("jax_custom_vjp3"):
        doubled = jax.custom_vjp(lambda x: 2 * x)
        doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (doubled(g),))
        gradient = step_gradient(loss_fn, jnp.ones(()), compute_dtype=jnp.bfloat16)
    np.testing.assert_allclose(gradient, 4 + 2, rtol=0.01)


SAMPLERS = {
    "dropout": lambda key, shape: jax.random.bernoulli(key, 0.5, shape),
    "poisson": lambda key, shape: jax.random.poisson(key, 3.0, shape),
    "gamma": lambda key, shape: jax.random.gamma(key, 3.0, shape),
    "a callback": lambda key, shape: jax.pure_callback(
        lambda *_: np.ones(shape, "f4"), jax.ShapeDtypeStruct(shape, "f4"), key, np.arange(7)
    ),
    "binomial": lambda key, shape: jax.random.binomial(key, 40, 0.5, shape),
}


@pytest.mark.parametrize(
    ("name", "flag"), [*((name, None) for name in SAMPLERS), ("dropout", "jax_remat3")]
)
def test_sampling_under_a_checkpoint_raises_no_alarm_with_buckets(name, flag):
    def loss_fn(table, tokens, key):
        noisy = jax.checkpoint(lambda x, key: x * SAMPLERS[name](key, x.shape))
        return jnp.sin(noisy(table[tokens], key).sum(-1)).mean(where=tokens > 0), (tokens > 0).sum()

    with upgraded(flag) if flag else contextlib.nullcontext():
        assert step_gradient(loss_fn, key=jax.random.key(0), buckets=TRIMMING).any()


@pytest.mark.parametrize("name", SAMPLERS)
def test_any_sampler_raises_on_a_key_that_all_microbatches_or_chunks_share(name):
    def noisy(x):
        return x * SAMPLERS[name](jax.random.key(0), x.shape)

    step = oa.make_step(lambda p, x: (noisy(p[x]).mean(), len(x)), SGD, microbatch_size=2)
    with pytest.raises(ValueError, match="Pass it to the step as key="):
        jax.eval_shape(step, TABLE, SGD.init(TABLE), TOKENS)
    with pytest.raises(ValueError, match="every chunk would get the same"):
        jax.eval_shape(lambda x: oa.map_where(noisy, x, chunk_size=2), TABLE)


def test_a_key_that_a_ref_advances_is_not_shared():
    calls = jax.new_ref(jnp.int32(0))

    def loss_fn(_, rows):
        calls[...] += 1
        key = jax.random.fold_in(jax.random.key(0), calls[...])
        return 0.0, 1, jax.random.uniform(key, (len(rows),))

    options = {"microbatch_size": 2, "has_aux": True, "aux_reduction": "concat"}
    assert len(set(jax.jit(oa.make_eval_step(loss_fn, **options))(None, TOKENS).aux.tolist())) == 8


def scanned_loss(form):
    def loss_fn(params, tokens):
        table, stack, bias = params
        with jax.named_scope("my_layers"), set_xla_metadata(mine="yes"):
            table = lax.scan(lambda x, w: (jnp.tanh(x @ w + bias), None), table, stack)[0]
        losses, counts = two_terms(table, tokens)
        return (losses, counts) if form == "terms" else (losses["all"], counts["all"])

    return loss_fn


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", ["mean", "terms"])
def test_every_product_of_scanned_layers_keeps_its_scope_and_metadata(form, dtype):
    params = TABLE, STACK, TABLE[0]
    step = oa.make_step(scanned_loss(form), SGD, microbatch_size=2, compute_dtype=dtype)
    lowered = jax.jit(step).lower(params, SGD.init(params), TOKENS)
    matmuls = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert len(matmuls) >= 3 and all('mine = "yes"' in line for line in matmuls)
    names = set(re.findall(r'op_name="([^"]*dot_general)"', lowered.compile().as_text()))
    assert any("transpose" in name for name in names)
    assert all(name.count("my_layers") == 1 for name in names), names


def test_a_backward_pass_in_float32_is_the_one_that_jax_traced():
    def both(params):
        loss, pullback = jax.vjp(lambda p: scanned_loss("mean")(p, TOKENS)[0], params)
        ours, theirs = Backward.from_vjp(pullback, loss), jax.make_jaxpr(pullback)(loss)
        passes.extend([x.primitive for x in walk.equations(y)] for y in (ours.function, theirs))

    passes = []
    jax.eval_shape(both, (TABLE, STACK, TABLE[0]))
    assert passes[0] == passes[1] != []


def test_a_jit_that_sets_a_sharding_is_not_opened_to_add_in_place():
    mesh = make_mesh((2,), ("model",))
    split = jax.NamedSharding(mesh, jax.P(None, None, "model"))

    def loss_fn(stack, tokens):
        def layers(stack):
            return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), jnp.array(TABLE)[tokens], stack)[
                0
            ]

        return jax.jit(layers, in_shardings=split)(stack).mean(), len(tokens)

    step = oa.make_step(loss_fn, SGD, microbatch_size=2)
    traced = jax.make_jaxpr(step)(place(STACK, mesh), SGD.init(STACK), TOKENS)
    assert any(split in x.params.get("out_shardings", ()) for x in walk.equations(traced))
    assert_close(step_gradient(loss_fn, place(STACK, mesh)), plain_gradient(loss_fn, STACK))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("axis", [None, "model", "data"])
def test_only_a_model_that_names_the_data_axis_is_rewritten(axis, explicit, monkeypatch):
    def loss_fn(table, tokens):
        pin = jax.sharding.reshard if explicit else lax.with_sharding_constraint
        x = pin(table[tokens], jax.P(axis)) if axis else table[tokens]
        return jnp.sin(x).mean(), len(tokens)

    binders, binder = [], replica._Binder
    monkeypatch.setattr(replica, "_Binder", lambda *x: binders.append(x) or binder(*x))
    mesh = make_mesh((2, 2), ("data", "model"), explicit)
    with jax.set_mesh(mesh):
        step = jax.jit(oa.make_step(loss_fn, SGD, microbatch_size=4, data_axis="data"))
        new = step(place(TABLE, mesh), SGD.init(TABLE), place(TOKENS, mesh, "data"))[0]
    assert bool(binders) == (axis == "data")
    expected = jax.grad(lambda table: jnp.sin(table[TOKENS]).mean())(jnp.array(TABLE))
    assert_close(TABLE - np.asarray(new), expected)


def test_a_models_own_error_under_data_axis_gets_no_advice_on_meshes():
    mesh = make_mesh((2,))
    step = oa.make_step(lambda p, x: (p @ p, 1), SGD, microbatch_size=2, data_axis="data")
    with pytest.raises(TypeError, match="contracting dimensions") as caught:
        jax.eval_shape(step, place(TABLE, mesh), SGD.init(TABLE), TOKENS)
    assert "data_axis" not in "".join(getattr(caught.value, "__notes__", ()))
