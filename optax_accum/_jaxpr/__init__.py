"""Everything that reads or rewrites a jaxpr. No other folder touches an equation.

A function enters, and facts about it or a rewritten function leave.

The tools, each of which uses only those before it:

| file | job |
| --- | --- |
| `primitives.py` | Every primitive that we know by name, and whether this JAX still uses it |
| `walk.py` | Finds the functions inside an equation, and evaluates equations in their context |
| `control_flow.py` | Rebuilds a scan, a call or a conditional around another body |
| `dataflow.py` | Follows what each value depends on |
| `rewrite.py` | Replaces some equations, and leaves all others as they are |
| `traced.py` | `Traced`, the handle by which other folders hold and call a jaxpr |

The rewrites. Each opens with what it preserves, and what it does on a JAX that we do not know:

| file | job |
| --- | --- |
| `wide_sums.py` | Adds up half-precision gradients in float32 |
| `in_place.py` | Adds a backward pass's gradients straight into their sums |
| `empty_losses.py` | Keeps the NaNs of an empty loss out of a shared backward pass |
| `replica.py` | Takes the data axis out of a model that names it |
| `random_samples.py` | Finds random samples, and holds them constant for a comparison |
| `loop_counts.py` | Lets devices agree on the length of the loop of `map_where` |

The analyses, which only read:

| file | question |
| --- | --- |
| `arithmetic.py` | How precise is a function, and is its gradient linear in the cotangent? |
| `communication.py` | Which axes of devices does it use? |
| `copies.py` | Which of its results are mere copies of its arguments? |
| `optimizers.py` | What would an optimizer make of a NaN in each leaf? |
| `sharded_optimizer.py` | Does an optimizer give the same on shards as on whole arrays? |

`backward.py` holds a traced backward pass. `dropped.py` notices a result that JAX prunes.
`conditional.py` has a conditional and a loop that copy no buffer, and that have derivatives.
"""
