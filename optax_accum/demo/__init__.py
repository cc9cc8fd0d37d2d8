"""`python -m optax_accum.demo` trains a small transformer on ragged text, in float16.

A text file and command-line flags enter. A printed report leaves, and on request checkpoints and a
plot. This is an example to copy from, not to import: only its command line is public.

| file | what it does |
| --- | --- |
| `_train.py` | It builds the optimizer and the step, and runs the training loop. Start here. |
| `__main__.py` | It parses the command line, calls `train`, and evaluates the result. |
| `_model.py` | It defines the transformer, and its loss on packed and on padded rows. |
| `_text.py` | It turns a text into padded rows of tokens. |
"""
