"""What every layer builds on: the stored states, and helpers for trees, devices and traces."""
