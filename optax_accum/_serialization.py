"""Lets pickle and `jax.export` find our types under names that never change."""

import functools
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp

from optax_accum._state import counters, metrics, reasons, states
from optax_accum._step.evaluation import Evaluation
from optax_accum._transforms import loss_scale

# A pickle names each class by its module. These are the modules of earlier releases, each with the
# one that has its classes now. Moving a class that users may pickle needs a new entry.
_PICKLED_AS = {
    "_counters": counters,
    "_loss_scale": loss_scale,
    "_states": states,
    "_static": states,
    "_core.counters": counters,
    "_core.reasons": reasons,
    "_core.states": states,
    "_core.static": states,
    "_metrics": metrics,
    "_transforms.scale_rules": loss_scale,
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
    metrics.MixedPrecisionMetrics,
    metrics.Term,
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
        states.Static: as_json,
        metrics.Metrics: as_json,
        Evaluation: as_json,
        metrics.AccumulationStats: as_json,
        states.DType: (
            lambda fields: fields[0].name.encode(),
            lambda data: (jnp.dtype(data.decode()),),
        ),
        states.NoBuffer: (_write_shapes, _read_shapes),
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
        jax.export.export(jax.jit(lambda _: None))(states.NoBuffer(*fields).shapes()).serialize()
    )


def _read_shapes(data: bytes) -> tuple[object, ...]:
    exported = jax.export.deserialize(bytearray(data))
    (shapes,), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    node = states.NoBuffer.like(shapes)
    return node.structure, node.leaves
