"""For each form of loss, where each microbatch's backward pass starts."""
