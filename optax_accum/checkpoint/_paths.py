"""Paths that Orbax misreads: it takes brackets for a pattern, and a backslash for a slash."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator

import tensorstore
from etils import epath


def is_misread(path: epath.Path) -> bool:
    return any(sign in path.as_posix() for sign in "[]*?\\")


@contextlib.contextmanager
def plain(folder: epath.Path) -> Iterator[epath.Path]:
    """`folder`, by way of a link if Orbax would misread its path."""
    if not is_misread(folder) or "://" in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        os.symlink(folder, link := epath.Path(temporary) / "link", target_is_directory=True)
        yield link


@contextlib.contextmanager
def readable(step: epath.Path, version: int) -> Iterator[epath.Path]:
    """A path at which Orbax can read a step. Nothing is written beside the step itself.

    Where formats 1 and 2 were saved under a misread path, Orbax did not join the processes' stores
    into one. We join them in a temporary folder of links, which copies no array.
    """
    is_joined = version > 2 or "://" in str(step) or (step / "state/manifest.ocdbt").exists()
    stores = [] if is_joined else _stores(pathlib.Path(step))
    if not stores:
        with plain(step.parent) as parent:
            yield parent / step.name
        return
    with tempfile.TemporaryDirectory() as temporary:
        state = pathlib.Path(temporary, step.name, "state")
        state.mkdir(parents=True)
        for link in [*(x for x in step.iterdir() if x.name != "state"), step / "state/_METADATA"]:
            (state.parent / link.relative_to(step)).symlink_to(link)
        for store in stores:
            (state / store.name).symlink_to(store, target_is_directory=True)
        _join(state, [store.name for store in stores])
        yield epath.Path(state.parent)


def _stores(step: pathlib.Path) -> list[pathlib.Path]:
    """After a backslash, they lie in the latest draft under the path with a slash in its place."""
    astray = pathlib.Path(step.parent.as_posix().replace("\\", "/"))
    drafts = sorted(astray.glob(f"{step.name}.*orbax-checkpoint-tmp"), key=os.path.getmtime)
    home = drafts[-1] if drafts and astray != step.parent else step
    return sorted(home.glob("state*/ocdbt.process_*"))


def _join(state: pathlib.Path, names: list[str]) -> None:
    context = tensorstore.Context()

    def opened(folder: pathlib.Path) -> tensorstore.KvStore:
        spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
        return tensorstore.KvStore.open(spec, context=context).result()

    with tensorstore.Transaction(atomic=True) as transaction:
        joined = opened(state).with_transaction(transaction)
        for name in names:
            opened(state / name).experimental_copy_range_to(joined).result()
