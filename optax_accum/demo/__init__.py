"""`python -m optax_accum.demo`: a transformer trained on ragged text in float16.

An example to copy from, not to import: only its command line is public.
"""
