"""One save, from when Orbax has the arrays until its step is in place."""

import concurrent.futures
import concurrent.futures.thread
import contextlib
import secrets
import sys
from collections.abc import Callable
from typing import Any, TextIO

import jax
import orbax.checkpoint as orbax
from orbax.checkpoint import v1 as ocp

from optax_accum._core import private
from optax_accum.checkpoint import _paths, _processes
from optax_accum.checkpoint._directory import Directory

_BARRIER_MILLISECONDS = 600_000
# These releases of Python start no thread once the main one has ended, and Orbax needs to.
FINISHES_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)
# The saves that are still being written, or whose failure nobody has been told of.
_UNSETTLED: list["Save"] = []


class Save:
    def __init__(
        self,
        directory: Directory,
        step: int,
        arrays: dict[str, Any],
        manifest: dict[str, Any],
        afterwards: Callable[[], None],
    ) -> None:
        """Process 0 calls `afterwards` once the step is in place."""
        self.step, self.directory = step, directory
        self._writer = _processes.gather(secrets.token_hex(6))[0]
        with contextlib.ExitStack() as cleanup:
            if jax.process_index() == 0:
                cleanup.callback(directory.drop_draft, step, self._writer)
            with _processes.together():
                draft = directory.draft(step, self._writer)
            draft = cleanup.enter_context(_paths.plain(draft.parent)) / draft.name
            response = ocp.save_async(draft, arrays, custom_metadata=manifest)
            thread = concurrent.futures.ThreadPoolExecutor(1, "optax_accum_save")
            self.future = thread.submit(self._finish, response, afterwards, cleanup.pop_all())
        thread.shutdown(wait=False)
        _UNSETTLED.append(self)
        self.future.add_done_callback(lambda done: None if done.exception() else self.settle())

    def settle(self) -> None:
        with contextlib.suppress(ValueError):
            _UNSETTLED.remove(self)

    def _finish(
        self, response: Any, afterwards: Callable[[], None], cleanup: contextlib.ExitStack
    ) -> None:
        with cleanup:
            try:
                response.result()
            except Exception:
                self.directory.check_free(self.step)  # A writer that was first has swept our draft.
                raise
            try:
                if jax.process_index() == 0:
                    self.directory.commit(self.step, self._writer)
                    afterwards()
            finally:  # A barrier of the coordinator, since the devices are busy with training.
                orbax.multihost.get_barrier_sync_fn()(
                    key=self._writer, timeout_ms=_BARRIER_MILLISECONDS
                )
        if jax.process_index() and self.step not in self.directory.steps():
            raise RuntimeError(f"Step {self.step} was not saved. Process 0 has the cause.")


def wait_for_others(directory: Directory) -> None:
    """Lets another Checkpointer of this process finish its save, so that its step is seen."""
    others = [x.future for x in list(_UNSETTLED) if x.directory.path == directory.path]
    concurrent.futures.wait(others)


class _FailingAtExit:
    """An output stream that fails Python's very last flush, which makes the exit status 120.

    No hook can set the status but by `os._exit`, and that would lose what users have yet to flush.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if self._stream:
            self._stream.flush()
        if sys.is_finalizing():
            raise OSError("A checkpoint was not saved.")


def _finish_all() -> None:
    """A program that ends without `close` keeps its last save, or fails."""
    for save in list(_UNSETTLED):
        if error := save.future.exception():
            print(
                f"Step {save.step} was NOT saved in {save.directory.path}: {error!r}. Use the "
                "Checkpointer in a `with` block to get this as an exception.",
                file=sys.stderr,
            )
            sys.stderr = _FailingAtExit(sys.stderr)


private.before_thread_pools_close(_finish_all)
