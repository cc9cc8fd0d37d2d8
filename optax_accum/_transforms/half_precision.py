"""Half-precision parameters: the dtypes of their optimizer's state, and checks for lost updates.

In bfloat16, 1 - 0.001 is 1. So an optimizer's state is float32 unless it is inside
`stochastic_rounding`, and a parameter that is not rounded stochastically gets a warning.
"""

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
    """Returns the state of `tx` as it is for parameters cast up to at least `dtype`.

    Whatever is inside `stochastic_rounding` keeps the state for the bfloat16 parameters themselves.
    """
    if not (any(map(trees.is_half, jax.tree.leaves(params))) and _rounds(tx, params)):
        return optimizer.initial_state(tx, trees.widen(params, dtype))
    params = widened_but_bfloat16(params)
    state = optimizer.initial_state(tx, params)
    kept = [path for path, _ in States(state).paths(States(state).roundings)]
    return as_if_wide(tx, params, state, lambda path, _: all(path[: len(x)] != x for x in kept))


def widened_but_bfloat16(params: Tree) -> Tree:
    """Returns `params` in at least float32, but for the bfloat16 leaves."""
    return jax.tree.map(lambda x: x if bfloat16.is_bfloat16(x) else trees.widen(x), params)


def _rounds(tx: optax.GradientTransformation, params: Tree) -> bool:
    """Whether `tx` has a `stochastic_rounding` in it."""
    with warnings.catch_warnings(action="ignore"):  # The real `init` gives them.
        return bool(States(jax.eval_shape(lambda: tx.init(params))).roundings)


def as_if_wide(
    tx: optax.GradientTransformation,
    params: Tree,
    state: optax.OptState,
    chosen: Callable[[KeyPath, jax.Array], bool],
) -> optax.OptState:
    """Returns `state`, with some bfloat16 leaves as `tx.init` makes them for float32 parameters.

    Those are the ones for which `chosen(path, leaf)` is true. A cast would come too late:
    `optax.inject_hyperparams` has stored Adam's 0.999 as 1.
    """
    pairs = jax.tree.leaves_with_path(state)
    indices = [
        i for i, (path, x) in enumerate(pairs) if bfloat16.is_bfloat16(x) and chosen(path, x)
    ]
    if not indices:
        return state

    @jax.jit  # What is not returned is never computed.
    def wide(params: Tree) -> dict[int, jax.Array]:
        leaves = jax.tree.leaves(optimizer.initial_state(tx, bfloat16.widened(params)))
        return {i: leaves[i] for i in indices}

    leaves = jax.tree.leaves(state)
    for i, x in wide(params).items():
        leaves[i] = leaves[i].astype(x.dtype) if x.ndim else x  # An array keeps its sharding.
    return trees.unflatten_like(state, leaves)


# The two ends of the warning for a half-precision parameter.
_NOT_COVERED = (
    "and `stochastic_rounding` does not cover it, so any small updates will round away. "
    f"{order.WHOLE_OPTIMIZER} Cast the parameters before you call `init`."
)
_NOT_ROUNDED = (
    "so small updates will round away: in bfloat16, 1 - 0.001 is 1. To train bfloat16 parameters, "
    "wrap the whole optimizer, with its learning rate, in optax_accum.stochastic_rounding. Or keep "
    "them in float32, and let make_step(compute_dtype=...) or the scaler cast them for the model. "
    "Keep frozen ones out of the tree that `init` gets."
)

# These optimizers take their step size from how far the parameters have moved.
_MEASURE_DISTANCE = (
    optax.contrib.DoGState,
    optax.contrib.DoWGState,
    optax.contrib.MechanicState,
    optax.contrib.ProdigyState,
)


def warn_of_parameters(params: Tree, state: optax.OptState) -> None:
    """Warns of a half-precision parameter that no `stochastic_rounding` covers.

    It is only a warning, since plain Optax makes the same update, and the parameter may be frozen.
    """
    roundings = States(state).roundings
    rounded_names = {name for x in roundings for name, _ in getattr(x.shapes, "content", [()])[0]}
    for name, leaf in zip(bfloat16.leaf_names(params), jax.tree.leaves(params)):
        if trees.is_half(leaf) and name not in rounded_names:
            fact = f"The parameter {name!r} is {leaf.dtype}"
            warnings.warn(f"{fact}, {_NOT_COVERED if roundings else _NOT_ROUNDED}", stacklevel=3)
            return


def check_no_own_casts(new_state: optax.OptState) -> None:
    """Raises `ValueError` if an optimizer that got only float32 returned bfloat16 state."""
    for path, leaf in jax.tree.leaves_with_path(new_state):
        if bfloat16.is_bfloat16(leaf):
            raise ValueError(
                f"The optimizer itself casts its {trees.path_name(path)} to bfloat16, before "
                "`stochastic_rounding` sees it, so small updates would round away there. Leave out "
                "`mu_dtype` or `accumulator_dtype`: a bfloat16 parameter gets bfloat16 moments."
            )


def check_optimizer(tx: optax.GradientTransformation, params: Tree, state: optax.OptState) -> None:
    """Raises `ValueError` if `tx` would act differently inside `stochastic_rounding`.

    That is so if it measures how far the parameters move, or has a mask that depends on their
    dtypes.
    """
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
    """Returns two things that change if a mask or a partition of `tx` selects other parameters.

    They are the names of the state's leaves, and what each update depends on, or `None` if unknown.
    """
    state = jax.eval_shape(tx.init, params)

    def update(grads: Tree, params: Tree, state: optax.OptState) -> Tree:
        return Optimizer(tx).plain_update(Call(grads, params, {"value": 0.0}), state)[0]

    try:
        traced = Traced.from_function(update, params, params, state)
        sources = traced.dependencies("grads", "params", "state")
    except (TypeError, ValueError):  # It needs other keywords, or float32.
        sources = None
    return bfloat16.leaf_names(state), sources
