"""Helpers on trees of arrays. Trees enter and trees leave, and nothing here knows of a mesh.

| file | job |
| --- | --- |
| `trees.py` | Casting, masking and rebuilding any tree |
| `checks.py` | Checks of the scalar arguments that users pass |
| `boxes.py` | Flax's wrappers around arrays |
| `parameters.py` | Which leaves of a model are trained, and how gradients line up with them |
| `arithmetic.py` | Scaling, adding and applying gradients |
| `randomness.py` | Random keys, and cheap random bits from an element's index |
| `bfloat16.py` | Stochastic rounding |
| `barriers.py` | Keeping the compiler from duplicating a computation |
| `private.py` | The private names of other libraries that we need |
"""
