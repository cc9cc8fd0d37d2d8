"""What a recipe is, and the tiny models and batches that the recipes share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_accum as oa

VOCABULARY, WIDTH, LENGTH = 32, 16, 96
LENGTHS = np.array([71, 96, 40, 58, 90, 45, 64, 83])
# For each kind of fault, the causes that are true of it.
CAUSES = {
    "weight": "the weight counts something other",
    "reduction": " is taken for a ",
    "part": "not one mean over rows that are independent",
    "penalty": "a part of the loss depends on the number of rows",
    "rows": "(not one mean over rows that are independent|depends on the number of rows)",
    "nan": "a NaN on an empty microbatch",
    "padding": "(gradient depends on|weight changes with) the width",
    "width": "(gradient depends on|weight changes with) the width",
    "packing": "Cause: (a row's gradient|the weight changes when rows are packed)",
    "lengths": "`lengths` cuts content",
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`make(wrong)` gives the loss, and `keywords(wrong)` the rest of what `check_loss` gets."""

    make: Callable[[bool], Any]
    cause: str
    batch: Callable[[], Any]
    keywords: Callable[[bool], dict[str, Any]]


RECIPES: dict[str, Recipe] = {}


def recipe(cause: str, batch: Callable[[], Any], whole: Any = None, **keywords: Any) -> Any:
    """Adds `loss(params, batch, wrong)`. `whole` is its right form, if that is a `whole_batch`.

    A keyword that is a function is called with `wrong`.
    """

    def add(loss: Any) -> Any:
        def make(wrong: bool) -> Any:
            return whole if whole and not wrong else functools.partial(loss, wrong=wrong)

        def rest(wrong: bool) -> dict[str, Any]:
            return {name: x(wrong) if callable(x) else x for name, x in keywords.items()}

        RECIPES[loss.__name__] = Recipe(make, cause, batch, rest)
        return loss

    return add


def parameters() -> dict[str, np.ndarray]:
    rng, square = np.random.default_rng(0), (WIDTH, WIDTH)
    shapes = dict.fromkeys(["query", "key", "value", "hidden", "second"], square)
    shapes |= {"embed": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY), "four": (WIDTH, 4)}
    scales = {name: 1.0 if name == "embed" else WIDTH**-0.5 for name in shapes}
    return {name: (scales[name] * rng.normal(size=x)).astype("f4") for name, x in shapes.items()}


def text(lengths: np.ndarray = LENGTHS, seed: int = 1) -> dict[str, np.ndarray]:
    """Rows of a prompt and an answer, and what a trainer of policies keeps beside them."""
    rng, columns, rows = np.random.default_rng(seed), np.arange(LENGTH), len(lengths)
    real = columns < lengths[:, None]
    return {
        "tokens": rng.integers(1, VOCABULARY, (rows, LENGTH), np.int32) * real,
        "answer": real & (columns >= rng.integers(4, 30, (rows, 1))),
        "old": (rng.normal(size=(rows, LENGTH)) * 0.7 - 4).astype("f4"),
        "returns": rng.normal(size=(rows, LENGTH)).astype("f4"),
        "reward": rng.normal(size=rows).astype("f4"),
        "quality": rng.uniform(0.1, 1, rows).astype("f4"),
        "length": lengths.astype(np.int32),
    }


def groups() -> dict[str, np.ndarray]:
    """Eight prompts, each with two answers."""
    pair = text(), text(np.roll(LENGTHS, 3), seed=2)
    return jax.tree.map(lambda *x: np.stack(x, 1), *pair)


def images() -> dict[str, np.ndarray]:
    """Twelve patches each, with classes, of which -1 is ignored and 0 is the background."""
    rng = np.random.default_rng(3)
    share = np.linspace(0.15, 0.9, 8)[rng.permutation(8), None]
    classes = rng.integers(1, 4, (8, 12)) * (rng.random((8, 12)) < share)
    return {
        "pixels": rng.normal(size=(8, 12, WIDTH)).astype("f4") + share[..., None].astype("f4"),
        "classes": np.where(rng.random((8, 12)) < share / 2, -1, classes).astype(np.int32),
        "boxes": rng.normal(size=(8, 12, 4)).astype("f4"),
        "label": np.array([0, 1, 0, 3, 2, 0, 0, 1], np.int32),
    }


# While this holds a function, that is called in place of the outermost part of a model.
MODEL_HOOKS: list[Callable[[Callable[[], jax.Array]], jax.Array]] = []


def model_part(function: Any) -> Any:
    """Marks a function that treats each row by itself, where `whole.py` may split a loss."""

    @functools.wraps(function)
    def hooked(*args: Any) -> jax.Array:
        if not MODEL_HOOKS:
            return function(*args)
        hook = MODEL_HOOKS.pop()
        try:
            return hook(lambda: function(*args))
        finally:
            MODEL_HOOKS.append(hook)

    return hooked


def widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@model_part
def hidden(p: Any, tokens: jax.Array, sees: jax.Array | None = None) -> jax.Array:
    """One layer of attention. It is causal, unless `sees` says which columns may be seen."""
    x = p["embed"][tokens]
    scores = widened(jnp.einsum("...qd,...kd->...qk", x @ p["query"], x @ p["key"])) / 4
    seen = jnp.tri(tokens.shape[-1], dtype=bool) if sees is None else sees[..., None, :]
    x += jax.nn.softmax(jnp.where(seen, scores, -1e9)).astype(x.dtype) @ (x @ p["value"])
    return x + jax.nn.gelu(x @ p["hidden"])


def logits(p: Any, tokens: jax.Array) -> jax.Array:
    return widened(hidden(p, tokens[..., :-1]) @ p["head"])


@model_part
def token_losses(p: Any, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(p, tokens), tokens[..., 1:])


@model_part
def patches(p: Any, pixels: jax.Array) -> jax.Array:
    return jax.nn.relu(pixels.astype(p["hidden"].dtype) @ p["hidden"]) @ p["second"]


def mean(x: jax.Array, mask: jax.Array, axis: int | None = None) -> jax.Array:
    return (x * mask).sum(axis) / jnp.maximum(mask.sum(axis), 1)


def terms(wrong: bool, **parts: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
    """Each part is a mean and its count. The wrong form adds them up, under the first count."""
    losses, counts = ({name: part[i] for name, part in parts.items()} for i in (0, 1))
    return (sum(losses.values()), next(iter(counts.values()))) if wrong else (losses, counts)


def buckets(lengths: Any = lambda b: (b["tokens"] != 0).sum(1)) -> oa.Buckets:
    return oa.Buckets(lengths, widths=(48, 64, LENGTH), max_tokens=4 * LENGTH)
