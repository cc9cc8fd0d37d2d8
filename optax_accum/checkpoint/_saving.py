"""One save, from when Orbax has the arrays until its step is in place."""

import concurrent.futures
import concurrent.futures.thread
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as orbax
from orbax.checkpoint import v1 as ocp

from optax_accum.checkpoint import _processes
from optax_accum.checkpoint._directory import Directory

_BARRIER_MILLISECONDS = 600_000
_RUNNING: "weakref.WeakValueDictionary[str, Save]" = weakref.WeakValueDictionary()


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
        self.step, self._directory = step, directory
        self._writer = _processes.gather(secrets.token_hex(6))[0]
        draft = directory.draft(step, self._writer)
        response = ocp.save_async(draft, arrays, custom_metadata=manifest)
        thread = concurrent.futures.ThreadPoolExecutor(1, "optax_accum_save")
        self.future = thread.submit(self._finish, response, afterwards)
        thread.shutdown(wait=False)
        _RUNNING[str(directory.path)] = self

    def _finish(self, response: Any, afterwards: Callable[[], None]) -> None:
        try:
            response.result()
        except Exception:
            self._directory.check_free(self.step)  # A writer that was first has swept our draft.
            raise
        try:
            if jax.process_index() == 0:
                self._directory.commit(self.step, self._writer)
                self._directory.sweep(self.step)
                afterwards()
        finally:  # A barrier of the coordinator, since the devices are busy with training.
            orbax.multihost.get_barrier_sync_fn()(
                key=self._writer, timeout_ms=_BARRIER_MILLISECONDS
            )
        if jax.process_index() and not self._directory[self.step].exists():
            raise RuntimeError(f"Step {self.step} was not saved. Process 0 has the cause.")


def wait_for_others(directory: Directory) -> None:
    """Lets another Checkpointer of this process finish its save, so that its step is seen."""
    if save := _RUNNING.get(str(directory.path)):
        concurrent.futures.wait([save.future])


def _wait_for_all() -> None:
    concurrent.futures.wait([save.future for save in list(_RUNNING.values())])


# A program that ends without `close` keeps its last save. `atexit` would come too late: Python has
# by then shut down the thread pools that Orbax needs, in a hook that runs after this one.
threading._register_atexit(_wait_for_all)  # type: ignore[attr-defined]
