"""A wide pool of layers for the differential test.

Each is `layer(params, x, layout)`, and maps `[..., WIDTH]` to the same shape and dtype. It treats
every position by itself, so it may run on trimmed or packed rows, and inside `map_where`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas

WIDTH, VOCABULARY = 8, 6
SHAPES = {
    "table": (VOCABULARY, WIDTH),
    "matrix": (WIDTH, WIDTH),
    "bias": (WIDTH,),
    "stack": (3, WIDTH, WIDTH),
}
CONSTANT = np.float32(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)) / 3)


class Layout(NamedTuple):
    """What a model knows of the mesh: the axis that it names for its rows, and the axis types."""

    rows: str | None = None
    explicit: bool = False

    def spec(self, x, last=None):
        return P(self.rows, *[None] * (x.ndim - 2), last)

    def pin(self, x, spec):
        return (jax.sharding.reshard if self.explicit else lax.with_sharding_constraint)(x, spec)


def rows_of(x):
    return x.reshape(-1, WIDTH)


@jax.custom_vjp
def product_with_own_gradient(x, matrix):
    return x @ matrix


product_with_own_gradient.defvjp(
    lambda x, matrix: (product_with_own_gradient(x, matrix), (x, matrix)),
    lambda saved, g: jax.vjp(jnp.matmul, *saved)[1](2 * g),
)


@jax.custom_jvp
def sine_with_own_tangent(x):
    return jnp.sin(x)


sine_with_own_tangent.defjvp(lambda x, t: (sine_with_own_tangent(*x), t[0] * (1 + jnp.cos(*x))))


def kernel_times_two(x):
    def kernel(given, result):
        result[...] = 2 * given[...]

    block = pallas.BlockSpec((1, WIDTH), lambda row: (row, 0))
    flat = rows_of(x)
    options = {"grid": len(flat), "in_specs": [block], "out_specs": block, "interpret": True}
    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(flat.shape, x.dtype), **options)
    return call(flat).reshape(x.shape)


kernel_layer = jax.custom_vjp(kernel_times_two)
kernel_layer.defvjp(lambda x: (kernel_times_two(x), None), lambda _, g: (kernel_times_two(g),))


def tpu_only(x):
    """This cannot be lowered for a CPU."""

    def kernel(given, result):
        result[...] = 2 * given[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


tpu_kernel = jax.custom_vjp(tpu_only)
tpu_kernel.defvjp(lambda x: (tpu_only(x), None), lambda _, g: (tpu_only(g),))


def scanned(params, x, **options):
    def layer(x, matrix):
        return jnp.tanh(x @ matrix + params["bias"]), None

    return lax.scan(layer, x, params["stack"], **options)[0]


def with_a_ref(params, x, _):
    ref = jax.new_ref(x)
    ref[...] += jnp.sin(x @ params["matrix"])
    return ref[...] * params["bias"]


def with_a_ref_in_a_loop(params, x, _):
    ref = jax.new_ref(x)

    def add(_, matrix):
        ref[...] += jnp.tanh(x @ matrix)
        return None, None

    lax.scan(add, None, params["stack"])
    return jax.freeze(ref)


def positive_definite(params):
    matrix = params["matrix"].astype("f4")
    return matrix @ matrix.T / 4 + jnp.eye(WIDTH)


def conjugate_gradients(params, x, _):
    matrix = positive_definite(params)
    solution, _ = jax.scipy.sparse.linalg.cg(lambda y: y @ matrix, x.astype("f4"), tol=1e-7)
    return solution.astype(x.dtype)


def square_root_by_newton(params, x, _):
    def solve(function, y):
        return lax.fori_loop(0, 8, lambda _, y: y - function(y) / (2 * y), y)

    square = 1 + jnp.tanh(x * params["bias"]).astype("f4") ** 2
    root = lax.custom_root(lambda y: y * y - square, square, solve, lambda g, y: y / g(0 * y + 1))
    return root.astype(x.dtype)


def halved_until_small(params, x, _):
    def is_large(scale):
        return scale * abs(lax.stop_gradient(params["bias"])).sum().astype("f4") > 1

    return x * lax.while_loop(is_large, lambda scale: scale / 2, 1.0).astype(x.dtype)


@jax.jit
def with_a_constant(x):
    return jnp.sin(x @ jnp.asarray(CONSTANT, x.dtype))


def used_six_times(params, x, _):
    return sum(jnp.sin(x * n / 6) * params["bias"] for n in range(1, 7)) / 3


def by_platform(params, x, _):
    return lax.platform_dependent(x @ params["matrix"], tpu=tpu_kernel, default=lambda x: 2 * x)


LAYERS = {
    "dense": lambda p, x, _: x @ p["matrix"] + p["bias"],
    "activations": lambda p, x, _: jax.nn.relu(x) + jax.nn.softmax(x) + jax.nn.gelu(x * p["bias"]),
    "tied": lambda p, x, _: jnp.tanh(x @ p["table"].T) @ p["table"],
    "a slice": lambda p, x, _: x @ p["stack"][1].T,
    "used six times": used_six_times,
    "scan": lambda p, x, _: scanned(p, x),
    "reversed scan": lambda p, x, _: scanned(p, x, reverse=True, unroll=2),
    "fori_loop": lambda p, x, _: lax.fori_loop(0, 3, lambda i, x: jnp.sin(x @ p["stack"][i]), x),
    "while_loop": halved_until_small,
    "switch": lambda p, x, _: lax.switch(
        (p["bias"][:2] > 0).sum(), [jnp.sin, lambda x: x @ p["matrix"], lambda x: scanned(p, x)], x
    ),
    "cumulative": lambda p, x, _: lax.associative_scan(jnp.add, x * p["bias"], axis=x.ndim - 1) / 3,
    "scatter": lambda p, x, _: x.at[..., np.array([0, 0, 3])].add(x[..., 5:] * p["bias"][:3]),
    "custom_vjp": lambda p, x, _: product_with_own_gradient(x, p["matrix"]),
    "custom_jvp": lambda p, x, _: sine_with_own_tangent(x * p["bias"]),
    "ref": with_a_ref,
    "ref in a loop": with_a_ref_in_a_loop,
    "cg": conjugate_gradients,
    "solve": lambda p, x, _: (x.astype("f4") @ jnp.linalg.inv(positive_definite(p))).astype(
        x.dtype
    ),
    "custom_root": square_root_by_newton,
    "jit with a constant": lambda p, x, _: jax.jit(with_a_constant)(x * p["bias"]),
    "kernel": lambda p, x, _: kernel_layer(x * p["bias"]),
    "platform_dependent": by_platform,
    "named": lambda p, x, _: jnp.sin(checkpoint_name(x @ p["matrix"], "saved")),
    "barrier": lambda p, x, _: jnp.multiply(*lax.optimization_barrier((x, p["bias"]))),
}


def mapped(body, check_vma, params, x, layout):
    """A `shard_map` that splits the features over the two devices of the model axis."""
    given, specs = (x, params["bias"]), (layout.spec(x, "model"), P("model"))
    given = jax.sharding.reshard(given, specs) if layout.explicit else given
    y = jax.shard_map(body, in_specs=specs, out_specs=specs[0], check_vma=check_vma)(*given)
    return jax.sharding.reshard(y, layout.spec(x)) if layout.explicit else y


def ring(x, bias):
    def rotate(carried, _):
        block, total = carried
        block = lax.ppermute(block, "model", [(0, 1), (1, 0)])
        return (block, total + jnp.tanh(block * bias) * x), None

    return lax.scan(rotate, (x, 0 * x), length=2)[0][1]


def exchanged(x, bias):
    pairs = (x * bias).reshape(*x.shape[:-1], 2, -1)
    return lax.all_to_all(pairs, "model", x.ndim - 1, x.ndim - 1).reshape(x.shape)


def gathered(x):
    return lax.all_gather(x, "model", axis=x.ndim - 1, tiled=True)


def grouped_sum(x, bias):
    return lax.psum(x * bias, "model", axis_index_groups=[[0], [1]])


BODIES = {
    "activations": lambda x, bias: jax.nn.relu(x) + jax.nn.softmax(x * bias) + jnp.tanh(x),
    "psum": lambda x, bias: x * lax.psum(x * bias, "model"),
    "pmean": lambda x, bias: x * bias - lax.pmean(x, "model"),
    "pmax": lambda x, bias: x * bias - lax.pmax(lax.stop_gradient(x), "model"),
    "all_gather": lambda x, bias: gathered(x * bias)[..., 1::2],
    "psum_scatter": lambda x, bias: lax.psum_scatter(
        jnp.sin(gathered(x * bias)), "model", scatter_dimension=x.ndim - 1, tiled=True
    ),
    "all_to_all": exchanged,
    "ppermute in a scan": ring,
    "axis_index": lambda x, bias: x * bias * (1 + lax.axis_index("model")).astype(x.dtype),
    "checkpoint": jax.checkpoint(lambda x, bias: jnp.sin(x * lax.psum(bias, "model"))),
}


def cross_entropy_left_to_compiler(params, x, layout):
    def entropy(x):
        labels = jnp.zeros(x.shape[:-1], int)
        return x * optax.softmax_cross_entropy_with_integer_labels(x, labels)[..., None]

    if not layout.explicit:
        return entropy(x * params["bias"])
    return jax.sharding.auto_axes(entropy, out_sharding=layout.spec(x))(x * params["bias"])


def constrained(params, x, layout):
    hidden = layout.pin(x @ params["matrix"], layout.spec(x, "model"))
    return layout.pin(jnp.sin(hidden), layout.spec(x))


# These need a mesh with the axis "model".
MESH_LAYERS = {
    f"shard_map with {name}{'' if check_vma else ', unchecked'}": functools.partial(
        mapped, body, check_vma
    )
    for name, body in BODIES.items()
    for check_vma in (True, False)
} | {
    "shard_map with groups": functools.partial(mapped, grouped_sum, False),
    "auto_axes": cross_entropy_left_to_compiler,
    "constraint": constrained,
}


def in_a_branch(layer):
    return lambda params, x: lax.cond(params["bias"][0] < 9, layer, lambda _, x: x, params, x)


def in_a_scan(layer):
    return lambda params, x: lax.scan(lambda x, _: (jnp.tanh(layer(params, x)), None), x, length=2)[
        0
    ]


# Each takes and returns a function of `(params, x)`.
WRAPPERS = {
    "plain": lambda layer: layer,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "checkpoint with a policy": functools.partial(
        jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable
    ),
    "cond": in_a_branch,
    "scan": in_a_scan,
    "named_scope": jax.named_scope("layer"),
}
