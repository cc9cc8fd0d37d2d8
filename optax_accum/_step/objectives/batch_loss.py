"""The `loss` of a `whole_batch`, traced once: from the features to a value and cotangents."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_accum._batching.plan import map_tagged
from optax_accum._devices import array_types
from optax_accum._devices.array_types import match_type
from optax_accum._jaxpr import communication, copies
from optax_accum._jaxpr.backward import Backward
from optax_accum._jaxpr.traced import COSTLY, Traced
from optax_accum._step.model import Arguments, TracedModel
from optax_accum._step.results import as_losses
from optax_accum._step.trace import trace_model
from optax_accum._step.whole_batch import WholeBatch
from optax_accum._transforms.gradients import multiply_loss
from optax_accum._util import boxes, checks, parameters, trees
from optax_accum._util.trees import Tree

# The features of the whole batch, by their names.
Features = dict[str, jax.Array]


class Value(NamedTuple):
    """What the user's `loss` returns: its total, its terms if it has any, and its `aux`."""

    loss: jax.Array
    terms: dict[str, jax.Array]
    aux: Tree


class Evaluated(NamedTuple):
    """The loss, and the gradients of the scaled loss for the features and for the parameters."""

    value: Value
    cotangents: Features
    gradient: Tree


class BatchLoss:
    """The loss and its derivatives, as a function of the features.

    Every device computes the same loss. The derivatives are linear in a `share`: each device uses 1
    for the whole cotangent, or an equal part of 1 for results that are then added up over devices.

    Attributes:
        crosses: Whether its backward pass has a collective.
    """

    def __init__(
        self, model: TracedModel, uncast: Tree, loss_scale: jax.Array, features: Features
    ) -> None:
        """Traces the user's `loss` and its backward pass, for `features` or their types.

        `uncast` has the floating-point parameters as they are stored, before any cast to the
        compute dtype.
        """
        batch, options = _whole_batch(model), model.options

        def forward(inputs: Tree, fixed: Arguments) -> tuple[jax.Array, Value, Backward]:
            params, features, scale, batch = inputs

            def scaled(floats: tuple[Features, Tree]) -> tuple[jax.Array, Value]:
                float_features, trained = floats
                module = fixed.model(parameters.with_trained(params, trained))
                value = _call_loss(model, module, features | float_features, fixed.args, batch)
                local_loss = array_types.mark_varying(value.loss, options.user_axes)
                return multiply_loss(local_loss, scale), value

            floats = {name: x for name, x in features.items() if trees.is_inexact(x)}
            loss, pullback, value = jax.vjp(
                scaled, (floats, parameters.trained(params)), has_aux=True
            )
            return loss, value, Backward.from_vjp(pullback, loss)

        def value_and_gradients(features: Features, share: jax.Array) -> Evaluated:
            inputs = uncast, features, loss_scale, batch
            traced = trace_model(forward, inputs, model.fixed_arguments, options)
            loss, value, backward = jax.tree.map(jnp.asarray, traced(inputs))
            self.crosses = backward.crosses(options.axes)
            return Evaluated(value, *backward(match_type(share, loss)))

        self.crosses = False
        self._traced = Traced.from_function(value_and_gradients, features, jnp.float32(1))
        self._sources = self._traced.dependencies("features", "share", costly=True)

    def __call__(self, features: Features, share: float) -> Evaluated:
        """Returns the loss at `features`, with `share` times its scaled gradients."""
        return jax.tree.map(jnp.asarray, self._traced(features, jnp.float32(share)))

    def cotangents(self, features: Features) -> Features:
        """Returns the scaled loss's gradient for the `features`, and nothing else."""
        arguments = features, jnp.float32(1)
        return jax.tree.map(jnp.asarray, self._traced.call_for(lambda x: x.cotangents, *arguments))

    @property
    def is_cheap(self) -> bool:
        """Whether the cotangents need no layer and no collective, so any microbatch can ask."""
        has_layers = any(COSTLY in x for x in self._sources.cotangents.values())
        is_local = not communication.axes_used_by(self._traced)
        return is_local and not has_layers and not self._traced.has_mutable_arrays

    @property
    def reads_parameters(self) -> bool:
        """Whether the loss has a gradient for the parameters besides the features'."""
        return any("share" in x for x in jax.tree.leaves(self._sources.gradient))


def evaluate(model: TracedModel, uncast: Tree, features: Features) -> Value:
    """Returns the value of the user's `loss` at `features`, for the stored model `uncast`."""

    def forward(inputs: Tree, fixed: Arguments) -> Value:
        features, batch = inputs
        return _call_loss(model, fixed.params, features, fixed.args, batch)

    inputs = features, _whole_batch(model)
    fixed = model.fixed_arguments._replace(params=uncast)
    return jax.tree.map(jnp.asarray, trace_model(forward, inputs, fixed, model.options)(inputs))


def _whole_batch(model: TracedModel) -> Tree:
    """Returns the batch of all devices. The compiler drops the arrays that nothing reads."""
    batch = jax.tree.map(lambda x: model.options.gather(jnp.asarray(x)), model.arguments.batch)
    return array_types.mark_varying(batch, model.options.axes)


def _call_loss(
    model: TracedModel, module: Tree, features: Features, args: tuple[Tree, ...], batch: Tree
) -> Value:
    """Calls the user's `loss` on the whole batch's `features`, and checks what it returns.

    `module` is its first argument: the parameters, or an NNX module. It raises if the loss assigns
    to a trained parameter, or returns `aux` where it should not.
    """
    function = model.function
    assert isinstance(function, WholeBatch)
    tree = map_tagged(lambda x: features[x.name], model.types.value)
    call = functools.partial(
        boxes.call_on_copies, lambda module, *args: function.call_loss(module, tree, args, batch)
    )
    out, assignments = call(module, *args)
    # `nnx.remat`, for one, assigns the value that a parameter already has.
    if assignments and model.floats is not None:
        _check_only_read(Traced.from_function(lambda: _of_module(module, call(module, *args)[1])))
    has_aux = model.options.has_aux
    wants_aux = has_aux and model.types.aux is None
    if wants_aux != (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(
            "With has_aux=True, exactly one of `encode` and `loss` must return aux."
            if has_aux
            else "The `loss` of whole_batch must return the loss alone, with no weight. To "
            "return (loss, aux), pass has_aux=True."
        )
    loss, aux = out if wants_aux else (out, None)
    if isinstance(loss, Mapping):
        terms = trees.widen(as_losses(loss))
        return Value(jnp.stack(list(terms.values())).sum(), terms, aux)
    return Value(trees.widen(checks.as_scalar("loss", loss, "Reduce it over the batch.")), {}, aux)


def _of_module(module: Tree, assignments: list[tuple[Tree, Tree]]) -> list[tuple[Tree, Tree]]:
    """Returns those pairs of an old and a new array whose old one is a leaf of `module`."""
    leaves = set(map(id, jax.tree.leaves(module)))
    return [(old, new) for old, new in assignments if id(old) in leaves]


def _check_only_read(assignments: Traced) -> None:
    """Raises `ValueError` if some traced pair `(old, new)` of a parameter really differs."""
    if any(old != new for old, new in copies.result_origins(assignments)):
        raise ValueError(
            "The `loss` of whole_batch assigns to an nnx.Param that is trained, and that change "
            "would be lost. Call such a layer in `encode`."
        )
