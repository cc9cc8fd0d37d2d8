import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    NAN,
    assert_close,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    place,
    summed_loss,
    take,
)

import optax_accum as oa

LENGTHS = [9, 0, 1, 0, 2, 0, 7, 0, 3, 0, 0, 0]
REDUCTIONS = {"loss": "mean", "rows": "sum", "longest": "max", "lengths": "concat"}


def with_aux(params, batch, factor):
    loss, tokens = mean_loss(params, batch)
    lengths = batch["mask"].sum(1)
    aux = {"loss": loss, "rows": (lengths > 0).sum(), "longest": lengths.max(), "lengths": lengths}
    return factor * loss, tokens, aux


def assert_is_the_full_batchs(result, batch, tolerance=1e-6):
    loss = float(jax.jit(mean_loss)(make_params(), batch)[0])
    assert [result.loss, result.aux["loss"]] == pytest.approx([2 * loss, loss], rel=tolerance)
    assert (result.weight, result.aux["rows"], result.aux["longest"]) == (22, 5, 9)
    assert result.aux["lengths"].tolist() == LENGTHS


@pytest.mark.parametrize("dtype", [None, jnp.float16])
@pytest.mark.parametrize("devices", ["one", "fsdp", "shard_map"])
def test_the_result_is_the_full_batchs(devices, dtype):
    def loss_fn(params, *rest):
        assert params["head"].dtype == (dtype or jnp.float32)
        assert params["body"]["b"].dtype == jnp.float32
        return with_aux(params, *rest)

    options = {"has_aux": True, "aux_reduction": REDUCTIONS, "compute_dtype": dtype}
    options["keep_float32"] = {"head": False, "body": {"w": False, "b": True}}
    size, axis = {"one": (5, None), "fsdp": (8, None), "shard_map": (2, "data")}[devices]
    evaluate = oa.make_eval_step(loss_fn, microbatch_size=size, axis_name=axis, **options)
    args = make_params(), (batch := make_batch(12, lengths=LENGTHS))
    if devices == "fsdp":
        args = place(args, make_mesh((4,)), "data")
    elif devices == "shard_map":
        specs = {"in_specs": (jax.P(), jax.P("data"), jax.P()), "out_specs": jax.P()}
        evaluate = jax.shard_map(evaluate, mesh=make_mesh((4,)), **specs)
    assert_is_the_full_batchs(jax.jit(evaluate)(*args, 2.0), batch, 2e-3 if dtype else 1e-6)


def test_batches_merge_into_the_whole_and_an_empty_one_changes_nothing():
    evaluate = jax.jit(oa.make_eval_step(with_aux, has_aux=True, aux_reduction=REDUCTIONS))
    batch = make_batch(12, lengths=LENGTHS)
    results = [evaluate(make_params(), take(batch, slice(i, i + 3)), 2.0) for i in range(0, 12, 3)]
    assert np.isnan(results[3].loss)
    assert_is_the_full_batchs(sum(results), batch)
    assert results[3].merge(results[3]).merge(results[0]).loss == pytest.approx(
        float(results[0].loss)
    )


def test_results_with_an_axis_of_devices_merge():
    evaluate = oa.make_eval_step(
        lambda p, x: (x.mean(), len(x), x), has_aux=True, aux_reduction="concat", axis_name="data"
    )
    mapped = jax.jit(jax.vmap(lambda x: evaluate(None, x), axis_name="data"))
    result = mapped(jnp.array([[1.0], [2.0]])) + mapped(jnp.array([[3.0], [6.0]]))
    assert (result.loss.tolist(), result.aux.tolist()) == ([3, 3], [[1, 2, 3, 6]] * 2)


def test_a_long_sum_of_counts_is_not_rounded_away():
    result = oa.make_eval_step(lambda p, x: (p, 4099))(3.0, jnp.ones(1))
    total = jax.lax.fori_loop(1, 50_000, lambda _, total: total + result, result)
    assert (total.weight, total.loss) == (np.float32(50_000 * 4099), pytest.approx(3, rel=1e-5))


def test_a_summed_loss_is_divided_by_the_weight():
    args = make_params(), make_batch(12, lengths=LENGTHS)
    result = jax.jit(oa.make_eval_step(summed_loss, microbatch_size=6, reduction="sum"))(*args)
    assert result.loss == pytest.approx(float(jax.jit(mean_loss)(*args)[0]))


@pytest.mark.parametrize("weight", [-1.0, NAN])
def test_a_bad_weight_shows_as_nan_even_after_a_merge(weight):
    evaluate = jax.jit(oa.make_eval_step(lambda p, x: (p, x[0]), microbatch_size=1))
    assert np.isnan((evaluate(1.0, jnp.array([2.0, weight])) + evaluate(1.0, jnp.ones(2))).loss)


def test_each_microbatch_gets_a_key_of_its_own_and_the_same_model_state():
    def loss_fn(_, rows, key, model_state):
        return model_state, 1, jax.random.uniform(key, (1,)), model_state + 1

    evaluate = oa.make_eval_step(loss_fn, microbatch_size=1, has_aux=True, aux_reduction="concat")
    result = jax.jit(evaluate)(None, jnp.ones(3), key=jax.random.key(0), model_state=5.0)
    assert (result.loss, len(set(result.aux.tolist()))) == (5, 3)


@pytest.mark.parametrize(
    "options", [{"microbatch_size": 0}, {"reduction": "max"}, {"compute_dtype": "int8"}]
)
def test_bad_arguments_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        oa.make_eval_step(mean_loss, **options)


def test_results_of_different_steps_do_not_merge():
    a, b = (
        oa.make_eval_step(lambda p, x: (p, 1, p), has_aux=True, aux_reduction=kind)(
            1.0, jnp.ones(1)
        )
        for kind in ("sum", "max")
    )
    with pytest.raises(ValueError, match="different aux"):
        a.merge(b)


def test_values_of_unequal_width_are_padded_if_they_are_per_row_and_else_raise():
    def evaluate(kind, width):
        def loss_fn(p, x):
            return p * x.mean(), len(x), x if kind == "concat" else x.sum(0)

        return oa.make_eval_step(loss_fn, has_aux=True, aux_reduction=kind)(
            1.0, jnp.ones((1, width))
        )

    merged = evaluate("concat", 3) + evaluate("concat", 5)
    assert isinstance(merged, oa.Evaluation)
    assert merged.aux.tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]
    with pytest.raises(ValueError, match=r"shapes \(1,\) and \(5,\)"):
        evaluate("sum", 1) + evaluate("sum", 5)


@pytest.mark.parametrize("data_axis", [None, "data"])
def test_make_map_returns_each_rows_values_in_its_place(data_axis):
    def fn(params, batch, offset, key):
        x = batch["x"].astype(params["head"].dtype) @ params["body"]["w"]
        return {
            "x": x + offset,
            "length": batch["mask"].sum(1),
            "draw": jax.random.bits(key, (len(x),)),
        }

    params, batch = place(make_params(), make_mesh((2,))), make_batch(11)
    options = {"microbatch_size": 4, "compute_dtype": "bfloat16", "data_axis": data_axis}
    actual = jax.jit(oa.make_map(fn, **options))(params, batch, 2, key=jax.random.key(0))
    assert actual["x"].dtype == jnp.bfloat16 and len({*actual["draw"].tolist()}) == 11
    assert_close(actual["x"].astype("f4"), batch["x"] @ params["body"]["w"] + 2, 1e-2)
    np.testing.assert_array_equal(actual["length"], batch["mask"].sum(1))


def test_make_map_raises_for_a_total_and_spoils_a_function_that_reads_its_padding():
    with pytest.raises(ValueError, match=r"The result has shape \(\) on a microbatch"):
        oa.make_map(lambda p, x: x.sum(), microbatch_size=2)(1.0, jnp.ones(4))
    packing = oa.Buckets(lambda x: x != 0, [8], 8, pack=True)
    mapped = oa.make_map(lambda p, x, **_: p * x / x.mean(1, keepdims=True), buckets=packing)
    assert jnp.isnan(jax.jit(mapped)(1.0, jnp.array([[4, 3, 5, 0], [1, 2, 0, 0]]))).all()
