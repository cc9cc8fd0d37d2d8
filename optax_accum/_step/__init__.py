"""The fused step. A loss and a batch enter, and new parameters, a state and metrics leave.

One call of `make_step` goes down this table, and each file calls only those below it:

| file | job |
| --- | --- |
| `train.py` | `make_step`: checks the arguments, and assembles the metrics |
| `updates.py` | Gets the gradient sum, and gives it to the optimizer. It replays an overflow. |
| `gradient.py` | `batch_gradient`: the sum of the gradients over all microbatches and devices |
| `data_axis.py` | Runs a function of one device's rows on all devices, by `shard_map` |
| `objectives/` | For each form of loss, the weight and the cotangent of each microbatch |
| `loss.py` | Plans the microbatches, has the plan checked, and loops over them |
| `model.py`, `trace.py` | The user's function, traced once for each shape of microbatch |
| `results.py`, `reductions.py` | What that function returns, and how that adds up |

`evaluate.py` has `make_eval_step` and `make_map`, which use the same loop without a gradient, and
`evaluation.py` the result of the first. `options.py` and `whole_batch.py` hold what the user asked
for, and `loss_checks.py` raises for a loss that cannot work. `samples.py` runs the model for the
check of trimming and packing, and `modules.py` turns an NNX module into a function.
"""
