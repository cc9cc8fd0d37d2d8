"""The optimizer states that users store. A state enters, and metrics or another state leave.

Nothing here sees a gradient or runs an optimizer.

| file | job |
| --- | --- |
| `states.py`, `counters.py` | The classes of the states. Their fields are a stored format. |
| `reader.py` | Finds our states inside any other tree |
| `sums.py` | Where the gradient sum of a window is stored |
| `order.py` | Raises if a state shows that transformations are nested wrongly |
| `outcomes.py`, `reasons.py` | What a call did, and why a step rejected a batch |
| `noise.py` | The estimate of the gradient noise scale |
| `metrics.py` | `metrics` and `inner_state` |
| `sharding.py` | `init_sharded`, `state_shardings` and `state_specs` |
| `carry_over.py` | Moving a run to other wrappers |
"""
