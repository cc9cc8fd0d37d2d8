"""Collecting the features of a `whole_batch` over microbatches, and returning their cotangents."""

import dataclasses
from collections.abc import Callable, Collection
from typing import TypeAlias

import jax
import jax.numpy as jnp

from optax_accum._batching.plan import Microbatch, check_one_shape, map_tagged, tagged_leaves
from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._step.loss import Loss
from optax_accum._step.objectives.batch_loss import Features
from optax_accum._step.results import Output
from optax_accum._util import trees
from optax_accum._util.trees import Tree

# By its name, each feature's store of the plan, or its running total if it is summed.
Stores: TypeAlias = dict[str, Tree]


@dataclasses.dataclass(frozen=True)
class FeatureStores:
    """The operations on the stores of some features.

    Attributes:
        loss: The model and its plan.
        names: The names of the features.
    """

    loss: Loss
    names: Collection[str]

    def empty(self) -> Stores:
        """Returns the stores before any microbatch: zeros for each of these features."""
        stores = self.loss.empty_stores(lambda out: out.value)
        sums = (x for x in tagged_leaves(self.loss.model.types.value) if x.kind == "sum")
        stores |= {
            x.name: array_types.mark_varying(zeros_of_type(x.value), self._axes) for x in sums
        }
        return {name: stores[name] for name in self.names}

    def features_in(self, out: Output) -> Features:
        """Returns one microbatch's features, by their names."""
        return {x.name: x.value for x in tagged_leaves(out.value) if x.name in self.names}

    def written(
        self, stores: Stores, microbatch: Microbatch, features: Features, adds_sums: jax.Array
    ) -> Stores:
        """Returns the `stores` with the `features` of one microbatch written or added.

        A summed feature is added only if `adds_sums` is true.
        """

        def write(name: str, store: Tree) -> Tree:
            if name not in self._summed:
                return microbatch.write(store, features[name])
            check_one_shape(name, [features[name].shape, store.shape])
            return store + trees.zeros_unless(adds_sums, features[name])

        return {name: write(name, store) for name, store in stores.items()}

    def adds_sums(self, out: Output, microbatch: Microbatch) -> jax.Array:
        """Whether a microbatch's summed features count.

        They do not if it is padding, or has no weight and NaN sums, as after a mean of nothing.
        """
        sums = [x for name, x in self.features_in(out).items() if name in self._summed]
        return microbatch.is_real & ((out.weight > 0) | trees.all_finite(trees.only_floats(sums)))

    def partial(self, stores: Stores) -> Features:
        """Returns the whole batch's features, with zeros for what other devices compute."""
        to_batch = self.loss.plan.to_batch
        features = {name: x if name in self._summed else to_batch(x) for name, x in stores.items()}
        return array_types.mark_varying(features, self._axes)

    def joined(self, stores: Stores) -> Features:
        """Returns the whole batch's features, from the `stores` of all devices."""
        features = {
            name: collectives.merge_disjoint(x, self._axes)
            for name, x in self.partial(stores).items()
        }
        return array_types.mark_varying(features, self._axes)

    def joined_types(self) -> Features:
        """Returns the shapes and dtypes of the whole batch's features."""
        return jax.eval_shape(lambda: self.joined(self.empty()))

    def stored_cotangents(self, cotangents: Features) -> Stores:
        """Returns the whole batch's `cotangents` in the layout of the stores.

        This is the transpose of `partial`, so a position that several rows share gets the sum of
        theirs.
        """
        stores = {name: x for name, x in self.empty().items() if name in cotangents}
        return _transpose(self.partial, stores, {name: cotangents[name] for name in stores})

    def microbatch_cotangents(
        self, cotangents: Stores, microbatch: Microbatch, out: Output
    ) -> Features:
        """Returns one microbatch's part of the stored `cotangents`.

        This is the transpose of `written`. `out` is the microbatch's output.
        """
        features = {name: x for name, x in self.features_in(out).items() if name in cotangents}
        empty = jax.tree.map(jnp.zeros_like, cotangents)
        adds_sums = self.adds_sums(out, microbatch)
        varying = array_types.mark_varying(features, self._axes)
        return _transpose(
            lambda x: self.written(empty, microbatch, x, adds_sums), varying, cotangents
        )

    def encode_all(self, runs_model: bool = True) -> tuple[Stores, Output]:
        """Returns this device's features and the stacked outputs. No activation is kept.

        Without `runs_model`, the outputs are only the weights, and the state is not advanced.
        """

        def pick(out: Output) -> Output:
            value = map_tagged(lambda x: x if x.name in self.names else None, out.value)
            if not runs_model:
                return Output(value, None)
            return Output(value, None, out.aux, out.model_state)

        def visit(stores: Stores, microbatch: Microbatch, state: Tree) -> tuple[Stores, Output]:
            model = self.loss.model
            # In evaluation this is the only pass, so it has to have the model's side effects.
            if model.floats is None:
                out = model(microbatch, state).output
            else:
                out = model.only(pick, microbatch, state)
            adds_sums = self.adds_sums(out, microbatch)
            stores = self.written(stores, microbatch, self.features_in(out), adds_sums)
            return stores, out._replace(value=None, model_state=out.model_state or state)

        return self.loss.loop(visit, self.empty())

    @property
    def _summed(self) -> set[str]:
        """The names of the features whose reduction is "sum"."""
        return {x.name for x in tagged_leaves(self.loss.model.types.value) if x.kind == "sum"}

    @property
    def _axes(self) -> array_types.Axes:
        """The axes of the devices that share the batch."""
        return self.loss.model.options.axes


def _transpose(linear: Callable[[Tree], Tree], like: Tree, cotangents: Tree) -> Tree:
    """Applies the transpose of a linear function whose argument has the type of `like`."""
    results, pullback = jax.vjp(linear, like)
    return pullback(jax.tree.map(match_type, cotangents, results))[0]
