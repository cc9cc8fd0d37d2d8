"""Flax's FP8 state, against what Flax itself writes on the full batch."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state
from helpers import INF, make_mesh

import optax_accum as oa
from optax_accum.checkpoint import fold
from optax_accum.linen import TrainState

FP8 = "_overwrite_with_gradient"
ROWS = np.float32([[8, 1], [0.5, 0.25]])
MODEL = nn.Dense(2, dot_general_cls=lambda: nn.Fp8DirectDotGeneralOp(amax_history_length=4))
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.1), optax.sgd(1.0)
)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(MODEL.init)(jax.random.key(0), ROWS)


def loss_fn(variables, rows):
    """A row whose second feature is 0 is padding."""
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(variables[FP8]))
    real = rows[:, 1] > 0
    return MODEL.apply(variables, rows).astype(jnp.float32).sum(1).mean(where=real), real.sum()


def flax_step(variables):
    state = train_state.TrainState.create(apply_fn=None, params=variables, tx=OPTIMIZER)
    return jax.jit(
        lambda s: s.apply_gradients(grads=jax.grad(loss_fn, has_aux=True)(s.params, ROWS)[0])
    )(state).params


def history(variables, name="input"):
    (op,) = variables[FP8].values()
    return op[f"{name}_amax_history"].tolist()


def assert_like_flax(ours, variables):
    theirs = flax_step(variables)
    assert history(ours) == history(theirs) == [8, 0, 0, 0]
    assert history(ours, "kernel") == history(theirs, "kernel")
    chex.assert_trees_all_close(ours["params"], theirs["params"], rtol=1e-5)


def scaled(inner, **options):
    return oa.dynamic_loss_scale(
        inner,
        oa.LossScaleConfig(4.0, min_scale=4.0, max_scale=4.0),
        **{"compute_dtype": "f4"} | options,
    )


TXS = {
    "plain": oa.accumulate(OPTIMIZER, 3),
    "all": oa.accumulate(
        scaled(oa.skip_spikes(oa.track_norms(OPTIMIZER), max_norm=7.0)), 3, track_noise=True
    ),
    "around": scaled(oa.accumulate(OPTIMIZER, 3)),
}
# The last row is padding, which must not reach the history.
PADDED = np.float32([*ROWS, [100, 0]])


@pytest.mark.parametrize(
    ("path", "tx"),
    [
        (p, tx)
        for p in ("make_step", "apply", "update")
        for tx in TXS
        if (p, tx) != ("make_step", "around")
    ],
)
def test_a_window_writes_what_the_full_batch_writes(variables, path, tx):
    tx = TXS[tx]

    def microbatch(run, rows):
        (_, count), grads = oa.value_and_grad(loss_fn, run[1], has_aux=True)(run[0], rows)
        if path == "apply":
            return oa.apply_gradients(tx, grads, run[1], run[0], weight=3 * count), None
        updates, state = tx.update(grads, run[1], run[0], weight=3 * count)
        return (optax.apply_updates(run[0], updates), state), None

    def loop(params, state, rows):
        return jax.lax.scan(microbatch, (params, state), rows[:, None])[0]

    step = oa.make_step(loss_fn, tx) if path == "make_step" else loop
    assert_like_flax(jax.jit(step)(variables, tx.init(variables), PADDED)[0], variables)


def test_it_is_not_cast_and_a_skipped_window_leaves_it(variables):
    tx = oa.accumulate(scaled(OPTIMIZER, compute_dtype=jnp.float16), 2)
    step = oa.make_step(lambda v, rows: (loss_fn(v, rows)[0] * INF, 1), tx)
    chex.assert_trees_all_equal(jax.jit(step)(variables, tx.init(variables), ROWS)[0], variables)


def test_devices_take_the_largest_and_so_does_fold(variables):
    tx = oa.accumulate(OPTIMIZER, 2, axis_name="data")
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
    step = jax.shard_map(oa.make_step(loss_fn, tx), mesh=make_mesh((3,)), **specs)
    assert_like_flax(jax.jit(step)(variables, tx.init(variables), PADDED)[0], variables)

    def add(rows):
        grads, count = jax.grad(loss_fn, has_aux=True)(variables, rows)
        return tx.update(grads, tx.init(variables), variables, weight=count)[1]

    assert history(fold(jax.jit(jax.vmap(add, axis_name="data"))(PADDED[:, None])).buffer)[0] == 8


def test_a_scale_that_moves_raises(variables):
    with pytest.raises(ValueError, match="clip unnoticed"):
        oa.dynamic_loss_scale(OPTIMIZER).init(variables)


def test_update_asks_for_the_values_that_it_replaces(variables):
    tx = oa.accumulate(optax.sgd(1.0), 1)
    with pytest.raises(ValueError, match="Pass those to `update` as params"):
        jax.eval_shape(lambda: tx.update(variables, tx.init(variables), weight=1))


@pytest.mark.parametrize("devices", [False, True])
def test_train_state_takes_it_only_from_microbatches_that_count(variables, devices):
    tx = oa.accumulate(
        scaled(OPTIMIZER), 5, drop_nonfinite=True, axis_name="data" if devices else None
    )

    def microbatch(state, inputs):
        rows, poison = inputs
        (_, count), grads = oa.value_and_grad(loss_fn, state, has_aux=True)(state.params, rows)
        grads["params"] = optax.tree.scale(poison, grads["params"])
        return state.apply_gradients(grads=grads, weight=count), None

    def run(rows):
        state = TrainState.create(apply_fn=None, params=variables, tx=tx)
        return jax.lax.scan(microbatch, state, (rows, jnp.array([1, INF, 1, 1])))[0].flush().params

    rows = np.float32([ROWS[1], [50, 1], ROWS[0], PADDED[2]])[:, None]
    if devices:  # The second device has only padding.
        both = jax.jit(jax.vmap(run, axis_name="data"))(np.stack([rows, 9 * rows * [1, 0]]))
        result = jax.tree.map(lambda x: x[1], both)
    else:
        result = jax.jit(run)(rows)
    assert history(result) == [8, 0, 0, 0]


@pytest.mark.parametrize("axis", [0, 1])
def test_each_scanned_layer_keeps_its_own_history(axis):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(2, dot_general_cls=MODEL.dot_general_cls)(x), None

    model = nn.scan(
        Layer, variable_axes={"params": 0, FP8: axis}, split_rngs={"params": True}, length=3
    )()
    start = jax.jit(model.init)(jax.random.key(0), ROWS, None)
    grad = jax.jit(jax.grad(lambda v, rows: model.apply(v, rows, None)[0].mean()))
    state = TrainState.create(apply_fn=None, params=start, tx=oa.accumulate(OPTIMIZER, 2))
    for row in ROWS[::-1]:
        state = state.apply_gradients(grads=grad(start, row[None]), weight=1)
    ours, whole = (x[FP8]["Dense_0"] for x in (state.params, grad(start, ROWS)))
    assert history({FP8: ours}) == history({FP8: whole})
    assert np.count_nonzero(history({FP8: ours})) == 3


def test_every_microbatch_of_a_window_is_quantized_with_one_scale():
    op = {"dot_general_cls": nn.Fp8DirectDotGeneralOp, "kernel_init": nn.initializers.ones}
    model, rows = (
        nn.Sequential([nn.Dense(2, **op), nn.Dense(2, **op)]),
        np.float32([[1, 0.5], [16, 2]]),
    )
    start = jax.jit(model.init)(jax.random.key(0), rows)
    gradient = jax.jit(jax.grad(lambda v, x: model.apply(v, x).sum(1).mean()))
    state = TrainState.create(apply_fn=None, params=start, tx=oa.accumulate(optax.sgd(1.0), 2))
    for row in rows:
        state = state.apply_gradients(grads=gradient(state.params, row[None]), weight=1)
    whole = train_state.TrainState.create(apply_fn=None, params=start, tx=optax.sgd(1.0))
    whole = whole.apply_gradients(grads=gradient(start, rows)).params
    chex.assert_trees_all_close(state.params["params"], whole["params"], rtol=1e-5)
    ours, theirs = (x[FP8]["layers_1"] for x in (state.params, whole))
    assert history({FP8: ours}) == history({FP8: theirs})
