"""The Optax transformations. A gradient and a state enter, and an update and a state leave.

With `accumulate(dynamic_loss_scale(track_norms(adamw)))`, a gradient takes this way:

| file | what happens there |
| --- | --- |
| `pipeline.py` | `update` packs its arguments into a `Call`, which `call.py` describes. |
| `accumulation.py` | The gradient is added to the window's sum, by `summing.py`. |
| `window.py` | If the window is full, it is closed. Otherwise the call ends here. |
| `mean.py` | The sum is divided by its weight and by the loss scale. |
| `pipeline.py` | `loss_scale.py` and `spikes.py` decide whether the mean may be applied. |
| `gate.py` | Only if so, the rest runs. |
| `optimizer.py` | The user's optimizer makes the update, and `norms.py` measures it. |

`apply.py` is a second entrance, which also adds the update to the parameters. `gradients.py` makes
the scaled gradients that enter. `rounding.py` and `schedule.py` are plain transformations for use
in the optimizer. `half_precision.py` and `streaming.py` serve an optimizer whose parameters are
half precision, or whose state is in host memory.
"""
