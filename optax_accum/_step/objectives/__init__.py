"""The forms of loss. A planned loss enters, and the sum of its microbatches' gradients leaves.

They differ only in the *seed* of each microbatch: its weight, and the cotangent of its result.

| file | form of loss |
| --- | --- |
| `objective.py` | One weighted mean, or a dict of them. It has the types that all forms share. |
| `features.py` | A `whole_batch`, with `batch_loss.py`, `stores.py` and `one_pass.py` |
"""
