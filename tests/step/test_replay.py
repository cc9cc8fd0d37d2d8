import chex
import numpy as np
import pytest
from helpers import (
    INF,
    assert_close,
    make_batch,
    make_params,
    momentum,
    run_step,
)

import optax_accum as oa


def scaled(scale, **config):
    return oa.accumulate(oa.dynamic_loss_scale(momentum(), oa.LossScaleConfig(scale, **config)), 2)


def test_replay_applies_the_update_that_a_low_enough_scale_would_have_given():
    batch = make_batch(6)
    params, _, m = run_step(scaled(2.0**24), batch, max_replays=20)
    actual = float(m.precision.loss_scale)
    assert m.outcome == oa.Outcome.APPLIED
    assert m.replays == m.precision.total_skipped == 24 - np.log2(actual) > 0
    assert (m.accumulation.total_micro_batches, int(m.lifetime_weight)) == (2, batch["mask"].sum())
    assert run_step(scaled(2 * actual), batch)[2].outcome == oa.Outcome.NONFINITE
    assert_close(params, run_step(scaled(actual), batch)[0], 1e-6, start=make_params())


@pytest.mark.parametrize(("floor", "replays"), [(1.0, 3), (512.0, 1)])
def test_replay_is_bounded_and_stops_at_the_floor(floor, replays):
    batch = make_batch(4)
    batch["x"][0] = INF
    params, _, m = run_step(scaled(1024.0, min_scale=floor), batch, max_replays=3)
    assert (m.outcome, m.replays) == (oa.Outcome.NONFINITE, replays)
    chex.assert_trees_all_equal(params, make_params())
