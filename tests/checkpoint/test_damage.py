import contextlib
import errno
import json
import shutil

import numpy as np
import pytest
from helpers import sweep
from orbax.checkpoint import v1 as ocp

from optax_accum.checkpoint import Checkpointer


def tree(n):
    noise = np.random.default_rng(n).normal(size=(2, 100, 100)).astype("f4")
    return {"params": noise[0], "moment": noise[1], "position": 10 * n}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    with Checkpointer(path) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, tree(step))
    return path


@pytest.fixture
def path(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def names(path):
    return sorted(child.name for child in path.iterdir())


def data_files(folder):
    """From one save to the next, Orbax may put the arrays in one file or in several."""
    return [file for file in folder.rglob("*") if file.stat().st_size > 20_000]


def test_one_bit_of_the_manifest_cannot_move_the_position(path):
    manifest = path / "3/_CHECKPOINT_METADATA"
    manifest.write_text(manifest.read_text().replace('"value": 30', '"value": 70'))
    with pytest.raises(ValueError, match=r"Step 3 .* damaged .*manifest"):
        Checkpointer(path).restore(tree(0))


@pytest.mark.parametrize("seed", sweep(range(6), quick=[0]))
def test_harm_to_any_file_gives_the_saved_values_or_is_called_damage(path, seed):
    rng, ckpt, noticed = np.random.default_rng(seed), Checkpointer(path), 0
    for file in sorted(x for x in (path / "3").rglob("*") if x.is_file() and x.stat().st_size):
        whole = file.read_bytes()
        flipped = bytearray(whole)
        flipped[rng.integers(len(whole))] ^= 1 << rng.integers(8)
        for harmed in (flipped, whole[: rng.integers(len(whole))], None):
            file.unlink() if harmed is None else file.write_bytes(harmed)
            try:
                np.testing.assert_equal(ckpt.restore(tree(0)), tree(3))
            except ValueError as error:
                assert "skip_damaged=True" in str(error) or "Upgrade" in str(error)
                noticed += 1
        file.write_bytes(whole)
    assert noticed >= 8


def test_a_job_falls_back_and_goes_on_and_the_damaged_steps_are_kept(path):
    for file in data_files(path / "3"):
        file.write_bytes(b"cut")
    (path / "2/_CHECKPOINT_METADATA").unlink()
    (path / "3.damaged").mkdir()
    with Checkpointer(path, keep_last=1) as ckpt:
        with pytest.warns(UserWarning, match=r"Step 3 .* Step 2 .* Restored step 1"):
            part = {"position": 0, "params": tree(0)["params"]}
            assert ckpt.restore(part, partial=True, skip_damaged=True)["position"] == 10
        assert ckpt.latest_step == 3
        with pytest.warns(UserWarning, match="Restored step 1"):
            np.testing.assert_equal(ckpt.restore(tree(0), skip_damaged=True), tree(1))
        ckpt.save(2, tree(2))
    assert names(path) == ["2", "2.damaged", "3.damaged", "3.damaged-2"]


def test_nothing_is_set_aside_if_no_step_is_sound_or_the_target_is_wrong(path):
    ckpt = Checkpointer(path)
    with pytest.raises(ValueError, match="does not match"):
        ckpt.restore(tree(0) | {"new": 1}, skip_damaged=True)
    for file in data_files(path):
        file.unlink()
    with pytest.raises(ValueError, match="No step is left"):
        ckpt.restore(tree(0), skip_damaged=True)
    assert names(path) == ["1", "2", "3"]


@pytest.mark.parametrize(
    "cause",
    [
        MemoryError("no room"),
        ConnectionResetError(errno.ECONNRESET, "the peer has gone"),
        PermissionError(errno.EACCES, "not yours"),
        TimeoutError("too slow"),
        RuntimeError("RESOURCE_EXHAUSTED: out of device memory"),
        ValueError("UNAVAILABLE: the bucket does not answer"),
        ValueError("FAILED_PRECONDITION: busy [os_error_code='16']"),
    ],
    ids=lambda cause: str(cause).split()[-1],
)
def test_an_error_of_the_network_or_of_memory_is_not_damage(path, monkeypatch, cause):
    def fail(*args, **kwargs):
        raise Exception("Encountered error while reading array index") from cause

    monkeypatch.setattr(ocp, "load", fail)
    with pytest.raises(type(cause)) as error:
        Checkpointer(path).restore(tree(0), skip_damaged=True)
    assert error.value is cause and names(path) == ["1", "2", "3"]


def test_a_newer_format_is_neither_set_aside_nor_pruned(path):
    manifest = path / "3/_CHECKPOINT_METADATA"
    content = json.loads(manifest.read_text())
    content["custom_metadata"]["optax_accum_format"] += 1
    manifest.write_text(json.dumps(content))
    with Checkpointer(path, keep_last=1) as ckpt:
        with pytest.raises(ValueError, match="Upgrade"):
            ckpt.restore(tree(0), skip_damaged=True)
        ckpt.save(4, tree(4))
    assert names(path) == ["3", "4"]


def test_a_partial_restore_reads_only_its_own_bytes_and_needs_all_its_leaves(path):
    ckpt, readable = Checkpointer(path), set()
    for file in data_files(path / "3"):
        whole = file.read_bytes()
        for place in (len(whole) // 4, 3 * len(whole) // 4):
            file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            with pytest.raises(ValueError, match="damaged"):
                ckpt.restore(tree(0))
            for name in ("params", "moment"):
                with contextlib.suppress(ValueError):
                    found = ckpt.restore({name: tree(0)[name]}, partial=True)
                    np.testing.assert_equal(found, {name: tree(3)[name]})
                    readable.add(name)
        file.write_bytes(whole)
    assert readable == {"moment", "params"}
    with pytest.raises(ValueError, match=r"begin /moment, /params, /position.\s+/new: not in"):
        ckpt.restore({"position": 0, "new": 0}, partial=True)
