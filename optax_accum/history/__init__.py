"""The record of a run on the host, with a report and a plot."""

from optax_accum.history._history import History
from optax_accum.history._report import Finding, GroupSummary, Report, Thresholds

__all__ = ["Finding", "GroupSummary", "History", "Report", "Thresholds"]
