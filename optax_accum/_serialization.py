"""Lets pickle and `jax.export` find our types under names that never change.

Users store pickled states and exported steps, so every name and string that is registered here is
a stored format. Importing the package calls `register`.
"""

import functools
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp

from optax_accum._state import counters, metrics, reasons, states
from optax_accum._step.evaluation import Evaluation
from optax_accum._transforms import loss_scale

# A pickle names each class by its module. This maps each module of an earlier release to the module
# that has its classes now. Moving a class that users may pickle needs a new entry.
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


@functools.cache  # JAX raises an error on a second registration, as after reloading the package.
def register() -> None:
    """Makes the old module names importable, and registers our pytree types with `jax.export`."""
    for name, module in _PICKLED_AS.items():
        sys.modules[f"optax_accum.{name}"] = module
    for tuple_type in _NAMED_TUPLES:
        jax.export.register_namedtuple_serialization(
            tuple_type, serialized_name=f"optax_accum.{tuple_type.__name__}"
        )
    # Each of these nodes has static fields, which a pair of functions turns into bytes and back.
    codecs = {
        states.Static: (_write_json, _read_json),
        metrics.Metrics: (_write_json, _read_json),
        Evaluation: (_write_json, _read_json),
        metrics.AccumulationStats: (_write_json, _read_json),
        states.DType: (_write_dtype, _read_dtype),
        states.NoBuffer: (_write_shapes, _read_shapes),
    }
    for node_type, (write, read) in codecs.items():
        jax.export.register_pytree_node_serialization(
            node_type,
            serialized_name=f"optax_accum.{node_type.__name__}",
            serialize_auxdata=write,
            deserialize_auxdata=read,
        )


def _write_json(fields: tuple[Any, ...]) -> bytes:
    """Returns a node's static `fields` as JSON."""
    return json.dumps(fields).encode()


def _read_json(data: bytes) -> tuple[object, ...]:
    """Returns the static fields that `_write_json` wrote as `data`."""
    return _lists_to_tuples(json.loads(data))


def _lists_to_tuples(value: Any) -> Any:
    """Returns `value` with its nested lists as tuples, since static fields must be hashable."""
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value


def _write_dtype(fields: tuple[Any, ...]) -> bytes:
    """Returns the name of the dtype that is the only static field of a `DType`."""
    (dtype,) = fields
    return dtype.name.encode()


def _read_dtype(data: bytes) -> tuple[object, ...]:
    """Returns the static fields of the `DType` whose name is `data`."""
    return (jnp.dtype(data.decode()),)


def _write_shapes(fields: tuple[Any, ...]) -> bytes:
    """Returns the static `fields` of a `NoBuffer`, a tree structure and its shapes, as bytes.

    `jax.export` can store any registered tree as the signature of a function. So the bytes are an
    exported function that takes such a tree and does nothing.
    """
    shapes = states.NoBuffer(*fields).shapes()
    do_nothing = jax.jit(lambda _: None)
    exported = jax.export.export(do_nothing)(shapes)
    return bytes(exported.serialize())


def _read_shapes(data: bytes) -> tuple[object, ...]:
    """Returns the static fields of the `NoBuffer` that `_write_shapes` wrote as `data`."""
    exported = jax.export.deserialize(bytearray(data))
    (shapes,), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    node = states.NoBuffer.like(shapes)
    return node.structure, node.leaves
