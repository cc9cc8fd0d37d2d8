"""`map_where`: a function of some entries of an array, run a chunk at a time."""
