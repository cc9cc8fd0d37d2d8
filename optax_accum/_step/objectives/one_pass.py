"""The gradient of a `whole_batch` in one forward and backward pass, where that is exact.

The backward pass of a microbatch needs the cotangent of its features, which in general depends on
the features of all rows. But in a mean over tokens or rows, it depends on the row's own alone. So:

    for each microbatch:
        run it forward, and write its features into the array of the whole batch
        differentiate the loss on that array as it stands, with zeros for what is yet to come
        run it backward from its part of that cotangent
    differentiate the loss once more, on the complete array

If the last cotangent equals those that were used, the sum is exact. If not, the same loop runs
again on the complete array. To spare a loss that mixes rows that wasted pass, the loop first runs
without the model, on random features. If it fails there, a forward pass fills the array first.

No device needs another's features until the end. Features that need no model, such as a mask, are
complete from the start.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_accum._batching.plan import Microbatch
from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._jaxpr.conditional import bounded_while, run_if
from optax_accum._step.objectives.batch_loss import BatchLoss, Features
from optax_accum._step.objectives.objective import Accumulated, AddAll, RunningSum, Seed
from optax_accum._step.objectives.stores import FeatureStores, Stores
from optax_accum._step.results import Output
from optax_accum._util import randomness, trees
from optax_accum._util.trees import Tree

# Two evaluations of the loss are compiled apart, and may differ by so many roundings.
_ROUNDINGS = 64


class _Progress(NamedTuple):
    """What the loop carries from one microbatch to the next.

    Attributes:
        features: The features so far.
        used: The cotangents from which backward passes have started.
        is_used: For each entry of those, whether one has.
        has_changed: Whether a cotangent was used that has since turned out to be another.
    """

    features: Stores
    used: Stores
    is_used: Stores
    has_changed: jax.Array


class _Attempt(NamedTuple):
    """The state between two runs of the loop.

    Attributes:
        accumulated: The result of the last.
        features: The whole batch's features, if they are known.
        is_known: Whether they are.
        has_run: Whether there was a last one. If not, `accumulated` holds only the window's sum.
        is_exact: Whether `accumulated` is the true gradient.
    """

    accumulated: Accumulated
    features: Features
    is_known: jax.Array
    has_run: jax.Array
    is_exact: jax.Array


@dataclasses.dataclass(frozen=True)
class OnePass:
    """The one-pass loop that this file's docstring describes, for one batch.

    Attributes:
        stores: For the features that come from the model.
        known: The whole batch's other features.
        batch_loss: The loss.
    """

    stores: FeatureStores
    known: Features
    batch_loss: BatchLoss

    def run(
        self,
        seed_from: Callable[[Stores, Output, Microbatch], Seed],
        add_all: AddAll,
        running: RunningSum,
    ) -> tuple[Accumulated, Features]:
        """Returns the exact sum of the gradients, and all the features of the whole batch.

        `seed_from(cotangents, output, microbatch)` starts a backward pass from stored cotangents.
        """

        @jax.jit  # Its cache lets one trace serve both `eval_shape` and the loop.
        def attempt(
            total: Tree, given: Features, is_known: jax.Array, has_run: jax.Array
        ) -> _Attempt:
            def seed(progress: _Progress, out: Output, microbatch: Microbatch) -> tuple[Tree, Seed]:
                features = self.stores.features_in(out)
                adds_sums = self.stores.adds_sums(out, microbatch)
                progress, cotangents = self._advance(
                    progress, microbatch, features, adds_sums, given, is_known
                )
                return progress, seed_from(cotangents, out, microbatch)

            # The window's sum was 0 unless it is blocked. Cleared like this, its memory is reused.
            total = trees.zeros_unless(running.is_blocked | ~has_run, total)
            accumulated = add_all(seed, total, self._start())
            features, is_exact = self._verify(accumulated.memory)
            return _Attempt(
                accumulated=accumulated._replace(memory=None),
                features=optax.tree.where(is_known, given, features),
                is_known=jnp.array(True),
                has_run=jnp.array(True),
                is_exact=is_known | is_exact,
            )

        def again(last: _Attempt) -> _Attempt:
            new = attempt(last.accumulated.total, last.features, last.is_known, last.has_run)
            return jax.tree.map(match_type, new, last)

        def encode_all(blank: Features) -> Features:
            return jax.tree.map(match_type, self.stores.joined(self.stores.encode_all()[0]), blank)

        mixes_rows = ~self._works_on_random_features()
        false = jnp.array(False)
        _, features = run_if(mixes_rows, encode_all, zeros_of_type(self.stores.joined_types()))
        types = attempt.eval_shape(running.total, features, mixes_rows, false)
        no_microbatches = zeros_of_type(types.accumulated._replace(total=None))
        no_microbatches = no_microbatches._replace(total=running.total)
        first = jax.tree.map(
            match_type, _Attempt(no_microbatches, features, mixes_rows, false, false), types
        )
        last = bounded_while(lambda x: ~x.is_exact, again, first, max_iterations=2)
        return last.accumulated, self.known | last.features

    def _works_on_random_features(self) -> jax.Array:
        """Whether the loop would be exact on random features. That predicts the real outcome."""
        model = self.stores.loss.model

        def visit(progress: _Progress, microbatch: Microbatch) -> tuple[_Progress, None]:
            types = model.forward_trace(model.inputs(microbatch, {})).types.output
            features = {
                name: _random_like(x, microbatch.number)
                for name, x in self.stores.features_in(types).items()
            }
            is_real = jnp.asarray(microbatch.is_real)
            return self._advance(progress, microbatch, features, is_real)[0], None

        progress, _ = self.stores.loss.plan.loop(visit, self._start())
        _, is_exact = self._verify(progress)
        return is_exact

    def _start(self) -> _Progress:
        """Returns the progress before the first microbatch: no features, and no cotangent used."""
        empty = self.stores.empty()
        floats = {name: x for name, x in empty.items() if trees.is_inexact(jax.tree.leaves(x)[0])}
        unused = jax.tree.map(lambda x: x != 0, floats)
        return _Progress(
            empty, floats, unused, array_types.mark_varying(jnp.array(False), self._axes)
        )

    def _advance(
        self,
        progress: _Progress,
        microbatch: Microbatch,
        features: Features,
        adds_sums: jax.Array,
        given: Features | None = None,
        is_known: jax.Array | bool = False,
    ) -> tuple[_Progress, Stores]:
        """Writes one microbatch's features, and differentiates the loss on all features so far.

        Args:
            progress: The result for the microbatches before it.
            microbatch: The microbatch.
            features: Its features.
            adds_sums: Whether its summed features are added to their totals.
            given: Features of the whole batch, to differentiate on instead if they are known.
            is_known: Whether they are.

        Returns:
            The new progress, and the whole batch's cotangents in the layout of the stores.
        """
        written = self.stores.written(progress.features, microbatch, features, adds_sums)
        so_far = self.stores.partial(written)
        cotangents = self._cotangents(
            so_far if given is None else optax.tree.where(is_known, given, so_far)
        )
        ones = {name: jnp.ones_like(features[name], bool) for name in cotangents}
        nowhere = jax.tree.map(jnp.zeros_like, progress.is_used)
        is_here = self.stores.written(nowhere, microbatch, ones, adds_sums)
        # Only a summed feature's cotangent is used more than once.
        is_reused = jax.tree.map(jnp.logical_and, is_here, progress.is_used)
        has_changed = progress.has_changed | _any_differs(progress.used, cotangents, is_reused)
        used = jax.tree.map(jnp.where, is_here, cotangents, progress.used)
        is_used = jax.tree.map(jnp.logical_or, is_here, progress.is_used)
        advanced = _Progress(written, used, is_used, has_changed)
        return jax.tree.map(match_type, advanced, progress), cotangents

    def _verify(self, progress: _Progress) -> tuple[Features, jax.Array]:
        """Returns the complete features, and whether each used cotangent was the true one."""
        features = self.stores.joined(progress.features)
        differs = _any_differs(progress.used, self._cotangents(features), progress.is_used)
        return features, ~collectives.any_device(differs | progress.has_changed, self._axes)

    def _cotangents(self, features: Features) -> Stores:
        """Returns the loss's cotangents at these `features`, in the layout of the stores."""
        return self.stores.stored_cotangents(self.batch_loss.cotangents(self.known | features))

    @property
    def _axes(self) -> array_types.Axes:
        """The axes of the devices that share the batch."""
        return self.stores.loss.model.options.axes


def _any_differs(used: Stores, true: Stores, where: Stores) -> jax.Array:
    """Whether a `used` cotangent differs from the `true` one by more than rounding.

    Only the entries that `where` selects are compared. NaN equals NaN, and infinity itself.
    """

    def differs(a: jax.Array, b: jax.Array, where: jax.Array) -> jax.Array:
        size = trees.zeros_unless(where & jnp.isfinite(b), abs(b))
        # A cotangent near 0 may be the difference of two of the usual size.
        usual = size.sum() / jnp.maximum(where.sum(dtype=size.dtype), 1)
        is_close = abs(a - b) <= _ROUNDINGS * jnp.finfo(b.dtype).eps * (size + usual)
        return (where & ~(is_close | (a == b) | (jnp.isnan(a) & jnp.isnan(b)))).any()

    return jnp.array(jax.tree.leaves(jax.tree.map(differs, used, true, where)), bool).any()


def _random_like(like: Tree, seed: jax.Array) -> jax.Array:
    """Returns random numbers from 0.5 to 1.5 of the type `like`. Any loss can take their log."""
    words = randomness.random_words(like.shape, seed.astype(jnp.uint32))
    uniform = (words >> 8).astype(jnp.float32) / 2**24
    return match_type(uniform + 0.5, like)
