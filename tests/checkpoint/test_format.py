"""What a released version stored must open for good. Never regenerate these fixtures."""

import pickle
import shutil

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from fixtures import write_bfloat16, write_format_2, write_format_3
from fixtures.write_format_1 import advance, start
from helpers import ROOT, replicate

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer, fold
from optax_accum.history import History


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


def test_narrow_and_big_endian_arrays_of_format_1_open():
    dtypes = [jnp.int4, jnp.float4_e2m1fn]
    target = {
        "device": [jnp.zeros(4, x) for x in dtypes],
        "host": [np.zeros(4, x) for x in [*dtypes, ">f4"]],
    }
    restored = Checkpointer(ROOT / "tests/fixtures/format_1_dtypes").restore(target)
    assert [np.asarray(x).tolist() for x in jax.tree.leaves(restored)] == [[1, -2, 3, 0]] * 5


def test_a_format_1_directory_goes_on_in_the_current_format(stored):
    with Checkpointer(stored / "checkpointer", keep_last=2) as checkpointer:
        checkpointer.save(6, checkpointer.restore(start(), skip_damaged=True))
        assert checkpointer.restore({"position": 0}, 5, partial=True) == {"position": 2**40}
    assert sorted(x.name for x in (stored / "checkpointer").iterdir()) == ["5", "6"]


def test_a_format_2_checkpoint_opens_whole():
    stored = ROOT / "tests/fixtures/format_2"
    run = advance(Checkpointer(stored / "checkpointer").restore(write_format_2.start()), 5.0, 3)
    chex.assert_trees_all_equal(run["params"], optax.tree.full_like(run["params"], -7))
    assert (next(run["data"]), [x.tolist() for x in run["dtypes"]]) == (5, [[1, 3]] * 4)
    assert write_format_2.by_tokens().update(jnp.ones(()), run["by tokens"], weight=1)[0] == -7
    for history in (run["terms"], pickle.loads((stored / "history.pickle").read_bytes())):
        assert [(row["loss/a"], row["weight/b"]) for row in history] == [(2, 4)]
    with pytest.raises(ValueError, match="each of 2 processes"):
        Checkpointer(stored / "two_processes").restore({"own": {"name": ""}})
    restored = Checkpointer(stored / "two_processes").restore({"own": {"name": ""}}, partial=True)
    assert restored == {"own": {"name": "host 7"}}


@pytest.mark.parametrize(
    "folders",
    [
        {"format_3": "run"},
        {"format_2_misread/brackets": "run[lr=0.1]"},
        {"format_2_misread/brackets": "renamed since"},
        {"format_2_misread/astray": "a/b", "format_2_misread/backslash": "a\\b"},
    ],
    ids=lambda folders: [*folders.values()][-1],
)
def test_format_3_opens_whole_and_so_does_format_2_under_a_misread_path(tmp_path, folders):
    for source, name in folders.items():
        path = shutil.copytree(ROOT / "tests/fixtures" / source, tmp_path / name)
    before = sorted(tmp_path.rglob("*"))
    run = advance(Checkpointer(path).restore(write_format_3.start()), 5.0, 3)
    chex.assert_trees_all_equal(run["params"], optax.tree.full_like(run["params"], -7))
    chex.assert_trees_all_equal(run["arrays"], write_format_3.arrays())
    unbroken = write_format_3.mixed()
    assert [next(run["data"]) for _ in range(4)] == [next(unbroken) for _ in range(9)][5:]
    assert sorted(tmp_path.rglob("*")) == before


def test_a_stored_history_with_aux_opens():
    path = ROOT / "tests/fixtures/history_with_aux"
    for suffix, read in {".npz": History.from_bytes, ".pickle": pickle.loads}.items():
        history = read(path.with_suffix(suffix).read_bytes())
        assert [(row["aux/kl"], row["padding"]) for row in history] == [(2, 3), (5, 1)]


def test_a_run_in_bfloat16_alone_opens_and_finishes_its_window():
    path, start = ROOT / "tests/fixtures/bfloat16", write_bfloat16.start()
    for stored in (
        Checkpointer(path).restore(start),
        pickle.loads((path / "run.pickle").read_bytes()),
        flax.serialization.from_bytes(start, (path / "run.msgpack").read_bytes()),
    ):
        params, state = write_bfloat16.advance(stored, 5.0, 3)
        chex.assert_trees_all_equal(params, optax.tree.full_like(start[0], -7), strict=True)
        assert optax.tree.get(state, "draws") == 2


@pytest.mark.every_case
@pytest.mark.parametrize(
    "name",
    ["_core.reasons.Reason", "_transforms.scale_rules.LossScaleConfig", "_metrics.Metrics"],
)
def test_a_pickle_finds_a_class_in_the_module_of_release_0_2(name):
    module, _, kind = f"optax_accum.{name}".rpartition(".")
    assert pickle.loads(f"c{module}\n{kind}\n.".encode()) is getattr(oa, kind)
