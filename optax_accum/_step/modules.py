"""An NNX module as arrays, and its loss as a function of them. Importing this loads NNX."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx

from optax_accum._step.model import Arguments
from optax_accum._step.results import checked_results
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._util import boxes
from optax_accum._util.randomness import fold_in
from optax_accum._util.trees import Tree

_Path: TypeAlias = tuple[Any, ...]


class ModuleParts:
    """An NNX module, split into the arrays that the step handles in different ways.

    Attributes:
        trained: The variables that the optimizer's `wrt` selects.
        streams: The keys and counts of its random streams.
        others: All other numeric variables, such as BatchNorm's statistics and frozen parameters.
            They are the step's model state.
    """

    def __init__(self, model: nnx.Module, wrt: nnx.filterlib.Filter) -> None:
        """Splits `model`, and raises `ValueError` if `wrt` selects nothing in it."""
        self._model = model
        parts: Any = nnx.split(model, wrt, ...)
        self._graph, self.trained, rest = parts
        if not jax.tree.leaves(self.trained):
            raise ValueError(f"wrt={wrt!r} selects nothing in this model.")
        self._rest: dict[_Path, Any] = dict(nnx.to_flat_state(rest))
        self._others = [
            path
            for path, x in self._rest.items()
            if not isinstance(x, nnx.RngState) and all(map(_is_numeric, jax.tree.leaves(x)))
        ]
        self.others = [boxes.unbox(self._rest[path]) for path in self._others]
        self.streams = [boxes.unbox(self._rest[path]) for path in self._paths(nnx.RngState)]

    def arguments(
        self, batch: Tree, args: tuple[Tree, ...], key: jax.Array | None, model_state: Tree
    ) -> Arguments:
        """Returns the `Arguments` for the loss from `functional`, given the user's.

        It raises `TypeError` for a `model_state`, since a module holds its own.
        """
        if model_state is not None:
            raise TypeError("An NNX module holds its own state. Leave model_state= out.")
        kinds = [isinstance(self._rest[path], nnx.Param) for path in self._others]
        is_parameter = jax.tree.leaves(jax.tree.broadcast(kinds, self.others))
        return Arguments(
            params=boxes.unbox(self.trained),
            batch=batch,
            args=((self.streams, self.others), *args),
            key=jax.random.key(0) if key is None else key,
            model_state=self.others,
            as_model=lambda params: boxes.rebox(params, self.trained),
            frozen_parameters=frozenset(i for i, flag in enumerate(is_parameter) if flag),
        )

    def merge(self, params: Tree, streams: Tree, others: Tree, key: jax.Array) -> nnx.Module:
        """Returns a module with these arrays, for one microbatch.

        `key` is folded into its random streams, so that every microbatch draws other numbers.
        """
        values = {path: boxes.unbox(x) for path, x in self._rest.items()}
        values |= dict(zip(self._paths(nnx.RngState), streams))
        for path in self._paths(nnx.RngKey):
            count = values.get((*path[:-1], "count"), 0)
            for word in (count, *jax.random.key_data(key)):
                values[path] = _fold_in(values[path], word)
        values |= dict(zip(self._others, others))
        rest = {path: boxes.rebox(values[path], x) for path, x in self._rest.items()}
        return nnx.merge(self._graph, params, nnx.from_flat_state(rest))

    def changes(self, module: nnx.Module) -> Tree:
        """Returns the values that the variables in `others` now have in `module`."""
        values = {path: boxes.unbox(x) for path, x in nnx.to_flat_state(nnx.state(module))}
        return [values[path] for path in self._others]

    def has_new_state(self, module: nnx.Module, others: Tree) -> bool:
        """Whether `module` has assigned to any of `others`, frozen parameters aside."""
        changes = zip(self._others, self.changes(module), others)
        return any(
            _differ(*x) and not isinstance(self._rest[path], nnx.Param) for path, *x in changes
        )

    def write_back(self, params: Tree, others: Tree) -> None:
        """Writes new `params` and `others` into the user's module, in place.

        Each random stream's count goes up by one, so that the next step draws other numbers.
        """
        changes = zip(self._others, others, self.others)
        values = {path: new for path, new, old in changes if _differ(new, old)}
        values |= {path: boxes.unbox(self._rest[path]) + 1 for path in self._paths(nnx.RngCount)}
        nnx.update(self._model, params)
        nnx.update(self._model, nnx.from_flat_state(values))

    def _paths(self, kind: type) -> list[_Path]:
        """Returns the paths of the variables of the class `kind` that are not trained."""
        return [path for path, x in self._rest.items() if isinstance(x, kind)]


def functional(loss_fn: LossFn, parts: ModuleParts, has_aux: bool, keyed: bool) -> LossFn:
    """Returns the NNX `loss_fn` as a function of the trained arrays, with a model state.

    Its first argument after the batch has the streams and the other variables as the step got them,
    since under `data_axis` a loss cannot close over arrays. `keyed` says whether the user passed
    `key=`. The result raises `ValueError` if the `loss` of a `whole_batch` changes a variable.
    """
    whole = loss_fn if isinstance(loss_fn, WholeBatch) else None

    def microbatch(
        params: Tree,
        rows: Tree,
        fixed: Tree,
        /,
        *args: Tree,
        key: jax.Array,
        model_state: Tree,
        **segments: jax.Array,
    ) -> Tree:
        module = parts.merge(params, fixed[0], model_state, key)
        function = whole.encode if whole else loss_fn
        out = function(module, rows, *args, **segments, **({"key": key} if keyed else {}))
        return *checked_results(out, loss_fn, has_aux, stateful=False), parts.changes(module)

    def loss(params: Tree, features: Tree, fixed: Tree, /, *args: Tree, batch: Tree) -> Tree:
        assert whole
        module = parts.merge(params, fixed[0], fixed[1], jax.random.key(1))
        out = whole.call_loss(module, features, args, batch)
        if parts.has_new_state(module, fixed[1]):
            raise ValueError(
                "The `loss` of whole_batch changed a variable of the model, and that change would "
                "be lost. Change variables in `encode`, and only read them in `loss`."
            )
        return out

    return WholeBatch(microbatch, loss, whole.reduction) if whole else microbatch


def _is_numeric(leaf: object) -> bool:
    """Whether `leaf` is an array or a Python number."""
    return hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)


def _differ(new: Tree, old: Tree) -> bool:
    """Whether some leaf of `new` is another object than that leaf of `old`."""
    return any(a is not b for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old)))


def _fold_in(keys: jax.Array, word: jax.Array | int) -> jax.Array:
    """Returns `jax.random.fold_in(key, word)` for each of `keys`, which may have any shape."""
    words = jnp.broadcast_to(word, keys.shape)
    return jax.vmap(fold_in)(keys.reshape(-1), words.reshape(-1)).reshape(keys.shape)
