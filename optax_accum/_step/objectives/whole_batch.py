"""A loss that needs all rows at once, by the chain rule through their features."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import arithmetic, boxes, checks, collectives, devices, partition, trees
from optax_accum._core.control import conform, zeros
from optax_accum._core.trees import Tree
from optax_accum._gradients import multiply_loss
from optax_accum._metrics import Term
from optax_accum._step import reductions
from optax_accum._step.batching.plan import Part, Tagged, check_one_shape, map_tagged
from optax_accum._step.loop import Loop, Output
from optax_accum._step.objectives.base import (
    LossFn,
    Model,
    Objective,
    Prepared,
    Summary,
    tagged_leaves,
)
from optax_accum._step.objectives.terms import as_losses
from optax_accum._transforms.accumulate.books import Microbatch
from optax_accum._transforms.accumulate.window import Window


@dataclasses.dataclass(frozen=True, eq=False)
class WholeBatch:
    """What `whole_batch` returns."""

    encode: LossFn
    loss: Callable[..., Any]
    reduction: Tree

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "Called like this, a whole_batch loss would see one microbatch only. Pass it straight "
            "to make_step or make_eval_step, and pass its other arguments after the batch."
        )


def whole_batch(encode: LossFn, loss: Callable[..., Any], reduction: Tree = "concat") -> WholeBatch:
    """Makes a loss that compares rows with each other, to pass where `loss_fn` goes.

    The update is that of `loss(params, encode(params, batch)[0])`, with the activations of only one
    microbatch in memory. The step encodes every microbatch, differentiates `loss` at the joined
    features, and then runs each microbatch again to send its part of that gradient back. Both runs
    get the same key and model state.

    Args:
        encode: `encode(params, microbatch, *args)` returns `(features, weight)`. It takes keys and
            model state, and may return `aux`, as a `loss_fn` does. The weight is what the metrics
            count. It does not scale the loss, whatever the `reduction` of `accumulate` is.
        loss: `loss(params, features, *args)` returns the loss of the whole batch, or a dict of
            terms to add up and report. With `has_aux`, it may return `(loss, aux)` if `encode` has
            no `aux`. It gets the parameters uncast, and the features in at least float32.
        reduction: How the features of all microbatches and devices are joined: `"concat"`, for one
            entry a row, in the order of the batch; `"sum"`; or a tree of these that is a prefix of
            the features.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> variance = oa.whole_batch(lambda p, x: (p * x, len(x)), lambda p, y: jnp.var(y))
        >>> tx, params = oa.accumulate(optax.sgd(0.25), accumulation_steps=2), jnp.ones(())
        >>> step = jax.jit(oa.make_step(variance, tx))
        >>> params, state, m = step(params, tx.init(params), jnp.array([1.0, 3.0]))
        >>> print(params, m.loss)
        0.5 1.0
    """
    if not (callable(encode) and callable(loss)):
        raise TypeError("whole_batch(encode, loss) takes two functions.")
    kinds = jax.tree.leaves(reduction)
    if not kinds or any(kind not in ("concat", "sum") for kind in kinds):
        raise ValueError(
            f"reduction={reduction!r} is unknown. Use 'concat', 'sum' or a tree of these. For a "
            "mean, sum the values and their count, and divide in `loss`."
        )
    return WholeBatch(encode, loss, reduction)


class _Result(NamedTuple):
    loss: jax.Array
    terms: dict[str, jax.Array]
    aux: Tree


class Features(Objective):
    whole_window = "whole_batch"
    loss_fn: WholeBatch

    def call(self, model: Tree, rows: Tree, args: list[Tree], keywords: dict[str, Tree]) -> Tree:
        results = self.loss_fn.encode(model, rows, *args, **keywords)
        check_encoded(results, self.has_aux, "model_state" in keywords)
        return results

    def read(self, value: Tree, weight: Tree) -> Output:
        checks.as_scalar(
            "weight",
            weight,
            "`encode` returns (features, weight), with one count as the weight. Group several "
            "features, as in ((left, right), len(rows)).",
        )
        kinds = boxes.per_leaf_values("reduction", self.loss_fn.reduction, value)
        features = map_tagged(_widen, reductions.tag("features", value, kinds))
        return Output(devices.vary(features, self.axes), checks.as_weight(weight))

    def skipping_empty_rows(self, model: Tree, loop: Loop) -> Loop:
        return loop  # `loss` gets the features of every row.

    def prepare(self, cast: Model, full: Model, loop: Loop, window: Window) -> Prepared:
        rules, axes = window.rules, self.axes
        if rules.noise_decay is not None:
            raise ValueError(
                "With whole_batch the microbatches' gradients are not independent samples, which "
                "track_noise needs. Leave it out."
            )
        encoded = self._encode_all(cast.build(cast.trained), loop)
        weight, valid = self._weigh(encoded.weight, rules.dtype)

        def join(floats: Tree) -> tuple[Tree, Tree]:
            features = self._join(partition.merge(encoded.value, floats))
            return trees.only_floats(features), features

        def scaled(trained: Tree, floats: Tree) -> tuple[jax.Array, _Result]:
            result = self._loss(full.build(trained), partition.merge(features, floats), encoded)
            return multiply_loss(devices.vary(result.loss, axes), window.loss_scale), result

        floats, unjoin, features = jax.vjp(join, trees.only_floats(encoded.value), has_aux=True)
        loss, backward, result = jax.vjp(scaled, full.trained, floats, has_aux=True)
        # Every device has computed the same loss, so each sends back its share.
        gradient, joined = backward(conform(1 / (lax.axis_size(axes) if axes else 1), loss))
        (cotangents,) = unjoin(joined)
        result = self._agreed(result)
        # Each microbatch's cotangents get the size that its own mean loss would give them. So the
        # loss scale means the same, however many microbatches there are.
        largest = lax.stop_gradient(devices.largest(encoded.weight.max().astype(rules.dtype), axes))
        boost = weight / jnp.where(largest > 0, largest, 1) / window.loss_scale
        by_name = {
            x.name: x.value * boost.astype(x.value.dtype)
            for x in tagged_leaves(cotangents)
            if x.value is not None
        }
        per_row = {x.name for x in tagged_leaves(cotangents) if x.kind == "concat"} & set(by_name)

        def seed(out: Output, part: Part, crosses: bool) -> tuple[Microbatch, Tree]:
            def own(x: Tagged) -> Tagged:
                if x.value is None:
                    return x
                if x.name in per_row:  # Buckets pad a feature that has an axis of positions.
                    return x.replace(value=part.beside[x.name][tuple(map(slice, x.value.shape))])
                return x.replace(value=trees.keep_if(_sums_count(out), by_name[x.name]))

            mine = map_tagged(own, trees.only_floats(out.value))
            # Rows without weight still matter if the loss looked at them, as extra negatives do.
            used = jnp.array([(x != 0).any() for x in jax.tree.leaves(mine)], bool).any()
            needed = devices.anywhere((out.weight > 0) | used, axes if crosses else ())
            loss_sum = result.loss.astype(rules.dtype) * out.weight.astype(rules.dtype)
            factor = trees.keep_if(needed, largest)
            return Microbatch(out.weight, loss_sum, factor=factor, refused=~valid), mine

        return Prepared(
            seed,
            beside={name: by_name[name] for name in per_row},
            gradient=trees.keep_if(valid, arithmetic.multiply(trees.widen(gradient), weight)),
            crosses=collectives.crosses(backward, loss, axes),
            aux=result.aux,
            terms={name: Term(x, weight) for name, x in result.terms.items()} or None,
        )

    def evaluate(self, model: Tree, loop: Loop, uncast: Tree) -> Summary:
        encoded = self._encode_all(model, loop)
        result = self._agreed(self._loss(uncast, self._join(encoded.value), encoded))
        weights = encoded.weight.astype(result.loss.dtype)
        weight, valid = self._weigh(weights, weights.dtype)
        weight = jnp.where(valid, weight, 1)

        def as_term(loss: jax.Array) -> Term:
            return Term(jnp.where(valid & (weight > 0), loss, jnp.nan), weight)

        aux, tagged = result.aux, encoded.aux
        if aux is None:
            aux = reductions.reduce_aux(encoded.aux, weights, self.axes)
        else:  # Here the reduction only says how batches merge.
            tagged = reductions.tag_aux(aux, self.aux_reduction)
            aux = map_tagged(
                lambda x: x.value.astype(weight.dtype) if x.kind in ("mean", "sum") else x.value,
                tagged,
            )
        terms = {name: as_term(x) for name, x in result.terms.items()} or None
        return Summary(*as_term(result.loss), aux, terms, [x.kind for x in tagged_leaves(tagged)])

    def _encode_all(self, model: Tree, loop: Loop) -> Output:
        """This device's features, joined over its microbatches. No activation is kept."""

        def sums_of(out: Output) -> dict[str, jax.Array]:
            return {x.name: x.value for x in tagged_leaves(out.value) if x.kind == "sum"}

        def visit(sums: Tree, part: Part, model_state: Tree) -> tuple[Tree, Output]:
            out = self.microbatch(model, part, model_state)
            for name, x in sums_of(out).items():
                check_one_shape(name, [x.shape, sums[name].shape])
            sums = jax.tree.map(jnp.add, sums, trees.keep_if(_sums_count(out), sums_of(out)))
            rest = map_tagged(lambda x: x.replace(value=0) if x.kind == "sum" else x, out.value)
            return sums, out._replace(value=rest)

        types = {}
        if "sum" in jax.tree.leaves(self.loss_fn.reduction):
            types = jax.eval_shape(
                lambda: sums_of(self.microbatch(model, loop.plan.example(), loop.model_state))
            )
        sums, out = loop.run(visit, zeros(types))
        features = map_tagged(lambda x: x.replace(value=sums.get(x.name, x.value)), out.value)
        return out._replace(value=features)

    def _join(self, features: Tree) -> Tree:
        def join(x: Tagged) -> jax.Array:
            return (devices.total if x.kind == "sum" else reductions.gather)(x.value, self.axes)

        return devices.vary(map_tagged(join, features), self.axes)

    def _loss(self, model: Tree, features: Tree, encoded: Output) -> _Result:
        with boxes.lent((model, *self.args)) as (own, *args):
            out = self.loss_fn.loss(own, features, *args)
        wants_aux = self.has_aux and encoded.aux is None
        if wants_aux != (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(
                "With has_aux=True, exactly one of `encode` and `loss` must return aux."
                if self.has_aux
                else "The `loss` of whole_batch must return the loss alone, with no weight. To "
                "return (loss, aux), pass has_aux=True."
            )
        loss, aux = out if wants_aux else (out, None)
        if isinstance(loss, Mapping):
            terms = trees.widen(as_losses(loss))
            return _Result(jnp.stack(list(terms.values())).sum(), terms, aux)
        loss = checks.as_scalar("loss", loss, "Reduce it over the batch.")
        return _Result(trees.widen(loss), {}, aux)

    def _weigh(self, weights: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
        """The batch's weight, and whether all of it is valid. No part can be left out alone."""
        valid = ~devices.anywhere(~checks.is_valid_weight(weights).all(), self.axes)
        total = lax.stop_gradient(devices.total(weights.astype(dtype).sum(), self.axes))
        return trees.keep_if(valid, total), valid

    def _agreed(self, result: _Result) -> _Result:
        """The first device's result, so that `shard_map` knows that all have the same."""

        def first(x: jax.Array) -> jax.Array:
            return reductions.gather(jnp.asarray(x)[None], self.axes)[0]

        return jax.tree.map(first, result)


def check_encoded(results: object, has_aux: bool, stateful: bool) -> None:
    count = len(results) - stateful if isinstance(results, tuple | list) else 0
    if count not in (2, 2 + has_aux):
        wanted = "features, weight" + "[, aux]" * has_aux + ", model_state" * stateful
        raise TypeError(f"With has_aux={has_aux}, `encode` must return ({wanted}).")


def _widen(x: Tagged) -> Tagged:
    is_short = x.kind == "sum" and not trees.is_inexact(x.value) and x.value.dtype.itemsize < 4
    return x.replace(value=x.value.astype(jnp.int32) if is_short else trees.widen(x.value))


def _sums_count(out: Output) -> jax.Array:
    """False if the microbatch has no weight and its sums are NaN, as after a mean of nothing."""
    sums = [x.value for x in tagged_leaves(out.value) if x.kind == "sum"]
    return (out.weight > 0) | trees.all_finite(trees.only_floats(sums))
