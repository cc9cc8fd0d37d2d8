"""The manifest of a step, which describes its leaves, and the errors that mean a step is damaged.

The manifest is stored as Orbax's `custom_metadata`, with a checksum of its own:

    {"optax_accum_format": 3, "leaves": {"/position": {"type": "int", "value": 640}},
     "metrics": {"loss": 2.5}, "checksum": ...}

A run may fall back from a damaged step to an older one. It must not do so because of a network
failure or a lack of memory, so `detect_damage` separates the two kinds of error.
"""

import contextlib
import errno
import json
import re
import textwrap
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from etils import epath

FORMAT = 3
FILE = "_CHECKPOINT_METADATA"

# The description of one leaf. `_leaves.py` lists its keys.
Entry: TypeAlias = dict[str, Any]

_MISSING_FILE_ERRORS = FileNotFoundError, NotADirectoryError, IsADirectoryError
# The parsers of Orbax's own files raise these on malformed input.
_PARSER_ERRORS = ValueError, LookupError, TypeError, AttributeError, AssertionError
# TensorStore raises `ValueError` for everything. These status codes point at the stored data.
_DATA_CODES = "DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT"


class Damage(ValueError):
    """The stored bytes are not those that were written."""


class Manifest(NamedTuple):
    """A manifest that has been read and verified.

    Attributes:
        version: The format in which the step was saved.
        leaves: The entry of each leaf, by the leaf's name.
        metrics: The metrics that were passed to `save`, if any.
        commit_time_ns: When Orbax finished the step, in nanoseconds since the epoch.
    """

    version: int
    leaves: dict[str, Entry]
    metrics: dict[str, float] | None
    commit_time_ns: int


def build(leaves: dict[str, Entry], metrics: dict[str, float] | None) -> dict[str, Any]:
    """Returns the `custom_metadata` that stores `leaves` and `metrics` in the current format."""
    content = {"optax_accum_format": FORMAT, "leaves": leaves, "metrics": metrics}
    return content | {"checksum": _checksum(content)}


def read(folder: epath.Path) -> Manifest:
    """Returns the manifest of the step in `folder`.

    Raises:
        Damage: If the manifest is missing, malformed or has the wrong checksum.
        ValueError: If the step is intact, but was written by plain Orbax or in a newer format.
    """
    with detect_damage():
        text = (folder / FILE).read_bytes().decode()
        document = json.loads(text)
    # Either marker is enough, so that damage to one does not make the step look like Orbax's.
    if "optax_accum_format" not in text and '"leaves": {"/' not in text:
        raise ValueError(
            f"{folder} is not from a Checkpointer: it was written by plain Orbax. Read it with "
            "Orbax, and give the Checkpointer a directory of its own."
        )
    with detect_damage():
        stored = document["custom_metadata"]
        version = int(stored["optax_accum_format"])
        if not _is_intact(stored, version):
            raise Damage("its list of leaves does not have the checksum that it was saved with")
    if version > FORMAT:
        raise ValueError(
            f"{folder} has format {version}, and this optax_accum reads up to {FORMAT}. Upgrade "
            "optax_accum."
        )
    with detect_damage():
        commit_time_ns = int(document["commit_timestamp_nsecs"])
        return Manifest(version, stored["leaves"], stored.get("metrics"), commit_time_ns)


def _is_intact(stored: dict[str, Any], version: int) -> bool:
    """Whether the `stored` manifest has the checksum that its format `version` requires.

    Format 1 has no checksum. From format 3 on, the checksum covers all other keys, and later
    formats must keep to that. A damaged version number is then not mistaken for a newer format.
    """
    if version == 1:
        return "checksum" not in stored
    excluded = {"checksum", "optax_accum_format"} if version == 2 else {"checksum"}
    content = {key: stored[key] for key in stored.keys() - excluded}
    return stored.get("checksum") == _checksum(content)


def _checksum(content: dict[str, Any]) -> int:
    """Returns the CRC-32 of `content` as JSON with sorted keys."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


@contextlib.contextmanager
def detect_damage() -> Iterator[None]:
    """Raises `Damage` if the block fails only because of the stored bytes.

    After any other failure it raises the root cause, with a note that the step may be intact.
    """
    try:
        yield
    except Exception as error:  # Orbax wraps errors in many types, `Exception` among them.
        causes = _root_causes(error)
        for cause in causes:
            if not _is_caused_by_data(cause):
                cause.add_note(
                    "This is no sign that the checkpoint is damaged. Nothing was changed."
                )
                raise cause from None
        raise Damage(textwrap.shorten(str(causes[0]), 200)) from error


def _root_causes(error: BaseException) -> list[BaseException]:
    """Returns the end of the `__cause__` chain of `error`, or of each error in a group."""
    if isinstance(error, BaseExceptionGroup):
        return [cause for part in error.exceptions for cause in _root_causes(part)]
    return _root_causes(error.__cause__) if error.__cause__ else [error]


def _is_caused_by_data(error: BaseException) -> bool:
    """Whether `error` reports a missing or malformed file, and not a failure of the system."""
    if isinstance(error, OSError):
        return isinstance(error, _MISSING_FILE_ERRORS)
    status_code = re.match(r"([A-Z_]{7,}): ", str(error))
    if status_code and status_code[1] not in _DATA_CODES:
        return False
    os_code = re.search(r"os_error_code='(\d+)'", str(error))
    if os_code and int(os_code[1]) != errno.ENOENT:
        return False
    return isinstance(error, _PARSER_ERRORS)
