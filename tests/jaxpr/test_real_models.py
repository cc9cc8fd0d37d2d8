"""What real models contain, under `data_axis`, against the whole batch on one device."""

import contextlib
import functools

import cudnn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, place, sweep
from jax import P, lax
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning

import optax_accum as oa
from benchmarks.hlo import Program

RNG, SGD = np.random.default_rng(0), optax.sgd(1.0)
SHAPES = {"w": (8, 8), "bias": (1, 1, 8, 8), "experts": (2, 8, 8), "kernel": (3, 8, 8)}
PARAMS = {name: np.float32(0.3 * RNG.normal(size=shape)) for name, shape in SHAPES.items()}
BATCH = {"x": np.float32(RNG.normal(size=(16, 8, 8))), "length": RNG.integers(2, 9, 16, "i4")}
MESHES = {
    "auto": ((4,), ("data",), False),
    "explicit": ((4,), ("data",), True),
    "auto 2x2": ((2, 2), ("data", "model"), False),
    "explicit 2x2": ((2, 2), ("data", "model"), True),
}


def loss_of(layer):
    def loss_fn(params, rows):
        real = jnp.arange(8) < rows["length"][:, None]
        y = layer(params, jnp.tanh(rows["x"] @ params["w"]), rows["length"]).astype("f4")
        return (y**2).mean(-1).mean(where=real), real.sum()

    return loss_fn


def check(layer, plain, mesh, tolerance=1e-5, context=True):
    """Returns the compiled step."""
    step = jax.jit(oa.make_step(loss_of(layer), SGD, microbatch_size=8, data_axis="data"))
    params = oa.shard_parameters(PARAMS, mesh, "data")
    arguments = params, SGD.init(params), place(BATCH, mesh, "data")
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        compiled = step.lower(*arguments).compile()
    grads, _ = jax.jit(jax.grad(loss_of(plain), has_aux=True))(PARAMS, BATCH)
    actual = optax.tree.sub(PARAMS, jax.device_get(compiled(*arguments)[0]))
    for name in (name for name in SHAPES if grads[name].any()):
        assert_close(actual[name], grads[name], tolerance)
    return compiled


def attention(implementation, kind, params, x, length):
    heads, halves = x.astype(jnp.bfloat16)[:, :, None], jnp.arange(8) < length[:, None] // 2
    options = {
        "bias": {"bias": params["bias"].astype(jnp.bfloat16)},
        "mask": {"mask": halves[:, None, :, None] == halves[:, None, None], "is_causal": True},
        "lengths": {"key_value_seq_lengths": length},
    }[kind]
    actual = jax.nn.dot_product_attention(*[heads] * 3, implementation=implementation, **options)
    return actual[:, :, 0]


@pytest.mark.parametrize("mesh", sweep(MESHES, ["auto"]))
@pytest.mark.parametrize("kind", ["bias", "mask", "lengths"])
def test_cudnn_attention(kind, mesh, monkeypatch):
    cudnn.install(monkeypatch)
    ours, plain = (functools.partial(attention, x, kind) for x in ("cudnn", "xla"))
    check(ours, plain, make_mesh(*MESHES[mesh]), 2e-2)


def experts(params, x, _):
    tokens = x.reshape(-1, 8)
    order, first = jnp.argsort(tokens[:, 0] > 0), (tokens[:, 0] <= 0).sum(dtype="i4")
    dot, sizes = lax.ragged_dot, jnp.stack([first, len(tokens) - first])
    if "model" in jax.sharding.get_abstract_mesh().explicit_axes:  # JAX has no gradient there.
        dot = jax.sharding.auto_axes(dot, out_sharding=P())
    y = dot(tokens[order], params["experts"], sizes)
    return y[jnp.argsort(order)].reshape(x.shape)


def convolution(params, x, _):
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, params["kernel"], [1], "SAME", dimension_numbers=numbers)


def callback(params, x, length):
    return (
        x
        * jax.pure_callback(np.float32, jax.ShapeDtypeStruct(length.shape, "f4"), length)[
            :, None, None
        ]
    )


@custom_partitioning
def _rounded(x):
    return jnp.round(x)


_rounded.def_partition(
    lambda mesh, given, result: (mesh, jnp.round, given[0].sharding, (given[0].sharding,)),
    sharding_rule="... -> ...",
)


def kernel(params, x, _):
    def double(given, result):
        result[...] = 2 * given[...]

    block = pallas.BlockSpec((1, 8, 8), lambda row: (len(x) - 1 - row, 0, 0))
    options = {"grid": len(x), "in_specs": [block], "out_specs": block, "interpret": True}
    call = pallas.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)
    return x * call(lax.stop_gradient(x))


@jax.custom_vjp
def _reversed(x):
    return x


_reversed.defvjp(lambda x: (x, None), lambda _, g: (-g,))
LAYERS = {
    "experts": experts,
    "convolution": convolution,
    "partitioning": lambda params, x, _: x * _rounded(lax.stop_gradient(3 * x)),
    "kernel": kernel,
    "custom gradient": lambda params, x, _: jax.nn.relu(_reversed(x)) + jax.nn.softplus(x),
    "callback": callback,
}
CASES = [(x, mesh) for x in LAYERS for mesh in MESHES if x != "callback" or "2x2" not in mesh]


@pytest.mark.parametrize(("name", "mesh"), sweep(CASES, [(x, "explicit") for x in LAYERS]))
def test_an_operation_runs_as_on_one_device_and_only_the_gradient_is_sent(name, mesh):
    compiled = check(LAYERS[name], LAYERS[name], make_mesh(*MESHES[mesh]))
    if "2x2" not in mesh:
        most = 4 * optax.tree.size(PARAMS) * (1 + 1 / 4)
        assert Program(compiled.as_text()).bytes_in_collectives(64) <= most + 64


def product(params, x, _):
    return jnp.sin(x @ params["experts"][0])


def mapped(rows, columns, **options):
    def layer(params, x, _):
        specs, given = (P(rows), P(None, columns)), (x, params["experts"][0])
        if jax.sharding.get_abstract_mesh().explicit_axes:
            given = jax.sharding.reshard(given, specs)
        body = jax.shard_map(
            lambda x, w: jnp.sin(x @ w), in_specs=specs, out_specs=P(rows, None, columns), **options
        )
        return jax.checkpoint(body)(*given)

    return layer


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("mesh", sweep(MESHES, ["explicit", "auto 2x2"]))
def test_a_shard_map_over_the_data_axis(mesh, check_vma):
    layer = mapped("data", "model" if "2x2" in mesh else None, check_vma=check_vma)
    check(layer, product, make_mesh(*MESHES[mesh]))


@pytest.mark.parametrize("mesh", sweep(["auto 2x2", "explicit 2x2"], ["explicit 2x2"]))
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"check_vma": False}, False),
        ({}, True),
        ({"axis_names": {"model"}, "check_vma": False}, True),
    ],
)
def test_a_shard_map_over_the_model_axis_alone(mesh, options, named):
    mesh = make_mesh(*MESHES[mesh])
    check(mapped(None, "model", **options, mesh=mesh if named else None), product, mesh)


@pytest.mark.parametrize("shape", [(2,), (4,)])
def test_a_map_over_the_data_axis_that_holds_the_mesh_raises_with_its_fix(shape):
    mesh = make_mesh(shape)
    with pytest.raises(ValueError, match="must leave out mesh="):
        check(mapped("data", None, mesh=mesh), product, mesh)


@pytest.mark.parametrize("remat3", [False, True])
def test_a_constraint_inside_a_checkpoint(remat3):
    if remat3 and "jax_remat3" not in jax.config.values:
        pytest.skip("this JAX has one kind of checkpoint")

    def layer(params, x, _):
        pinned = jax.checkpoint(
            lambda x: lax.with_sharding_constraint(product(params, x, _), P("data"))
        )
        return pinned(x)

    before = jax.config.values.get("jax_remat3")
    try:
        if remat3:
            jax.config.update("jax_remat3", True)
        check(layer, product, make_mesh((4,)))
    finally:
        if remat3:
            jax.config.update("jax_remat3", before)


def test_a_conditional_on_the_rows_runs_one_branch():
    fired = []

    def never(x):
        jax.debug.callback(lambda: fired.append(True))
        return 0 * x

    def layer(params, x, length):
        return lax.cond(length.min() > 0, jnp.sin, never, x)

    check(layer, layer, make_mesh((4,)))
    jax.effects_barrier()
    assert not fired
