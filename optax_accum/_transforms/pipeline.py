"""Our wrappers, where they nest directly, joined into one `update`.

Written naively, `dynamic_loss_scale(skip_spikes(adam))` would put one conditional inside another,
and each costs a GPU a wait for its host. So each wrapper is a `Stage`, which only decides:

    decision = scaler.decide(grads) and guard.decide(grads)
    updates, adam_state = adam.update(grads, adam_state) if decision else (zeros, adam_state)
    guard_state, scaler_state = each stage's record of what happened

The middle line is the one gate. The states stay nested as the wrappers were written.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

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
from optax_accum._transforms.gate import update_if
from optax_accum._transforms.optimizer import Optimizer
from optax_accum._util import parameters
from optax_accum._util.trees import Tree

# The paths of the gradient's leaves that the optimizer ignores, which need not be finite.
Frozen: TypeAlias = frozenset[jax.tree_util.KeyPath]
# The attribute under which an `update` function of ours keeps its `Pipeline`.
_ATTRIBUTE = "_optax_accum_pipeline"


class Decision(NamedTuple):
    """Whether the optimizer should run on a gradient.

    Attributes:
        should_update: A boolean scalar, or Python's `True` if no gate is needed.
        skip_outcome: The `Outcome` to report if it should not.
    """

    should_update: jax.Array | bool = True
    skip_outcome: jax.Array | int = Outcome.EMPTY

    def and_then(self, later: "Decision") -> "Decision":
        """Returns the decision to update only if both agree. The first skip gives the outcome."""
        if self.should_update is True:
            return later
        if later.should_update is True:
            return self
        return Decision(self.should_update & later.should_update, self.outcome(later.skip_outcome))

    def outcome(self, if_updated: jax.Array | int) -> jax.Array:
        """Returns `if_updated` if the optimizer should run, and else `skip_outcome`."""
        return jnp.where(self.should_update, jnp.int32(if_updated), jnp.int32(self.skip_outcome))


ALWAYS_UPDATE = Decision()


class Ruling(NamedTuple):
    """What one stage makes of a call.

    Attributes:
        call: The call as the next stage gets it.
        decision: Whether this stage lets the optimizer run.
        record: `record(state, outcome)` returns the stage's new state, once the outcome is known.
    """

    call: Call
    decision: Decision
    record: Callable[[Any, jax.Array], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Stage(abc.ABC):
    """A wrapper that sees one gradient at a time. Its state has the field `inner_state`.

    Attributes:
        name: The public function that makes it, for error messages.
        state_type: The class of its state.
        measures: Whether it needs the optimizer's updates, and so implements `measure`.
        skips_nonfinite: Whether it skips a gradient that is not finite.
        skips_spikes: Whether it may give the outcome `SPIKE`.
        inner: The transformation that it wraps.
    """

    name: ClassVar[str]
    state_type: ClassVar[type]
    measures: ClassVar[bool] = False
    skips_nonfinite: ClassVar[bool] = False
    skips_spikes: ClassVar[bool] = False

    inner: optax.GradientTransformation

    @abc.abstractmethod
    def init(self, params: Tree) -> optax.OptState:
        """Returns the wrapper's first state, with that of `inner` in it."""

    @abc.abstractmethod
    def decide(self, call: Call, state: Any, frozen: Frozen) -> Ruling:
        """Looks at the gradient of `call`, outside the gate, and decides whether to apply it."""

    def measure(
        self, call: Call, state: Any, updates: Tree, inner_state: Tree, outcome: jax.Array
    ) -> tuple[Tree, Any]:
        """Inside the gate, looks at what the optimizer returned. Returns `updates` and `state`."""
        raise NotImplementedError

    def note_spike(self, call: Call) -> Callable[[Any], Any] | None:
        """Returns how its state changes if `skip_spikes` skips this gradient, or `None`."""
        return None

    def as_transformation(self) -> optax.GradientTransformationExtraArgs:
        """Returns the wrapper as Optax's pair of functions, joined with any of ours in `inner`."""
        rest = Pipeline.from_transformation(self.inner)
        return Pipeline((self, *rest.stages), rest.end).as_transformation(self.init)

    def check_sees_real_gradients(self, inner_state: optax.OptState) -> None:
        """Raises `ValueError` if this wrapper is around `accumulate` or `dynamic_loss_scale`."""
        if States(inner_state).scaling:
            raise ValueError(
                f"`{self.name}` around `accumulate` or `dynamic_loss_scale` would see partial or "
                "scaled gradients. Nest them as "
                f"accumulate(dynamic_loss_scale({self.name}(optimizer)))."
            )


class End(Protocol):
    """What the stages wrap: the user's `Optimizer`, or an `Accumulator` with another pipeline."""

    def update(self, call: Call, state: Any) -> tuple[Tree, Any, jax.Array]:
        """Returns the updates or the new parameters, the new state, and the outcome."""

    def gradient_use(self, call: Call, state: Any) -> GradientUse:
        """Returns where the user's optimizer ignores a NaN in the gradient, or may replace it.

        The result also names the leaves of its state that show whether such a NaN has got through.
        """


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """What the `update` of each of our transformations runs: `stages` around an `end`."""

    stages: tuple[Stage, ...]
    end: End

    @staticmethod
    def behind(update: object) -> "Pipeline | None":
        """Returns the pipeline that an `update` function runs, or `None` if it is not ours."""
        # A decorator copies the attribute, but may do something that the pipeline does not.
        return None if hasattr(update, "__wrapped__") else getattr(update, _ATTRIBUTE, None)

    @classmethod
    def from_transformation(cls, tx: optax.GradientTransformation) -> "Pipeline":
        """Returns the pipeline of `tx` if it is ours, and else one of no stages that ends in it.

        It raises `TypeError` if `tx` is no transformation.
        """
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(
                f"{tx!r} is not a gradient transformation. "
                "Pass the optimizer first, such as optax.adamw(3e-4)."
            )
        return cls.behind(tx.update) or cls((), Optimizer(tx))

    def as_transformation(self, init: Any) -> optax.GradientTransformationExtraArgs:
        """Returns Optax's pair of `init` and an `update` that runs this pipeline."""

        def update(
            updates: optax.Updates,
            state: optax.OptState,
            params: optax.Params | None = None,
            **extra_args: Any,
        ) -> tuple[optax.Updates, optax.OptState]:
            grads = complete_gradients(updates, state, params)
            return self.enter(Call.from_arguments(grads, params, extra_args), state)

        setattr(update, _ATTRIBUTE, self)
        return optax.GradientTransformationExtraArgs(init, update)

    @property
    def skips_nonfinite(self) -> bool:
        """Whether some stage skips a gradient that is not finite."""
        return any(stage.skips_nonfinite for stage in self.stages)

    def gradient_use(self, call: Call, state: Any) -> GradientUse:
        """Returns where the user's optimizer ignores a NaN in the gradient, or may replace it.

        The result also names the leaves of its state that show whether such a NaN has got through.
        """
        for stage in self.stages:
            check_state(stage.name, state, stage.state_type)
            state = state.inner_state
        return self.end.gradient_use(call, state)

    def enter(self, call: Call, state: Any) -> tuple[Tree, Any]:
        """Runs `update` for a call from the user. Returns the result and the new state.

        Any leaf of the state that came in host memory goes back there.
        """
        result, new_state, _ = self.update(call, reader.records_on_device(state))
        return result, host_memory.back_on_host(new_state, state)

    def update(
        self,
        call: Call,
        state: Any,
        outer_decision: Decision = ALWAYS_UPDATE,
        zeroes_updates: bool = True,
    ) -> tuple[Tree, Any, jax.Array]:
        """Lets each stage decide, runs the end if all agree, and lets each record the outcome.

        Args:
            call: The gradient and the other arguments.
            state: The state of the first stage, with all others nested in it.
            outer_decision: What a caller has decided already. It shares the gate.
            zeroes_updates: As in `update_if`.

        Returns:
            The updates or the new parameters, the new state, and the outcome.
        """
        frozen = self.gradient_use(call, state).frozen if self.skips_nonfinite else frozenset()
        decision, inner_state = outer_decision, state
        old_states, rulings, were_reached = [], [], []
        for stage in self.stages:
            check_state(stage.name, inner_state, stage.state_type)
            ruling = stage.decide(call, inner_state, frozen)
            old_states.append(inner_state._replace(inner_state=None))
            rulings.append(ruling)
            were_reached.append(decision.should_update)
            call, decision = ruling.call, decision.and_then(ruling.decision)
            inner_state = inner_state.inner_state

        # The gate overwrites the gradient, so a spike is measured before it.
        has_guard = any(stage.skips_spikes for stage in self.stages)
        is_spike = has_guard and decision.outcome(Outcome.APPLIED) == Outcome.SPIKE
        spike_notes = [stage.note_spike(call) if has_guard else None for stage in self.stages]

        carry = inner_state, jnp.int32(Outcome.EMPTY), old_states
        if decision.should_update is True:
            result, carry = self._update_end(call, carry)
        else:
            condition: Any = decision.should_update
            result, _, carry = update_if(condition, self._update_end, call, carry, zeroes_updates)
        state, outcome, measured_states = carry

        for index in reversed(range(len(self.stages))):
            outcome = rulings[index].decision.outcome(outcome)
            new_state = rulings[index].record(measured_states[index], outcome)
            if were_reached[index] is not True:  # An earlier skip leaves this stage as it was.
                new_state = optax.tree.where(were_reached[index], new_state, old_states[index])
            if note_spike := spike_notes[index]:
                new_state = optax.tree.where(is_spike, note_spike(new_state), new_state)
            state = new_state._replace(inner_state=state)
        return result, state, outer_decision.outcome(outcome)

    def _update_end(self, call: Call, carry: Tree) -> tuple[Tree, Tree]:
        """The inside of the gate: runs the end, and the stages that measure its updates.

        `carry` has the end's state, the outcome, and the stages' own states. The call's result and
        the new carry are returned.
        """
        state, _, stage_states = carry
        if not any(stage.measures for stage in self.stages):
            result, state, outcome = self.end.update(call, state)
            return result, (state, outcome, stage_states)
        call, stage_states = call._replace(params=on_device(call.params)), list(stage_states)
        updates, state, outcome = self.end.update(call._replace(applies=False), state)
        for index, stage in enumerate(self.stages):
            if stage.measures:
                updates, stage_states[index] = stage.measure(
                    call, stage_states[index], updates, state, outcome
                )
        return call.result(updates, outcome), (state, outcome, stage_states)


def complete_gradients(grads: Tree, state: optax.OptState, params: Tree) -> Tree:
    """Returns `grads` as floats, with zeros for any integer parameters that `state` sums over."""
    grads = _as_floats(grads)
    for accumulator in States(state).accumulators:
        shapes = sums.layout_of(accumulator).shapes(params)
        grads = parameters.with_integer_zeros(grads, shapes, params)
    return grads


def check_state(name: str, state: object, kind: type) -> None:
    """Raises `TypeError` unless the transformation `name` was given a state of its own `kind`."""
    if not isinstance(state, kind):
        raise TypeError(
            f"`{name}` got a {type(state).__name__} for its state. Pass the state that this very "
            "transformation's `init` made, and call `init` again after adding a wrapper."
        )


def _as_floats(grads: Tree) -> Tree:
    """Returns `grads` with float32 in place of its integer and `float0` arrays.

    Arrays in pinned host memory are moved to the device. Python numbers and NumPy's floats stay as
    they are. It raises `ValueError` for an array that is typed as unreduced.
    """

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
