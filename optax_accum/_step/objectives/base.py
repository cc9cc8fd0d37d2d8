"""What the step needs of a loss, whatever its form, and how the user's function is called."""

import abc
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optax_accum._core import boxes, checks, devices, trees
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree
from optax_accum._metrics import Term
from optax_accum._step import reductions
from optax_accum._step.batching.plan import Part, Tagged, is_per_row
from optax_accum._step.loop import Loop, Output
from optax_accum._transforms.accumulate.books import Microbatch
from optax_accum._transforms.accumulate.window import Window

# (params, microbatch, ...) -> (loss, weight, ...)
LossFn: TypeAlias = Callable[..., tuple[Any, ...]]


class Model(NamedTuple):
    """A model as a function of the part that has gradients."""

    trained: Tree
    build: Callable[[Tree], Tree]


class Prepared(NamedTuple):
    """What an objective learns from the whole batch, before any microbatch is differentiated.

    Attributes:
        seed: From a microbatch's output, its `Part`, and whether its backward pass crosses
            devices: its entry in the books, and the cotangent of its value.
        beside: Values to deal out beside the batch.
        gradient: A scaled, weighted gradient that belongs to no microbatch.
        crosses: Whether the backward pass that gave it crosses devices.
        aux: Auxiliary values of the whole batch.
        terms: Terms of the whole batch.
    """

    seed: Callable[[Output, Part, bool], tuple[Microbatch, Tree]]
    beside: Tree = None
    gradient: Tree = None
    crosses: bool = False
    aux: Tree = None
    terms: dict[str, Term] | None = None


class Summary(NamedTuple):
    """A batch, evaluated. `kinds` has the reduction of each leaf of `aux`."""

    loss: jax.Array
    weight: jax.Array
    aux: Tree
    terms: dict[str, Term] | None
    kinds: list[str]


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """The user's loss in one call of a step, behind one signature."""

    # Set if the loss is not one weighted mean, so that the batch must be the whole window.
    whole_window: ClassVar[str | None] = None

    loss_fn: Any
    has_aux: bool
    aux_reduction: Tree
    reduction: str
    axes: Axes
    args: tuple[Tree, ...]
    key: jax.Array | None

    def __post_init__(self) -> None:
        if self.key is not None and not hasattr(self.key, "dtype"):
            raise TypeError(
                f"`key` is a {type(self.key).__name__}. Pass one key, and split it in loss_fn."
            )

    @abc.abstractmethod
    def read(self, value: Tree, weight: Tree) -> Output:
        """Checks the first two results of the user's function."""

    @abc.abstractmethod
    def prepare(self, cast: Model, full: Model, loop: Loop, window: Window) -> Prepared:
        """Looks at the whole batch. The model comes in the compute dtype, and as it is stored."""

    def microbatch(self, model: Tree, part: Part, model_state: Tree) -> Output:
        def call(rows: Tree) -> Output:
            # A copy of the tree, because Equinox's State can be used only once.
            keywords = {"model_state": jax.tree.map(lambda x: x, model_state)} if stateful else {}
            if (key := self.key) is not None:
                key = jax.random.fold_in(key, devices.position(self.axes)[0]) if self.axes else key
                keywords["key"] = jax.random.fold_in(key, part.number)
            with boxes.lent((model, *self.args)) as (own, *args):
                results = self.call(own, rows, args, keywords)
            new_state = results[-1] if stateful else None
            _check_model_state(new_state, model_state)
            aux = results[2] if len(results) > 2 + stateful else None
            aux = None if aux is None else reductions.tag_aux(aux, self.aux_reduction)
            return self.read(*results[:2])._replace(aux=aux, model_state=new_state)

        stateful = model_state is not None
        out = call(part.rows)
        _warn_of_mixed_rows(out, part.rows, call)
        return out

    def call(self, model: Tree, rows: Tree, args: list[Tree], keywords: dict[str, Tree]) -> Tree:
        results = self.loss_fn(model, rows, *args, **keywords)
        check_results(results, self.has_aux, "model_state" in keywords)
        return results

    def skipping_empty_rows(self, model: Tree, loop: Loop) -> Loop:
        """`loop` without rows that can change no result. The model is dead code in that test."""

        def has_weight(part: Part) -> jax.Array:
            out = self.microbatch(model, part, loop.model_state)
            return (out.weight != 0) | any(map(is_per_row, tagged_leaves(out.aux)))

        return dataclasses.replace(loop, plan=loop.plan.without_empty_rows(has_weight))

    def evaluate(self, model: Tree, loop: Loop, uncast: Tree) -> Summary:
        def visit(_: None, part: Part, model_state: Tree) -> tuple[None, Output]:
            out = self.microbatch(model, part, model_state)
            terms = out.terms or {"": self.as_term(out.value, out.weight)}
            valid = checks.is_valid_weight(out.weight)
            terms = {
                name: Term(jnp.where(valid, loss, jnp.nan), jnp.where(valid, weight, 1))
                for name, (loss, weight) in terms.items()
            }
            weight = jnp.stack([term.weight for term in terms.values()]).sum()
            return None, Output(None, weight, out.aux, terms=terms)

        _, out = self.skipping_empty_rows(model, loop).run(visit, None)
        assert out.terms
        terms = {n: reductions.reduce_term(x, out.weight, self.axes) for n, x in out.terms.items()}
        return Summary(
            reductions.sum_of(terms),
            jnp.stack([term.weight for term in terms.values()]).sum(),
            reductions.reduce_aux(out.aux, out.weight, self.axes),
            terms if self.whole_window else None,
            [x.kind for x in tagged_leaves(out.aux)],
        )

    def as_term(self, loss: jax.Array, weight: jax.Array) -> Term:
        loss = trees.widen(loss)
        weight = weight.astype(loss.dtype)
        mean = loss if self.reduction == "mean" else loss / jnp.where(weight > 0, weight, 1)
        return Term(mean, weight)


def tagged_leaves(tree: Tree) -> list[Tagged]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Tagged))
    return [leaf for leaf in leaves if isinstance(leaf, Tagged)]


def check_results(out: object, has_aux: bool, stateful: bool) -> None:
    names = ["loss", "weight"] + ["aux"] * has_aux + ["model_state"] * stateful
    fits = isinstance(out, tuple | list) and len(out) == len(names)
    if not (fits and (isinstance(out[0], Mapping) or trees.is_inexact(out[0]))):  # type: ignore[index]
        raise TypeError(
            f"With has_aux={has_aux}, loss_fn must return ({', '.join(names)}). For several terms, "
            "the loss and the weight are two dicts with the same keys."
        )


def _warn_of_mixed_rows(out: Output, rows: Tree, call: Callable[[Tree], Output]) -> None:
    """Warns if a per-row value would be reduced with those of unrelated rows."""
    count = len(jax.tree.leaves(rows)[0])
    suspects = {
        x.name for x in tagged_leaves(out) if x.kind != "concat" and x.value.shape[:1] == (count,)
    }
    if not suspects:
        return
    # The size may be a coincidence, so see whether it follows the rows.
    try:
        larger = jax.eval_shape(
            lambda: tagged_leaves(call(jax.tree.map(lambda x: jnp.concatenate([x, x]), rows)))
        )
    except Exception:  # A loss may take one size only, and then we cannot tell.
        return
    for x in larger:
        if x.name in suspects and x.value.shape[:1] == (2 * count,):
            option = "aux_reduction" if x.name.startswith("aux") else "reduction"
            warnings.warn(
                f"{x.name} has one entry for each row, so its reduction mixes unrelated rows. Pass "
                f"{option}='concat' to keep each row's value, or reduce it over the rows yourself.",
                stacklevel=2,
            )


def _check_model_state(new: Tree, old: Tree) -> None:
    def describe(tree: Tree) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path): f"{'float' if trees.is_inexact(x) else 'int or key'}"
            f"{list(jnp.shape(x))}"
            for path, x in jax.tree.leaves_with_path(tree)
        }

    if problems := trees.differences(describe(new), describe(old)):
        raise ValueError(f"loss_fn must return last a model_state like the one it got.{problems}")
