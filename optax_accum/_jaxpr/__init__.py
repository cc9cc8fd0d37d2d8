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
| `draws.py` | Finds random samples, and holds them constant for a comparison |
| `loop_counts.py` | Lets devices agree on the length of the loop of `map_where` |

`backward.py` holds a traced backward pass. `arithmetic.py`, `communication.py`, `copies.py`,
`optimizers.py` and `shards.py` only read. `dropped.py` watches what JAX prunes.
`conditional.py` has a conditional and a loop that copy no buffer, and that have derivatives.
"""
