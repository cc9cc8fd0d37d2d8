"""From a batch to a plan of microbatches. Nothing here knows of losses or optimizers.

`plan.py` says what every plan offers. There are three planners:

- `split.py` splits the rows into microbatches of about equal size.
- `trimming.py` groups rows of similar length, and drops their padding.
- `packing.py` lays several rows end to end, and computes a common prefix only once. Its docstring
  follows three rows through `sequences.py`, `layout.py` and `prefix_tree.py`.

A step first asks a plan for `examples` of its microbatches, and traces the model on them. What it
learns from that is a `Usage`, with which the plan is `arranged`. Last, `verify.py` checks that
trimming or packing leaves the model's results as they are. It takes weights from `weighing.py`,
and tolerances from `comparison.py`. No planner imports any of the three.
"""
