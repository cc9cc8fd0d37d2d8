"""`check_loss`, which tests whether a loss accumulates exactly.

A loss function, its parameters and a few real rows enter. If accumulating over microbatches gives
the gradient of the whole batch, a `LossCheck` report leaves. Otherwise the call raises an
`AssertionError` with the size of the error, its cause and the fix.

A *trial* runs one batch twice, whole and split into microbatches, and compares the two gradients.
One call proceeds as follows:

1. The loss and all its arguments but the batch become a `Subject`. The `compute_dtype` is left
   out if the loss runs without it, because rounding hides small errors.
2. A `Checker` runs trials on the batch as given, with shortened rows, with an empty microbatch,
   and with trimmed or packed rows if there are `buckets`.
3. A trial fails if its gradients differ by more than rounding explains. Further trials then look
   for the cause, and the call raises.
4. If all trials pass, the cast to `compute_dtype` is tested, and the report is returned.

Each file imports only from those below it:

| file | job |
| --- | --- |
| `api.py` | Has the public function and the report that it returns |
| `checker.py` | Chooses the trials and their order |
| `batching.py` | Prepares the trials with `buckets`, and names the cause if one fails |
| `causes.py` | Names the cause of any other failure, and words all errors |
| `padding.py` | Finds the batch's padding value, and shortens or empties rows with it |
| `trial.py` | Decides whether two gradients differ by more than rounding |
| `probe.py` | Runs the step's own loop once, and brings the result to the host |
| `subject.py` | Wraps and traces the user's loss |
"""
