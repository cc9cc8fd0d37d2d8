"""Wrappers of ours that nest directly, joined into one `update`.

Each stage looks at the gradient and gives a verdict. One gate then runs the end of the pipeline, if
all verdicts allow it, and each stage records what happened. The states stay nested as the wrappers
were written.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_accum._devices import host_memory
from optax_accum._devices.host_memory import on_device
from optax_accum._jaxpr.optimizers import GradientUse
from optax_accum._state import reader, sums
from optax_accum._state.reader import States
from optax_accum._state.states import Outcome
from optax_accum._transforms.call import Call
from optax_accum._transforms.gate import step_if
from optax_accum._transforms.optimizer import Optimizer
from optax_accum._util import parameters, trees
from optax_accum._util.trees import Tree


class Verdict(NamedTuple):
    """Whether a gradient goes on, and the outcome if it does not."""

    passes: jax.Array | bool = True
    otherwise: jax.Array | int = Outcome.EMPTY

    def then(self, later: "Verdict") -> "Verdict":
        if self.passes is True or later.passes is True:
            return later if self.passes is True else self
        return Verdict(self.passes & later.passes, self.outcome(later.otherwise))

    def outcome(self, if_passed: jax.Array | int) -> jax.Array:
        return jnp.where(self.passes, jnp.int32(if_passed), jnp.int32(self.otherwise))


# A stage's new state, from its old one and the call's outcome.
Record = Callable[[Any, jax.Array], Any]
_PASSES = Verdict()
_ATTRIBUTE = "_optax_accum_pipeline"


@dataclasses.dataclass(frozen=True, eq=False)
class Stage(abc.ABC):
    """A wrapper that sees one gradient at a time. Its state has the field `inner_state`."""

    name: ClassVar[str]
    state_type: ClassVar[type]
    measures: ClassVar[bool] = False
    skips_nonfinite: ClassVar[bool] = False
    skips_spikes: ClassVar[bool] = False

    inner: optax.GradientTransformation

    @abc.abstractmethod
    def init(self, params: Tree) -> optax.OptState: ...

    @abc.abstractmethod
    def judge(self, call: Call, state: Any) -> tuple[Call, Verdict, Record]:
        """The call as the next stage gets it, the verdict, and how to record the outcome."""

    def measure(self, call: Call, state: Any, result: tuple[Tree, Tree, jax.Array]) -> Any:
        """If it `measures`: the updates and its state, from the optimizer's result."""
        raise NotImplementedError

    def note_spike(self, call: Call) -> Callable[[Any], Any] | None:
        """How its state changes, if at all, when `skip_spikes` skips this call's gradient."""
        return None

    def as_transformation(self) -> optax.GradientTransformationExtraArgs:
        rest = Pipeline.from_transformation(self.inner)
        return Pipeline((self, *rest.stages), rest.end).as_transformation(self.init)

    def check_sees_real_gradients(self, inner_state: optax.OptState) -> None:
        if States(inner_state).scaling:
            raise ValueError(
                f"`{self.name}` around `accumulate` or `dynamic_loss_scale` would see partial or "
                "scaled gradients. Nest them as "
                f"accumulate(dynamic_loss_scale({self.name}(optimizer)))."
            )


class End(Protocol):
    """The optimizer, or a window with a pipeline of its own."""

    def run(self, call: Call, state: Any) -> tuple[Tree, Any, jax.Array]:
        """Returns the call's result, the new state and the outcome."""

    def gradient_use(self, call: Call, state: Any) -> GradientUse:
        """The leaves of the gradient that the user's optimizer ignores or filters."""


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """What the `update` of each of our transformations runs."""

    stages: tuple[Stage, ...]
    end: End

    @staticmethod
    def behind(update: object) -> "Pipeline | None":
        # A decorator copies the attribute, but may do something that the pipeline does not.
        return None if hasattr(update, "__wrapped__") else getattr(update, _ATTRIBUTE, None)

    @classmethod
    def from_transformation(cls, tx: optax.GradientTransformation) -> "Pipeline":
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(
                f"{tx!r} is not a gradient transformation. "
                "Pass the optimizer first, such as optax.adamw(3e-4)."
            )
        return cls.behind(tx.update) or cls((), Optimizer(tx))

    def as_transformation(self, init: Any) -> optax.GradientTransformationExtraArgs:
        def update(
            updates: optax.Updates,
            state: optax.OptState,
            params: optax.Params | None = None,
            **extra_args: Any,
        ) -> tuple[optax.Updates, optax.OptState]:
            call = Call.from_arguments(complete(updates, state, params), params, extra_args)
            return self.enter(call, state)

        setattr(update, _ATTRIBUTE, self)
        return optax.GradientTransformationExtraArgs(init, update)

    @property
    def skips_nonfinite(self) -> bool:
        return any(stage.skips_nonfinite for stage in self.stages)

    def gradient_use(self, call: Call, state: Any) -> GradientUse:
        """As `End.gradient_use`."""
        for stage in self.stages:
            check_state(stage.name, state, stage.state_type)
            state = state.inner_state
        return self.end.gradient_use(call, state)

    def enter(self, call: Call, state: Any) -> tuple[Tree, Any]:
        """Returns the result and the new state of a call from outside, which `run` then handles."""
        result, new_state, _ = self.run(call, reader.records_on_device(state))
        return result, host_memory.back_on_host(new_state, state)

    def run(self, call: Call, state: Any, so_far: Verdict = _PASSES) -> tuple[Tree, Any, jax.Array]:
        """As `End.run`. A stage that the gradient does not reach is left as it is."""
        if self.skips_nonfinite:
            call = call._replace(frozen=self.gradient_use(call, state).frozen)
        first, olds, rulings = so_far, [], []
        for stage in self.stages:
            check_state(stage.name, state, stage.state_type)
            call, verdict, record = stage.judge(call, state)
            olds.append(state._replace(inner_state=None))
            rulings.append((so_far.passes, verdict, record))
            state, so_far = state.inner_state, so_far.then(verdict)

        # The gate overwrites the gradient, so a spike is measured before it.
        is_spike = so_far.outcome(Outcome.APPLIED) == Outcome.SPIKE
        has_guard = any(stage.skips_spikes for stage in self.stages)
        on_spikes = [stage.note_spike(call) if has_guard else None for stage in self.stages]

        carried = state, jnp.int32(Outcome.EMPTY), olds
        if so_far.passes is True:
            result, (state, outcome, news) = self._finish(call, carried)
        else:
            passes: Any = so_far.passes
            result, _, (state, outcome, news) = step_if(passes, self._finish, call, carried)

        for old, new, ruling, on_spike in reversed([*zip(olds, news, rulings, on_spikes)]):
            reached, verdict, record = ruling
            outcome = verdict.outcome(outcome)
            new = record(new, outcome)
            new = new if reached is True else optax.tree.where(reached, new, old)
            new = optax.tree.where(is_spike, on_spike(new), new) if on_spike else new
            state = new._replace(inner_state=state)
        return result, state, first.outcome(outcome)

    def _finish(self, call: Call, carried: Tree) -> tuple[Tree, Tree]:
        state, _, owns = carried
        if call.usable is not True:
            call = call._replace(grads=trees.zeros_unless(call.usable, call.grads), usable=True)
        if not any(stage.measures for stage in self.stages):
            result, state, outcome = self.end.run(call, state)
            return result, (state, outcome, owns)
        call, owns = call._replace(params=host_memory.on_device(call.params)), list(owns)
        updates, state, outcome = self.end.run(call._replace(applies=False), state)
        for index, stage in enumerate(self.stages):
            if stage.measures:
                updates, owns[index] = stage.measure(call, owns[index], (updates, state, outcome))
        return call.result(updates, outcome), (state, outcome, owns)


def complete(grads: Tree, state: optax.OptState, params: Tree) -> Tree:
    """`grads` as floats, with zeros for the integer parameters that `state` has a buffer for."""
    grads = _as_floats(grads)
    for node in States(state).accumulators:
        grads = parameters.with_integer_zeros(grads, sums.layout_of(node).shapes(params), params)
    return grads


def check_state(name: str, state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"`{name}` got a {type(state).__name__} for its state. Pass the state that this very "
            "transformation's `init` made, and call `init` again after adding a wrapper."
        )


def _as_floats(grads: Tree) -> Tree:
    """Gives integer leaves, such as frozen int8 weights, a gradient that arithmetic accepts."""

    def convert(path: jax.tree_util.KeyPath, x: Any) -> Any:
        kind = jax.typeof(x) if isinstance(x, jax.Array) else None
        if kind and (kind.sharding.spec.unreduced or kind.manual_axis_type.unreduced):
            raise ValueError(
                f"The gradient{jax.tree_util.keystr(path)} is unreduced, and JAX cannot mask or "
                "check such an array. Reshard it to a spec without `unreduced`. For one "
                "all-reduce a window, use shard_map and axis_name."
            )
        dtype = getattr(x, "dtype", np.float32)
        if dtype == jax.dtypes.float0:
            return jnp.zeros(x.shape, jnp.float32)
        return x if jnp.issubdtype(dtype, jnp.inexact) else jnp.asarray(x).astype(jnp.float32)

    return jax.tree.map_with_path(convert, on_device(grads))
