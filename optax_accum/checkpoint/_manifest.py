"""The manifest of a step: what its leaves are, kept in Orbax's `custom_metadata`."""

import json
import zlib
from typing import Any, NamedTuple, TypeAlias

from etils import epath

from optax_accum.checkpoint._damage import Damage, reading

FORMAT = 3
FILE = "_CHECKPOINT_METADATA"

Entry: TypeAlias = dict[str, Any]


class Manifest(NamedTuple):
    version: int
    leaves: dict[str, Entry]
    metrics: dict[str, float] | None
    nanoseconds: int


def seal(leaves: dict[str, Entry], metrics: dict[str, float] | None) -> dict[str, Any]:
    content = {"optax_accum_format": FORMAT, "leaves": leaves, "metrics": metrics}
    return content | {"checksum": _checksum(content)}


def read(folder: epath.Path) -> Manifest:
    """Raises `Damage`, or a plain `ValueError` for a sound step that is not for us to read."""
    with reading():
        text = (folder / FILE).read_bytes().decode()
        document = json.loads(text)
    # Two marks, so that damage to one does not make the step somebody else's.
    if "optax_accum_format" not in text and '"leaves": {"/' not in text:
        raise ValueError(
            f"{folder} is not from a Checkpointer: it was written by plain Orbax. Read it with "
            "Orbax, and give the Checkpointer a directory of its own."
        )
    with reading():
        stored = document["custom_metadata"]
        version = int(stored["optax_accum_format"])
        if not _is_sound(stored, version):
            raise Damage("its list of leaves does not have the checksum that it was saved with")
    if version > FORMAT:
        raise ValueError(
            f"{folder} has format {version}, and this optax_accum reads up to {FORMAT}. Upgrade "
            "optax_accum."
        )
    with reading():
        written = int(document["commit_timestamp_nsecs"])
        return Manifest(version, stored["leaves"], stored.get("metrics"), written)


def _is_sound(stored: dict[str, Any], version: int) -> bool:
    """From format 3 on the checksum covers all other entries, and later formats must keep to that.

    So a damaged number is not taken for a newer format.
    """
    if version == 1:
        return "checksum" not in stored
    left_out = {"checksum", "optax_accum_format"} if version == 2 else {"checksum"}
    return stored.get("checksum") == _checksum({k: stored[k] for k in stored.keys() - left_out})


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
