"""Models drawn from parts, crossed with every option and path, against the full batch.

`MODELS=1000 make test-all ARGS="-k random_models"` tries more of them.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, momentum, need_devices, place, replicate, sweep
from jax import lax

import optax_accum as oa

# A batch is [devices, rows, positions, features]: each device has a part of every sequence.
DEVICES, ROWS, POSITIONS, WIDTH = 2, 6, 3, 4


@jax.custom_vjp
def doubled(x, w):
    return 2 * x @ w


doubled.defvjp(
    lambda x, w: (doubled(x, w), (x, w)),
    lambda saved, g: (2 * g @ saved[1].T, 2 * jnp.einsum("rpi,rpo->io", saved[0], g)),
)


@jax.custom_vjp
def gathered_backward(x):
    """Its collective shows in the backward pass alone."""
    return x


gathered_backward.defvjp(lambda x: (x, None), lambda _, g: (lax.all_gather(g, "data").sum(0),))


def transposed(x):
    x = lax.all_to_all(x, "data", split_axis=2, concat_axis=1, tiled=True)
    return lax.all_to_all(x.cumsum(1), "data", split_axis=1, concat_axis=2, tiled=True)


PARTS = {
    "dense": lambda p, x: x @ p["a"],
    "shared": lambda p, x: jax.jit(lambda a, b: 3 * x @ a + 5 * x @ b.T)(p["a"], p["a"]),
    "chosen twice": lambda p, x: x @ jnp.where(p["b"] > 0, p["a"], p["a"]),
    "sliced": lambda p, x: x @ p["stack"][1] + p["b"][:POSITIONS] + p["b"][::-1][0],
    "scan": lambda p, x: lax.scan(lambda x, w: (jnp.tanh(x @ w @ p["a"]), None), x, p["stack"])[0],
    "cond": lambda p, x: lax.cond(
        p["a"][0, 0] > 0, lambda a, b: x @ a @ b, lambda a, b: x @ b, p["b"], p["b"]
    ),
    "remat": jax.checkpoint(lambda p, x: jnp.sin(x @ p["b"])),
    "custom_vjp": lambda p, x: doubled(x, p["b"]),
}
COLLECTIVES = {
    "all_gather": lambda p, x: (
        x * lax.all_gather(x @ p["a"], "data", axis=1, tiled=True).mean(1, keepdims=True)
    ),
    "psum": lambda p, x: x @ p["b"] - lax.psum(x @ p["a"], "data"),
    "ppermute": lambda p, x: lax.ppermute(x @ p["b"], "data", [(0, 1), (1, 0)]),
    "all_to_all": lambda p, x: transposed(x @ p["a"]),
    "hidden collective": lambda p, x: gathered_backward(x @ p["a"]),
}
LOSSES = {
    "quotient": lambda errors, mask: (errors * mask).sum() / mask.sum(),
    "jitted quotient": jax.jit(lambda errors, mask: (errors * mask).sum() / mask.sum()),
    "mean where": lambda errors, mask: errors.mean(where=mask),
    "sum": lambda errors, mask: (errors * mask).sum(),
}
MAPPED = ["shard_map", "unchecked shard_map", "pmap", "vmap"]


def draw(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    case = {
        "devices": pick("one", "sharded jit", *MAPPED),
        "path": pick("update", "apply_gradients", "make_step"),
        "loss": pick(*LOSSES),
    }
    fused = case["path"] == "make_step"
    names = [*PARTS, *COLLECTIVES] if case["devices"] in MAPPED else [*PARTS]
    case["parts"] = [pick(*names) for _ in range(rng.integers(1, 5))]
    case["scale"] = pick("none", "fixed", "inside", "inside" if fused else "around")
    for option in (
        "drop_nonfinite",
        "spikes",
        "norms",
        "track_noise",
        "flush",
        "no buffer",
        "replay",
    ):
        case[option] = rng.random() < 0.3
    case["track_noise"] &= COLLECTIVES.keys().isdisjoint(case["parts"])
    case["replay"] &= case["scale"] == "inside" and not case["drop_nonfinite"]

    shapes = {"a": (4, 4), "b": (4, 4), "stack": (3, 4, 4), "unused": (2,)}
    params = {name: np.float32(0.4 * rng.normal(size=shape)) for name, shape in shapes.items()}
    # Some devices and microbatches get only padding.
    density = rng.choice([0, 0.3, 1], (DEVICES, 1, 1)) * rng.choice([0, 1, 1], (1, ROWS, 1))
    density[rng.integers(DEVICES), rng.integers(ROWS)] = 1
    x = rng.normal(size=(DEVICES, ROWS, POSITIONS, WIDTH)).astype(np.float32)
    return case, params, {"x": x, "mask": rng.random(x.shape[:3]) < density}


def errors(case, params, batch):
    x = batch["x"]
    for part in case["parts"]:
        x = x + jnp.tanh((PARTS | COLLECTIVES)[part](params, x))
    return ((x - 1) ** 2).mean(-1)


def full_batch(case, params, batch):
    def loss(params, part):
        return (errors(case, params, part) * part["mask"]).sum() / batch["mask"].sum()

    grads = jax.vmap(jax.grad(loss), (None, 0), axis_name="data")(params, batch)
    updates, _ = momentum().update(jax.tree.map(lambda x: x.sum(0), grads), momentum().init(params))
    return optax.apply_updates(params, updates)


def transformation(case):
    def scaled(tx, where):
        config = oa.LossScaleConfig(1024.0)
        return (
            oa.dynamic_loss_scale(tx, config, compute_dtype="f4") if case["scale"] == where else tx
        )

    inner = oa.track_norms(momentum(), oa.by_path) if case["norms"] else momentum()
    steps = 9 if case["flush"] else 3
    tx = oa.accumulate(
        scaled(oa.skip_spikes(inner) if case["spikes"] else inner, "inside"),
        1 if case["no buffer"] and case["path"] == "make_step" else steps,
        reduction="sum" if case["loss"] == "sum" else "mean",
        loss_scale=100.0 if case["scale"] == "fixed" else 1.0,
        drop_nonfinite=case["drop_nonfinite"],
        track_noise=case["track_noise"],
        axis_name="data" if case["devices"] in MAPPED else None,
    )
    return scaled(tx, "around")


def window(case, tx):
    """One device's whole window, as `(params, state, batch) -> params`."""

    def loss_fn(params, batch):
        return LOSSES[case["loss"]](errors(case, params, batch), batch["mask"]), batch["mask"].sum()

    def microbatch(run, inputs):
        (params, state), (batch, last) = run, inputs
        options = {
            "weight": lambda count: count,
            "reduction": "sum" if case["loss"] == "sum" else "mean",
        }
        (loss, count), grads = oa.value_and_grad(loss_fn, state, has_aux=True, **options)(
            params, batch
        )
        keywords = {"weight": count, "value": loss, "flush": last & case["flush"]}
        if case["path"] == "apply_gradients":
            return oa.apply_gradients(tx, grads, state, params, **keywords), None
        updates, state = tx.update(grads, state, params, **keywords)
        return (optax.apply_updates(params, updates), state), None

    def loop(params, state, batch):
        parts = jax.tree.map(lambda x: x.reshape(3, -1, *x.shape[1:]), batch)
        return lax.scan(microbatch, (params, state), (parts, jnp.arange(3) == 2))[0][0]

    if case["path"] != "make_step":
        return loop
    step = oa.make_step(loss_fn, tx, microbatch_size=4, max_replays=2 * case["replay"])
    return lambda *args: step(*args)[0]


@pytest.mark.parametrize("seed", sweep(range(int(os.environ.get("MODELS", 40))), quick=range(5)))
def test_the_update_is_the_full_batchs(seed):
    case, params, batch = draw(seed)
    print(case)
    tx, devices = transformation(case), case["devices"]
    run, rows = window(case, tx), jax.tree.map(np.concatenate, batch)
    if devices == "one":
        result = jax.jit(run)(params, tx.init(params), rows)
    elif devices == "sharded jit":
        mesh = make_mesh((DEVICES,))
        placed = place(params, mesh, None)
        result = jax.jit(run)(placed, oa.init_sharded(tx, placed), place(rows, mesh, "data"))
    elif devices == "vmap":
        mapped = jax.vmap(run, (None, None, 0), axis_name="data")
        result = jax.tree.map(lambda x: x[1], jax.jit(mapped)(params, tx.init(params), batch))
    elif devices == "pmap":
        need_devices(DEVICES)
        result = jax.pmap(run, "data")(*replicate((params, tx.init(params)), DEVICES), batch)
        result = jax.tree.map(lambda x: np.asarray(x)[1], result)
    else:
        mesh = make_mesh((DEVICES,))
        state = oa.init_sharded(tx, place(params, mesh))
        specs = {"in_specs": (jax.P(), oa.state_specs(state), jax.P("data")), "out_specs": jax.P()}
        mapped = jax.shard_map(run, mesh=mesh, check_vma=devices == "shard_map", **specs)
        result = jax.jit(mapped)(params, state, rows)
    expected = jax.jit(lambda *args: full_batch(case, *args))(params, batch)
    assert_close(result, expected, 1e-4, start=params)


MESHES = [
    ((2,), ("data",), "data"),
    ((4,), ("data",), "data"),
    ((2, 2), ("model", "data"), "data"),
    ((2, 2), ("data", "fsdp"), ("data", "fsdp")),
]


@pytest.mark.parametrize("seed", sweep(range(int(os.environ.get("MODELS", 40)) // 3), quick=[0]))
def test_the_update_with_data_axis_is_the_full_batchs(seed):
    case, params, batch = draw(10_000 + seed)
    rng = np.random.default_rng(seed)
    shape, names, axis = MESHES[seed % len(MESHES)]
    for option in ("explicit", "split", "plain", "buckets", "padding", "compute_dtype"):
        case[option] = rng.random() < 0.5
    case |= {"path": "make_step", "devices": "data_axis"}
    case["parts"] = [part for part in case["parts"] if part in PARTS] or ["scan"]
    case["scale"] = case["scale"].replace("around", "inside")
    case["plain"] &= case["loss"] != "sum"
    # The backward pass of `doubled` adds up split rows, and does not say where the sum is to be.
    case["explicit"] &= "custom_vjp" not in case["parts"]
    print(case)
    if case["padding"]:  # The last device, or the last two.
        batch["mask"][1], batch["mask"][0, 0, 0] = False, True

    def loss_fn(params, batch):
        return LOSSES[case["loss"]](errors(case, params, batch), batch["mask"]), batch["mask"].sum()

    tx, mesh = transformation(case), make_mesh(shape, names, case["explicit"])
    tx, replays = (momentum(), 0) if case["plain"] else (tx, 2 * case["replay"])
    # The part "sliced" needs every position, so these buckets only sort the rows.
    buckets = oa.Buckets(lambda x: x["mask"].sum(1), (POSITIONS,), 8 * POSITIONS)
    split = {"buckets": buckets} if case["buckets"] else {"microbatch_size": 8}
    dtype = "f4" if case["compute_dtype"] else None
    step = oa.make_step(
        loss_fn, tx, data_axis=axis, max_replays=replays, compute_dtype=dtype, **split
    )
    placed = oa.shard_parameters(params, mesh, axis) if case["split"] else place(params, mesh)
    rows = place(jax.tree.map(np.concatenate, batch), mesh, axis)
    with jax.set_mesh(mesh):
        result = jax.jit(step)(placed, oa.init_sharded(tx, placed), rows)[0]
    expected = jax.jit(lambda *args: full_batch(case, *args))(params, batch)
    assert_close(jax.device_get(result), expected, 1e-4, start=params)
