"""The user's function on one chunk, with what it closes over made its arguments."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from optax_accum._core import collectives, jaxprs
from optax_accum._core.jaxprs import Labels
from optax_accum._core.trees import Tree

_ENTRIES = frozenset(["entries"])


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """`jaxpr` takes the shared arrays and then a chunk. `structure` is that of its results."""

    jaxpr: Any
    structure: Any

    @classmethod
    def of(cls, function: Callable[[Any], Tree], chunk: Sequence[Any]) -> tuple[Self, list[Any]]:
        """It, and the shared arrays."""
        closed, types = jax.make_jaxpr(function, return_shape=True)(chunk)
        _check_results(types, len(chunk[0]))
        _check_draws(closed)
        jaxpr, shared = jaxprs.with_constants_first(closed, _is_copied_to_devices)
        return cls(jaxpr, jax.tree.structure(types)), shared

    def __call__(self, shared: Sequence[Any], chunk: Sequence[Any]) -> list[jax.Array]:
        return [*map(jnp.asarray, jaxprs.run(self.jaxpr, (shared, chunk)))]

    @functools.cached_property
    def is_scalable(self) -> bool:
        """Whether its gradient for any cotangent is a multiple of that for 1.

        A custom gradient may not be linear. In float16 the cotangent holds the loss scale, without
        which a gradient underflows. A collective mixes devices whose cotangents may differ.
        """
        wide = jnp.bfloat16, jnp.float32, jnp.float64

        def fits(equation: Any) -> bool:
            dtypes = [getattr(x.aval, "dtype", bool) for x in (*equation.invars, *equation.outvars)]
            inexact = [x for x in dtypes if jnp.issubdtype(x, jnp.inexact)]
            return "custom_vjp" not in equation.primitive.name and all(x in wide for x in inexact)

        # What is only copied to the devices counts too, since its gradient is an exchange.
        is_local = not collectives.free_axes(self.jaxpr)
        return is_local and all(map(fits, jaxprs.equations(self.jaxpr)))


def _is_copied_to_devices(equation: Any) -> bool:
    """Under `shard_map` its gradient is an exchange, which is better done once, after the loop."""
    return equation.primitive.name == "pvary"


def _check_results(types: Tree, size: int) -> None:
    for path, x in jax.tree.leaves_with_path(types):
        if x.shape[:1] != (size,):
            raise ValueError(
                f"For a chunk of {size} entries, the function's result{jax.tree_util.keystr(path)} "
                f"has the shape {x.shape}. Return one value for each entry, on the first axis. "
                "For their total, pass reduction='sum'."
            )


def _check_draws(closed: Any) -> None:
    drawn = {}

    def follow(equation: Any, operands: list[Labels]) -> Labels:
        if equation.primitive.name in ("random_bits", "random_gamma"):
            drawn[id(equation)] = operands[0]  # A loop's last visit has all its labels.
        return jaxprs.union(operands)

    jaxprs.propagate(closed, [_ENTRIES] * len(closed.jaxpr.invars), follow)
    if not all(drawn.values()):
        raise ValueError(
            "The function of `map_where` draws random numbers, and every chunk would get the same. "
            "Draw them before, or pass a key for each entry: jax.random.split(key, where.shape). "
            "If they are a Linen module's first parameters, call it once before, when "
            "self.is_initializing()."
        )
