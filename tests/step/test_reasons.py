"""`m.reason` names each cause, and a `History` counts them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_accum as oa
from optax_accum.history import History

TX, ROWS = oa.accumulate(optax.sgd(1.0), 2), jnp.array([[1, 2, 0, 0], [3, 0, 0, 0]] * 2)
LEFT_PADDED = jnp.array([[0, 0, 1, 2], [0, 3, 4, 5]])


def mean(p, x, **segments):
    return p * x.mean(where=x != 0), (x != 0).sum()


def by_width(p, x):
    return p * x.mean(), x.size


def across_borders(p, x, **segments):
    pairs = (x[:, 1:] != 0) & (x[:, :-1] != 0)
    return p * x[:, 1:].mean(where=pairs), pairs.sum()


def buckets(**options):
    return {
        "buckets": oa.Buckets(lambda x: (x != 0).sum(1), [4] if options else [2, 4], 8, **options)
    }


# The loss, the batch, the options, and the gradient if the batch is not rejected.
CASES = {
    "NONE": (mean, ROWS, buckets(pack=True), 2.0),
    "INVALID_WEIGHT": (lambda p, x: (p, 2 - x.max()), ROWS, {"microbatch_size": 1}, None),
    "WRONG_LENGTHS": (mean, ROWS[:, ::-1], buckets(pack=True), None),
    "FILLING_COUNTS": (
        lambda p, x, **_: (p * x.mean(), (x == x).sum()),
        ROWS,
        buckets(pack=True),
        None,
    ),
    "UNTRIMMED": (by_width, ROWS, buckets(), 0.75),
    "UNPACKED": (across_borders, jnp.array([[1, 2, 0, 0], [3, 4, 0, 0]]), buckets(pack=True), 3.0),
}


@pytest.mark.parametrize("name", CASES)
def test_training_and_evaluation_say_why(name):
    loss_fn, batch, options, gradient = CASES[name]
    params, _, m = jax.jit(oa.make_step(loss_fn, TX, **options))(1.0, TX.init(1.0), batch)
    result = jax.jit(oa.make_eval_step(loss_fn, **options))(1.0, batch)
    assert oa.Reason(m.reason).name == oa.Reason(result.reason).name == name
    assert params == 1 - (gradient or 0) and m.flat()["reason"] == oa.Reason[name]
    np.testing.assert_allclose([m.loss, result.loss], gradient or np.nan)


def test_a_loss_with_terms_cannot_join_an_open_window():
    step = jax.jit(oa.make_step(lambda p, x: ({"a": p * x.mean()}, {"a": len(x)}), TX))
    params, state, m = step(1.0, TX.update(5.0, TX.init(1.0), weight=1)[1], ROWS)
    assert params == 1 and m.reason == oa.Reason.OPEN_WINDOW
    assert "flush first" in f"{oa.Reason(m.reason)}" and oa.flush(TX, state)[0] == -5


def test_merged_evaluations_keep_the_gravest_reason():
    evaluate = jax.jit(oa.make_eval_step(across_borders, **buckets(pack=True)))
    slow, rejected = (evaluate(1.0, x) for x in (CASES["UNPACKED"][1], LEFT_PADDED))
    assert (slow + rejected).reason == (rejected + slow).reason == oa.Reason.WRONG_LENGTHS


def test_a_history_counts_each_and_stores_the_counts():
    step, history = jax.jit(oa.make_step(across_borders, TX, **buckets(pack=True))), History()
    for batch in (LEFT_PADDED, CASES["UNPACKED"][1], LEFT_PADDED):
        history.record(step(1.0, TX.init(1.0), batch)[2])
    for kept in (
        history,
        History.from_bytes(history.to_bytes()),
        pickle.loads(pickle.dumps(history)),
    ):
        assert kept.report().reasons == {oa.Reason.WRONG_LENGTHS: 2, oa.Reason.UNPACKED: 1}
    assert "In 2 calls: The batch was rejected" in " ".join(str(history.report()).split())


def test_a_history_with_a_reason_that_is_no_longer_given_still_opens():
    m = jax.jit(oa.make_step(mean, TX))(1.0, TX.init(1.0), ROWS)[2]
    history = History()
    history.record(m.replace(reason=jnp.int32(5)))
    report = History.from_bytes(history.to_bytes()).report()
    assert report.reasons == {oa.Reason.LABEL_AFTER_GAP: 1} and "closes such gaps" in " ".join(
        str(report).split()
    )
