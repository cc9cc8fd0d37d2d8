"""An optimizer for bfloat16 parameters, whose small updates do not round away."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import KeyPath

from optax_accum._devices import array_types, host_memory
from optax_accum._state.counters import increment, new_counter
from optax_accum._state.reader import States
from optax_accum._state.states import RoundingState, Static
from optax_accum._transforms import half_precision, optimizer
from optax_accum._transforms.call import Call
from optax_accum._transforms.pipeline import Pipeline, check_state
from optax_accum._util import bfloat16, boxes, checks, parameters, trees
from optax_accum._util.private import is_placeholder
from optax_accum._util.randomness import Block, Stream
from optax_accum._util.trees import Tree

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def stochastic_rounding(
    inner: optax.GradientTransformation, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Trains bfloat16 parameters, with a bfloat16 state, so that small updates still count.

    `inner` runs in float32. Its new state and the new parameters are then rounded up or down at
    random, with odds that make their expected values exact. `optax.apply_updates` on the updates
    gives those parameters, so nothing may change the updates afterwards. Float32 leaves are not
    touched. It works alone, or as the innermost of our wrappers. `update` needs `params`.

    The state has the dtypes that `inner.init` gives for these parameters. Only single numbers that
    belong to no parameter, such as injected hyperparameters, are always float32.

    Args:
        inner: The whole optimizer, with its learning rate.
        seed: The random bits depend on it, the number of updates, the leaf's path and the
            element's place in the whole array. Give every process the same one.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> params = jnp.ones(100_000, jnp.bfloat16)
        >>> for tx in [optax.sgd(0.001), oa.stochastic_rounding(optax.sgd(0.001))]:
        ...     updates, _ = tx.update(jnp.ones_like(params), tx.init(params), params)
        ...     print(f"{optax.apply_updates(params, updates).mean(dtype=jnp.float32):.4f}")
        1.0000
        0.9990
    """
    Pipeline.from_transformation(inner)  # It raises if `inner` is no transformation.
    checks.check_count("seed", seed, minimum=0)
    wrapper = _Rounding(inner, seed)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Rounding:
    """The `init` and `update` of `stochastic_rounding`, with the arguments of that function."""

    inner: optax.GradientTransformation
    seed: int

    def init(self, params: Tree) -> RoundingState:
        """Returns the first state, after checking that `inner` can be rounded soundly."""
        if is_placeholder(params):
            return RoundingState(new_counter(), new_counter(), self.inner.init(params))  # type: ignore[arg-type]
        _check_no_float16(params)
        params = half_precision.widened_but_bfloat16(params)
        state = optimizer.initial_state(self.inner, params)
        if States(state).roundings:
            raise ValueError("One `stochastic_rounding` is inside another. Keep only the outer.")
        if States(state).wrappers:
            raise ValueError(
                "`stochastic_rounding` must be the innermost of our wrappers. Nest them as "
                "accumulate(skip_spikes(stochastic_rounding(optimizer)))."
            )
        half_precision.check_optimizer(self.inner, params, state)
        scalars = [path for path, x in jax.tree.leaves_with_path(params) if not jnp.ndim(x)]

        def is_setting(path: KeyPath, leaf: jax.Array) -> bool:
            mirrors = any(path[len(path) - len(x) :] == x for x in scalars)
            return not leaf.ndim and (not mirrors or "hyperparams" in trees.path_name(path))

        state = half_precision.as_if_wide(self.inner, params, state, is_setting)
        return RoundingState(Static((_shapes(params), _shapes(state))), new_counter(), state)

    @jax.named_scope("stochastic_rounding")
    def update(
        self, updates: Tree, state: RoundingState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, RoundingState]:
        """Runs `inner` in float32, and rounds its new state and the updated parameters.

        It raises `ValueError` if `params` are needed and missing, or if `inner` casts to bfloat16
        itself.
        """
        check_state("stochastic_rounding", state, RoundingState)
        given_state, state = state, host_memory.on_device(state)
        grads, old_inner = updates, state.inner_state
        param_shapes, state_shapes = state.shapes.content
        if params is None and param_shapes:
            raise ValueError(
                "`stochastic_rounding` rounds the new parameters, so it needs the old ones. Pass "
                "them, as in tx.update(grads, state, params) or flush(tx, state, params)."
            )
        call = Call(trees.widen(grads), bfloat16.widened(params), extra_args)
        updates, new_inner = optimizer.Optimizer(self.inner).plain_update(
            call, bfloat16.widened(old_inner)
        )
        half_precision.check_no_own_casts(new_inner)

        def streams_for(part: int, tree: Tree, shapes: Shapes) -> list[Stream]:
            seed = bfloat16.combine_seeds(self.seed, state.draws, part)
            return bfloat16.random_streams(
                bfloat16.leaf_names(tree), seed, _blocks(tree, shapes, state.draws)
            )

        new_inner = bfloat16.rounded(new_inner, old_inner, streams_for(0, old_inner, state_shapes))
        if params is not None:
            params = host_memory.on_device(parameters.select_updated(params, updates))
            updates = bfloat16.rounded_updates(
                updates, params, streams_for(1, params, param_shapes)
            )
            updates = _typed_like(grads, updates)
        new_state = RoundingState(state.shapes, increment(state.draws), new_inner)
        return updates, host_memory.back_on_host(new_state, given_state)


def _typed_like(grads: Tree, updates: Tree) -> Tree:
    """Returns `updates`, with bfloat16 ones cast to their gradient's dtype if that is wider.

    A wrapper such as `optax.apply_if_finite` needs updates of the gradients' dtypes.
    """
    if not trees.same_structure(grads, updates):
        return updates

    def is_wide(grad: jax.Array) -> bool:
        return trees.is_inexact(grad) and not trees.is_half(grad)

    def widened(x: jax.Array, grad: jax.Array) -> jax.Array:
        return x.astype(jnp.result_type(grad)) if bfloat16.is_bfloat16(x) and is_wide(grad) else x

    return jax.tree.map(widened, updates, grads)


def _check_no_float16(params: Tree) -> None:
    """Raises `ValueError` if a parameter is float16."""
    for path, leaf in jax.tree.leaves_with_path(boxes.unbox(params)):
        if getattr(leaf, "dtype", None) == jnp.float16:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is float16, whose range is too small for an "
                "optimizer's moments. For `stochastic_rounding`, cast it to bfloat16 or float32."
            )


def _shapes(tree: Tree) -> Shapes:
    """Returns `(name, shape)` for each bfloat16 leaf of `tree`."""
    named = zip(bfloat16.leaf_names(tree), jax.tree.leaves(tree))
    return tuple((name, x.shape) for name, x in named if bfloat16.is_bfloat16(x))


def _blocks(tree: Tree, shapes: Shapes, scalar: jax.Array) -> dict[str, Block]:
    """Returns, by name, where this device's shard lies of each leaf that a `shard_map` has split.

    `shapes` has the whole shapes, and `scalar` is any scalar of the state.
    """
    wholes, blocks = dict(shapes), {}
    for name, x in zip(bfloat16.leaf_names(tree), jax.tree.leaves(tree)):
        if name in wholes and x.ndim and (axes := array_types.shard_axes(x, scalar)):
            blocks[name] = _block(x.shape, wholes[name], axes)
    return blocks


def _block(shape: tuple[int, ...], whole: tuple[int, ...], axes: array_types.Axes) -> Block:
    """Returns where a shard of `shape` lies in an array of the shape `whole`, split over `axes`.

    The spec cannot be read inside `shard_map`, so the first that gives such a shard is assumed. If
    that is not the true one, as when two axes have one size, each shard still has random bits of
    its own.
    """
    axes = tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)
    specs = [
        [tuple(axis for axis, at in zip(axes, dims) if at == dim) for dim in range(len(shape))]
        for dims in itertools.product(range(len(shape)), repeat=len(axes))
    ]

    def unsplit(spec: list[array_types.Axes]) -> tuple[int, ...]:
        return tuple(n * math.prod(map(lax.axis_size, x)) for n, x in zip(shape, spec))

    spec = next((x for x in specs if unsplit(x) == whole), specs[0])
    start = (lax.axis_index(x) * n if x else jnp.int32(0) for n, x in zip(shape, spec))
    return Block(unsplit(spec), tuple(start))
