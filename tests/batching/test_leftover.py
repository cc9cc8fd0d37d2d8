"""Under `data_axis`, rows that do not divide over the devices give the update of those rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, place, sweep

import optax_accum as oa

START, SGD = np.float32([0.5, -1.0, 2.0, 1.0, 0.3]), optax.sgd(1.0)


def rows_of(count):
    rng = np.random.default_rng(count)
    return np.int32(
        rng.integers(1, 5, (count, 6)) * (np.arange(6) < rng.integers(1, 7, (count, 1)))
    )


def values(table, x):
    return jnp.where(x > 0, jnp.sin(table[x]), 0)


def by_row(table, x):
    return values(table, x).sum(1).mean(), len(x), values(table, x)


def by_token(table, x, **segments):
    return values(table, x).sum() / (x > 0).sum(), (x > 0).sum(), values(table, x)


def with_terms(table, x):
    (a, rows, aux), (b, tokens, _) = by_row(table, x), by_token(table**2, x)
    return {"a": a, "b": b}, {"a": rows, "b": tokens}, aux


def encode(table, x):
    return (values(table, x).sum(1), values(table, x).sum()), len(x), values(table, x)


def spread(table, features):
    return jnp.var(features[0]) + (features[0][-1] * features[1]) ** 2 / 100


def buckets(**options):
    return {"buckets": oa.Buckets(lambda x: (x > 0).sum(1), (3, 6), 24, **options)}


CASES = {
    "rows": (by_row, {"microbatch_size": 4}),
    "terms": (with_terms, {"microbatch_size": 4}),
    "whole_batch": (oa.whole_batch(encode, spread, ("concat", "sum")), {"microbatch_size": 4}),
    "trimmed": (by_token, buckets()),
    "packed": (by_token, buckets(pack=True)),
}
ALL = [(name, rows, explicit) for name in CASES for rows, explicit in [(10, 0), (3, 1)]]
ALL += [("whole_batch", 17, 1), ("packed", 17, 1)]


@pytest.mark.parametrize(
    ("name", "rows", "explicit"), sweep(ALL, [*((x, 10, 0) for x in CASES), ("rows", 3, 1)])
)
def test_training_and_evaluation_need_no_padding(name, rows, explicit):
    (loss_fn, options), batch = CASES[name], rows_of(rows)

    def whole(table):
        if name == "whole_batch":
            return spread(table, encode(table, batch)[0]), rows
        return tuple(sum(jax.tree.leaves(x)) for x in loss_fn(table, batch)[:2])

    (loss, weight), grads = jax.value_and_grad(whole, has_aux=True)(jnp.array(START))
    options = options | {"data_axis": "data", "has_aux": True, "aux_reduction": "concat"}
    table = place(START, make_mesh((4,), explicit=explicit))
    new, _, m = jax.jit(oa.make_step(loss_fn, SGD, **options))(table, SGD.init(table), batch)
    assert_close(START - np.asarray(new), grads)
    for actual in (m, jax.jit(oa.make_eval_step(loss_fn, **options))(table, batch)):
        assert actual.weight == weight and actual.reason == 0
        np.testing.assert_allclose(actual.loss, loss, rtol=1e-5)
        np.testing.assert_allclose(actual.aux, values(START, batch), rtol=1e-5)
    if "buckets" in options:
        assert m.positions - m.padding == (batch > 0).sum()
