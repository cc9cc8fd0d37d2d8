"""The Optax transformations. A gradient enters at `Wrapper.update` and leaves at `Inner.run`."""
