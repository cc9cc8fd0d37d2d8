"""The folders of the steps: which are ours, and how one appears and goes in a single move.

Nothing is remembered here, since another process may write to the directory at any time.
"""

import contextlib
import itertools
import os
import re

import orbax.checkpoint as ocp
from etils import epath

from optax_accum.checkpoint import _manifest

_STEP = re.compile(r"0|[1-9][0-9]*")
_UNFINISHED = re.compile(r"([0-9]+)(\.writing-[0-9a-f]{12})?(\.orbax-checkpoint-tmp)?")
# All that Orbax puts into a step's folder, and our mark on one that is only partly there.
_MARKS = "commit_success.txt", "orbax.checkpoint", _manifest.FILE
_CONTENTS = *_MARKS, "state"
_INCOMPLETE = "_OPTAX_ACCUM_INCOMPLETE"


class Directory:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        path = os.fspath(directory)
        self._is_remote = "://" in path
        self.path = epath.Path(
            path if self._is_remote else os.path.abspath(os.path.expanduser(path))
        )
        if os.path.isfile(self.path):
            raise NotADirectoryError(f"{self.path} is a file. Pass a directory.")
        self.path.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, step: int) -> epath.Path:
        return self.path / str(step)

    def steps(self) -> list[int]:
        """The finished checkpoints, sound or not. A user's folder named 2024 is none."""
        folders = (x for x in self.path.iterdir() if _STEP.fullmatch(x.name))
        return sorted(int(folder.name) for folder in folders if self._is_finished(folder))

    def check_free(self, step: int) -> None:
        latest = max(self.steps(), default=-1)
        if step <= latest:
            raise ValueError(
                f"Step {step} is not newer than step {latest} in {self.path}. Save a later step. "
                "To go back to an earlier one, call `discard_after` first. If another run writes "
                "here, give each a directory of its own."
            )
        folder = self[step]
        if folder.exists() and not self._is_debris(folder) and not self._has_room(folder):
            raise FileExistsError(
                f"Step {step} is not saved, since {folder} is in the way. Move it."
            )

    def clear(self, step: int) -> None:
        """Removes what a killed run has left in the place of a step."""
        if self[step].exists() and self._is_debris(self[step]):
            self.delete(step)

    def draft(self, step: int, writer: str) -> epath.Path:
        """Where a step is written. An object store cannot rename, so there Orbax marks the end."""
        return self[step] if self._is_remote else self.path / f"{step}.writing-{writer}"

    def commit(self, step: int, writer: str) -> None:
        if self._is_remote:
            return
        self.check_free(step)
        draft, folder = self.draft(step, writer), self[step]
        if not self._has_room(folder):
            return os.rename(draft, folder)  # Fails if another writer was first.
        (folder / _INCOMPLETE).write_text("")  # A user's files are there, so ours join them.
        for name in _names(draft):
            os.rename(draft / name, folder / name)
        (folder / _INCOMPLETE).unlink()

    def sweep(self, latest: int) -> None:
        """Removes what killed runs have left. A draft of a later step may have a living writer."""
        for folder in list(self.path.iterdir()):
            found = _UNFINISHED.fullmatch(folder.name)
            if not found or not folder.is_dir() or os.path.islink(folder):
                continue
            with contextlib.suppress(OSError):  # The next save tries again.
                if found[2] or found[3]:
                    if int(found[1]) <= latest:
                        folder.rmtree()
                elif (folder / _INCOMPLETE).exists():
                    self.delete(int(folder.name))

    def delete(self, step: int) -> None:
        """Leaves what a user has put into the step's folder, and what a link points to."""
        folder = self[step]
        if os.path.islink(folder):
            return os.unlink(folder)
        (folder / _INCOMPLETE).write_text("")
        for part in (folder / name for name in _CONTENTS):
            part.rmtree() if part.is_dir() else part.unlink(missing_ok=True)
        (folder / _INCOMPLETE).unlink(missing_ok=True)
        if not self._is_remote and not _names(folder):
            os.rmdir(folder)

    def set_aside(self, step: int) -> epath.Path:
        names = (f"{step}.damaged" + f"-{n}" * (n > 1) for n in itertools.count(1))
        free = next(self.path / name for name in names if not (self.path / name).exists())
        self[step].rename(free)
        return free

    def _is_debris(self, folder: epath.Path) -> bool:
        if not folder.is_dir() or self._is_finished(folder):
            return False
        return _INCOMPLETE in _names(folder) or (self._is_remote and _names(folder) <= {*_CONTENTS})

    def _has_room(self, folder: epath.Path) -> bool:
        """Whether it is a folder into which a step can be moved, beside what is there."""
        return not self._is_remote and folder.is_dir() and _names(folder).isdisjoint(_CONTENTS)

    def _is_finished(self, folder: epath.Path) -> bool:
        names = _names(folder) if folder.is_dir() else set()
        if _INCOMPLETE in names or names.isdisjoint(_MARKS):
            return False
        return not self._is_remote or ocp.utils.is_checkpoint_finalized(folder)


def _names(folder: epath.Path) -> set[str]:
    try:
        return {child.name for child in folder.iterdir()}
    except FileNotFoundError:  # It was pruned a moment ago.
        return set()
