"""`apply_gradients`: an update that is added to the parameters inside the gate."""

from typing import Any, TypeVar

import optax

from optax_accum._devices import host_memory
from optax_accum._state import order, outcomes
from optax_accum._state.reader import States
from optax_accum._state.states import WRAPPERS
from optax_accum._transforms.call import Call
from optax_accum._transforms.optimizer import Optimizer
from optax_accum._transforms.pipeline import Pipeline, complete_gradients
from optax_accum._util import parameters

Params = TypeVar("Params")


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: Params,
    **extra_args: Any,
) -> tuple[Params, optax.OptState]:
    """Does `tx.update` and then `optax.apply_updates`, but only when there is an update.

    Between updates, `optax.apply_updates` adds zeros to every parameter, which costs as much as
    the accumulation itself. Here, if `accumulate`, `dynamic_loss_scale` or `skip_spikes` is the
    outermost wrapper of `tx`, only a call that applies an update reads or writes the parameters.

    What follows `accumulate` in a chain, or an `optax.inject_hyperparams` around it, takes one step
    for each window here. `tx.update` would step it on the zeros between updates too.

    Args:
        tx: Any transformation.
        grads: One microbatch's gradients.
        state: The state of `tx`.
        params: The parameters. A leaf whose gradient is `None`, such as a function in an Equinox
            model, comes back as it is.
        **extra_args: The keywords of `tx.update`, such as `weight`, `value` and `flush`. A plain
            Optax transformation that takes no keywords ignores them.

    Returns:
        The new parameters and the new state.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.accumulate(optax.sgd(1.0), accumulation_steps=2)
        >>> params = jnp.array(10.0)
        >>> state = tx.init(params)
        >>> for grad, tokens in [(1.0, 1), (5.0, 3)]:
        ...     params, state = oa.apply_gradients(tx, grad, state, params, weight=tokens)
        ...     print(params)
        10.0
        6.0
    """
    if not hasattr(tx, "init") or params is None or isinstance(params, WRAPPERS):
        raise TypeError(
            "The call is apply_gradients(tx, grads, state, params, weight=...), but it got a "
            f"{type(tx).__name__} for tx and a {type(params).__name__} for params."
        )
    order.check_order(state)
    if pipeline := Pipeline.behind(tx.update):
        grads = complete_gradients(grads, state, params)
        updated_params = host_memory.on_device(parameters.select_updated(params, grads))
        parameters.check_gradients(grads, parameters.trained(updated_params))
        new_params, state = pipeline.enter(
            Call.from_arguments(grads, updated_params, extra_args, applies=True), state
        )
    else:
        old_state = host_memory.on_device(state)
        updates, new_state = Optimizer(tx).plain_update(Call(grads, params, extra_args), old_state)
        if States(state).wrappers:
            updates, new_state, _ = outcomes.settle(updates, new_state, old_state)
        new_params = optax.apply_updates(parameters.select_updated(params, updates), updates)
        state = host_memory.back_on_host(new_state, state)
    return parameters.merge(params, new_params), state
