"""`map_where`: a function on the selected entries of some arrays, a chunk at a time.

`api.py` checks the arguments, and traces the function for one chunk. `blocks.py` sorts the selected
entries to the front, and loops over their chunks. `passes.py` has the forward and backward pass.
"""
