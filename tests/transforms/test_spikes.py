import chex
import jax
import numpy as np
import optax
import pytest
from helpers import INF, NAN, feed, make_batch, make_params, mean_loss, micro_step, outcomes

import optax_accum as oa

USUAL = np.random.default_rng(0).uniform(0.5, 1.5, 30).tolist()


def run(norms, **options):
    return feed(oa.skip_spikes(optax.trace(0.5), **options), norms)[1]


def test_the_threshold_is_in_deviations_of_the_accepted_norms():
    limit = np.mean(USUAL) + 4 * np.std(USUAL)
    assert outcomes(run([*USUAL, 0.999 * limit], threshold=4))[-1] == "APPLIED"
    assert outcomes(run([*USUAL, 1.001 * limit], threshold=4))[-1] == "SPIKE"


@pytest.mark.parametrize(("decay", "outcome"), [(0.5, "SPIKE"), (0.98, "APPLIED")])
def test_old_norms_are_forgotten_with_the_decay(decay, outcome):
    assert outcomes(run([10.0] * 10 + [1.0] * 20 + [10.0], decay=decay))[-1] == outcome


@pytest.mark.parametrize(("warmup", "outcome"), [(3, "SPIKE"), (4, "APPLIED")])
def test_the_threshold_waits_for_the_warm_up(warmup, outcome):
    assert outcomes(run([1, 1, 1, 90], warmup_steps=warmup))[-1] == outcome


def test_rejected_steps_leave_the_statistics_and_the_optimizer_alone():
    states = run([*USUAL[:10], NAN, *USUAL[10:], INF, 50, 50])
    assert outcomes(states)[-3:] == ["NONFINITE", "SPIKE", "SPIKE"]
    clean = run(USUAL)[-1]
    for field in ("norm_mean", "norm_deviation", "inner_state"):
        chex.assert_trees_all_equal(getattr(states[-1], field), getattr(clean, field))
    assert oa.metrics(states[-1]).total_spikes == 2


def test_only_the_cap_holds_during_the_warm_up_and_it_never_gives_way():
    assert outcomes(run([1, 90] + [101] * 20, max_norm=100)) == ["APPLIED"] * 2 + ["SPIKE"] * 20


@pytest.mark.parametrize("before", [USUAL, [0.0] * 30])
def test_a_lasting_change_of_level_is_accepted_and_then_guarded(before):
    after = [100 * (1 + 0.1 * x) for x in USUAL]
    seen = outcomes(run([*before, *after, 1e4], patience=3))[30:]
    assert seen == ["SPIKE"] * 3 + ["APPLIED"] * 27 + ["SPIKE"]


def test_steady_norms_do_not_make_a_small_rise_a_spike():
    assert set(outcomes(run([1.0] * 30 + [1.3]))) == {"APPLIED"}


def test_a_poisoned_batch_wrecks_a_plain_run_and_not_a_guarded_one():
    def curve(inner, poison):
        tx, params, losses = oa.accumulate(inner, 2), make_params(), []
        state, step = tx.init(params), jax.jit(micro_step(tx))
        for index in range(160):
            batch = make_batch(16, seed=index)
            batch["y"] = batch["x"][..., :4] * (1e4 if poison and index == 100 else 1)
            params, state = step(params, state, batch)
            losses.append(mean_loss(params, batch)[0] if index > 110 else 0)
        return np.array(losses[111:]), oa.metrics(state).accumulation.total_updates

    sgd = optax.sgd(0.05, momentum=0.9)
    (clean, _), (plain, _) = curve(sgd, False), curve(sgd, True)
    guarded, updates = curve(oa.skip_spikes(sgd), True)
    assert not (plain < 10 * clean).any()
    np.testing.assert_allclose(guarded, clean, rtol=0.1)
    assert updates == 79


@pytest.mark.parametrize(
    "options",
    [{"threshold": 0}, {"warmup_steps": 0}, {"max_norm": NAN}, {"decay": 1}, {"patience": 0}],
)
def test_bad_arguments_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        oa.skip_spikes(optax.identity(), **options)


@pytest.mark.parametrize("tracker", ["inside", "outside"])
def test_the_metrics_show_the_norm_of_a_spike_until_the_next_update(tracker):
    wrappers = [lambda x: oa.skip_spikes(x, warmup_steps=2), oa.track_norms]
    outer, inner = wrappers if tracker == "inside" else wrappers[::-1]
    _, states = feed(
        oa.accumulate(outer(inner(optax.sgd(1.0))), 1), [(x, 1) for x in (1, 1.5, 500, 1.25)]
    )
    rows = [oa.metrics(state).flat() for state in states]
    assert outcomes(states)[2] == "SPIKE"
    assert [row["gradient_norm/all"] for row in rows] == [1, 1.5, 500, 1.25]
    assert [row["step"] for row in rows] == [1, 2, 2, 3]
