"""Models composed at random from `layers.py`, under every rewrite, against plain `jax.grad`.

`make differential` runs many more of them, also with JAX's upgrade flags.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import flatten, make_mesh, place, sweep
from layers import LAYERS, MESH_LAYERS, SHAPES, VOCABULARY, WRAPPERS, Layout

import optax_accum as oa
from optax_accum._jaxpr import replica

# The state of this optimizer is the gradient.
KEEP_GRADIENT = optax.trace(0.0)
LENGTHS = np.array([4, 2, 0, 1, 2, 4, 1, 3])
SEEDS = range(*map(int, os.environ.get("SEEDS", "0-24").split("-")))


@dataclasses.dataclass(frozen=True)
class Case:
    """`layers` has the name of each layer and of its wrappers. `names_data` is `Layout.rows`."""

    layers: tuple[tuple[str, ...], ...]
    dtype: str = "float32"
    form: str = "mean"
    split: str = "rows"
    head: str = "plain"
    mesh: str = "none"
    names_data: bool = False

    @property
    def layout(self):
        return Layout("data" if self.names_data else None, self.mesh.startswith("explicit"))

    @property
    def model_devices(self):
        return 2 if self.mesh.endswith("2x2") else 1


def draw_case(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    mesh = pick("none", "none", "auto", "explicit", *["auto 2x2", "explicit 2x2"] * 2)
    layers = []
    for _ in range(rng.integers(1, 4)):
        pool = MESH_LAYERS if mesh.endswith("2x2") and rng.random() < 0.5 else LAYERS
        layers.append((pick(*pool), *(pick(*WRAPPERS) for _ in range(rng.integers(3)))))
    return Case(
        layers=tuple(layers),
        dtype=pick("float32", "bfloat16"),
        form=pick("mean", "mean", "terms", "terms", "whole_batch"),
        split=pick("rows", "rows", "rows", "trim", "pack"),
        head=pick("plain", "plain", "map_where", "map_where with a sum"),
        mesh=mesh,
        names_data=mesh != "none" and pick(False, True),
    )


def run_layers(case, layers, params, x):
    def build(name, *wrappers):
        def layer(params, x):
            return (LAYERS | MESH_LAYERS)[name](params, x, case.layout)

        return functools.reduce(lambda inner, name: WRAPPERS[name](inner), wrappers, layer)

    for names in layers:
        x = x + jnp.tanh(build(*names)(params, x)) / 2
    return x


def make_loss(case, is_reference):
    """The loss in the case's form. The reference is one number, and uses nothing of ours."""
    # With `map_where`, the last layer runs on the chunks.
    body, last = case.layers[:-1], case.layers[-1:]

    def position_losses(params, x):
        logits = (run_layers(case, last, params, x) @ params["table"].T).astype("f4")
        return jax.nn.logsumexp(logits, -1) - logits[..., 1]

    def sums(params, tokens, real):
        """The total loss of the real positions, and a second one of those with a rare token."""
        layout = case.layout
        sharding = {"out_sharding": jax.P(layout.rows)} if layout.explicit and layout.rows else {}
        x = params["table"].at[tokens].get(**sharding)
        x = layout.pin(x, layout.spec(x)) if layout.rows else x
        x = run_layers(case, body, params, x)
        head = functools.partial(position_losses, params)
        if is_reference or case.head == "plain":
            total = jnp.where(real, head(x), 0).sum()
        elif case.head == "map_where":
            total = oa.map_where(head, x, where=real, chunk_size=2).sum()
        else:
            total = oa.map_where(head, x, where=real, chunk_size=2, reduction="sum")
        return total, (jnp.square(x.astype("f4")).mean(-1) * (tokens == 1)).sum()

    def loss_fn(params, tokens, **segments):
        counts = {"all": (tokens > 0).sum(), "rare": (tokens == 1).sum()}
        totals = dict(zip(counts, sums(params, tokens, tokens > 0)))
        if case.form == "whole_batch" and not is_reference:
            return (totals["all"], counts["all"]), counts["all"]
        means = {name: totals[name] / counts[name] for name in counts}  # Some are 0 / 0.
        if is_reference:
            return means["all"] + means["rare"] * (case.form == "terms")
        return (means, counts) if case.form == "terms" else (means["all"], counts["all"])

    if case.form == "whole_batch" and not is_reference:
        return oa.whole_batch(loss_fn, lambda _, totals: totals[0] / totals[1], reduction="sum")
    return loss_fn


def make_data(rng):
    params = {name: np.float32(0.4 * rng.normal(size=shape)) for name, shape in SHAPES.items()}
    tokens = rng.integers(2, VOCABULARY, (8, 4), np.int32) * (np.arange(4) < LENGTHS[:, None])
    tokens[0, 1] = tokens[7, 2] = 1
    return params, tokens


def mesh_of(case, data_devices):
    if case.mesh == "none":
        return None
    shape = (data_devices, 2) if case.model_devices == 2 else (data_devices,)
    return make_mesh(shape, ("data", "model")[: len(shape)], case.layout.explicit)


def plain_gradient(case, params, tokens, dtype):
    """By `jax.grad` on the whole batch, on a mesh with one device along the data axis."""
    loss_fn, mesh = make_loss(case, is_reference=True), mesh_of(case, 1)
    gradient = jax.grad(lambda p, x: loss_fn(optax.tree.cast(p, dtype), x))
    if mesh:
        params, tokens = place(params, mesh), place(tokens, mesh, case.layout.rows)
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        return flatten(jax.device_get(jax.jit(gradient)(params, tokens)))


def step_gradient(case, params, tokens):
    mesh = mesh_of(case, 2)
    split = {
        "rows": {"microbatch_size": 2},
        "trim": {"buckets": oa.Buckets(lambda x: (x > 0).sum(1), (2, 4), 8)},
        "pack": {"buckets": oa.Buckets(lambda x: (x > 0).sum(1), (4,), 8, pack=True)},
    }[case.split]
    options = split | {"compute_dtype": case.dtype, "data_axis": mesh and "data"}
    step = jax.jit(oa.make_step(make_loss(case, is_reference=False), KEEP_GRADIENT, **options))
    state = KEEP_GRADIENT.init(params)
    if mesh:
        (params, state), tokens = place((params, state), mesh), place(tokens, mesh, "data")
    with (
        jax.set_mesh(mesh) if mesh else contextlib.nullcontext(),
        mock.patch.object(replica, "_Binder", wraps=replica._Binder) as binder,
    ):
        _, state, m = jax.device_get(step(params, state, tokens))
    assert case.names_data or not binder.called or any(x[0] in MESH_LAYERS for x in case.layers)
    assert (m.outcome, m.reason) == (oa.Outcome.APPLIED, oa.Reason.NONE)
    return flatten(state.trace)


def assert_matches(case, data, plain):
    """In bfloat16, the step may be about as far from float32's gradient as plain JAX is."""

    def error(gradient, expected):
        return np.linalg.norm(gradient - expected) / np.linalg.norm(expected)

    ours = step_gradient(case, *data)
    if error(ours, plain) > (1e-4 if case.dtype == "float32" else 0.02):
        exact = plain_gradient(case, *data, "float32")
        assert case.dtype == "bfloat16", f"off by {error(ours, plain):.2g}"
        assert error(ours, exact) < 2 * error(plain, exact) + 0.02


@pytest.mark.parametrize("seed", sweep(SEEDS, quick=range(4)))
def test_a_composed_model_gets_the_gradient_of_plain_jax(seed):
    for attempt in itertools.count():
        rng = np.random.default_rng([seed, attempt])
        case, data = draw_case(rng), make_data(rng)
        print(case)
        try:
            plain = plain_gradient(case, *data, case.dtype)
        except Exception as error:  # JAX does not allow every composition, so draw another.
            print(f"Plain JAX refuses it: {error!r:.200}")
            assert attempt < 20
        else:
            return assert_matches(case, data, plain)


def one(layer, *wrappers):
    return ((layer, *wrappers),)


AUTO, EXPLICIT = {"mesh": "auto 2x2"}, {"mesh": "explicit 2x2"}
# Each of these was once wrong, or raised.
KNOWN = {
    "literals in a map": Case(one("shard_map with activations"), **AUTO, names_data=True),
    "literals in a map of the model axis": Case(one("shard_map with activations"), **AUTO),
    "a map over Explicit rows": Case(one("shard_map with psum"), **EXPLICIT, names_data=True),
    "auto_axes": Case(one("auto_axes"), **EXPLICIT),
    "auto_axes that names the rows": Case(one("auto_axes"), **EXPLICIT, names_data=True),
    "groups": Case(one("shard_map with groups"), **AUTO),
    "groups beside named rows": Case(one("shard_map with groups"), **AUTO, names_data=True),
    "a solver": Case(one("cg"), mesh="auto"),
    "a solver beside named rows": Case(one("cg"), mesh="auto", names_data=True),
    "a ring": Case(one("shard_map with ppermute in a scan"), "bfloat16", **AUTO),
    "a lookup by Explicit rows": Case(one("dense"), "bfloat16", **EXPLICIT, names_data=True),
    "a ref beside an Explicit axis": Case(one("ref"), split="trim", **EXPLICIT),
    "a ref in map_where": Case(one("ref"), head="map_where with a sum"),
    "a map in map_where": Case(
        one("shard_map with psum, unchecked"),
        head="map_where with a sum",
        **EXPLICIT,
        names_data=True,
    ),
    "a kernel for the TPU": Case(one("platform_dependent") * 2, form="terms"),
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_hard_model_gets_the_gradient_of_plain_jax(name):
    case, data = KNOWN[name], make_data(np.random.default_rng(0))
    assert_matches(case, data, plain_gradient(case, *data, case.dtype))
