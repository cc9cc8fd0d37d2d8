"""Checkpoints that resume in mid-window, on any number of devices."""

from optax_accum.checkpoint._checkpointer import Checkpointer
from optax_accum.checkpoint._layout import fold, spread

__all__ = ["Checkpointer", "fold", "spread"]
