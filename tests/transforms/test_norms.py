import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    NAN,
    feed,
    flatten,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    micro_step,
    place,
)

import optax_accum as oa

LABELS = {"body": "lower", "head": "a top"}
INJECTED = optax.inject_hyperparams(optax.sgd)


def after(tx, steps=1, params=None):
    params = make_params() if params is None else params
    state = tx.init(params)
    for _ in range(steps):
        _, state = jax.jit(tx.update)(params, state, params)
    return oa.metrics(state)


@pytest.mark.parametrize("sharded", [False, True])
def test_norms_equal_numpys_under_a_loss_scale(sharded):
    params, batch = make_params(), make_batch(4)
    (loss, _), grads = jax.value_and_grad(mean_loss, has_aux=True)(params, batch)
    inner = oa.track_norms(optax.chain(optax.clip(0.01), optax.sgd(0.5)), LABELS)
    tx = oa.accumulate(oa.dynamic_loss_scale(inner, compute_dtype=jnp.float32), 1)
    placed = place(params, make_mesh((4,)), "data") if sharded else params
    m = oa.metrics(jax.jit(micro_step(tx))(placed, tx.init(placed), batch)[1])

    def norms(tree):
        return [np.linalg.norm(flatten(tree[part])) for part in ("head", "body")]

    assert (m.group_names, m.step.step, m.step.timestamp) == (("a top", "lower"), 1, None)
    updates = jax.tree.map(lambda g: 0.5 * np.clip(g, -0.01, 0.01), grads)
    expected = [norms(grads), norms(params), norms(updates)]
    np.testing.assert_allclose(m.step[2:5], expected, rtol=1e-5)
    assert m.step.loss == pytest.approx(loss)


def test_half_precision_leaves_do_not_overflow():
    m = after(oa.track_norms(optax.identity()), params=jnp.full(100, 3000, jnp.float16))
    assert (m.step.gradient_norms.dtype, m.step.gradient_norms) == (jnp.float32, 30000)


@pytest.mark.parametrize(
    "inner",
    [
        oa.dynamic_loss_scale(oa.track_norms(optax.sgd(1.0), learning_rates=1.0)),
        oa.track_norms(oa.skip_spikes(optax.sgd(1.0)), learning_rates=1.0),
    ],
)
def test_only_an_applied_update_changes_the_record(inner):
    calls = [(g, w, {"value": 1.0}) for g, w in [(1, 1), (3, 1), (INF, 1), (1, 1), (1, 0), (1, 0)]]
    records = [oa.metrics(state).step for state in feed(oa.accumulate(inner, 2), calls)[1]]
    assert [record.step for record in records[:2]] == [0, 1]
    chex.assert_trees_all_equal(*records[1:])


@pytest.mark.parametrize(
    ("groups", "names"),
    [
        (None, ("all",)),
        (oa.by_path, ("body/b", "body/w", "head")),
        (lambda p: oa.by_path(p, depth=1), ("body", "head")),
        ({"body": {"w": 10, "b": 2}, "head": 10}, ("2", "10")),
    ],
)
def test_groups_come_in_sorted_order(groups, names):
    m = after(oa.track_norms(optax.identity(), groups))
    assert m.group_names == names
    assert np.linalg.norm(m.step.update_norms) == pytest.approx(
        np.linalg.norm(flatten(make_params()))
    )


@pytest.mark.parametrize(
    ("inner", "rates", "expected"),
    [
        (optax.sgd(0.5), None, [NAN, NAN]),
        (optax.sgd(0.5), 0.5, [0.5, 0.5]),
        (optax.sgd(0.5), lambda step: step + 1.0, [3, 3]),
        (optax.sgd(0.5), {"lower": lambda step: step + 1.0}, [NAN, 3]),
        (optax.chain(optax.clip(1.0), INJECTED(lambda step: step + 1.0)), None, [3, 3]),
        (optax.partition({"a top": INJECTED(0.5), "lower": INJECTED(2.0)}, LABELS), None, [0.5, 2]),
        (
            optax.partition({"a top": optax.sgd(0.5), "lower": INJECTED(2.0)}, LABELS),
            None,
            [NAN, 2],
        ),
        (optax.partition({"x": INJECTED(2.0)}, "x"), None, [NAN, NAN]),
        (optax.masked(INJECTED(2.0), {"body": True, "head": False}), None, [NAN, NAN]),
        (optax.chain(INJECTED(0.5), INJECTED(2.0)), None, [NAN, NAN]),
    ],
)
def test_rates_are_the_third_updates_and_never_guessed(inner, rates, expected):
    m = after(oa.track_norms(inner, LABELS, rates), steps=3)
    np.testing.assert_array_equal(m.step.learning_rates, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": {"nose": "a"}}, "`groups` does not fit"),
        ({"groups": {"body": 1, "head": "a"}}, "labels that sort"),
        ({"groups": LABELS, "learning_rates": {"top": 0.1}}, "names the group 'top'"),
        ({"learning_rates": [0.1, 0.2]}, "a schedule or a dict"),
    ],
)
def test_bad_arguments_raise_at_init(arguments, message):
    with pytest.raises(ValueError, match=message):
        oa.track_norms(optax.identity(), **arguments).init(make_params())
