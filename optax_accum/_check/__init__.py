"""`check_loss`: whether a loss accumulates exactly, and if not, why."""
