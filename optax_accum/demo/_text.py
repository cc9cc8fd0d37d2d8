"""Turns a text into padded rows of byte tokens, whose lengths are very unequal.

Each paragraph becomes a row. If `LENGTH` were 4, the paragraphs "Hi" and "Hello" would give:

    START  H  i    PAD  PAD
    START  H  e    l    l
    START  o  PAD  PAD  PAD
"""

import pathlib
import re
import unicodedata
from pydoc_data.topics import topics

import numpy as np

LENGTH = 256  # The largest number of bytes in a row.
PAD = -1  # The token of padding.
START = 256  # The token that starts a row. The tokens 0 to 255 are bytes.


def read_paragraphs(path: pathlib.Path | None) -> np.ndarray:
    """Returns the distinct paragraphs of a UTF-8 file as int32 `[rows, LENGTH + 1]` tokens.

    A row has the start token, the bytes, and then padding. If `path` is `None`, the text is
    Python's reference manual.
    """
    text = "\n\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")
    text = unicodedata.normalize("NFC", text)
    paragraphs = [" ".join(paragraph.split()).encode() for paragraph in re.split(r"\n\s*\n", text)]
    # A long paragraph continues in the next row, so that no text is lost.
    chunks = [
        paragraph[start : start + LENGTH]
        for paragraph in dict.fromkeys(paragraphs)
        for start in range(0, len(paragraph), LENGTH)
    ]
    rows = np.full((len(chunks), LENGTH + 1), PAD, np.int32)
    for row, chunk in zip(rows, chunks):
        row[: len(chunk) + 1] = [START, *chunk]
    return rows


def microbatches(rows: np.ndarray, size: int) -> np.ndarray:
    """Splits `[rows, LENGTH + 1]` tokens into `[microbatches, size, LENGTH + 1]`.

    Rows of padding complete the last microbatch.
    """
    missing_rows = -len(rows) % size
    padded = np.pad(rows, ((0, missing_rows), (0, 0)), constant_values=PAD)
    return padded.reshape(-1, size, LENGTH + 1)
