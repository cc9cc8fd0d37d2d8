"""The fused step: a whole batch in one program."""
