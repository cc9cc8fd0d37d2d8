"""One microbatch's gradient, added to the window."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_accum._core import collectives, devices, partition, trees
from optax_accum._core.control import conform
from optax_accum._core.trees import Tree
from optax_accum._gradients import multiply_loss
from optax_accum._step.loop import Output
from optax_accum._transforms.accumulate.books import Microbatch
from optax_accum._transforms.accumulate.window import Window


def add_gradient(
    window: Window,
    forward: Callable[[Tree], Output],
    seed: Callable[[Output, bool], tuple[Microbatch, Tree]],
    trained: Tree,
    params: Tree,
) -> tuple[Window, Output, bool]:
    """Adds the gradient of `forward` at `trained`, the part of `params` that has one.

    `seed` is as in `Prepared`.

    Returns:
        The window; the output, with a weight of 0 if it did not count; and whether the backward
        pass crosses devices.
    """
    rules = window.rules

    def scaled(trained: Tree) -> tuple[Tree, Output]:
        out = forward(trained)
        _check_axes(out.value, trained)
        floats = trees.only_floats(out.value)
        return jax.tree.map(lambda x: multiply_loss(x, window.loss_scale), floats), out

    value, backward, out = jax.vjp(scaled, trained, has_aux=True)
    crosses = collectives.crosses(backward, value, rules.axes)
    if crosses and rules.noise_decay is not None:
        warnings.warn(
            "The model's collectives mix the devices' gradients, so they are not the "
            "independent samples that track_noise needs. Leave it out, or use sharded jit.",
            stacklevel=2,
        )
    micro, cotangent = seed(out, crosses)
    grads = backward(jax.tree.map(conform, cotangent, value))[0]
    window, verdict = window.add(micro, partition.with_zeros(grads, window.total, params))
    weight = jnp.where(verdict.counts, micro.weight.astype(rules.dtype), 0)
    return window, out._replace(value=None, weight=weight), crosses


def _check_axes(value: Tree, params: Tree) -> None:
    def varying(tree: Tree) -> set[object]:
        return {axis for x in jax.tree.leaves(tree) for axis in devices.varying_axes(x)}

    unsummed = varying(value) - varying(params)
    if unsummed:
        raise ValueError(
            f"The loss differs along {tuple(unsummed)}. Pass that as axis_name to `accumulate`."
        )
