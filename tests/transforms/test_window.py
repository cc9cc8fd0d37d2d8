"""Random runs against a plain float64 model of the rules, compared after every call."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import INF, NAN

import optax_accum as oa

CONFIG = oa.LossScaleConfig(8.0, 2.0, 4.0, growth_interval=3, min_scale=2.0, max_scale=32.0)


@dataclasses.dataclass
class Model:
    """SGD at rate 1 / (1 + updates), behind a window and a scaler."""

    steps: int | None
    target: float | None
    drop: bool
    hysteresis: int
    around: bool

    def __post_init__(self):
        self.scale, self.window, self.dropped_here = CONFIG.init_scale, [], False
        self.good = self.bad = self.floor = self.lifetime = 0
        self.micro = self.updates = self.skips = self.rejected = self.dropped = 0

    def adjust(self, overflow, skipped):
        self.floor = self.floor + 1 if skipped and self.scale == CONFIG.min_scale else 0
        self.good, self.bad = (0, self.bad + 1) if overflow else (self.good + 1, 0)
        self.skips, self.skipped = self.skips + skipped, skipped
        if self.bad >= self.hysteresis:
            self.scale = max(self.scale / 4, CONFIG.min_scale)
        if self.good == 3:
            self.scale, self.good = min(self.scale * 2, CONFIG.max_scale), 0

    def add(self, grad, weight, loss):
        if not 0 <= weight < INF:
            self.rejected += 1
            return
        overflow = weight > 0 and not np.isfinite(grad).all()
        if self.around and weight > 0:
            self.adjust(overflow, overflow)
            if overflow:
                return
        if overflow and self.drop:
            weight, self.dropped, self.dropped_here = 0, self.dropped + 1, True
        self.window.append((grad, weight, loss))
        self.micro, self.lifetime = self.micro + 1, self.lifetime + weight

    def call(self, microbatch, flush):
        """Returns the update, outcome, loss and weight."""
        self.skipped = False
        if microbatch:
            self.add(*microbatch)
        real = [item for item in self.window if item[1] > 0]
        weight = sum(w for _, w, _ in real)
        loss = sum(w * value for _, w, value in real) / weight if real else NAN
        if not (flush or len(self.window) >= (self.steps or INF) or weight >= (self.target or INF)):
            return np.zeros(2), "NONFINITE" if self.skipped else "ACCUMULATING", loss, weight
        dropped, self.window, self.dropped_here = self.dropped_here, [], False
        if not real and not dropped:
            return np.zeros(2), "EMPTY", loss, weight
        with np.errstate(invalid="ignore"):
            mean = sum(w * g for g, w, _ in real) / weight if real else np.full(2, NAN)
        finite = bool(np.isfinite(mean).all())
        if not self.around:
            self.adjust(dropped or not finite, not finite)
        if not finite:
            return np.zeros(2), "NONFINITE", loss, weight
        self.updates += 1
        return -mean / self.updates, "APPLIED", loss, weight


def random_microbatch(rng, trouble):
    grad, weight, loss = rng.normal(size=2), rng.choice([0.25, 1, 3, 40]), rng.uniform(1, 5)
    kind = rng.choice(
        ["overflow", "padding", "invalid", "good"], p=[trouble, 0.2, 0.1, 0.7 - trouble]
    )
    if kind == "overflow":
        grad[rng.integers(2)] = rng.choice([NAN, INF, -INF])
    elif kind == "padding":
        grad, weight, loss = grad * NAN, 0, NAN
    elif kind == "invalid":
        grad, weight = grad * rng.choice([1, NAN]), rng.choice([-1, NAN, INF])
    return grad, float(weight), loss


@pytest.mark.parametrize(
    "rules",
    [
        (3, None, False, 1, False),
        (1, None, False, 2, False),
        (None, 42.0, False, 1, False),
        (4, 41.0, True, 2, False),
        (2, None, True, 1, False),
        (1, None, True, 1, False),
        (3, 41.0, False, 2, True),
    ],
    ids=str,
)
def test_every_counter_outcome_and_scale_follows_the_model(rules):
    steps, target, drop, hysteresis, around = rules
    accumulate = functools.partial(
        oa.accumulate, accumulation_steps=steps, target_weight=target, drop_nonfinite=drop
    )
    config = dataclasses.replace(CONFIG, hysteresis=hysteresis)
    scale = functools.partial(oa.dynamic_loss_scale, config=config)
    sgd = optax.sgd(lambda count: 1 / (1 + count))
    tx = scale(accumulate(sgd)) if around else accumulate(scale(sgd))
    update, flush = jax.jit(tx.update), jax.jit(functools.partial(oa.flush, tx))
    read, seen = jax.jit(oa.metrics), set()

    for seed, trouble in enumerate([0.02, 0.15, 0.6]):
        rng, model, state = np.random.default_rng(seed), Model(*rules), tx.init(jnp.zeros(2))
        for _ in range(250):
            if rng.random() < 0.08:
                (result, state), expected = flush(state), model.call(None, True)
            else:
                (grad, weight, loss), closes = random_microbatch(rng, trouble), rng.random() < 0.08
                scaled = (grad * model.scale).astype(np.float32)
                result, state = update(scaled, state, weight=weight, value=loss, flush=closes)
                expected = model.call((grad, weight, loss), closes)

            m = jax.device_get(read(state))
            np.testing.assert_allclose(result, expected[0], rtol=1e-4, atol=1e-6)
            assert oa.Outcome(int(m.outcome)).name == expected[1]
            np.testing.assert_allclose([m.loss, m.weight], expected[2:], rtol=1e-5)
            assert m.window.microbatches == len(model.window)
            assert m.window.total_weight == math.fsum(w for _, w, _ in model.window)
            assert m.window.loss_scale == (1 if around else model.scale)
            assert m.accumulation.total_micro_batches == model.micro
            assert m.accumulation.total_updates == model.updates
            assert (m.total_rejected, m.total_dropped) == (model.rejected, model.dropped)
            assert float(m.lifetime_weight) == model.lifetime
            assert (m.precision.loss_scale, m.precision.skipped) == (model.scale, model.skipped)
            assert (m.precision.total_skipped, m.stalled) == (model.skips, model.floor >= 2)
            seen |= {expected[1], model.scale, "stall" if m.stalled else None}
    assert seen >= {"ACCUMULATING", "APPLIED", "EMPTY", "NONFINITE", "stall", 2.0, 32.0}


def test_a_window_that_nothing_would_close_raises_unless_the_loop_says_flush():
    tx = oa.accumulate(optax.sgd(1.0))
    with pytest.raises(TypeError, match="neither accumulation_steps nor target_weight"):
        tx.update(1.0, tx.init(0.0), weight=1)
    _, state = tx.update(1.0, tx.init(0.0), weight=1, flush=False)
    assert tx.update(5.0, state, weight=3, flush=True)[0] == -4
    assert oa.flush(tx, state)[0] == -1
