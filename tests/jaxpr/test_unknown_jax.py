"""A JAX that has renamed a primitive gives the right update or a clear error, never a wrong one."""

import contextlib
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, place
from jax import lax
from jax.extend.core import Primitive

import optax_accum as oa
from optax_accum._jaxpr import in_place, primitives
from optax_accum._jaxpr.backward import Backward

OPERATIONS = {k: x for k, x in vars(primitives).items() if isinstance(x, primitives.Operation)}
NAME_SETS = {k: x for k, x in vars(primitives).items() if isinstance(x, primitives.Names)}
KEEP_GRADIENT = optax.trace(0.0)
RNG = np.random.default_rng(0)
PARAMS = {
    "table": np.float32(RNG.normal(size=(3, 4))),
    "stack": np.float32(RNG.normal(size=(2, 4, 4)) / 2),
    "bias": np.float32(RNG.normal(size=4)),
}
# So many tokens look up each row that a sum in bfloat16 would lose most of them.
TOKENS = np.int32(RNG.integers(3, size=(2, 2048)))


def all_primitives():
    return [x for x in gc.get_objects() if issubclass(type(x), Primitive)]


def forget_operations():
    for operation in OPERATIONS.values():
        vars(operation).pop("_in_this_jax", None)


@contextlib.contextmanager
def renamed(*names):
    """As if JAX had been released with other names for these primitives."""
    with pytest.MonkeyPatch.context() as patch:
        chosen = [x for x in all_primitives() if x.name in names]
        assert chosen
        for primitive in chosen:
            patch.setattr(primitive, "name", f"{primitive.name}_v2")
        forget_operations()
        try:
            yield
        finally:
            forget_operations()


def model(params, tokens):
    @jax.checkpoint
    def layer(x, matrix):
        return x + jnp.tanh(x @ matrix.T + params["bias"]) / 4, None

    @jax.jit
    def look_up(table):
        return lax.cond(table[0, 0] < 9, lambda: table[tokens], lambda: 0 * table[tokens])

    x = lax.scan(layer, look_up(params["table"]) + params["table"][tokens], params["stack"])[0]
    return jax.nn.softplus(x.astype("f4")).mean(), len(tokens)


def step_gradient(loss_fn, **options):
    step = jax.jit(oa.make_step(loss_fn, KEEP_GRADIENT, microbatch_size=1, **options))
    return step(PARAMS, KEEP_GRADIENT.init(PARAMS), TOKENS)[1].trace


@pytest.fixture(scope="module")
def exact():
    return jax.jit(jax.grad(model, has_aux=True))(PARAMS, TOKENS)[0]


@pytest.mark.parametrize("name", OPERATIONS)
def test_this_jax_is_understood(name):
    operation = OPERATIONS[name]
    equation = jax.make_jaxpr(operation.example)(jnp.ones(2)).eqns[-1]
    assert operation.matches(equation) and not operation.is_unknown_form(equation)


def test_every_name_is_one_that_this_jax_has():
    import jax.experimental.pallas  # noqa: F401

    listed = frozenset().union(*NAME_SETS.values())
    assert listed - {x.name for x in all_primitives()} <= {"closed_call", "eval_jaxpr"}


IN_THE_MODEL = ["scatter-add", "reduce_sum", "add_any", "scan", "cond", "jit"]
HARMLESS = ["remat2", "transpose", "convert_element_type", "select_n", "broadcast_in_dim"]


@pytest.mark.parametrize("name", IN_THE_MODEL + HARMLESS)
def test_float32_gets_the_right_update_whatever_is_renamed(name, exact):
    with renamed(name):
        assert_close(step_gradient(model), exact, 1e-4)


@pytest.mark.parametrize("name", IN_THE_MODEL)
def test_bfloat16_raises_if_a_sum_could_be_missed(name):
    with renamed(name), pytest.raises(NotImplementedError, match=f"{name}_v2.*Upgrade optax_accum"):
        step_gradient(model, compute_dtype=jnp.bfloat16)


@pytest.mark.parametrize("name", HARMLESS)
def test_bfloat16_is_still_added_up_in_float32_if_none_can(name, exact):
    with renamed(name):
        grads = step_gradient(model, compute_dtype=jnp.bfloat16)
    for leaf in exact:
        assert_close(grads[leaf], exact[leaf], 0.02)


def test_a_renamed_operation_that_a_model_lacks_raises_nothing():
    def loss_fn(params, tokens):
        return (params["bias"] * tokens[..., None]).astype("f4").mean(), len(tokens)

    with renamed("scatter-add", "scan"):
        grads = step_gradient(loss_fn, compute_dtype=jnp.bfloat16)
    np.testing.assert_allclose(grads["bias"], TOKENS.mean() / 4, rtol=0.01)


def test_adding_in_place_steps_aside():
    def may_help():
        loss, pullback, _ = jax.vjp(lambda p: model(p, TOKENS), PARAMS, has_aux=True)
        answers.append(in_place.may_help(Backward.from_vjp(pullback, loss)))

    answers = []
    jax.eval_shape(may_help)
    with renamed("scatter-add", "scan"):
        jax.eval_shape(lambda: may_help())
    assert answers == [True, False]


def test_shared_dropout_still_raises_and_own_dropout_still_passes_the_check():
    def loss_fn(params, tokens, key):
        x = params["table"][tokens] * jax.random.bernoulli(key, 0.5, tokens.shape)[..., None]
        return jnp.sin(x).mean(-1).mean(where=tokens > 0), (tokens > 0).sum()

    tokens, key = np.tri(4, dtype=int), jax.random.key(0)
    buckets = oa.Buckets(lambda x: (x > 0).sum(1), (2, 4), 8)
    step, state = (
        jax.jit(oa.make_step(loss_fn, KEEP_GRADIENT, buckets=buckets)),
        KEEP_GRADIENT.init(PARAMS),
    )
    with renamed("random_bits"):
        with pytest.raises(ValueError, match="Pass it to the step as key="):
            step(PARAMS, state, tokens, key)
        assert step(PARAMS, state, tokens, key=key)[2].reason == 0


def test_map_where_does_not_scale_the_gradient_of_an_unknown_call():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))

    def loss(x):
        return oa.map_where(clipped, x, chunk_size=2, reduction="sum") / 4

    with renamed("custom_vjp_call"):
        assert jax.grad(loss)(jnp.ones(4)).tolist() == [0.25] * 4


def test_an_unknown_collective_still_weights_the_devices_before_the_backward_pass():
    def loss_fn(p, x):
        return (lax.psum(p * x[0, 0], "data") * x[0, 0]), x[0, 1]

    tx, rows = (
        oa.accumulate(optax.identity(), 1, axis_name="data"),
        jnp.array([[[1.0, 1]], [[2, 3]]]),
    )
    step = jax.vmap(lambda x: oa.make_step(loss_fn, tx)(0.0, tx.init(0.0), x)[0], axis_name="data")
    with renamed("psum"):
        assert step(rows).tolist() == [(1 * 3 + 3 * 6) / 4] * 2


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("shard_map", NotImplementedError, "shard_map_v2.*Leave data_axis out"),
        ("psum_invariant", ValueError, "psum_invariant_v2.*Leave data_axis out"),
    ],
)
def test_taking_the_data_axis_out_of_an_unknown_map_raises(name, error, message):
    def loss_fn(bias, x):
        specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
        return jax.shard_map(lambda x, bias: jnp.sin(x * bias), **specs)(x, bias).mean(), len(x)

    mesh = make_mesh((2,))
    step = oa.make_step(loss_fn, KEEP_GRADIENT, microbatch_size=2, data_axis="data")
    with renamed(name), jax.set_mesh(mesh), pytest.raises(error, match=message):
        jax.jit(step)(place(1.0, mesh), KEEP_GRADIENT.init(1.0), jnp.ones(4))
