"""From a batch to a plan of microbatches. Nothing here knows of losses or optimizers.

`plan.py` says what every plan offers. There are three planners:

| file | job |
| --- | --- |
| `split.py` | Splits the rows into microbatches of about equal size |
| `trimming.py` | Groups rows of similar length, and drops their padding |
| `packing.py` | Lays several rows end to end, and computes a common prefix only once |

The docstring of `packing.py` follows three rows through `sequences.py`, `prefix_tree.py` and
`layout.py`. The planners share these files:

| file | job |
| --- | --- |
| `buckets.py` | The user's `Buckets`, and the lengths that they give a batch |
| `shards.py` | Which data shard computes which rows, and how rows move between devices |
| `leftover.py` | Joins two plans, if the rows do not divide over the devices |
| `batch_arrays.py` | Counts, reshapes and slices the arrays of a batch |

A step first asks a plan for `examples` of its microbatches, and traces the model on them. What it
learns from that is a `Usage`, with which the plan is `arranged`. Last, `verify.py` checks that
trimming or packing leaves the model's results as they are. It takes weights from `weighing.py`, and
tolerances from `comparison.py`. No planner imports any of the three.

`budget.py` has `fit_microbatch_size`, which picks a size before training begins.
"""
