import contextlib
import errno
import json
import os
import shutil
import zlib

import jax
import numpy as np
import pytest
from helpers import ROOT, make_mesh, place, sweep
from orbax.checkpoint import v1 as ocp

from optax_accum.checkpoint import Checkpointer, _checksums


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
    with pytest.raises(ValueError, match=r"Step 3 .* damaged .*list of leaves"):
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
                assert "skip_damaged=True" in str(error)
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
    stored = content["custom_metadata"]
    stored["optax_accum_format"] += 1
    del stored["checksum"]
    stored["checksum"] = zlib.crc32(json.dumps(stored, sort_keys=True).encode())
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
        for at in (len(whole) // 4, 3 * len(whole) // 4):
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(ValueError, match="damaged"):
                ckpt.restore(tree(0))
            for name in ("params", "moment"):
                with contextlib.suppress(ValueError):
                    restored = ckpt.restore({name: tree(0)[name]}, partial=True)
                    np.testing.assert_equal(restored, {name: tree(3)[name]})
                    readable.add(name)
        file.write_bytes(whole)
    assert readable == {"moment", "params"}
    with pytest.raises(ValueError, match=r"begin /moment, /params, /position.\s+/new: not in"):
        ckpt.restore({"position": 0, "new": 0}, partial=True)


@pytest.mark.parametrize("source", ["format_1/checkpointer", "format_2/checkpointer", "format_3"])
def test_a_flipped_bit_in_the_formats_number_is_damage(tmp_path, source):
    path = shutil.copytree(ROOT / "tests/fixtures" / source, tmp_path / "run")
    whole = (path / "5/_CHECKPOINT_METADATA").read_bytes()
    at = whole.index(b'"optax_accum_format": ') + len(b'"optax_accum_format": ')
    for bit in range(8):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
        (path / "5/_CHECKPOINT_METADATA").write_bytes(flipped)
        with pytest.raises(ValueError, match="is damaged"):
            Checkpointer(path).restore({"position": 0}, partial=True)


@pytest.mark.parametrize("shape", [(300,), (20_000,), (90, 100), (4, 5, 6)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
def test_two_errors_in_one_array_never_cancel(shape, dtype):
    rng = np.random.default_rng(0)
    array = rng.normal(size=shape).astype(dtype)
    harmed = {"reversed": array[::-1].copy()}
    for trial in range(500):
        data = array.copy().reshape(-1).view(np.uint8).reshape(array.size, -1)
        # The same bit of two entries is the hard case, and the sign is the hardest.
        byte, bit = (-1, 7) if trial % 2 else (rng.integers(array.itemsize), int(rng.integers(8)))
        data[rng.choice(array.size, 2, replace=False), byte] ^= 1 << bit
        harmed[trial] = data.view(dtype).reshape(shape)
    assert _checksums.compute({"sound": array})["sound"] not in _checksums.compute(harmed).values()


@pytest.mark.parametrize("explicit", [False, True])
def test_the_checksum_is_the_same_on_the_host_and_on_any_mesh(explicit):
    rng, mesh = np.random.default_rng(0), make_mesh((4,), explicit=explicit)
    specs = {(9000,): ["data"], (8, 12): [None, "data"], (9000, 2): ["data"], (): []}
    host = {str(shape): rng.normal(size=shape).astype("f4") for shape in specs}
    placed = {name: place(x, mesh, *spec) for (name, x), spec in zip(host.items(), specs.values())}
    assert (
        _checksums.compute(placed)
        == _checksums.compute(host)
        == _checksums.compute(jax.device_put(host))
    )


def test_falling_back_needs_no_right_to_write(path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    (path / "3/_CHECKPOINT_METADATA").write_text("{")
    monkeypatch.setattr(os, "rename", refuse)
    with pytest.warns(UserWarning, match="Restored step 2. The damaged steps stay"):
        np.testing.assert_equal(Checkpointer(path).restore(tree(0), skip_damaged=True), tree(2))


def test_hundreds_of_split_arrays_are_checked_without_a_hang():
    split = place(np.arange(2.0**16, dtype="f4").reshape(256, 256), make_mesh((8,)), "data")
    tree = {str(n): split for n in range(600)}
    assert set(_checksums.compute(tree).values()) == set(
        _checksums.compute({"": np.asarray(split)}).values()
    )
