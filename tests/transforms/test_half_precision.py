import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_batch, make_params, mean_loss

import optax_accum as oa

HALF = jnp.bfloat16
ROUNDING = oa.stochastic_rounding(optax.adam(0.1))
MIXED = {"half": jnp.ones((4, 4), HALF), "norm": jnp.ones(4)}
LABELS = {"body": "a", "head": "b"}


@pytest.mark.parametrize(
    ("inner", "warns"),
    [
        (optax.adam(0.1), "body/b"),
        (ROUNDING, None),
        (oa.dynamic_loss_scale(optax.chain(optax.clip(1.0), ROUNDING)), None),
        (optax.partition({"a": ROUNDING, "b": ROUNDING}, LABELS), None),
        (optax.partition({"a": ROUNDING, "b": optax.sgd(0.1)}, LABELS), "head"),
    ],
)
def test_the_warning_names_the_fix_and_is_silent_where_it_is_used(inner, warns):
    params = optax.tree.cast(make_params(), HALF)
    with warnings.catch_warnings(record=True, action="always") as actual:
        jax.eval_shape(oa.accumulate(inner, 2).init, params)
        step = oa.make_step(mean_loss, inner, microbatch_size=2)
        jax.eval_shape(lambda: step(params, inner.init(params), make_batch(4)))
    assert all("stochastic_rounding" in str(x.message) for x in actual)
    assert [f"'{warns}'" in str(x.message) for x in actual] == [True] * 2 * bool(warns)


def test_bad_input_names_its_fix():
    params = jnp.ones(2, HALF)
    with pytest.raises(ValueError, match="needs the old ones"):
        ROUNDING.update(params, ROUNDING.init(params))
    with pytest.raises(ValueError, match="cast it to bfloat16"):
        ROUNDING.init(params.astype(jnp.float16))
    with pytest.raises(ValueError, match="innermost"):
        oa.stochastic_rounding(oa.accumulate(optax.adam(0.1), 2)).init(params)
    with pytest.raises(ValueError, match="inside another"):
        oa.stochastic_rounding(ROUNDING).init(params)
    with pytest.raises(TypeError, match="call `init` again"):
        ROUNDING.update(params, optax.adam(0.1).init(params), params)
    with pytest.raises(ValueError, match="Pass an int"):
        oa.stochastic_rounding(optax.adam(0.1), jax.random.key(0))
    with pytest.raises(TypeError, match="Pass the optimizer first"):
        oa.stochastic_rounding(optax.adam)


def apply(tx, params=MIXED):
    return oa.apply_gradients(tx, params, tx.init(params), params, weight=1, flush=True)[0]


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(oa.accumulate(ROUNDING, 2), optax.sgd(0.1)), "follows"),
        (optax.chain(ROUNDING, optax.scale(0.5)), "follows"),
        (optax.chain(optax.scale_by_adam(), oa.stochastic_rounding(optax.sgd(0.1))), "outside"),
        (oa.stochastic_rounding(optax.adam(0.1, mu_dtype=HALF)), "mu_dtype"),
    ],
)
def test_a_loop_raises_for_what_would_be_rounded_to_the_nearest_number(tx, message):
    with pytest.raises(ValueError, match=message):
        apply(tx)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.scale(0.5), oa.accumulate(ROUNDING, 2, dtype=HALF)),
        oa.accumulate(optax.chain(optax.trace(0.9), ROUNDING), 2, dtype=HALF),
    ],
)
def test_a_transformation_before_it_that_rounds_nothing_is_allowed(tx):
    np.testing.assert_allclose(apply(tx)["half"].astype("f4"), 0.9, atol=2**-8)


def test_metrics_and_the_fused_step_refuse_it_too():
    with pytest.raises(ValueError, match="follows"):
        oa.metrics(optax.chain(oa.accumulate(ROUNDING, 2), optax.sgd(0.1)).init(MIXED))
    tx, params = optax.chain(optax.trace(0.9), ROUNDING), optax.tree.cast(make_params(), HALF)
    step = oa.make_step(mean_loss, tx, microbatch_size=2)
    with pytest.raises(ValueError, match="keeps its state in bfloat16"):
        jax.eval_shape(step, params, tx.init(params), make_batch(4))


def test_a_float8_parameter_that_is_trained_raises():
    with pytest.raises(ValueError, match="float8_e4m3fn, in which nearly all updates round away"):
        apply(oa.stochastic_rounding(optax.sgd(0.01)), jnp.ones(4, jnp.float8_e4m3fn))


def test_two_leaves_whose_paths_read_alike_draw_bits_of_their_own():
    x, tx = jnp.ones(4096, HALF), oa.stochastic_rounding(optax.sgd(2.0**-9))
    actual = apply(tx, {"a/b": x, "a": {"b": x}})
    assert abs(np.corrcoef(np.float32([actual["a/b"], actual["a"]["b"]]))[0, 1]) < 0.06
    np.testing.assert_array_equal(actual["a"]["b"], apply(tx, {"a": {"b": x}})["a"]["b"])


@pytest.mark.slow
def test_the_memory_of_init_grows_in_proportion_to_the_leaves():
    def peak(leaves):
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
        params = [jnp.ones(2, HALF)] * leaves
        tracemalloc.start()
        oa.stochastic_rounding(optimizer).init(params)
        actual = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return actual

    assert peak(1200) < 5 * peak(300)


def is_half(tree):
    return jax.tree.map(lambda x: x.dtype == HALF, tree)


def by_dtype(tree):
    return jax.tree.map(lambda x: x.dtype.name, tree)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1, mask=is_half),
        optax.chain(optax.clip_by_global_norm(1.0), optax.masked(optax.set_to_zero(), is_half)),
        optax.partition({"bfloat16": optax.adam(0.1), "float32": optax.lion(0.1)}, by_dtype),
    ],
)
def test_a_mask_that_reads_dtypes_raises(optimizer):
    for params in (MIXED, optax.tree.cast(MIXED, HALF)):
        with pytest.raises(ValueError, match="pass the mask as a tree"):
            oa.accumulate(oa.stochastic_rounding(optimizer), 2).init(params)


def test_the_same_mask_as_a_tree_decays_what_it_names():
    tx = oa.stochastic_rounding(optax.add_decayed_weights(-0.5, mask=is_half(MIXED)))
    params, _ = oa.apply_gradients(tx, optax.tree.zeros_like(MIXED), tx.init(MIXED), MIXED)
    assert np.all(params["half"] == 0.5) and np.all(params["norm"] == 1)


def test_what_cannot_work_raises_inside_our_wrappers_too():
    for optimizer in (optax.contrib.dog(), optax.contrib.dowg(), optax.contrib.prodigy()):
        with pytest.raises(ValueError, match="count the noise"):
            oa.stochastic_rounding(optimizer).init(MIXED)
    for tx in (oa.accumulate(ROUNDING, 1, dtype=HALF), oa.dynamic_loss_scale(ROUNDING)):
        with pytest.raises(ValueError, match="cast it to bfloat16"):
            tx.init(jnp.ones(2, jnp.float16))
