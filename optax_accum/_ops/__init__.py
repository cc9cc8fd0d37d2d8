"""Functions for use inside a model. Arrays enter and arrays leave, with no step or optimizer.

- `attention.py` has `attention` and `attention_mask`, for packed rows. `ancestry.py` works out
  which keys each query sees.
- `map_where/` runs a function on selected positions only, a chunk at a time.
"""
