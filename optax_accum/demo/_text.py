"""Paragraphs of bytes, of very unequal length."""

import pathlib
import re
import unicodedata
from pydoc_data.topics import topics

import numpy as np

LENGTH = 256
PAD = -1
START = 256


def read_paragraphs(path: pathlib.Path | None) -> np.ndarray:
    """Returns `[paragraphs, LENGTH + 1]` tokens: a start token, the bytes, then padding."""
    text = "\n\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")
    text = unicodedata.normalize("NFC", text)
    paragraphs = dict.fromkeys(" ".join(p.split()).encode() for p in re.split(r"\n\s*\n", text))
    # A long paragraph goes on in the next row, so that no text is lost.
    rows = [p[i : i + LENGTH] for p in paragraphs for i in range(0, len(p), LENGTH)]
    tokens = np.full((len(rows), LENGTH + 1), PAD, np.int32)
    for row, data in zip(tokens, rows):
        row[: len(data) + 1] = [START, *data]
    return tokens


def microbatches(rows: np.ndarray, size: int) -> np.ndarray:
    """Cuts rows into `[microbatches, size, LENGTH + 1]`, filling the last with padding."""
    padded = np.pad(rows, ((0, -len(rows) % size), (0, 0)), constant_values=PAD)
    return padded.reshape(-1, size, LENGTH + 1)
