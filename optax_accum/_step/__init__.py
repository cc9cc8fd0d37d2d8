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

The other files serve those:

| file | job |
| --- | --- |
| `evaluation.py` | `make_eval_step` and `make_map`, which run the same loop without a gradient |
| `options.py`, `whole_batch.py` | Hold what the user asked for |
| `loss_checks.py` | Raises for a loss that cannot work |
| `samples.py` | Runs the model for the check of trimming and packing |
| `modules.py` | Turns an NNX module into a function |
"""
