"""The directory of a run: which steps it has, how they are committed, and which are kept.

A step is written as a draft and then renamed, so a reader sees all of it or none of it:

    run/100/                         a finished step
    run/100/eval.json                a user's file, which stays when step 100 is pruned
    run/200.damaged/                 a damaged step, renamed so that 200 can be saved again
    run/300.writing-<writer>/300/    a draft, which becomes run/300
    run/2024/results.csv             a user's folder, which is not a step

An object store cannot rename atomically. There a step is written in place, and counts once Orbax
has added its commit file. `Directory` caches nothing, since another process may write at any time.

Orbax's `v1.training.Checkpointer` also lists and prunes steps. We use its policies, but not the
class, because in Orbax 0.12.13 it can lose data:

- It takes any folder whose name is a number for a step. Above, 2024 would be the latest step, and
  pruning would delete `results.csv`.
- It deletes a step's whole folder, including a user's files, and whoever wrote the step. We prune
  only steps whose manifest we can read, so those of plain Orbax or of a newer format stay.
- It counts a damaged step among the newest that it keeps, and deletes an intact one in its place.
- It lists a step that a killed run has half deleted. We mark a folder before we delete from it.
- It caches the listing until `reload`, so it does not see the steps of another run.
- It skips a step that is older than the latest with only a log message. We raise `ValueError`.
- It cannot load what it has saved under a path with brackets, such as `run[lr=0.1]`.
"""

import contextlib
import itertools
import math
import os
import re
import secrets
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as orbax
from etils import epath
from orbax.checkpoint import v1 as ocp

from optax_accum._util import checks, private
from optax_accum.checkpoint import _manifest

_STEP_NAME = re.compile(r"0|[1-9][0-9]*")
_STEP_OR_DRAFT_NAME = re.compile(
    r"(?P<step>[0-9]+)(?P<draft_suffix>(\.writing-[0-9a-f]{12})?(\.orbax-checkpoint-tmp)?)"
)
_COMMIT_FILE = "commit_success.txt"
# Any one of these files shows that a folder is a checkpoint.
_MARKER_FILES = _COMMIT_FILE, "orbax.checkpoint", _manifest.FILE
# This is all that Orbax puts into a step's folder.
_STEP_CONTENTS = *_MARKER_FILES, "state"
# This file is in a step's folder while its contents are moved in or deleted one by one.
_INCOMPLETE_FILE = "_OPTAX_ACCUM_INCOMPLETE"
# A draft has this folder from its start. Without it, another run has removed the draft's files.
_CLAIM_FOLDER = "claim"

# A preservation policy alone might delete the step that a run would resume from.
_DEFAULT_KEEP_LAST_WITH_POLICY = 3
_MAX_SKIPPED_STEPS_TO_CHECK = 100


class Directory:
    """The folders of the steps in one local or remote directory.

    A `writer` is the token from `new_writer` that identifies one attempt to save a step.

    Attributes:
        path: The directory's URL, or its absolute local path.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        """Opens `directory`, and creates it if it is local and does not exist."""
        path = os.fspath(directory)
        self._is_remote = is_remote(path)
        if not self._is_remote:
            path = os.path.abspath(os.path.expanduser(path))
        self.path = epath.Path(path)
        if os.path.isfile(self.path):
            raise NotADirectoryError(f"{self.path} is a file. Pass a directory.")
        if not self._is_remote:  # An object store has no empty folders.
            self.path.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, step: int) -> epath.Path:
        """Returns the folder of `step`, whether or not it exists."""
        return self.path / str(step)

    def steps(self) -> list[int]:
        """Returns the finished steps in ascending order, including any that are damaged."""
        names = filter(_STEP_NAME.fullmatch, self._list())
        return sorted(int(name) for name in names if self._is_finished(self.path / name))

    def check_can_save(self, step: int) -> None:
        """Checks that `step` can be saved here.

        Raises:
            ValueError: If `step` is not newer than all others, or Orbax would misread the URL.
            FileExistsError: If something that we may not remove has the step's name.
        """
        if self._is_remote and _orbax_misreads(self.path):
            raise ValueError(
                f"Orbax would read {self.path} as a pattern, and could not open what it saves "
                "there. Choose a name without brackets, *, ? or a backslash."
            )
        # In this order, a step that another run finishes just now is not taken for a stray folder.
        folder = self[step]
        is_in_the_way = folder.exists() and not (
            self._is_partial_step(folder) or self._can_merge_into(folder)
        )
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

    def create_draft(self, step: int, writer: str) -> epath.Path:
        """Makes this `writer`'s draft folder for `step`, and returns the path for Orbax inside it.

        A remote directory has no drafts, so nothing is made there and the step's final path is
        returned.
        """
        if self._is_remote:
            return self[step]
        draft_root = self._draft_root(step, writer)
        (draft_root / _CLAIM_FOLDER).mkdir(parents=True, exist_ok=True)
        return draft_root / str(step)

    def remove_draft(self, step: int, writer: str) -> None:
        """Removes whatever is left of the local draft of `step` by `writer`."""
        if not self._is_remote:
            shutil.rmtree(self._draft_root(step, writer), ignore_errors=True)

    def check_not_overtaken(self, step: int, writer: str) -> None:
        """Raises `ValueError` if another run has saved `step` or a later one, or removed our draft.

        It also raises whatever `check_can_save` does.
        """
        self.check_can_save(step)
        if not (self._is_remote or (self._draft_root(step, writer) / _CLAIM_FOLDER).exists()):
            raise ValueError(
                f"This run's step {step} is not saved, since another run began to write in "
                f"{self.path}. Give each a directory of its own."
            )

    def commit(self, step: int, writer: str) -> None:
        """Moves the finished draft of `step` into place. A remote step is there already.

        It raises `ValueError` if another run has overtaken this one.
        """
        if self._is_remote:
            return
        self.check_not_overtaken(step, writer)
        draft = self._draft_root(step, writer) / str(step)
        folder = self[step]
        if self._can_merge_into(folder):
            with _marked_incomplete(folder, missing_ok=False):
                for name in _child_names(draft):
                    os.rename(draft / name, folder / name)
        else:
            os.rename(draft, folder)  # This fails if another writer was first.

    def remove_leftovers(self, next_step: int) -> None:
        """Removes the drafts and partial steps of killed runs, to make room for `next_step`."""
        for name in self._list():
            match = _STEP_OR_DRAFT_NAME.fullmatch(name)
            folder = self.path / name
            if not match or not folder.is_dir() or os.path.islink(folder):
                continue
            step = int(match["step"])
            with contextlib.suppress(OSError):  # The next save tries again.
                if match["draft_suffix"]:
                    self._remove_stale_draft(folder, step)
                elif name == str(next_step):
                    if self._is_partial_step(folder):
                        self.delete(step)
                elif name == str(step) and _INCOMPLETE_FILE in _child_names(folder):
                    self.delete(step)

    def delete(self, step: int) -> None:
        """Deletes `step`, but neither a user's files in its folder nor the target of a symlink."""
        folder = self[step]
        if os.path.islink(folder):
            os.unlink(folder)
            return
        with _marked_incomplete(folder, missing_ok=True):
            for name in _STEP_CONTENTS:
                child = folder / name
                if child.is_dir():
                    child.rmtree()
                else:
                    child.unlink(missing_ok=True)
        if not self._is_remote and not _child_names(folder):
            os.rmdir(folder)

    def rename_as_damaged(self, step: int) -> None:
        """Renames `step` to the first free name of `STEP.damaged`, `STEP.damaged-2` and so on."""
        for number in itertools.count(1):
            suffix = f"-{number}" if number > 1 else ""
            destination = self.path / f"{step}.damaged{suffix}"
            if not destination.exists():
                self[step].rename(destination)
                return

    def _list(self) -> set[str]:
        """Returns the names in the directory, bypassing the cache of a remote file system."""
        if self._is_remote:
            private.forget_listings(self.path)
        return _child_names(self.path)

    def _draft_root(self, step: int, writer: str) -> epath.Path:
        """Returns the folder that holds the draft of `step` by `writer`, and its claim."""
        return self.path / f"{step}.writing-{writer}"

    def _remove_stale_draft(self, folder: epath.Path, step: int) -> None:
        """Removes `folder`, which is a draft of `step` from an earlier save or another run.

        A local one is renamed first, so that a writer which is still alive cannot commit a part.
        """
        if not self._is_remote:
            folder = folder.rename(self._draft_root(step, new_writer()))
        folder.rmtree()

    def _is_partial_step(self, folder: epath.Path) -> bool:
        """Whether `folder` holds a step that was only partly written or partly deleted."""
        if not folder.is_dir() or self._is_finished(folder):
            return False
        names = _child_names(folder)
        return _INCOMPLETE_FILE in names or (self._is_remote and names.issubset(_STEP_CONTENTS))

    def _can_merge_into(self, folder: epath.Path) -> bool:
        """Whether `folder` exists locally, and a step's files can be moved in beside its own."""
        if self._is_remote or not folder.is_dir():
            return False
        return _child_names(folder).isdisjoint(_STEP_CONTENTS)

    def _is_finished(self, folder: epath.Path) -> bool:
        """Whether `folder` holds a checkpoint that was written to its end."""
        names = _child_names(folder) if folder.is_dir() else set()
        if _INCOMPLETE_FILE in names or names.isdisjoint(_MARKER_FILES):
            return False
        return not self._is_remote or _COMMIT_FILE in names


class Policies:
    """Asks Orbax's policies which steps of a `Directory` to save and which to keep."""

    def __init__(
        self,
        directory: Directory,
        keep_last: int | None,
        save_decision_policy: Any,
        preservation_policy: Any,
    ) -> None:
        """Checks and stores the arguments, which mean the same as those of `Checkpointer`."""
        if keep_last is not None:
            checks.check_count("keep_last", keep_last)
        _check_policy("save_decision_policy", save_decision_policy, "should_save")
        _check_policy("preservation_policy", preservation_policy, "should_preserve")
        if preservation_policy is not None and keep_last is None:
            keep_last = _DEFAULT_KEEP_LAST_WITH_POLICY
        self._directory = directory
        self._keep_last = keep_last
        self._save_policy = save_decision_policy
        self._preservation_policy = preservation_policy
        # The save policy is asked at every step of training, too often to read the directory.
        self._cached_steps: list[Any] | None = None
        self._last_asked_step: int | None = None

    def should_save(self, step: int, step_in_progress: int | None) -> bool:
        """Whether the policy wants `step` saved, while `step_in_progress` is being written."""
        if self._save_policy is None:
            return True
        if self._cached_steps is None:
            self._cached_steps = self._readable_steps()
        context = ocp.training.save_decision_policies.DecisionContext(
            is_saving_in_progress=step_in_progress is not None,
            in_progress_step=step_in_progress,
            reached_preemption=self._reached_preemption(step),
            multiprocessing_options=orbax.options.MultiprocessingOptions(),
            cancel_in_progress_save=lambda: None,
        )
        candidate = self._metadata(step, None, time.time_ns())
        return bool(self._save_policy.should_save(candidate, self._cached_steps, context=context))

    def record_save(self, step: int, metrics: dict[str, float] | None) -> None:
        """Adds `step` and its `metrics` to the earlier saves that the save policy sees."""
        if self._cached_steps is not None:
            self._cached_steps.append(self._metadata(step, metrics, time.time_ns()))

    def clear_cache(self) -> None:
        """Makes `should_save` read the directory again, as it must after a rollback."""
        self._cached_steps = None

    def prune(self) -> None:
        """Deletes the steps that are neither among the newest `keep_last` nor preserved.

        Symlinks stay. If the preservation policy raises, this warns and deletes nothing.
        """
        if self._keep_last is None:
            return
        steps = self._readable_steps()
        preserved = [False] * len(steps)
        if self._preservation_policy is not None:
            try:
                context = ocp.training.preservation_policies.PreservationContext()
                preserved = self._preservation_policy.should_preserve(steps, context=context)
            except Exception as error:  # An error would cost the run its next save.
                metrics_by_step = {metadata.step: metadata.metrics for metadata in steps}
                warnings.warn(
                    f"Nothing was pruned, since preservation_policy raised {error!r}. It must "
                    f"accept the metrics of every step: {metrics_by_step}.",
                    stacklevel=1,
                )
                return
        for metadata, is_preserved in zip(steps[: -self._keep_last], preserved):
            if not is_preserved and not os.path.islink(metadata.path):
                self._directory.delete(metadata.step)

    def _reached_preemption(self, step: int) -> bool:
        """Whether the run is preempted at `step`, or at a number skipped since the last call.

        The processes agree to stop at the number after the last that was asked about, so that one
        must be asked too. In a wide gap, as when steps count tokens, it lies near the start.
        """
        first = step if self._last_asked_step is None else self._last_asked_step + 1
        self._last_asked_step = step
        skipped = range(first, min(step, first + _MAX_SKIPPED_STEPS_TO_CHECK))
        return any(map(orbax.multihost.reached_preemption, [*skipped, step]))

    def _readable_steps(self) -> list[Any]:
        """Returns the `CheckpointMetadata` of each step whose manifest we can read, oldest first.

        No other step is counted or pruned.
        """
        readable = []
        for step in self._directory.steps():
            try:
                manifest = _manifest.read(self._directory[step])
            except ValueError:
                continue
            readable.append(self._metadata(step, manifest.metrics, manifest.commit_time_ns))
        return readable

    def _metadata(self, step: int, metrics: dict[str, float] | None, commit_time_ns: int) -> Any:
        """Returns the `CheckpointMetadata` that describes `step` to a policy."""
        # A NaN would scramble a policy's ranking, and could push the best step out.
        has_nan = metrics and any(map(math.isnan, metrics.values()))
        return ocp.training.CheckpointMetadata(
            step,
            self._directory[step],
            metadata=None,
            metrics=None if has_nan else metrics,
            commit_timestamp_nsecs=commit_time_ns,
        )


def new_writer() -> str:
    """Returns a random token of 12 hexadecimal digits, which makes a draft's name unique."""
    return secrets.token_hex(6)


def is_remote(path: str | epath.Path) -> bool:
    """Whether `path` is a URL, such as `gs://bucket/run`."""
    return "://" in str(path)


@contextlib.contextmanager
def path_for_orbax(step_folder: epath.Path) -> Iterator[epath.Path]:
    """Yields `step_folder`, through a temporary symlink if Orbax would misread its local path."""
    if is_remote(step_folder) or not _orbax_misreads(step_folder.parent):
        yield step_folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = epath.Path(temporary) / "link"
        os.symlink(step_folder.parent, link, target_is_directory=True)
        yield link / step_folder.name


def _orbax_misreads(path: epath.Path) -> bool:
    """Whether Orbax would take `path` for a glob pattern, or a backslash in it for a slash."""
    return any(character in path.as_posix() for character in "[]*?\\")


@contextlib.contextmanager
def _marked_incomplete(folder: epath.Path, missing_ok: bool) -> Iterator[None]:
    """Hides the step in `folder` from listings until the block succeeds.

    If the block fails or the process is killed, the marker stays, and a later save removes the
    step. Unless `missing_ok`, it is an error if another run has removed the marker meanwhile.
    """
    marker = folder / _INCOMPLETE_FILE
    marker.write_text("")
    yield
    marker.unlink(missing_ok=missing_ok)


def _child_names(folder: epath.Path) -> set[str]:
    """Returns the names of the files and folders in `folder`, or none if it does not exist."""
    try:
        return {child.name for child in folder.iterdir()}
    except FileNotFoundError:  # It was pruned a moment ago, or it is remote and has no files.
        return set()


def _check_policy(name: str, policy: Any, method: str) -> None:
    """Raises `TypeError` unless the argument `name` is `None` or an instance with `method`."""
    if policy is not None and (isinstance(policy, type) or not hasattr(policy, method)):
        raise TypeError(
            f"{name}={policy!r} is not a policy object. Pass an instance of one of Orbax's "
            f"policies that has `{method}`."
        )
