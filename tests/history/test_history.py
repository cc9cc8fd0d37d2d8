import io
import pickle
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from fixtures.write_history_with_aux import record
from helpers import INF, feed, need_devices, replicate

import optax_accum as oa
from benchmarks.history import synthetic
from optax_accum.checkpoint import Checkpointer
from optax_accum.history import History

SGD = optax.sgd(0.5)


def full(steps=2, groups="net", **options):
    inner = oa.track_norms(SGD, groups, 0.5)
    config = oa.LossScaleConfig(1.0, min_scale=0.25)
    return oa.accumulate(oa.dynamic_loss_scale(inner, config), steps, **options)


def recorded(tx, calls, history=None, state=None):
    history = History() if history is None else history
    for new in feed(tx, calls, state, params=4.0)[1]:
        history.record(oa.metrics(new))
    return history, new


CALLS = [(g, w, {"value": v}) for g, w, v in [(1, 1, 2.0), (5, 3, 4.0), (INF, 1, 1.0), (0, 1, 1.0)]]


def test_one_row_an_applied_update_and_the_skips_beside_them():
    before = time.monotonic()
    history, _ = recorded(full(), [*CALLS, (0, 0), (0, 0), (1, 1), (1, 1)])
    assert [(s.step, s.loss, *s.gradient_norms) for s in history.steps] == [
        (1, 3.5, 4),
        (2, None, 2),
    ]
    assert before <= history.steps[0].timestamp <= history.steps[1].timestamp <= time.monotonic()
    (skip,) = history.skips
    assert (skip["step"], skip["outcome"], skip["loss_scale"]) == (1, oa.Outcome.NONFINITE, 0.5)
    frame = pd.DataFrame(history)
    assert frame[["step", "loss_scale", "update_norm/net"]].values.tolist() == [
        [1, 1, 2],
        [2, 0.5, 1],
    ]


@pytest.mark.parametrize("tx", [oa.accumulate(SGD, 1), oa.skip_spikes(SGD), oa.track_norms(SGD)])
def test_any_wrapper_alone_is_enough(tx):
    history, _ = recorded(tx, [(0.01, 2, {"value": 3.0})] * 25)
    assert [(s.step, s.loss) for s in history.steps] == [(n, 3) for n in range(1, 26)]
    assert (history.report().trend, history.report().findings) == ("flat", ())
    assert history.plot().axes


def test_recording_reads_nothing_recent_and_outlives_donation(monkeypatch):
    tx, history = full(1), History()
    step = jax.jit(lambda state: tx.update(1.0, state, 1.0, weight=1)[1], donate_argnums=0)
    state, read = tx.init(1.0), []
    monkeypatch.setattr(
        "optax_accum.history._history.add_call", lambda run, call, *_: read.append(call.step)
    )
    for call in range(1, 301):
        state = step(state)
        history.record(oa.metrics(state))
        assert call - 128 < len(read) <= max(0, call - 64)
    assert read == list(range(1, len(read) + 1))


def test_memory_is_bounded():
    history, _ = recorded(full(1), [(1, 1), (INF, 1)] * 20, History(max_steps=5))
    assert ([s.step for s in history.steps], len(history.skips)) == ([16, 17, 18, 19, 20], 5)


def test_replicated_pmap_output_is_one_row():
    tx, history = full(1, axis_name="data"), History()
    need_devices(2)
    step = jax.pmap(lambda s, g: oa.metrics(tx.update(g, s, 1.0, weight=1, value=g)[1]), "data")
    m = step(replicate(tx.init(1.0), 2), jnp.array([1.0, 3.0]))
    history.record(m)
    history.record(jax.device_get(m))
    assert [(s.loss, s.gradient_norms.tolist()) for s in history.steps] == [(2, [2])]


def test_it_survives_a_checkpoint_and_its_clock_goes_on(tmp_path, monkeypatch):
    history, state = recorded(full(), CALLS, History(max_steps=7))
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, [History()])
        ckpt.save(1, [history])
        (empty,), (restored,) = ckpt.restore([History()], 0), ckpt.restore([History()])
    assert len(empty) == 0
    np.testing.assert_equal((list(restored), restored.skips), (list(history), history.skips))
    monkeypatch.setattr(
        "optax_accum.history._history.time", type("Clock", (), {"monotonic": lambda: -5.0})
    )
    recorded(full(), [(1, 1)] * 20, restored, state)
    assert [s.step for s in restored.steps] == list(range(5, 12))
    assert restored.steps[-1].timestamp == pytest.approx(history.skips[0]["timestamp"])


def test_a_pickled_one_resumes_its_clock(monkeypatch):
    history, state = recorded(full(1), [(1, 1)] * 2)
    restored = pickle.loads(pickle.dumps(history))
    monkeypatch.setattr(
        "optax_accum.history._history.time", type("Clock", (), {"monotonic": lambda: -5.0})
    )
    recorded(full(1), [(1, 1)], restored, state)
    assert restored.steps[-1].timestamp == pytest.approx(history.steps[-1].timestamp)


def test_going_back_replaces_what_came_after():
    history, state = recorded(full(1), [(1, 1)])
    recorded(full(1), [(2, 1), (INF, 1), (2, 1)], history, state)
    with pytest.warns(UserWarning, match="went back from update 3 to 1"):
        recorded(full(1), [(3, 1)], history, state)
        assert ([row["gradient_norm/net"] for row in history], history.skips) == ([1, 3], [])


def test_a_fresh_state_does_not_erase_it_silently_and_a_carried_one_not_at_all():
    history, state = recorded(full(1), [(1, 1)] * 5)
    recorded(full(1), [(1, 1)], history, oa.carry_over(state, full(1).init(4.0)))
    assert len(pickle.loads(pickle.dumps(history))) == 6
    with pytest.warns(UserWarning, match="went back from update 6 to 0.*carry_over"):
        assert len(recorded(full(1), [(1, 1)], history)[0]) == 1


def test_a_report_on_a_long_run_needs_memory_in_proportion():
    history = synthetic(40_000)
    tracemalloc.start()
    report, peak = history.report(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.updates == 40_000 and peak < 1000 * report.updates


def test_misuse_is_named():
    with pytest.raises(TypeError, match="metrics"):
        History().record(full().init(0.0))
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(lambda s: History().record(oa.metrics(s)))(full().init(0.0))
    with pytest.raises(ValueError, match="damaged"):
        History.from_bytes(b"nonsense")
    with pytest.raises(ValueError, match="nothing to plot"):
        History().plot()
    foreign = io.BytesIO()
    np.savez(foreign, header='{"format": 1}')
    with pytest.raises(ValueError, match="not from History"):
        History.from_bytes(foreign.getvalue())
    history, _ = recorded(full(), CALLS)
    with pytest.raises(ValueError, match="Start a new History"):
        history.record(oa.metrics(full(groups="other").init(4.0)))
    assert len(history) == 1


def test_the_plot_has_its_panels_and_names_stay_text(tmp_path):
    names = ["$\\oops{$", "_hidden", "<b>\x1b[2J"]
    tx, params, history = full(1, oa.by_path), dict.fromkeys(names, 1.0), History()
    state = tx.init(params)
    for grad in (1.0, INF, 0.0):
        _, state = tx.update(dict.fromkeys(names, grad), state, params, weight=1, value=1.0)
        history.record(oa.metrics(state))
    figure = history.plot(tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert len(figure.axes) == 6
    assert figure.axes[1].lines[-1].get_xydata().tolist() == [[1.5, 0.5]]
    texts = [text.get_text() for text in figure.legends[0].get_texts()]
    assert texts == ["$\\oops{$", "'<b>\\x1b[2J'", "_hidden"]
    assert "\x1b" not in str(history.report())


def test_the_stacked_metrics_of_a_scan_are_so_many_calls():
    tx, history = full(), History()

    def call(state, loss):
        _, state = tx.update(1.0, state, 1.0, weight=1, value=loss)
        return state, oa.metrics(state)

    history.record(jax.lax.scan(call, tx.init(1.0), jnp.arange(6.0))[1])
    assert [step.loss for step in history.steps] == [0.5, 2.5, 4.5]


@pytest.mark.slow
def test_it_keeps_and_plots_scalar_aux_and_reports_the_padding():
    name = "$\\oops{$"
    history = History.from_bytes(
        record(recorded(oa.accumulate(SGD, 1), CALLS[:1])[0], name).to_bytes()
    )
    table = pd.DataFrame(history)
    np.testing.assert_array_equal(table[f"aux/{name}"], [np.nan, 2, 5])
    assert "aux/wide" not in table and table["positions"].sum() == 16
    assert history.report().padding == 0.25 and "25.0% of the positions" in str(history.report())
    (figure := history.plot()).savefig(io.BytesIO())
    assert figure.axes[-1].get_title("left") == f"aux/{name}"
    assert figure.axes[-1].lines[0].get_ydata()[1:].tolist() == [2, 5]


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("tx", [SGD, oa.accumulate(SGD, 1)], ids=["plain", "accumulate"])
def test_scanned_steps_with_equal_results_are_not_taken_for_replicas(tx, on_host):
    step, history = oa.make_step(lambda p, x: (p * x.sum(), 1), tx, microbatch_size=1), History()

    def call(carry, batch):
        params, state, m = step(*carry, batch)
        return (params, state), m

    metrics = jax.lax.scan(call, (1.0, tx.init(1.0)), jnp.full((50, 1), jnp.nan))[1]
    history.record(jax.device_get(metrics) if on_host else metrics)
    assert len(history.skips) == 50
    assert "stall" in [finding.kind for finding in history.report().findings]


def test_the_replicas_of_pmap_are_one_call_without_a_counter():
    tx, history = oa.skip_spikes(SGD), History()
    update = jax.pmap(lambda state: oa.metrics(tx.update(jnp.nan, state)[1]))
    history.record(update(replicate(tx.init(1.0), 2)))
    assert len(history.skips) == 1
