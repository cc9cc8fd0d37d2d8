"""One microbatch's gradient, added to the window."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_accum._core import collectives, devices, jaxprs, partition
from optax_accum._core.control import conform
from optax_accum._core.trees import Tree
from optax_accum._gradients import multiply_loss
from optax_accum._step.objective import Output
from optax_accum._transforms.accumulate.window import Window


def add_gradient(
    window: Window, forward: Callable[[Tree], Output], trained: Tree, params: Tree
) -> tuple[Window, Output, bool]:
    """Adds the gradient of `forward` at `trained`, the part of `params` that has one.

    Returns:
        The window; the output, with a weight of 0 if it did not count; and whether the backward
        pass crosses devices.
    """
    rules = window.rules

    def scaled(trained: Tree) -> tuple[jax.Array, Output]:
        out = forward(trained)
        _check_axes(out.loss, trained)
        return multiply_loss(out.loss, window.loss_scale), out

    differentiated = jaxprs.with_safe_means(scaled) if rules.axes else scaled
    loss, backward, out = jax.vjp(differentiated, trained, has_aux=True)
    micro, cotangent = rules.describe(out.weight, out.loss), jnp.ones_like(loss)
    if crosses := collectives.crosses(backward, loss, rules.axes):
        factor = jnp.where(micro.weight > 0, rules.factor(micro.weight), 0)
        share, common = collectives.shares(factor, rules.axes)
        micro, cotangent = micro._replace(common_factor=common), conform(share, loss)
        if rules.noise_decay is not None:
            warnings.warn(
                "The model's collectives mix the devices' gradients, so they are not the "
                "independent samples that track_noise needs. Leave it out, or use sharded jit.",
                stacklevel=2,
            )
    grads = partition.with_zeros(backward(cotangent)[0], window.total, params)
    window, verdict = window.add(micro, grads)
    weight = jnp.where(verdict.counts, micro.weight.astype(rules.dtype), 0)
    return window, out._replace(weight=weight), crosses


def _check_axes(loss: jax.Array, params: Tree) -> None:
    unsummed = devices.varying_axes(loss).difference(
        *map(devices.varying_axes, jax.tree.leaves(params))
    )
    if unsummed:
        raise ValueError(
            f"The loss differs along {tuple(unsummed)}. Pass that as axis_name to `accumulate`."
        )
