"""Real small runs, each with one planted fault, and runs with known figures."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import NAN

import optax_accum as oa
from optax_accum.history import History, Thresholds


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.relu(nn.Dense(32, name="hidden")(nn.relu(nn.Dense(32, name="input")(x))))
        return nn.Dense(4, name="head")(hidden + nn.relu(nn.Dense(32, name="side")(x)))


def train(
    seed=0,
    rate=3e-3,
    edit=None,
    poison=None,
    guard=lambda tx: tx,
    config=None,
    updates=150,
    depth=1,
):
    rng, history = np.random.default_rng(seed), History()
    teacher = rng.normal(size=(8, 4))
    params = Net().init(jax.random.key(seed), jnp.ones(8))["params"]
    params = edit(params) if edit else params
    inner = guard(oa.track_norms(optax.adam(rate), lambda p: oa.by_path(p, depth)))
    tx = oa.accumulate(oa.dynamic_loss_scale(inner, config or oa.LossScaleConfig(256.0)), 2)

    def loss_fn(params, x, y):
        logits = Net().apply({"params": params}, x.astype(jnp.float16)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit
    def step(params, state, x, y):
        loss, grads = oa.value_and_grad(loss_fn, state)(params, x, y)
        changes, state = tx.update(grads, state, params, weight=len(x), value=loss)
        return optax.apply_updates(params, changes), state, oa.metrics(state)

    state = tx.init(params)
    for call in range(2 * updates):
        x = rng.normal(size=(32, 8))
        y = (x @ teacher + rng.normal(size=(32, 4))).argmax(1)
        params, state, m = step(params, state, x * (poison if poison and call == 200 else 1), y)
        history.record(m)
    return history


def kinds(report):
    return {finding.kind for finding in report.findings}


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_run_gets_no_finding(seed):
    report = train(seed, config=oa.LossScaleConfig(2.0**20, growth_interval=50)).report()
    assert report.skipped > 0
    assert str(report).endswith("No findings.")


@pytest.mark.parametrize("seed", range(3))
def test_a_rate_100_times_too_high(seed):
    report = train(seed, rate=0.3).report()
    assert "large_updates" in kinds(report)
    assert "lower the learning rate" in str(report)


def test_a_dead_layer():
    def kill(params):
        return params | {"side": params["side"] | {"bias": jnp.full(32, -50.0)}}

    (finding,) = train(edit=kill).report().findings
    assert (finding.kind, finding.group, finding.step) == ("vanishing_gradient", "side", 1)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"poison": 200.0}, "gradient_spike"),
        ({"poison": 200.0, "guard": oa.skip_spikes}, "bad_batch"),
        ({"poison": NAN}, "bad_batch"),
    ],
)
def test_a_poisoned_batch(options, kind):
    assert {(f.kind, f.step) for f in train(**options).report().findings} == {(kind, 101)}


def test_a_scale_stuck_at_its_floor():
    history = train(config=oa.LossScaleConfig(2.0**24, min_scale=2.0**23), updates=10)
    (finding,) = history.report().findings
    assert (finding.kind, finding.severity, history.report().stalled) == ("stall", "critical", True)
    assert history.plot().axes


def test_a_pinned_scale_is_not_blamed_for_gradients_that_are_not_finite():
    def pinned(tx):
        return oa.dynamic_loss_scale(tx, oa.LossScaleConfig(1.0, max_scale=1.0), compute_dtype="f4")

    (finding,) = scripted([1.0] * 8, [1.0] * 3 + [NAN] * 5, wrap=pinned).report().findings
    assert finding.kind == "stall"
    assert "gradients of the last 5 windows were not finite" in finding.evidence
    report = scripted(np.linspace(3, 1, 30), [1.0] * 25 + [NAN] + [1.0] * 4, wrap=pinned).report()
    assert kinds(report) == {"bad_batch"}


def test_too_little_data_gives_no_advice():
    report = train(rate=0.3, updates=12).report()
    assert (report.findings, report.trend) == ((), None)
    assert "Too few updates" in str(report)
    assert "Too few updates" in str(History().report())


def scripted(losses, norms=None, weights=None, wrap=lambda tx: tx):
    """A run whose group "a" has these gradient norms, and whose group "b" has 1."""
    tx = oa.accumulate(wrap(oa.track_norms(optax.sgd(0.01), oa.by_path)), 1)
    params, history, update = {"a": 100.0, "b": 2.0}, History(), jax.jit(tx.update)
    state, ones = tx.init(params), np.ones(len(losses))
    for loss, norm, weight in zip(losses, ones if norms is None else norms, weights or 5 * ones):
        _, state = update({"a": norm, "b": 1.0}, state, params, weight=weight, value=loss)
        history.record(oa.metrics(state))
    return history


def test_the_figures_are_numpys_and_groups_are_not_pooled():
    norms = np.float32([0.0] * 5 + [20] * 25)
    history = scripted(np.linspace(3, 1, 30), norms)
    report = history.report()
    a, b = report.groups["a"], report.groups["b"]
    assert (a.mean, a.variance) == pytest.approx((norms.mean(), norms.var()))
    assert (a.min, a.max, a.explosions, a.vanishings) == (0, 20, 25, 5)
    assert (b.variance, b.explosions, b.update_ratio) == (0, 0, pytest.approx(0.005))
    assert (report.best_loss, report.best_step, report.trend, report.plateau_length) == (
        1,
        30,
        "falling",
        0,
    )
    seconds = history.steps[-1].timestamp - history.steps[0].timestamp
    assert report.weight_per_second == pytest.approx(29 * 5 / seconds)
    assert [(f.kind, f.group) for f in report.findings] == [("exploding_gradient", "a")]
    assert history.report(Thresholds(explosion=30)).findings == ()


def test_findings_about_the_loss():
    falling = np.linspace(3, 1, 20).tolist()
    report = scripted(falling + np.linspace(1, 4, 20).tolist()).report()
    assert (kinds(report), report.trend) == ({"divergence"}, "rising")
    report = scripted(falling + [1.0] * 40).report(Thresholds(plateau_steps=30))
    assert (kinds(report), report.plateau_length) == ({"plateau"}, 38)


def test_findings_about_what_was_lost():
    assert kinds(scripted([1.0] * 3, weights=[1.0, -1.0, 1.0]).report()) == {
        "rejected_microbatches"
    }
    spoiling = scripted([1.0] * 3, wrap=lambda tx: optax.chain(optax.scale(NAN), tx))
    assert kinds(spoiling.report()) == {"nonfinite_update"}
    assert kinds(scripted([1.0] * 25, [NAN] * 25, wrap=oa.skip_spikes).report()) == {"stall"}
    report = scripted([1.0] * 40, [1.0, 1.0, NAN, 1.0] * 10, wrap=oa.dynamic_loss_scale).report()
    assert (kinds(report), report.skip_rate) == ({"frequent_skips"}, 0.25)


def test_bad_thresholds_raise():
    with pytest.raises(ValueError, match="explosion=nan"):
        Thresholds(explosion=NAN)


def test_a_run_that_has_died_quietly_is_noticed():
    history = scripted([1.0] * 5 + [NAN] * 5)
    assert [(f.kind, f.step) for f in history.report().findings] == [("nonfinite_loss", 6)]
    assert history.plot().axes[0].get_xlim()[1] >= 10
    assert kinds(scripted([1.0] * 25, weights=[0.0] * 25).report()) == {"stall"}
    assert kinds(train(rate=0.0, updates=30).report()) == {"no_updates"}


def test_biases_that_start_at_zero_are_not_large_updates():
    assert train(depth=None).report().findings == ()


@pytest.fixture(scope="module")
def mild_trouble():
    """A loss that rises by a fifth, one norm of 5 and 3 skips: all too mild for a finding."""
    losses = [*np.linspace(1.5, 1, 40), *np.linspace(1, 1.2, 40)]
    norms = [NAN if n in (50, 60, 70) else 5.0 if n == 65 else 1.0 for n in range(80)]
    scaler = functools.partial(oa.dynamic_loss_scale, config=oa.LossScaleConfig(1.0))
    return scripted(losses, norms, wrap=scaler)


@pytest.mark.parametrize(
    ("threshold", "kind"),
    [
        ({"explosion": 0.5}, "exploding_gradient"),
        ({"vanishing": 6.0}, "vanishing_gradient"),
        ({"spike_factor": 4.0}, "gradient_spike"),
        ({"update_ratio": 0.001}, "large_updates"),
        ({"divergence": 0.1}, "divergence"),
        ({"skip_rate": 0.01}, "frequent_skips"),
        ({"plateau_steps": 20}, "plateau"),
    ],
)
def test_each_threshold_moves_its_finding(mild_trouble, threshold, kind):
    assert kinds(mild_trouble.report(Thresholds(**threshold))) - kinds(mild_trouble.report()) == {
        kind
    }


def test_the_thresholds_of_enough_data_and_of_improvement(mild_trouble):
    usual = mild_trouble.report()
    assert usual.enough_data and not mild_trouble.report(Thresholds(min_steps=100)).enough_data
    assert (
        mild_trouble.report(Thresholds(min_improvement=0.9)).plateau_length > usual.plateau_length
    )
