"""Trimming gives the padded batch's result, or is loud, whatever `lengths` says."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import data_parallel, make_mesh, sweep

import optax_accum as oa

TX = oa.accumulate(optax.identity())


def over_tokens(p, batch):
    tokens = batch["tokens"]
    return (p * tokens).mean(where=tokens != 0), (tokens != 0).sum()


def over_rows(p, batch):
    return (p * batch["tokens"]).sum() / len(batch["tokens"]), len(batch["tokens"])


def count(batch):
    tokens = batch["tokens"]
    return (tokens != 0).reshape(*tokens.shape[:2], -1).any(2).sum(1)


def results(buckets, loss_fn=over_tokens):
    train = oa.make_step(loss_fn, TX, buckets=buckets)
    evaluate = oa.make_eval_step(loss_fn, buckets=buckets)

    @jax.jit
    def both(batch):
        new, _, m = train(jnp.ones(()), TX.init(jnp.ones(())), batch)
        result = evaluate(1.0, batch)
        return jnp.array([[new - 1, m.loss, m.weight], [result.loss, result.loss, result.weight]])

    return both


def assert_padded(actual, batch, loss_fn=over_tokens):
    loss, weight = loss_fn(1.0, batch)
    np.testing.assert_allclose(actual, [[loss, loss, weight]] * 2, rtol=1e-5)


@pytest.mark.parametrize("loss_fn", [over_tokens, over_rows])
def test_padding_on_both_sides(loss_fn):
    batch = {"tokens": np.array([[0, 5, 7, 0], [0, 1, 3, 0]])}
    assert_padded(results(oa.Buckets(count, (2, 4), 4), loss_fn)(batch), batch, loss_fn)


def test_answers_in_groups():
    tokens = np.zeros((2, 4, 8), int)
    tokens[..., 0] = [1, 2, 3, 4]
    run = results(oa.Buckets(lambda batch: jnp.ones(len(batch["tokens"]), int), (2, 8), 8))
    with pytest.raises(ValueError, match=r"shape \(2, 4, 8\), and the widths \(2, 8\) fit a later"):
        run({"tokens": tokens})
    assert run({"tokens": np.float32(tokens)}).tolist() == [[2.5, 2.5, 8]] * 2


LENGTHS = {
    "a count": count,
    "too short": lambda batch: count(batch) - 2,
    "halved": lambda batch: count(batch) // 2,
    "zero": lambda batch: 0 * count(batch),
    "stored, at random": lambda batch: batch["length"],
    "for one width only": lambda batch: (batch["tokens"].reshape(12, 8, -1) != 0).any(2).sum(1),
}


@pytest.mark.parametrize("seed", sweep(range(18), quick=range(6)))
def test_any_rank_padding_and_lengths_give_the_padded_batchs_result(seed):
    rng = np.random.default_rng(seed)
    shape = (12, 8, *rng.integers(1, 4, (seed + seed // 6) % 3))
    widths = (*rng.choice(np.arange(1, 8), 2, replace=False), 8)
    trim = None if rng.random() < 0.7 else lambda b, w: b | {"tokens": b["tokens"][:, -w:]}
    run = results(oa.Buckets([*LENGTHS.values()][seed % 6], widths, rng.integers(8, 33), trim))
    for side in ["left", "right", "both", "holes"] * 10:
        lengths = rng.integers(0, rng.integers(2, 10), 12) | (np.arange(12) == 0)
        lengths = np.minimum(lengths, 8)
        starts = {"left": 8 - lengths, "right": 0 * lengths}.get(side, rng.integers(0, 9 - lengths))
        real = (np.arange(8) >= starts[:, None]) & (np.arange(8) < (starts + lengths)[:, None])
        real = rng.permuted(real, axis=1) if side == "holes" else real
        tokens = rng.integers(1, 9, shape) * real.reshape(12, 8, *[1] * (len(shape) - 2))
        batch = {"tokens": tokens, "length": rng.integers(0, 9, 12)}
        assert_padded(run(batch), batch)


def test_devices_agree_to_trim_nothing():
    tx = oa.accumulate(optax.identity(), axis_name="data")
    step = oa.make_step(
        over_tokens, tx, buckets=oa.Buckets(LENGTHS["stored, at random"], (2, 4), 4)
    )
    tokens = np.array([[1, 0, 0, 0]] * 3 + [[1, 2, 3, 4]])
    batch, params = {"tokens": tokens, "length": np.ones(4, int)}, jnp.ones(())
    _, _, m = data_parallel(step, make_mesh((2,)))(params, tx.init(params), batch)
    assert (m.loss, m.weight) == (pytest.approx(13 / 7), 7)


@pytest.mark.parametrize("left", [False, True])
def test_a_short_answer_that_lies_beyond_the_longest_is_not_truncated(left):
    def loss_fn(p, x):  # Its weight counts rows, and so cannot show the cut.
        return p * x.sum((1, 2)).mean(), len(x), x.size

    def trim(x, width):
        return x[:, :, -width:] if left else x[:, :, :width]

    batch = np.zeros((2, 2, 8), np.float32)
    batch[:, 0, :2], batch[0, 1, 5] = 1, 7
    buckets = oa.Buckets(lambda x: (x != 0).sum(2).max(1), (2, 8), 2, trim)
    evaluate = oa.make_eval_step(loss_fn, buckets=buckets, has_aux=True, aux_reduction="sum")
    result = jax.jit(evaluate)(1.0, batch[:, :, ::-1] if left else batch)
    assert (result.loss, result.aux) == (5.5, batch.size)
