import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    data_parallel,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    place,
    run_step,
)

import optax_accum as oa

SGD = optax.sgd(1.0)


def test_aux_is_reduced_as_asked_and_padding_takes_no_part():
    def loss_fn(params, batch):
        loss, tokens = mean_loss(params, batch)
        aux = {"half": 0.5, "loss": loss, "tokens": tokens, "top": {"x": -1.0 * tokens}}
        return loss, tokens, aux

    reductions = {"half": "mean", "loss": "mean", "tokens": "sum", "top": "max"}
    options = {"has_aux": True, "aux_reduction": reductions}
    batch, params = make_batch(8, lengths=[9, 0, 2, 3] * 2), make_params()
    tx = oa.accumulate(SGD, 2, axis_name="data")
    on_four = data_parallel(oa.make_step(loss_fn, tx, **options), make_mesh((4,)))(
        params, tx.init(params), batch
    )
    for m, top in [
        (run_step(oa.accumulate(SGD, 4), batch, loss_fn, **options)[2], -4),
        (on_four[2], -2),
    ]:
        assert (m.aux["half"], m.aux["tokens"], m.flat()["aux/top/x"]) == (0.5, 28, top)
        assert m.aux["loss"] == pytest.approx(mean_loss(params, batch)[0])


def running_mean_loss(param, rows, model_state):
    weight = (rows != 0).sum()
    new = {"mean": 0.5 * model_state["mean"] + 0.5 * rows.sum() / weight, "n": model_state["n"] + 1}
    return param * rows.sum(), weight, new


def test_model_state_is_carried_past_padding_and_kept_from_a_skipped_window():
    tx, start = oa.accumulate(oa.skip_spikes(SGD), 3), {"mean": 0.0, "n": 0}
    step = jax.jit(oa.make_step(running_mean_loss, tx))
    assert step(0.0, tx.init(0.0), jnp.array([4.0, 0, 8]), model_state=start)[3] == {
        "mean": 5,
        "n": 2,
    }
    assert step(0.0, tx.init(0.0), jnp.array([4.0, INF, 8]), model_state=start)[3] == start


def test_model_state_is_merged_over_devices_by_weight():
    tx = oa.accumulate(SGD, 1, axis_name="data")
    step = oa.make_step(running_mean_loss, tx)
    merged = data_parallel(
        lambda *args: step(*args, model_state={"mean": 0.0, "n": 0}), make_mesh((3,))
    )
    assert merged(0.0, tx.init(0.0), jnp.array([2.0, 2, 8, 0, 0, 0]))[3] == {"mean": 2, "n": 1}


def aux_of(values, reduction):
    tx = oa.accumulate(SGD, len(values))
    step = oa.make_step(lambda p, x: (p, 1, {"x": x[0]}), tx, has_aux=True, aux_reduction=reduction)
    return jax.jit(step)(0.0, tx.init(0.0), values)[2].aux["x"].item()


@pytest.mark.parametrize(
    ("values", "reduction", "expected"),
    [
        (np.float32([1, 5]), {"x": jnp.max}, 5),
        (np.float32([1, 5]), np.sum, 6),
        (np.float32([1, 5]), lambda aux: {"x": "max"}, 5),
        (np.float32([3, 1, 5]), "min", 1),
        (np.int32([4, -(2**31)]), {"x": jnp.min}, -(2**31)),
        (np.uint8([7, 2]), "min", 2),
        (np.int32([1.5e9, 1.5e9]), "sum", 3e9),
        (np.int32([2**31 - 1, -(2**31), 6]), "sum", 5),
        (np.uint32([3e9, 3e9]), "sum", 6e9),
        (np.int8([100, 100]), "sum", 200),
        (np.float16([6e4, 6e4]), "sum", 12e4),
    ],
)
def test_a_reduction_is_the_one_asked_for_and_does_not_wrap(values, reduction, expected):
    assert aux_of(values, reduction) == expected


@pytest.mark.parametrize("reduction", [{"x": jnp.std}, jnp.std, lambda aux: {"x": jnp.std}])
def test_any_other_function_as_a_reduction_raises(reduction):
    with pytest.raises(ValueError, match="'mean', 'sum', 'max' or 'min'"):
        aux_of(np.ones(2), reduction)


def test_the_least_value_leaves_out_padding_and_merges():
    def loss_fn(p, x):
        return p, (x != 0).sum(), x.min()

    evaluate = oa.make_eval_step(loss_fn, microbatch_size=1, has_aux=True, aux_reduction="min")
    assert sum(evaluate(1.0, jnp.array(x)) for x in ([4.0, 0.0], [0.0], [3.0, 5.0])).aux == 3


def test_a_key_in_the_model_state_goes_on_over_devices():
    def loss_fn(param, rows, model_state):
        return param * rows.sum(), 1, {"rng": jax.random.split(model_state["rng"])[0]}

    tx, key = oa.accumulate(SGD, 2, axis_name="data"), jax.random.key(3)
    step = data_parallel(
        lambda *args: oa.make_step(loss_fn, tx)(*args, model_state={"rng": key}), make_mesh((2,))
    )
    assert (
        step(0.0, tx.init(0.0), jnp.ones(4))[3]["rng"]
        == jax.random.split(jax.random.split(key)[0])[0]
    )


@pytest.mark.parametrize("devices", ["one", "auto", "explicit", "shard_map"])
def test_concat_gives_each_rows_value_in_the_order_of_the_batch(devices):
    def loss_fn(param, rows):  # Some microbatches have no weight, and their rows come back too.
        return (
            param * rows.sum(),
            (rows > 16).sum(),
            {"twice": 2 * rows[:, None], "odd": rows % 2 == 1},
        )

    tx = oa.accumulate(SGD, 3, axis_name="data" if devices == "shard_map" else None)
    step, rows = oa.make_step(loss_fn, tx, has_aux=True, aux_reduction="concat"), jnp.arange(20)
    if devices == "shard_map":
        step = data_parallel(step, make_mesh((4,)))
    elif devices != "one":
        rows = place(rows, make_mesh((4,), explicit=devices == "explicit"), "data")
    with jax.set_mesh(rows.sharding.mesh) if devices == "explicit" else contextlib.nullcontext():
        aux = jax.jit(step)(0.0, tx.init(0.0), rows)[2].aux
    assert aux["twice"].tolist() == [[2 * n] for n in range(20)]
    assert aux["odd"].tolist() == [False, True] * 10


def trace_aux(aux, **options):
    tx = oa.accumulate(SGD, 2)
    step = oa.make_step(lambda p, x: (p, 1, {"x": aux(x)}), tx, has_aux=True, **options)
    return jax.eval_shape(step, 0.0, tx.init(0.0), jnp.ones(6))[2].aux["x"].shape


@pytest.mark.filterwarnings("error")
def test_a_mean_over_unrelated_rows_raises_and_a_coincidence_does_not():
    with pytest.raises(ValueError, match=r"aux\['x'\] has one entry for each row"):
        trace_aux(lambda x: x)
    assert trace_aux(lambda x: jnp.full(3, x.sum())) == trace_aux(lambda x: x.reshape(3)) == (3,)


def test_concat_raises_for_what_is_not_per_row():
    with pytest.raises(ValueError, match=r"aux\['x'\] has shape \(\) on a microbatch of 3 rows"):
        trace_aux(jnp.sum, aux_reduction="concat")


def test_an_integer_needs_its_reduction_named():
    with pytest.raises(TypeError, match=r"aux\['x'\] is int32.*aux_reduction='sum'"):
        trace_aux(lambda x: (x > 0).sum())
