"""Telling a damaged checkpoint from one that merely cannot be read just now."""

import contextlib
import errno
import re
import textwrap
from collections.abc import Iterator

_MISSING = FileNotFoundError, NotADirectoryError, IsADirectoryError
# What the parsers of Orbax's own files raise on nonsense.
_NONSENSE = ValueError, LookupError, TypeError, AttributeError, AssertionError
# TensorStore raises `ValueError` for everything. These of its codes speak of the data.
_DATA_CODES = "DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT"


class Damage(ValueError):
    """The stored bytes are not those that were written."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Turns an error that the stored bytes caused into `Damage`, and raises any other's cause."""
    try:
        yield
    except Exception as error:  # Orbax wraps errors in many types, `Exception` among them.
        causes = _first_causes(error)
        for cause in causes:
            if not _is_in_the_data(cause):
                cause.add_note(
                    "This is no sign that the checkpoint is damaged. Nothing was changed."
                )
                raise cause from None
        raise Damage(textwrap.shorten(str(causes[0]), 200)) from error


def _first_causes(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [cause for part in error.exceptions for cause in _first_causes(part)]
    return _first_causes(error.__cause__) if error.__cause__ else [error]


def _is_in_the_data(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return isinstance(error, _MISSING)
    code = re.match(r"([A-Z_]{7,}): ", str(error))
    number = re.search(r"os_error_code='(\d+)'", str(error))
    if (code and code[1] not in _DATA_CODES) or (number and int(number[1]) != errno.ENOENT):
        return False
    return isinstance(error, _NONSENSE)
