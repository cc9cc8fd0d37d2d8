"""Lets pickle and `jax.export` find our types under names that never change."""

import functools
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp

from optax_accum import _metrics
from optax_accum._core import counters, states, static
from optax_accum._step.evaluation import Evaluation
from optax_accum._transforms import scale_rules

# A pickle names each class by its module, and these are the modules of format 1.
_PICKLED_AS = {
    "_counters": counters,
    "_loss_scale": scale_rules,
    "_states": states,
    "_static": static,
}

_NAMED_TUPLES = (
    *states.WRAPPERS,
    states.LastCall,
    states.NoiseState,
    states.OptimizationStep,
    states.RoundingState,
    states.Totals,
    states.WeightScheduleState,
    states.WeightedAccumulationState,
    counters.Tally,
    _metrics.MixedPrecisionMetrics,
    _metrics.Term,
)


@functools.cache  # JAX refuses a second registration, as after reloading the package.
def register() -> None:
    for name, module in _PICKLED_AS.items():
        sys.modules[f"optax_accum.{name}"] = module
    for kind in _NAMED_TUPLES:
        jax.export.register_namedtuple_serialization(
            kind, serialized_name=f"optax_accum.{kind.__name__}"
        )
    as_json = _write_json, _read_json
    for node, (write, read) in {
        static.Static: as_json,
        _metrics.Metrics: as_json,
        Evaluation: as_json,
        _metrics.AccumulationStats: as_json,
        static.DType: (
            lambda fields: fields[0].name.encode(),
            lambda data: (jnp.dtype(data.decode()),),
        ),
        static.NoBuffer: (_write_shapes, _read_shapes),
    }.items():
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=f"optax_accum.{node.__name__}",
            serialize_auxdata=write,
            deserialize_auxdata=read,
        )


def _write_json(fields: tuple[object, ...]) -> bytes:
    return json.dumps(fields).encode()


def _read_json(data: bytes) -> tuple[object, ...]:
    def frozen(x: Any) -> Any:
        return tuple(map(frozen, x)) if isinstance(x, list) else x

    return frozen(json.loads(data))


def _write_shapes(fields: tuple[Any, ...]) -> bytes:
    """A tree's structure is stored by `jax.export` itself, as that of a function's argument."""
    return bytes(
        jax.export.export(jax.jit(lambda _: None))(static.NoBuffer(*fields).shapes()).serialize()
    )


def _read_shapes(data: bytes) -> tuple[object, ...]:
    exported = jax.export.deserialize(bytearray(data))
    (shapes,), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    node = static.NoBuffer.like(shapes)
    return node.structure, node.leaves
