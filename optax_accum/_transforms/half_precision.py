"""Half-precision parameters: which parts of an optimizer's state are float32 all the same."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from optax_accum._jaxpr.traced import Traced
from optax_accum._state import order
from optax_accum._state.reader import States, outermost
from optax_accum._transforms import optimizer
from optax_accum._transforms.call import Call
from optax_accum._transforms.optimizer import Optimizer
from optax_accum._util import bfloat16, trees
from optax_accum._util.trees import Tree


def initial_state(
    tx: optax.GradientTransformation, params: Tree, dtype: DTypeLike = np.float32
) -> optax.OptState:
    """The state for parameters of at least `dtype`, except inside `stochastic_rounding`."""
    if not (any(map(trees.is_half, jax.tree.leaves(params))) and _rounds(tx, params)):
        return optimizer.initial_state(tx, trees.widen(params, dtype))
    params = widened_but_bfloat16(params)
    state = optimizer.initial_state(tx, params)
    kept = [path for path, _ in States(state).paths(States(state).roundings)]
    return as_if_wide(tx, params, state, lambda path, _: all(path[: len(x)] != x for x in kept))


def widened_but_bfloat16(params: Tree) -> Tree:
    return jax.tree.map(lambda x: x if bfloat16.is_bfloat16(x) else trees.widen(x), params)


def _rounds(tx: optax.GradientTransformation, params: Tree) -> bool:
    with warnings.catch_warnings(action="ignore"):  # The real `init` gives them.
        return bool(States(jax.eval_shape(lambda: tx.init(params))).roundings)


def as_if_wide(
    tx: optax.GradientTransformation,
    params: Tree,
    state: optax.OptState,
    chosen: Callable[[KeyPath, jax.Array], bool],
) -> optax.OptState:
    """`state`, with its `chosen` bfloat16 leaves as they would be for float32 parameters.

    A cast would come too late: `optax.inject_hyperparams` has stored Adam's 0.999 as 1.
    """
    pairs = jax.tree.leaves_with_path(state)
    places = [i for i, (path, x) in enumerate(pairs) if bfloat16.is_bfloat16(x) and chosen(path, x)]
    if not places:
        return state

    @jax.jit  # What is not returned is never computed.
    def wide(params: Tree) -> dict[int, jax.Array]:
        leaves = jax.tree.leaves(optimizer.initial_state(tx, bfloat16.widened(params)))
        return {i: leaves[i] for i in places}

    leaves = jax.tree.leaves(state)
    for i, x in wide(params).items():
        leaves[i] = leaves[i].astype(x.dtype) if x.ndim else x  # An array keeps its sharding.
    return trees.unflatten_like(state, leaves)


_MEASURE_DISTANCE = (
    optax.contrib.DoGState,
    optax.contrib.DoWGState,
    optax.contrib.MechanicState,
    optax.contrib.ProdigyState,
)


def warn_of_parameters(params: Tree, state: optax.OptState) -> None:
    """Only a warning: plain Optax makes the same update, and the parameter may be frozen."""
    roundings = States(state).roundings
    safe = {name for x in roundings for name, _ in getattr(x.shapes, "content", [()])[0]}
    for name, leaf in zip(bfloat16.leaf_names(params), jax.tree.leaves(params)):
        if trees.is_half(leaf) and name not in safe:
            found = f"The parameter {name!r} is {leaf.dtype}"
            warnings.warn(
                f"{found}, and `stochastic_rounding` does not cover it, so any small updates will "
                f"round away. {order.WHOLE_OPTIMIZER} Cast the parameters before you call `init`."
                if roundings
                else f"{found}, so small updates will round away: in bfloat16, 1 - 0.001 is 1. To "
                "train bfloat16 parameters, wrap the whole optimizer, with its learning rate, in "
                "optax_accum.stochastic_rounding. Or keep them in float32, and let "
                "make_step(compute_dtype=...) or the scaler cast them for the model. Keep frozen "
                "ones out of the tree that `init` gets.",
                stacklevel=3,
            )
            return


def check_no_own_casts(new_state: optax.OptState) -> None:
    """For the state that an optimizer returned when all that it got was float32."""
    for path, leaf in jax.tree.leaves_with_path(new_state):
        if bfloat16.is_bfloat16(leaf):
            raise ValueError(
                f"The optimizer itself casts its {trees.path_name(path)} to bfloat16, before "
                "`stochastic_rounding` sees it, so small updates would round away there. Leave out "
                "`mu_dtype` or `accumulator_dtype`: a bfloat16 parameter gets bfloat16 moments."
            )


def check_optimizer(tx: optax.GradientTransformation, params: Tree, state: optax.OptState) -> None:
    """Refuses an optimizer that would not move these parameters as it does in float32."""
    if not any(map(bfloat16.is_bfloat16, jax.tree.leaves(params))):
        return
    if outermost(state, _MEASURE_DISTANCE):
        raise ValueError(
            "DoG, DoWG, Prodigy and Mechanic take their step size from how far the parameters have "
            "moved, and would count the noise of `stochastic_rounding`. Keep the parameters in "
            "float32, or use another optimizer."
        )
    if not outermost(state, optax.MaskedState):
        return
    narrow, wide = (_masks(tx, x) for x in (params, jax.eval_shape(bfloat16.widened, params)))
    if any(a and b and a != b for a, b in zip(narrow, wide)):
        raise ValueError(
            "The optimizer has a mask or labels that depend on the dtypes, but inside "
            "`stochastic_rounding` it sees only float32. Choose leaves by name or by shape, "
            "or pass the mask as a tree, as in mask=my_mask(params)."
        )


def _masks(tx: optax.GradientTransformation, params: Tree) -> Any:
    """What shows of them: the leaves of the state, and which updates read their parameters."""
    state = jax.eval_shape(tx.init, params)

    def update(grads: Tree, params: Tree, state: optax.OptState) -> Tree:
        return Optimizer(tx).update(Call(grads, params, {"value": 0.0}), state)[0]

    try:
        traced = Traced.from_function(update, params, params, state)
        sources = traced.dependencies("grads", "params", "state")
    except (TypeError, ValueError):  # It needs other keywords, or float32.
        sources = None
    return bfloat16.leaf_names(state), sources
