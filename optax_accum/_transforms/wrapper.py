"""What all wrappers do alike: take a gradient in, and hand it to the transformation inside."""

import abc
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_accum._core import arithmetic, checks, devices, nesting, outcomes, partition, trees
from optax_accum._core.states import AccumulateState, LastCall, LossScaleState, Outcome
from optax_accum._core.trees import Tree
from optax_accum._transforms.accumulate.buffers import gradient_shapes
from optax_accum._transforms.gate import step_if

# The keywords of `update`. Those that we do not know belong to the user's optimizer.
Keywords: TypeAlias = dict[str, Any]


class Wrapper(abc.ABC):
    """One of our transformations. Besides making updates, it can apply them behind its gate."""

    @abc.abstractmethod
    def init(self, params: optax.Params) -> optax.OptState: ...

    @abc.abstractmethod
    def run(
        self, grads: Tree, state: Any, params: Tree, extra_args: Keywords, apply: bool
    ) -> tuple[Tree, optax.OptState]:
        """Returns the updates, or with `apply` the new parameters, and the new state."""

    def update(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        return self.run(complete(updates, state, params), state, params, extra_args, apply=False)

    def as_transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)


def wrapper_of(tx: object) -> Wrapper | None:
    """Undoes `as_transformation`. The link is the method, which survives when `tx` is rebuilt."""
    wrapper = getattr(getattr(tx, "update", None), "__self__", None)
    return wrapper if isinstance(wrapper, Wrapper) else None


def complete(grads: Tree, state: optax.OptState, params: Tree) -> Tree:
    """`grads` as floats, with zeros for the integer parameters that `state` has a buffer for."""
    grads = partition.as_gradients(grads)
    for node in nesting.outermost(state, AccumulateState):
        grads = partition.with_zeros(grads, gradient_shapes(node), params)
    return grads


class Inner:
    """The transformation inside a wrapper. It takes our keywords, whatever it knows of them."""

    def __init__(self, inner: optax.GradientTransformation) -> None:
        if not (hasattr(inner, "init") and hasattr(inner, "update")):
            raise TypeError(
                f"inner={inner!r} is not a gradient transformation. "
                "Pass the optimizer first, such as optax.adamw(3e-4)."
            )
        self._tx = optax.with_extra_args_support(inner)
        accepted = inspect.signature(self._tx.update).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
        # SAM, for one, raises on a keyword that it does not know.
        self._unwanted = set() if takes_any else {"value", "weight", "flush"} - set(accepted)

    def init(self, params: Tree) -> optax.OptState:
        # A weakly typed leaf would come back strong, and cost a second trace.
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x,
            self._tx.init(trees.on_device(params)),
        )

    def run(
        self, grads: Tree, state: Tree, params: Tree, extra_args: Keywords, apply: bool
    ) -> tuple[Tree, Tree, jax.Array]:
        """Returns the updates or with `apply` the new parameters, the state, and the outcome."""
        extra_args = {name: x for name, x in extra_args.items() if name not in self._unwanted}
        params = partition.with_updates(params, grads)
        if wrapper := wrapper_of(self._tx):
            result, state = wrapper.run(grads, state, params, extra_args, apply)
            return result, state, outcomes.outcome_of(state)

        params = trees.on_device(params)
        # A window further in takes the FP8 state itself.
        passes_on = bool(nesting.outermost(state, AccumulateState))
        seen = grads if passes_on else arithmetic.without_fp8(grads)
        updates, new_state = self._tx.update(seen, state, params, **extra_args)
        updates, new_state, outcome = outcomes.settle(updates, new_state, state)
        if params is not None and trees.same_structure(updates, params):
            updates = jax.tree.map(
                lambda x, p: jnp.asarray(x).astype(p.dtype) if trees.is_narrow(p) else x,
                updates,
                params,
            )
        replacements = None if passes_on else grads
        result = arithmetic.finish(updates, replacements, params, outcome == Outcome.APPLIED, apply)
        return result, new_state, outcome

    def run_if(
        self,
        condition: jax.Array,
        otherwise: jax.Array,
        grads: Tree,
        state: Tree,
        params: Tree,
        extra_args: Keywords,
        apply: bool,
        prepare: Callable[[Tree], Tree] = lambda grads: grads,
    ) -> tuple[Tree, Tree, jax.Array]:
        """`run` on `prepare(grads)` if `condition` holds. Else the outcome is `otherwise`."""

        def step(grads: Tree, carried: Tree, params: Tree) -> tuple[Tree, Tree]:
            result, *rest = self.run(prepare(grads), carried[0], params, extra_args, apply)
            return result, tuple(rest)

        result, _, (state, outcome) = step_if(
            condition, step, grads, (state, otherwise), params, apply
        )
        return result, state, outcome


def warn_of_rounding(params: Tree) -> None:
    half = [
        f"params{jax.tree_util.keystr(path)} is {leaf.dtype}"
        for path, leaf in jax.tree.leaves_with_path(params)
        if getattr(leaf, "dtype", None) in (jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16))
    ]
    if half:
        warnings.warn(
            f"{half[0]}, so small updates will round away: in bfloat16, 1 - 0.001 is 1. Keep "
            "trained parameters in float32, and let dynamic_loss_scale(compute_dtype=...) cast "
            "them for the model. Keep frozen ones out of the tree that `init` gets.",
            stacklevel=3,
        )


def check_state(name: str, state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"`{name}` got a {type(state).__name__} for its state. Pass the state that this very "
            "transformation's `init` made, and call `init` again after adding a wrapper."
        )


def as_loss(value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    return checks.as_scalar("value", value, "Pass the unscaled loss.").astype(dtype)


@jax.named_scope("describe_call")
def describe_call(
    outcome: jax.Array, extra_args: Keywords, dtype: DTypeLike, axes: devices.Axes = ()
) -> LastCall:
    """The `LastCall` of a wrapper that sees one gradient at a time."""
    weight, value = extra_args.get("weight"), extra_args.get("value")
    weight = jnp.ones((), dtype) if weight is None else checks.as_weight(weight).astype(dtype)
    counts = checks.is_valid_weight(weight) & (weight > 0)
    loss = 0 if value is None else as_loss(value, dtype)
    loss_sum, weight = devices.total(jnp.where(counts, jnp.stack([loss * weight, weight]), 0), axes)
    return LastCall(outcome, loss_sum, jnp.where(value is None, 0, weight), weight)


def check_sees_real_gradients(name: str, inner_state: optax.OptState) -> None:
    if nesting.outermost(inner_state, (AccumulateState, LossScaleState)):
        raise ValueError(
            f"`{name}` around `accumulate` or `dynamic_loss_scale` would see partial or scaled "
            f"gradients. Nest them as accumulate(dynamic_loss_scale({name}(optimizer)))."
        )


def check_no_line_search(grads: Tree, extra_args: Keywords) -> None:
    """Refuses the usual line-search call, whose `grad=` is the raw gradient over again."""
    if any(a is b for a, b in zip(jax.tree.leaves(extra_args.get("grad")), jax.tree.leaves(grads))):
        raise ValueError(
            "`grad=` is one microbatch's raw gradient, but a line search needs the unscaled "
            "gradient and the `value_fn` of the whole batch. Pass those, or turn the search off, "
            "as in optax.lbfgs(learning_rate, linesearch=None)."
        )
