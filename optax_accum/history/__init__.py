"""The record of a training run on the host, with a report and a plot.

The `Metrics` of each call enter through `History.record`. A table of the applied updates, a
`Report`, a Matplotlib figure and an archive of bytes leave.

| file | what it does |
| --- | --- |
| `_history.py` | Defines `History`, which ties the other files together, and its archive |
| `_calls.py` | Copies the metrics of a call from the device to the host in one transfer |
| `_run.py` | Stores the updates and skips as host values, and reads them back as arrays |
| `_report.py` | Computes the figures of a `Report`, and formats the report as text |
| `_findings.py` | Applies the rules that turn those figures into warnings and advice |
| `_plot.py` | Draws the run. No other file needs Matplotlib. |

Users' pickles name the modules `_history`, `_run` and `_report`, their classes and the attributes
of those classes. These names are therefore a stored format.
"""

from optax_accum.history._history import History
from optax_accum.history._report import Finding, GroupSummary, Report, Thresholds

__all__ = ["Finding", "GroupSummary", "History", "Report", "Thresholds"]
