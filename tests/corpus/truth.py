"""Whether a form of a recipe is really wrong: its microbatches and its whole batch, in float64.

This uses `jax.grad` and NumPy, and none of the package's arithmetic.
"""

import functools
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from corpus.recipe import Recipe, parameters

_CUTS = ([0, 2], [1, 3, 4, 5, 6, 7])
_PADDING = {"tokens": 0, "answer": False, "labels": -100, "classes": -1}


def error(recipe: Recipe, wrong: bool) -> float:
    """The largest relative error, of rows split unevenly, with one part empty, and trimmed."""
    with jax.enable_x64():
        return _Truth(recipe, wrong).error()


def whole(recipe: Recipe, wrong: bool) -> np.ndarray:
    """The whole batch's gradient. For packing, each row has a packed row of its own."""
    with jax.enable_x64(recipe.keywords(wrong).get("key") is None):  # A draw depends on its dtype.
        truth = _Truth(recipe, wrong)
        return truth._accumulate([truth.batch])


def same_for_each_row() -> jax.Array:
    return jax.random.key(0, impl=_ONE_ROW)


class _Truth:
    def __init__(self, recipe: Recipe, wrong: bool) -> None:
        self.loss, self.keywords = recipe.make(wrong), recipe.keywords(wrong)
        if (buckets := recipe.keywords(False).get("buckets")) and buckets.pack:
            self.loss = functools.partial(_apart, self.loss, buckets.lengths)
        self.params, self.batch = jax.tree.map(
            lambda x: x.astype("f8") if x.dtype == "f4" else x, (parameters(), recipe.batch())
        )
        self.parts = jax.jit(jax.jacrev(self._terms, has_aux=True))

    def error(self) -> float:
        emptied = jax.tree.map(np.copy, self.batch)
        for name in set(_PADDING) & set(emptied):
            emptied[name][_CUTS[0]] = _PADDING[name]
        actual = [self._compare(x, [_rows(x, cut) for cut in _CUTS]) for x in (self.batch, emptied)]
        if buckets := self.keywords.get("buckets"):
            ends = enumerate(buckets.lengths(self.batch))
            actual.append(self._compare(self.batch, [_rows(self.batch, [i], n) for i, n in ends]))
        return max(actual)

    def _compare(self, batch: Any, microbatches: list[Any]) -> float:
        whole = self._accumulate([batch])
        if not np.isfinite(whole).all():
            return 0.0
        gap = np.linalg.norm(self._accumulate(microbatches) - whole) / np.linalg.norm(whole)
        return float(np.nan_to_num(gap, nan=np.inf, posinf=np.inf))

    def _accumulate(self, microbatches: list[Any]) -> np.ndarray:
        if hasattr(self.loss, "encode"):
            return ravel_pytree(jax.jit(jax.grad(self._joined))(self.params, microbatches))[0]
        actual, total = [self.parts(self.params, x) for x in microbatches], 0
        is_sum = self.keywords.get("reduction") == "sum"
        for name in actual[0][1][0]:
            kept = [(g[name], x[name], w[name]) for g, (x, w) in actual if w[name] > 0]
            # Compiled, a NaN loss may have a finite gradient by luck. Without jit it has not.
            parts = [(ravel_pytree(g)[0] + 0 * x) * (1 if is_sum else w) for g, x, w in kept]
            total += sum(parts) / sum(w for *_, w in kept)
        return np.asarray(total)

    def _joined(self, params: Any, microbatches: list[Any]) -> jax.Array:
        join = jnp.concatenate if self.loss.reduction == "concat" else sum
        features = [self.loss.encode(params, x)[0] for x in microbatches]
        return self.loss.loss(params, jax.tree.map(lambda *x: join(x), *features))

    def _terms(self, params: Any, rows: Any) -> Any:
        if "key" in self.keywords:
            loss, weight = _same_draws(functools.partial(self.loss, params, rows))
        else:
            loss, weight = self.loss(params, rows)[:2]
        both = (loss, weight) if isinstance(loss, dict) else ({"": loss}, {"": weight})
        return both[0], both


def _apart(loss: Any, lengths: Any, params: Any, rows: Any) -> Any:
    actual, width = lengths(rows), rows["tokens"].shape[1]
    real = actual if actual.ndim > 1 else jnp.arange(width) < actual[:, None]
    rows = jax.tree.map(lambda x: x if x.ndim > 1 else x[:, None].repeat(width, 1), rows)
    return loss(params, rows, segment_ids=real.astype("i4"), positions=(real.cumsum(1) - 1) * real)


def _rows(batch: Any, rows: list[int], width: int | None = None) -> Any:
    return jax.tree.map(lambda x: x[rows, :width] if x.ndim > 1 else x[rows], batch)


def _same_draws(loss: Any) -> Any:
    """Runs the loss with a key whose bits are the same for each row."""
    return loss(key=same_for_each_row())


def _bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    row = jax.random.bits(jax.random.wrap_key_data(key), shape[1:], f"uint{width}")
    return jnp.broadcast_to(row, shape)


def _wrapped(function: Any) -> Any:
    return lambda key, x: jax.random.key_data(function(jax.random.wrap_key_data(key), x))


_ONE_ROW = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed)),
    split=_wrapped(jax.random.split),
    random_bits=_bits,
    fold_in=lambda key, _: key,
)
