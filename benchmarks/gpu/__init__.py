"""Timings of training as it is done on a GPU: half precision, cuDNN and large microbatches."""
