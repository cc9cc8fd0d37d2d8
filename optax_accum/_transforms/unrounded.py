"""Finding what goes wrong in half precision, without `stochastic_rounding` or in spite of it."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import optax

from optax_accum._core import boxes, jaxprs, rounding, trees
from optax_accum._core.reader import CHAINS, States, outermost
from optax_accum._core.states import AccumulateState, RoundingState
from optax_accum._core.trees import Tree
from optax_accum._transforms import optimizer
from optax_accum._transforms.call import Call

_MEASURE_DISTANCE = (optax.contrib.DoGState, optax.contrib.DoWGState)
_WHOLE = (
    "Put the whole optimizer inside `stochastic_rounding`, with its learning rate and any "
    "partition, and our other wrappers outside."
)


def warn_of_parameters(params: Tree, state: optax.OptState) -> None:
    """Warns if a parameter or a moment is left to be rounded to the nearest number."""
    safe = {name for node in _last_roundings(state) for name, _ in node.shapes.content[0]}
    rounds = bool(States(state).roundings)
    for path, leaf in jax.tree.leaves_with_path(boxes.unbox(params)):
        if trees.is_half(leaf) and trees.path_name(path) not in safe:
            name = f"params{jax.tree_util.keystr(path)} is {leaf.dtype}"
            warnings.warn(
                f"{name}, and `stochastic_rounding` does not cover it, so any small updates will "
                f"round away. {_WHOLE} Cast the parameters before you call `init`."
                if rounds
                else f"{name}, so small updates will round away: in bfloat16, 1 - 0.001 is 1. To "
                "train bfloat16 parameters, wrap the whole optimizer, with its learning rate, in "
                "optax_accum.stochastic_rounding. Or keep them in float32, and let "
                "make_step(compute_dtype=...) or the scaler cast them for the model. Keep frozen "
                "ones out of the tree that `init` gets.",
                stacklevel=3,
            )
            return
    if rounds:
        _warn_of_moments(state)


def warn_of_surroundings(state: optax.OptState) -> None:
    """For the state of all of `tx`, of which no wrapper's `init` sees what lies outside it."""
    if not (roundings := States(state).roundings):
        return
    active = [x for x in roundings if _has_shapes(x) and x.shapes.content[0]]
    if {id(x) for x in active} - {id(x) for x in _last_roundings(state)}:
        warnings.warn(
            "A transformation follows `stochastic_rounding` in a chain. If it scales the updates, "
            f"small updates will round away. {_WHOLE}",
            stacklevel=3,
        )
    else:
        _warn_of_moments(state)


def warn_of_own_casts(new_state: optax.OptState) -> None:
    """For the state that an optimizer returned when all that it got was float32."""
    for path, leaf in jax.tree.leaves_with_path(new_state):
        if rounding.is_bfloat16(leaf):
            warnings.warn(
                f"The optimizer itself casts its {trees.path_name(path)} to bfloat16, before "
                "`stochastic_rounding` sees it, so small updates will round away there. Leave out "
                "`mu_dtype` or `accumulator_dtype`: a bfloat16 parameter gets bfloat16 moments.",
                stacklevel=2,
            )
            return


def check_optimizer(tx: optax.GradientTransformation, params: Tree, state: optax.OptState) -> None:
    """Refuses an optimizer that would not move these parameters as it does in float32."""
    if not any(map(rounding.is_bfloat16, jax.tree.leaves(params))):
        return
    if outermost(state, _MEASURE_DISTANCE):
        raise ValueError(
            "DoG and DoWG take their step size from how far the parameters have moved, and would "
            "count the noise of `stochastic_rounding`. Keep the parameters in float32, or use "
            "another optimizer."
        )
    narrow, wide = _wiring(tx, params), _wiring(tx, jax.eval_shape(rounding.widened, params))
    if narrow and wide and narrow != wide:
        raise ValueError(
            "The optimizer has a mask or labels that depend on the dtypes, but inside "
            "`stochastic_rounding` it sees only float32. Choose leaves by name or by shape, "
            "or pass the mask as a tree, as in mask=my_mask(params)."
        )


def _wiring(tx: optax.GradientTransformation, params: Tree) -> Any:
    """The leaves of the state, and the arguments that each result of `update` depends on."""

    def update(grads: Tree, params: Tree, state: optax.OptState) -> tuple[Tree, Tree]:
        return optimizer.Optimizer(tx).update(Call(grads, params, {"value": 0.0}), state)

    try:
        with warnings.catch_warnings(action="ignore"):
            state = jax.eval_shape(tx.init, params)
            traced = jax.make_jaxpr(update)(params, params, state)
    except Exception:  # It may need other keywords, or be unable to run in bfloat16 at all.
        return None
    inputs = [frozenset([i]) for i in range(len(traced.in_avals))]
    return rounding.names(state), jaxprs.propagate(traced, inputs, lambda _, x: jaxprs.union(x))


def _warn_of_moments(state: optax.OptState) -> None:
    ours = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, (AccumulateState, RoundingState)))
    if any(map(rounding.is_bfloat16, ours)):
        warnings.warn(
            "A transformation outside `stochastic_rounding` keeps its state in bfloat16, so small "
            f"updates will round away there: Adam's second moment never decays. {_WHOLE}",
            stacklevel=4,
        )


def _has_shapes(state: RoundingState) -> bool:
    return hasattr(state.shapes, "content")


def _last_roundings(state: Any) -> Iterator[RoundingState]:
    """Those that no link of a chain follows, which could spoil their updates."""

    def is_node(node: object) -> bool:
        return type(node) in CHAINS or isinstance(node, RoundingState)

    for node in filter(is_node, jax.tree.leaves(state, is_leaf=is_node)):
        if isinstance(node, RoundingState):
            yield from [node] if _has_shapes(node) else []
        else:
            yield from _last_roundings([*(node.values() if isinstance(node, dict) else node)][-1:])
