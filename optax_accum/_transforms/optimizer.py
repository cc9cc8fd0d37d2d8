"""The end of a pipeline: any transformation that is not ours."""

import inspect

import jax
import jax.numpy as jnp
import optax

from optax_accum._core import arithmetic, outcomes, partition, rounding, trees
from optax_accum._core.reader import States
from optax_accum._core.trees import Tree
from optax_accum._transforms import signs
from optax_accum._transforms.call import Call


class Optimizer:
    """It takes our keywords, whatever the transformation knows of them."""

    def __init__(self, tx: optax.GradientTransformation) -> None:
        self._update = optax.with_extra_args_support(tx).update
        accepted = inspect.signature(self._update).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
        # SAM, for one, raises on a keyword that it does not know.
        self._unwanted = set() if takes_any else {"value", "weight", "flush"} - set(accepted)

    def update(self, call: Call, state: Tree) -> tuple[Tree, Tree]:
        keywords = {name: x for name, x in call.extra_args.items() if name not in self._unwanted}
        updates, state = self._update(
            call.grads, signs.written(state, call), call.params, **keywords
        )
        return updates, signs.written(state, call, on=False)

    def run(self, call: Call, state: Tree) -> tuple[Tree, Tree, jax.Array]:
        params = trees.on_device(partition.with_updates(call.params, call.grads))
        # A window further in takes the FP8 state itself.
        passes_on = bool(States(state).accumulators)
        seen = call.grads if passes_on else arithmetic.without_fp8(call.grads)
        updates, new_state = self.update(call._replace(grads=seen, params=params), state)
        updates, new_state, outcome = outcomes.settle(updates, new_state, state, call.guarded)
        if params is not None and trees.same_structure(updates, params):

            def like(update: jax.Array, param: jax.Array) -> jax.Array:
                narrow = trees.is_narrow(param) or (call.recipe and rounding.is_bfloat16(param))
                return jnp.asarray(update).astype(param.dtype) if narrow else update

            updates = jax.tree.map(like, updates, params)
        call = call._replace(grads=None if passes_on else call.grads, params=params)
        return call.result(updates, outcome), new_state, outcome


def initial_state(tx: optax.GradientTransformation, params: Tree) -> optax.OptState:
    # A weakly typed leaf would come back strong, and cost a second trace.
    return jax.tree.map(
        lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x,
        tx.init(trees.on_device(params)),
    )
