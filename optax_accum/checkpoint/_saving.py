"""One save, from when Orbax has the arrays until its step is in place."""

import concurrent.futures
import concurrent.futures.thread
import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import jax
import orbax.checkpoint as orbax
from orbax.checkpoint import v1 as ocp

from optax_accum.checkpoint import _paths, _processes
from optax_accum.checkpoint._directory import Directory

_BARRIER_MILLISECONDS = 600_000
_UNFINISHED: list["Save"] = []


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
        self._is_in_place = False
        self._writer = _processes.gather(secrets.token_hex(6))[0]
        with contextlib.ExitStack() as cleanup:
            if jax.process_index() == 0:
                cleanup.callback(directory.drop_draft, step, self._writer)
            with _processes.together():
                draft = directory.draft(step, self._writer)
            draft = cleanup.enter_context(_paths.plain(draft.parent)) / draft.name
            with self._blaming_another_run():
                response = ocp.save_async(draft, arrays, custom_metadata=manifest)
            thread = concurrent.futures.ThreadPoolExecutor(1, "optax_accum_save")
            self.future = thread.submit(self._finish, response, afterwards, cleanup.pop_all())
        thread.shutdown(wait=False)
        _UNFINISHED.append(self)
        self.future.add_done_callback(lambda _: _UNFINISHED.remove(self))

    def _finish(
        self, response: Any, afterwards: Callable[[], None], cleanup: contextlib.ExitStack
    ) -> None:
        with cleanup:
            with self._blaming_another_run():
                response.result()
            try:
                if jax.process_index() == 0:
                    with self._blaming_another_run():
                        self.directory.commit(self.step, self._writer)
                    self._is_in_place = True
                    afterwards()
            finally:  # A barrier of the coordinator, since the devices are busy with training.
                orbax.multihost.get_barrier_sync_fn()(
                    key=self._writer, timeout_ms=_BARRIER_MILLISECONDS
                )
        if jax.process_index() and self.step not in self.directory.steps():
            raise RuntimeError(f"Step {self.step} was not saved. Process 0 has the cause.")

    def describe_failure(self) -> str:
        """Returns a sentence that says whether the checkpoint was saved despite the error."""
        if self._is_in_place:
            return f"Step {self.step} was saved, and this error came afterwards."
        return f"This run's step {self.step} was not saved, and the call that raises did nothing."

    @contextlib.contextmanager
    def _blaming_another_run(self) -> Iterator[None]:
        """A run that was first has swept our draft, which shows as any error about a file."""
        try:
            yield
        except Exception:
            self.directory.check_not_overtaken(self.step, self._writer)
            raise


def wait_for_others(directory: Directory) -> None:
    """Lets another Checkpointer of this process finish its save, so that its step is seen."""
    others = [x.future for x in list(_UNFINISHED) if x.directory.path == directory.path]
    concurrent.futures.wait(others)
