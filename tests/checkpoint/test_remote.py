"""A bucket, as an in-memory file system that has no folders and remembers its listings."""

import pathlib
import tempfile

import fsspec
import numpy as np
import pytest
from etils import epath
from orbax.checkpoint import v1 as ocp

from optax_accum.checkpoint import Checkpointer

URL = "gs://bucket/run"


class Bucket(fsspec.AbstractFileSystem):
    protocol, cachable = ("gs", "gcs"), False

    def __init__(self):
        super().__init__()
        self.objects = {}

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        if path not in self.dircache:
            below = {x[len(path) + 1 :] for x in self.objects if x.startswith(f"{path}/")}
            kinds = {x.split("/")[0]: "directory" if "/" in x else "file" for x in below}
            entries = {f"{path}/{name}": kind for name, kind in kinds.items()}
            entries |= {path: "file"} if path in self.objects else {}
            if not entries:
                raise FileNotFoundError(path)
            self.dircache[path] = [{"name": x, "type": k, "size": 0} for x, k in entries.items()]
        return self.dircache[path] if detail else [x["name"] for x in self.dircache[path]]

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _open(self, path, mode="rb", **_):
        if "w" in mode:  # We write only empty marks.
            self.pipe_file(path, b"")
        if path not in self.objects:
            raise FileNotFoundError(path)
        return fsspec.implementations.memory.MemoryFile(data=self.objects[path])

    def pipe_file(self, path, value, **_):
        self.objects[self._strip_protocol(path)] = value
        self.invalidate_cache()

    def cp_file(self, source, target, **_):
        if source in self.objects:
            self.pipe_file(target, self.objects[source])

    def rm_file(self, path):
        self.objects.pop(path, None)
        self.invalidate_cache()


@pytest.fixture
def bucket(monkeypatch):
    """Orbax's arrays would go to the real service, so they are staged on the disk instead."""
    fsspec.filesystem("memory")
    store, save, load = Bucket(), ocp.save_async, ocp.load
    monkeypatch.setattr(type(epath.Path(URL)._backend), "fs", lambda *_: store)

    def upload(path, *args, **kwargs):
        with tempfile.TemporaryDirectory() as temporary:
            response = save(staged := pathlib.Path(temporary, "step"), *args, **kwargs)
            response.result()
            for file in filter(pathlib.Path.is_file, staged.rglob("*")):
                store.pipe_file(f"{path}/{file.relative_to(staged)}", file.read_bytes())
        return response

    def download(path, *args, **kwargs):
        with tempfile.TemporaryDirectory() as temporary:
            for name in store.find(str(path)):
                file = pathlib.Path(temporary, name)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(store.objects[name])
            return load(pathlib.Path(temporary, store._strip_protocol(str(path))), *args, **kwargs)

    monkeypatch.setattr(ocp, "save_async", upload)
    monkeypatch.setattr(ocp, "load", download)
    return store


def steps(bucket):
    return sorted({name.split("/")[2] for name in bucket.objects})


def test_a_run_starts_in_a_new_prefix_prunes_and_falls_back(bucket):
    with Checkpointer(URL, keep_last=2) as ckpt:
        assert ckpt.latest_step is None
        bucket.pipe_file("bucket/run/1/state/half", b"of a killed run")
        for step in (1, 2, 3):
            ckpt.save(step, [np.full(2, step)])
        ckpt.wait()
        bucket.pipe_file("bucket/run/3/_CHECKPOINT_METADATA", b"{")
        with pytest.warns(UserWarning, match="Restored step 2"):
            assert ckpt.restore([np.zeros(2, int)], skip_damaged=True)[0].tolist() == [2, 2]
    assert steps(bucket) == ["2", "3.damaged"]


def test_a_reader_sees_what_another_machine_has_finished(bucket):
    with Checkpointer(URL) as ckpt:
        ckpt.save(1, ["first"])
    theirs = {name.replace("run/1/", "run/2/"): x for name, x in bucket.objects.items()}
    mark = {"bucket/run/2/commit_success.txt": theirs.pop("bucket/run/2/commit_success.txt")}
    seen = []
    for written in ({}, theirs, mark):
        bucket.objects |= written
        seen.append(ckpt.latest_step)
    assert (seen, ckpt.restore([""])) == ([1, 1, 2], ["first"])


def test_a_name_that_orbax_would_misread_raises_before_anything_is_written(bucket):
    with pytest.raises(ValueError, match="without brackets"):
        Checkpointer(f"{URL}[lr=0.1]").save(1, [1])
    assert not bucket.objects
