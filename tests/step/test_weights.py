"""The weight that a loss returns is used as given, by the step, evaluation and `check_loss`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    data_parallel,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    place,
    take,
)

import optax_accum as oa

SGD, RNG = optax.sgd(1.0), np.random.default_rng(0)
LENGTHS = np.array([3, 16, 0, 2, 9, 1, 4, 4, 16, 2, 3, 1, 7, 4, 2, 12, 3, 5])
BATCH = {
    "x": np.float32(RNG.normal(size=(18, 16))),
    "mask": np.arange(16) < LENGTHS[:, None],
    "importance": np.float32(RNG.uniform(0.1, 2, 18)),
    "temperature": np.full(18, 0.7, "f4"),
}
START = np.float32([1.0, 0.3])
TABLE = np.float32(RNG.normal(size=(16, 16)))


def errors(params, rows):
    return jnp.sin(params[0] * rows["x"] + params[1])


def assert_whole_batch(loss_fn, **options):
    (loss, weight), grads = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(START, BATCH)
    new, _, m = jax.jit(oa.make_step(loss_fn, SGD, **options))(START, SGD.init(START), BATCH)
    result = jax.jit(oa.make_eval_step(loss_fn, **options))(START, BATCH)
    assert_close(START - new, grads)
    np.testing.assert_allclose([m.loss, result.loss], loss, rtol=2e-5)
    np.testing.assert_allclose([m.weight, result.weight], weight, rtol=1e-6)
    assert m.reason == result.reason == 0


# Each takes the values and their mask, and is a mean over the mask.
TOKEN_MEANS = {
    "where": lambda x, m: x.mean(where=m),
    "a floor": lambda x, m: (x * m).sum() / jnp.maximum(m.sum(), 1),
    "a guard": lambda x, m: jnp.where(m.any(), (x * m).sum() / jnp.where(m.any(), m.sum(), 1), 0),
    "a branch": lambda x, m: jax.lax.cond(m.any(), lambda: (x * m).sum() / m.sum(), lambda: 0.0),
    "average": lambda x, m: jnp.average(x, weights=m / m.size),
    "two means": lambda x, m: (x * m).mean() / m.mean(),
    "scaled shares": lambda x, m: (x * m / m.mean()).mean(),
}


@pytest.mark.parametrize("name", TOKEN_MEANS)
def test_any_way_to_write_a_token_mean_gives_the_whole_batchs_update(name):
    def loss_fn(params, rows):
        mean = TOKEN_MEANS[name](errors(params, rows), rows["mask"])
        return mean + (params**2).sum(), rows["mask"].sum()

    assert_whole_batch(loss_fn, microbatch_size=4)


@jax.custom_vjp
def token_mean(values, mask):
    return values.mean(where=mask)


token_mean.defvjp(
    lambda values, mask: (token_mean(values, mask), mask),
    lambda mask, g: (g * mask / mask.sum(), None),
)


@jax.jit
def layer_with_a_table(x):
    return x @ TABLE


def mean_of_column_means(params, rows):
    return errors(params, rows).mean(0).mean(), len(rows["x"])


def normalized_importances(params, rows):
    weights = rows["importance"]
    shares = weights / weights.cumsum()[-1]
    return jnp.average(errors(params, rows).mean(1), weights=shares), weights.sum()


def custom_mean_over_a_temperature(params, rows):
    mean = token_mean(errors(params, rows), rows["mask"])
    return mean / rows["temperature"].mean(), rows["mask"].sum()


def jitted_layer(params, rows):
    return layer_with_a_table(errors(params, rows)).mean(where=rows["mask"]), rows["mask"].sum()


def long_python_loop(params, rows):
    loss, mean = 0.0, errors(params, rows).mean()
    for _ in range(400):
        loss += mean
    return loss, len(rows["x"])


UNUSUAL = [mean_of_column_means, normalized_importances, custom_mean_over_a_temperature]
UNUSUAL += [jitted_layer, long_python_loop]


@pytest.mark.parametrize("loss_fn", UNUSUAL)
def test_a_correct_loss_in_an_unusual_form_gives_the_whole_batchs_update(loss_fn):
    assert_whole_batch(loss_fn, microbatch_size=16)


def test_a_constant_divisor_that_equals_a_width_is_no_count():
    def dr_grpo(params, rows):
        return (errors(params, rows) * rows["mask"]).sum() / 16 / len(rows["x"]), len(rows["x"])

    assert_whole_batch(dr_grpo, buckets=oa.Buckets(lambda rows: rows["mask"].sum(1), (4, 16), 64))


def weighted_by_rows(params, rows):
    """A token mean with the wrong weight."""
    return errors(params, rows).mean(where=rows["mask"]), len(rows["x"])


def floor_above_the_weight(params, rows):
    weights = rows["mask"] / 25
    mean = (errors(params, rows) * weights).sum() / jnp.maximum(weights.sum(), 1)
    return mean + (params**2).sum(), weights.sum()


@pytest.mark.parametrize("loss_fn", [weighted_by_rows, floor_above_the_weight])
def test_the_step_and_a_loop_combine_microbatches_by_the_returned_weights(loss_fn):
    tx, parts = oa.accumulate(SGD, 3), [take(BATCH, slice(n, None, 3)) for n in range(3)]
    results = [jax.value_and_grad(loss_fn, has_aux=True)(START, part) for part in parts]
    losses, weights = zip(*(x for x, _ in results))
    expected = np.average([grads for _, grads in results], axis=0, weights=weights)

    state = tx.init(START)
    for (_, weight), grads in results:
        updates, state = tx.update(grads, state, weight=weight)
    new, _, m = jax.jit(oa.make_step(loss_fn, tx))(START, tx.init(START), BATCH)
    result = jax.jit(oa.make_eval_step(loss_fn, microbatch_size=6))(START, BATCH)
    assert_close(-np.asarray(updates), expected)
    assert_close(np.asarray(START - new), expected)
    np.testing.assert_allclose([m.loss, result.loss], np.average(losses, weights=weights), 1e-5)


@pytest.mark.parametrize("way", ["data_axis", "shard_map"])
def test_devices_combine_by_the_returned_weights_too(way):
    def loss_fn(params, rows):
        return mean_loss(params, rows)[0], len(rows["x"])

    start, mesh, batch = make_params(), make_mesh((4,)), make_batch(16)
    tx = oa.accumulate(SGD, 1, axis_name="data" if way == "shard_map" else None)
    step = oa.make_step(loss_fn, tx, data_axis="data" if way == "data_axis" else None)
    step = jax.jit(step) if way == "data_axis" else data_parallel(step, mesh)
    new = step(*place((start, tx.init(start)), mesh), batch)[0]

    def mean_of_means(params):
        return sum(loss_fn(params, take(batch, slice(n, n + 4)))[0] for n in range(0, 16, 4)) / 4

    expected = optax.tree.sub(start, jax.jit(jax.grad(mean_of_means))(start))
    assert_close(jax.device_get(new), expected, start=start)


def test_check_loss_passes_the_right_weight_and_names_the_wrong_one():
    rows = take(BATCH, slice(3, 11))
    assert oa.check_loss(mean_of_column_means, START, rows).error < 1e-5
    with pytest.raises(AssertionError, match="the weight counts something other"):
        oa.check_loss(weighted_by_rows, START, rows)


def test_the_loss_is_traced_once_and_runs_in_one_loop():
    calls = []
    step = oa.make_step(lambda *x: calls.append(1) or weighted_by_rows(*x), SGD, microbatch_size=2)
    text = str(jax.make_jaxpr(step)(START, SGD.init(START), BATCH))
    assert (len(calls), text.count("scan[")) == (1, 1)
