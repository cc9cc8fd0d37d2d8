"""What training in bfloat16 alone costs, in error, in time and in held-out loss."""
