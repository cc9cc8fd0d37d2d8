"""Packing at the edges: large batches, odd lengths and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_mesh, place

import optax_accum as oa
from optax_accum._batching import shards


def total(p, x, *, segment_ids, positions):
    real = segment_ids > 0
    return p * x.mean(where=real), real.sum(), jnp.where(real, x, 0).astype(float)


def packing(width=8, lengths=lambda x: (x != 0).sum(1), **options):
    return oa.Buckets(lengths, [width], max_tokens=width, pack=True, **options)


def evaluate(buckets, loss_fn=total, **options):
    options |= {"has_aux": True, "aux_reduction": "concat"}
    return jax.jit(oa.make_eval_step(loss_fn, buckets=buckets, **options))


@pytest.mark.slow
@pytest.mark.parametrize("width", [800, 8000])
def test_thousands_of_rows_fill_no_more_packed_rows_than_they_must(width):
    lengths = np.random.default_rng(0).integers(2, 65, 4096)
    batch, tx = np.int32(np.arange(64) < lengths[:, None]), oa.accumulate(optax.sgd(1.0), 1)
    step = oa.make_step(lambda *x, **k: total(*x, **k)[:2], tx, buckets=packing(width))
    m = jax.jit(step)(1.0, tx.init(1.0), batch)[2]
    assert (m.weight, m.positions) == (lengths.sum(), -(-lengths.sum() // width) * width)


def test_the_largest_unsigned_length_is_clipped():
    buckets = packing(lengths=lambda x: jnp.array([2**32 - 1, 2], jnp.uint32))
    assert evaluate(buckets)(1.0, jnp.array([[1, 1, 1, 1], [1, 1, 0, 0]])).weight == 6


def test_a_rejected_evaluation_is_nan_throughout():
    def by_tokens(p, x, **keywords):
        return p * x.mean(where=x != 0), (x != 0).sum(), x.astype(float)

    result = evaluate(packing(), by_tokens)(1.0, jnp.array([[0, 0, 1, 2], [3, 4, 5, 6]]))
    assert np.isnan([result.loss, result.weight, *result.aux.ravel()]).all()


@pytest.mark.parametrize("size, moves", [(1, True), (64, False)])
def test_the_values_that_come_back_count_towards_the_limit_for_moving(size, moves, monkeypatch):
    def loss_fn(p, x, **keywords):
        loss, weight, values = total(p, x, **keywords)
        return loss, weight, jnp.repeat(values[..., None], size, -1)

    monkeypatch.setattr(shards, "MOST_BYTES", 4096)
    tx, mesh = optax.sgd(1.0), make_mesh((4,))
    options = {"has_aux": True, "aux_reduction": "concat", "data_axis": "data"}
    step = jax.jit(oa.make_step(loss_fn, tx, buckets=packing(), **options))
    batch = np.int32(np.arange(8) < np.array([8, 8, 0, 0, 8, 8, 0, 0])[:, None])
    m = step(place(jnp.ones(()), mesh), tx.init(1.0), place(batch, mesh, "data"))[2]
    assert m.positions == (32 if moves else 64)


def test_the_advice_for_a_vector_of_each_row_works():
    def loss_fn(p, rows, **keywords):
        return total(p, rows["x"] * rows["vector"].sum(-1), **keywords)

    x, vector = jnp.array([[1, 2, 0, 0], [3, 0, 0, 0]]), jnp.arange(16.0).reshape(2, 8)
    step = evaluate(packing(lengths=lambda rows: rows["x"] != 0), loss_fn)
    with pytest.raises(ValueError, match=r"jnp.expand_dims\(x, 1\)"):
        step(1.0, {"x": x, "vector": vector})
    actual = step(1.0, {"x": x, "vector": jnp.expand_dims(vector, 1)}).aux
    np.testing.assert_array_equal(actual, x * vector.sum(1, keepdims=True))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="no positions along axis 1"):
        evaluate(packing())(1.0, jnp.ones((2, 0)))
    with pytest.raises(ValueError, match=r"batch\['step'\] has none"):
        evaluate(packing())(1.0, {"x": jnp.ones((2, 4)), "step": 3})
    with pytest.raises(TypeError, match="pack='no'"):
        oa.Buckets(len, [8], 8, pack="no")
    with pytest.raises(TypeError, match="`mesh` is a list"):
        oa.shard_parameters(jnp.ones(8), jax.devices(), "data")
