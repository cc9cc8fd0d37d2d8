"""The private names of other libraries that we need. Each has a test that fails if it moves."""

from typing import Any


def forget_listings(path: Any) -> None:
    """Empties the cache of the file system behind a remote `epath.Path`, which etils hides.

    Orbax reads through that very object, so one of our own without a cache would not do.
    """
    if hasattr(path._backend, "fs"):  # TensorFlow's backend has none, and keeps no listings.
        path._backend.fs(path).invalidate_cache()


def is_placeholder(params: object) -> bool:
    """Whether `init` was called by `optax.tree_map_params`, which passes no real parameters.

    That state has to be a prefix of the real one. So where the real state has a static node that
    depends on the parameters, `init` must put a leaf. The class is local to a function of Optax.
    """
    return type(params).__name__ == "_ParamsPlaceholder"
