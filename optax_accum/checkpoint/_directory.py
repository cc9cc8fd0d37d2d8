"""The folders of the steps: which are ours, and how one appears and goes in a single move.

Nothing is remembered here, since another process may write to the directory at any time.
"""

import contextlib
import itertools
import os
import re
import secrets
import shutil

from etils import epath

from optax_accum._util import private
from optax_accum.checkpoint import _manifest, _paths

_STEP = re.compile(r"0|[1-9][0-9]*")
_UNFINISHED = re.compile(r"([0-9]+)(\.writing-[0-9a-f]{12})?(\.orbax-checkpoint-tmp)?")
# All that Orbax puts into a step's folder, and our mark on one that is only partly there.
_COMMITTED = "commit_success.txt"
_MARKS = _COMMITTED, "orbax.checkpoint", _manifest.FILE
_CONTENTS = *_MARKS, "state"
_INCOMPLETE = "_OPTAX_ACCUM_INCOMPLETE"
# In a draft from its start. Without it, the draft was swept and has lost what it held.
_CLAIM = "claim"


class Directory:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        path = os.fspath(directory)
        self._is_remote = "://" in path
        self.path = epath.Path(
            path if self._is_remote else os.path.abspath(os.path.expanduser(path))
        )
        if os.path.isfile(self.path):
            raise NotADirectoryError(f"{self.path} is a file. Pass a directory.")
        if not self._is_remote:  # An object store has no empty folders.
            self.path.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, step: int) -> epath.Path:
        return self.path / str(step)

    def steps(self) -> list[int]:
        """The finished checkpoints, sound or not. A user's folder named 2024 is none."""
        names = filter(_STEP.fullmatch, self._list())
        return sorted(int(name) for name in names if self._is_finished(self.path / name))

    def check_free(self, step: int) -> None:
        if self._is_remote and _paths.is_misread(self.path):
            raise ValueError(
                f"Orbax would read {self.path} as a pattern, and could not open what it saves "
                "there. Choose a name without brackets, *, ? or a backslash."
            )
        # In this order, a step that another run finishes just now is not taken for a stray folder.
        folder = self[step]
        is_in_the_way = folder.exists() and not (self._is_debris(folder) or self._has_room(folder))
        latest = max(self.steps(), default=-1)
        if step <= latest:
            raise ValueError(
                f"Step {step} is not newer than step {latest} in {self.path}. Save a later step. "
                "To go back to an earlier one, call `discard_after` first. If another run writes "
                "here, give each a directory of its own."
            )
        if is_in_the_way:
            raise FileExistsError(
                f"Step {step} is not saved, since {folder} is in the way. Move it."
            )

    def draft(self, step: int, writer: str) -> epath.Path:
        """Where a step is written. An object store cannot rename, so there Orbax marks the end."""
        if self._is_remote:
            return self[step]
        (self._drafts(step, writer) / _CLAIM).mkdir(parents=True, exist_ok=True)
        return self._drafts(step, writer) / str(step)

    def drop_draft(self, step: int, writer: str) -> None:
        if not self._is_remote:
            shutil.rmtree(self._drafts(step, writer), ignore_errors=True)

    def check_not_overtaken(self, step: int, writer: str) -> None:
        """Raises `ValueError` if another run has saved this step, or removed our unfinished one."""
        self.check_free(step)
        if not (self._is_remote or (self._drafts(step, writer) / _CLAIM).exists()):
            raise ValueError(
                f"This run's step {step} is not saved, since another run began to write in "
                f"{self.path}. Give each a directory of its own."
            )

    def commit(self, step: int, writer: str) -> None:
        if self._is_remote:
            return
        self.check_not_overtaken(step, writer)
        draft, folder = self._drafts(step, writer) / str(step), self[step]
        if not self._has_room(folder):
            return os.rename(draft, folder)  # Fails if another writer was first.
        (folder / _INCOMPLETE).write_text("")  # A user's files are there, so ours join them.
        for name in _names(draft):
            os.rename(draft / name, folder / name)
        (folder / _INCOMPLETE).unlink()

    def sweep(self, step: int) -> None:
        """Removes what killed runs have left, so that `step` has its place and room on the disk."""
        for name in self._list():
            found, folder = _UNFINISHED.fullmatch(name), self.path / name
            if not found or not folder.is_dir() or os.path.islink(folder):
                continue
            with contextlib.suppress(OSError):  # The next save tries again.
                if found[2] or found[3]:
                    self._remove_draft(folder, int(found[1]))
                elif (
                    self._is_debris(folder) if name == str(step) else _INCOMPLETE in _names(folder)
                ):
                    self.delete(int(name))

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

    def _list(self) -> set[str]:
        if self._is_remote:
            private.forget_listings(self.path)
        return _names(self.path)

    def _drafts(self, step: int, writer: str) -> epath.Path:
        return self.path / f"{step}.writing-{writer}"

    def _remove_draft(self, folder: epath.Path, step: int) -> None:
        """It goes in one move, so that a writer which is still alive cannot commit a part of it."""
        if not self._is_remote:
            folder = folder.rename(self._drafts(step, secrets.token_hex(6)))
        folder.rmtree()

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
        return not self._is_remote or _COMMITTED in names


def _names(folder: epath.Path) -> set[str]:
    try:
        return {child.name for child in folder.iterdir()}
    except FileNotFoundError:  # It was pruned a moment ago, or it is remote and has no files.
        return set()
