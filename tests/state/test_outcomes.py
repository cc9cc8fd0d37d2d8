"""Unless the outcome is APPLIED, no parameter and no state of the optimizer has moved."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import INF, NAN, feed, outcomes

import optax_accum as oa

MEAN, ADAM, CLIP = optax.identity(), optax.adam(0.1), optax.clip(1.0)


def scaler(inner):
    return oa.dynamic_loss_scale(inner, oa.LossScaleConfig(1.0))


def beside(a, b):
    return optax.partition({"a": a, "b": b}, {"a": "a", "b": "b"})


NESTINGS = {
    "after a scaler": oa.accumulate(optax.chain(scaler(CLIP), ADAM), 1),
    "after a spike guard": oa.accumulate(optax.chain(oa.skip_spikes(CLIP), ADAM), 1),
    "after apply_if_finite": oa.accumulate(optax.chain(optax.apply_if_finite(CLIP, 9), ADAM), 1),
    "before a guard": oa.accumulate(optax.chain(optax.scale_by_adam(), oa.skip_spikes(MEAN)), 1),
    "beside a guard": oa.accumulate(beside(oa.skip_spikes(ADAM), ADAM), 1),
    "two guards": oa.accumulate(beside(oa.skip_spikes(ADAM), oa.skip_spikes(ADAM)), 1),
    "beside norms": oa.accumulate(beside(oa.skip_spikes(ADAM), oa.track_norms(ADAM)), 1),
    "in track_norms": oa.track_norms(optax.chain(oa.skip_spikes(CLIP), ADAM)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_skipped_gradient_is_as_if_it_never_came(nesting):
    tx = NESTINGS[nesting]
    step = jax.jit(lambda *args: oa.apply_gradients(tx, *args, weight=1))

    def run(*calls):
        params, seen = {"a": jnp.zeros(()), "b": jnp.zeros(())}, []
        state = tx.init(params)
        for a, b in calls:
            params, state = step({"a": a, "b": b}, state, params)
            seen.append(state)
        step_number = oa.metrics(state).step and oa.metrics(state).step.step
        return params, step_number, outcomes(seen)

    *ours, seen = run((1.0, 0.5), (INF, 0.3), (0.25, -1.0))
    assert seen == ["APPLIED", "NONFINITE", "APPLIED"]
    assert ours == list(run((1.0, 0.5), (0.25, -1.0))[:2])


def test_when_apply_if_finite_gives_up_the_outcome_says_so():
    updates, states = feed(
        oa.accumulate(optax.apply_if_finite(optax.sgd(1.0), 1), 1), [(NAN, 1)] * 3
    )
    np.testing.assert_array_equal(updates, [0, NAN, NAN])
    assert outcomes(states) == ["NONFINITE", "APPLIED", "APPLIED"]
    assert oa.metrics(states[-1]).accumulation.total_updates == 2


@pytest.mark.parametrize(
    ("tx", "weight"),
    [
        (scaler(oa.accumulate(ADAM, 2)), 4096),
        (scaler(optax.chain(MEAN, oa.accumulate(ADAM, 2))), 2048),
        (oa.accumulate(ADAM, 2, drop_nonfinite=True), 2048),
    ],
)
def test_a_sum_that_overflows_is_skipped_though_each_part_is_finite(tx, weight):
    updates, states = feed(tx, [(1e35, weight)] * 2 + [(1, 1)] * 2)
    assert outcomes(states)[1::2] == ["NONFINITE", "APPLIED"]
    assert updates == [0, 0, 0, pytest.approx(-0.1, rel=1e-4)]


def test_a_transformation_before_a_window_still_sees_every_microbatch():
    tx = scaler(optax.chain(optax.scale_by_schedule(lambda n: n + 1), oa.accumulate(MEAN, 2)))
    assert feed(tx, [(1, 1), (1, 1)])[0] == [0, 1.5]


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(scaler(CLIP), ADAM),
        optax.named_chain(("window", oa.accumulate(MEAN, 2)), ("adam", ADAM)),
        scaler(optax.chain(oa.accumulate(MEAN, 2), ADAM)),
        beside(oa.skip_spikes(ADAM), ADAM),
        optax.apply_if_finite(oa.accumulate(ADAM, 2), 9),
    ],
)
def test_apply_gradients_holds_back_an_optimizer_outside_the_wrappers(tx):
    start = {"a": 0.0, "b": 0.0}
    params, state = start, tx.init(start)
    for grad in (INF, INF, 1.0, 1.0)[: 3 + bool(optax.tree.get_all_with_path(state, "window"))]:
        grads = {"a": grad, "b": 1.0}
        params, state = oa.apply_gradients(tx, grads, state, params, weight=1)
    chex.assert_trees_all_close(params, {"a": -0.1, "b": -0.1}, rtol=1e-4)


@pytest.mark.filterwarnings("error")
def test_what_has_no_state_and_the_users_own_tuple_are_allowed():
    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    tx = optax.chain(beside(oa.accumulate(ADAM, 2), optax.set_to_zero()), optax.sgd(1.0))
    chex.assert_equal(oa.metrics((tx.init(params), params)).outcome, oa.Outcome.EMPTY)
