import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import NAN, feed, make_batch, make_params, micro_step
from orbax.checkpoint import v1

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer

MEAN = optax.identity()


@pytest.fixture
def ckpt(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        yield checkpointer


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


@pytest.mark.parametrize("api", ["v0", "v1", "ours"])
@pytest.mark.parametrize("as_target", [lambda tree: tree, abstract], ids=["concrete", "abstract"])
@pytest.mark.parametrize("steps", [1, 3])
def test_the_state_round_trips(tmp_path, api, as_target, steps):
    inner = oa.dynamic_loss_scale(oa.skip_spikes(oa.track_norms(optax.adam(0.1), oa.by_path)))
    tx, params = oa.accumulate(inner, steps, track_noise=True), make_params()
    state = tx.init(params)
    for _ in range(4):
        _, state = jax.jit(tx.update)(params, state, params, weight=2, value=1.0)
    target, path = as_target(tx.init(params)), tmp_path / "saved"
    if api == "v1":
        v1.save(path, state)
        restored = v1.load(path, target)
    elif api == "v0":
        with ocp.CheckpointManager(path) as manager:
            manager.save(0, args=ocp.args.StandardSave(state))
            manager.wait_until_finished()
            restored = manager.restore(0, args=ocp.args.StandardRestore(target))
    else:
        with Checkpointer(path) as ckpt:
            ckpt.save(0, state)
            restored = ckpt.restore(target)
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    chex.assert_trees_all_equal(restored, state, strict=True)


def test_any_tree_round_trips(ckpt):
    def tree(n):
        return {
            "a/b": {"c": jnp.full(2, n, jnp.bfloat16)},
            "a": {
                "b/c": np.full(2, 2**33 * n),
                "flags": jnp.array([n > 0]),
                "z": jnp.array(n * 1j),
            },
            "keys": [jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg")), None],
            "loader": np.random.default_rng(n).bit_generator.state,
            "plain": (n / 3, n > 0, "é" * n, b"\xff" * n, b"", np.float64(n / 7), np.zeros((0, 2))),
            "function": abs,
        }

    ckpt.save(np.int64(0), tree(3))
    for restored, saved in zip(
        *map(jax.tree.leaves, (ckpt.restore(tree(0)), tree(3))), strict=True
    ):
        assert (type(restored), getattr(restored, "dtype", 0)) == (
            type(saved),
            getattr(saved, "dtype", 0),
        )
        assert np.all(restored == saved)


def test_python_numbers_and_scalar_arrays_stand_in_for_each_other_without_loss(ckpt):
    ckpt.save(0, [jnp.int32(5), 6, 2**40])
    assert ckpt.restore([0, jax.ShapeDtypeStruct((), jnp.int32), 0]) == [5, 6, 2**40]
    with pytest.raises(ValueError, match="/2: int 1099511627776"):
        ckpt.restore([0, 0, jnp.int32(0)])


@pytest.mark.parametrize(
    ("steps", "rest", "mean"),
    [(4, [3, 6], 3), (3, [6], 3), (2, [6], 3), (1, [6], 3), (5, [3, 6, 8], 4)],
)
def test_an_open_window_is_finished_with_any_accumulation_steps(ckpt, steps, rest, mean):
    ckpt.save(2, feed(oa.accumulate(MEAN, 4), [(1, 1), (2, 1)])[1][-1])
    tx = oa.accumulate(MEAN, steps)
    updates, _ = feed(tx, [(g, 1) for g in rest], ckpt.restore(tx.init(0.0)))
    assert updates == [0] * (len(rest) - 1) + [mean]


def test_a_run_without_a_buffer_can_go_on_with_one(ckpt):
    ckpt.save(1, feed(oa.accumulate(MEAN, 1), [(9, 1)])[1][-1])
    tx = oa.accumulate(MEAN, 2)
    assert feed(tx, [(1, 1), (5, 3)], ckpt.restore(tx.init(0.0)))[0] == [0, 4]


def test_a_boundary_writes_a_quarter_less(ckpt, tmp_path):
    tx, params = oa.accumulate(optax.adam(0.1), 2), jax.random.normal(jax.random.key(0), (500, 500))
    state = tx.init(params)
    for call in range(1, 4):
        _, state = tx.update(params, state, weight=1)
        ckpt.save(call, (params, state))
    ckpt.wait()
    sizes = [
        sum(f.stat().st_size for f in (tmp_path / step).rglob("*") if f.is_file()) for step in "23"
    ]
    assert sizes[0] / sizes[1] == pytest.approx(0.75, abs=0.02)


def test_what_is_saved_may_be_donated_or_changed_at_once_and_the_last_few_are_kept(tmp_path):
    ckpt = Checkpointer(tmp_path, keep_last=3)
    tx, params, position = oa.accumulate(optax.adam(0.1), 2), make_params(), np.zeros(1)
    state, step, copies = tx.init(params), jax.jit(micro_step(tx), donate_argnums=(0, 1)), []
    for call in range(6):
        copies.append(jax.tree.map(np.array, (params, position)))
        ckpt.save(call, (params, position))
        position += 1
        params, state = step(params, state, make_batch(2, call))
    chex.assert_trees_all_equal(ckpt.restore((params, position), 3), copies[3])
    assert sorted(path.name for path in tmp_path.iterdir() if path.name.isdigit()) == [
        "3",
        "4",
        "5",
    ]


def test_one_error_names_every_mismatch(ckpt):
    ckpt.save(
        0,
        {"shape": np.ones(3), "dtype": jnp.full(2, 7e4), "int": np.int64(2**33), "old": 1, "ok": 1},
    )
    target = {
        "shape": np.ones(4),
        "dtype": jnp.ones(2, jnp.float16),
        "int": jnp.int32(0),
        "new": 1,
        "ok": 0,
    }
    with pytest.raises(ValueError, match="does not match") as error:
        ckpt.restore(target)
    named = {line.split(":")[0].strip() for line in str(error.value).splitlines()[1:]}
    assert named == {"/shape", "/dtype", "/int", "/old", "/new"}


@pytest.mark.parametrize("step", [4, 5])
def test_a_save_is_never_dropped_silently(ckpt, step):
    ckpt.save(5, [1])
    with pytest.raises(ValueError, match="not newer than step 5"):
        ckpt.save(step, [2])
    assert ckpt.restore([0]) == [1]


def test_what_cannot_be_stored_is_named(ckpt, tmp_path):
    with pytest.raises(TypeError, match="/loader is a set"):
        ckpt.save(0, {"loader": {1}})
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        Checkpointer(tmp_path / "file")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"total_weight": 3.0}, "total_weight 3.0 with 0 microbatches"),
        ({"total_weight": NAN, "microbatches": 1}, "total_weight nan"),
        ({"loss_scale": 0.0}, "loss_scale is 0.0"),
        ({"current_scale": -1.0}, "current_scale is -1.0"),
    ],
)
def test_an_inconsistent_state_is_neither_saved_nor_restored(ckpt, monkeypatch, edit, message):
    good = oa.accumulate(oa.dynamic_loss_scale(MEAN), 2).init(0.0)
    bad = optax.tree.set(good, **{name: jnp.array(value) for name, value in edit.items()})
    with pytest.raises(ValueError, match=message):
        ckpt.save(0, bad)
    with monkeypatch.context() as patch:
        patch.setattr("optax_accum.checkpoint._writing.check_windows", lambda *_: None)
        ckpt.save(0, bad)
    with pytest.raises(ValueError, match=message):
        ckpt.restore(good)


def test_a_missing_step_is_named(ckpt):
    assert ckpt.latest_step is None
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        ckpt.restore([0])
    ckpt.save(1, [1])
    with pytest.raises(FileNotFoundError, match=r"no step 2.*\[1\]"):
        ckpt.restore([0], 2)


@pytest.mark.parametrize("harm", ["bit", "truncated", "deleted", "manifest", "format"])
def test_a_damaged_checkpoint_raises_and_an_older_one_still_opens(tmp_path, harm):
    tree = {"w": jax.random.normal(jax.random.key(0), (200, 200))}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, tree)
        ckpt.save(2, tree)
    largest = max((tmp_path / "2").rglob("*"), key=lambda path: path.stat().st_size)
    data, manifest = bytearray(largest.read_bytes()), tmp_path / "2/_CHECKPOINT_METADATA"
    if harm == "deleted":
        largest.unlink()
    elif harm == "manifest":
        manifest.write_text("{")
    elif harm == "format":
        content = json.loads(manifest.read_text())
        content["custom_metadata"]["optax_accum_format"] += 1
        manifest.write_text(json.dumps(content))
    else:
        data[len(data) // 2] ^= 1
        largest.write_bytes(data if harm == "bit" else data[:100])
    with Checkpointer(tmp_path) as ckpt:
        with pytest.raises(ValueError, match=r"Step 2 .* damaged"):
            ckpt.restore(tree)
        chex.assert_trees_all_equal(ckpt.restore(tree, 1), tree)
