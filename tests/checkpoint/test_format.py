"""What a released version stored must open for good. Never regenerate these fixtures."""

import pickle
import shutil

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from fixtures.write_format_1 import advance, start
from helpers import ROOT, replicate

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer, fold


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "format_1")


@pytest.mark.parametrize("step", [4, 5], ids=["boundary", "mid-window"])
def test_a_format_1_checkpoint_opens_whole_and_finishes_its_window(stored, step):
    with Checkpointer(stored / "checkpointer") as checkpointer:
        run = checkpointer.restore(start(), step)
    assert (run["position"], run["note"], run["blob"]) == (2**40, "é", b"\0\1")
    assert run["key"] == jax.random.key(7)
    run = advance(advance(run, 1.0, 1) if step == 4 else run, 5.0, 3)
    # The first update was -2. The second is the mean, 4, and half of the first.
    chex.assert_trees_all_equal(run["params"], optax.tree.full_like(run["params"], -7))
    m = oa.metrics(run["state"])
    assert (m.precision.loss_scale, m.precision.total_skipped, int(m.lifetime_weight)) == (4, 1, 10)
    assert [(row["step"], row["gradient_norm/b"]) for row in run["history"]] == [(1, 2), (2, 4)]
    assert len(run["history"].skips) == 1


def test_a_state_stored_with_plain_flax_or_orbax_opens(stored):
    with Checkpointer(stored / "checkpointer") as checkpointer:
        expected = checkpointer.restore(start())["state"]
    with ocp.StandardCheckpointer() as plain:
        from_orbax = plain.restore(stored / "orbax", start()["state"])
    from_flax = flax.serialization.from_bytes(
        start()["state"], (stored / "state.msgpack").read_bytes()
    )
    chex.assert_trees_all_equal(from_orbax, from_flax, expected)


def test_per_device_sums_stored_with_plain_flax_open(stored):
    target = replicate(oa.accumulate(optax.identity(), 2, axis_name="data").init(0.0), 2)
    state = flax.serialization.from_bytes(target, (stored / "per_device.msgpack").read_bytes())
    assert oa.accumulate(optax.identity(), 2).update(jnp.array(5.0), fold(state), weight=1)[0] == 3


def test_a_pickled_run_opens_and_finishes_its_window(stored):
    run = advance(pickle.loads((stored / "run.pickle").read_bytes()), 5.0, 3)
    chex.assert_trees_all_equal(run["params"], optax.tree.full_like(run["params"], -7))
    assert (len(run["history"]), run["report"].updates, run["config"]) == (
        2,
        1,
        oa.LossScaleConfig(8.0),
    )
    assert (int(run["metrics"].lifetime_weight), run["metrics"].window.dtype) == (7, jnp.float32)
    single = oa.accumulate(optax.identity(), 1)
    assert single.update(jnp.ones(2), run["no buffer"], weight=2)[0].tolist() == [1, 1]
