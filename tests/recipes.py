"""For each example of the manual, in the order of its page, a check against an independent value.

A check gets the page's names as they were before the example, and as they are after it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import assert_close, flatten

import optax_accum as oa

HALF = 2e-2


def its_own(old, new):
    """The example itself asserts an independent value."""


def gradient(loss_fn, params, batch, *args):
    return jax.jit(jax.grad(lambda *x: loss_fn(*x)[0]))(params, batch, *args)


def assert_trained(optimizer, ours, start, batches, loss_fn, tolerance=1e-4):
    """`ours` is the parameters and the state that plain Optax has after these whole batches.

    Adam's update hides the gradient's size, so its first moment is compared too.
    """
    params, state, update = start, optimizer.init(start), jax.jit(optimizer.update)
    for batch in batches:
        updates, state = update(gradient(loss_fn, params, batch), state, params)
        params = optax.apply_updates(params, updates)
    moments = (jax.tree.leaves(optax.tree.get(x, "mu")) for x in (ours[1], state))
    assert_close(*moments, tolerance)
    found, wanted, start = map(jax.tree.leaves, (ours[0], params, start))
    assert_close(found, wanted, 10 * tolerance, start=start)


def one_update(rows=32, tolerance=1e-4, name="params"):
    def check(old, new):
        ours, batch = (getattr(new, name), new.state), new.batches[0, :rows]
        assert_trained(new.optimizer, ours, old.params, [batch], new.loss_fn, tolerance)

    return check


def windows(names, *sizes):
    rows = names.batches.reshape(-1, 32)
    return np.split(rows[: sum(sizes)], np.cumsum(sizes)[:-1])


def readme_step(old, new):
    # Not from the start, where Adam magnifies the rounding of gradients that are zero.
    params = jax.tree.map(jnp.copy, new.params)
    ours = new.step(params, new.optimizer.init(params), new.batches[0])
    assert_trained(new.optimizer, ours, new.params, new.batches[:1], new.loss_fn)


def readme_loop(old, new):
    ours = new.params, new.state
    assert_trained(new.optimizer, ours, old.params, new.batches[:2], new.loss_fn, HALF)


def best_widths(old, new):
    def positions(widths):
        return np.array(widths)[np.searchsorted(widths, (new.batches != 0).sum(-1))].sum()

    others = [(a, b, 32) for a in range(4, 32, 4) for b in range(a + 4, 32, 4)]
    assert positions(new.widths) == min(map(positions, others))


def largest_size(old, new):
    def needs(size):
        compiled = (
            new.build(size).lower(new.params, new.optimizer.init(new.params), new.large).compile()
        )
        x = compiled.memory_analysis()
        results = x.output_size_in_bytes - x.alias_size_in_bytes
        return x.argument_size_in_bytes + x.temp_size_in_bytes + results

    assert needs(new.size) <= 2**20 < needs(2 * new.size)


def bfloat16_alone(old, new):
    ours = new.half, new.state
    assert {x.dtype.name for x in jax.tree.leaves(ours) if x.ndim == 2} == {"bfloat16"}
    there_and_back(old, new)


def there_and_back(old, new):
    start = optax.tree.cast(optax.tree.cast(old.params, jnp.bfloat16), jnp.float32)
    params, state = optax.tree.cast((new.half, new.state), jnp.float32)
    grads = gradient(new.loss_fn, start, new.batches[0])
    updates, wanted = new.optimizer.update(grads, new.optimizer.init(start), start)
    assert_close(optax.tree.get(state, "mu"), optax.tree.get(wanted, "mu"), HALF)
    # The update is about one last bit, so an element is only near it. Their mean must be on it.
    moved, update = flatten(params) - flatten(start), flatten(updates)
    assert np.mean(abs(moved - update) <= 2**-7 * abs(flatten(start)) + 1e-3) > 0.98
    assert abs(moved @ update / (update @ update) - 1) < 0.04
    assert oa.metrics(new.state).accumulation.total_updates == 1


def resumed_run(old, new):
    ours = new.run["params"], new.run["state"]
    assert_trained(new.optimizer, ours, old.params, new.batches[:7], new.loss_fn, HALF)


def all_wrappers(old, new):
    step = jax.jit(oa.make_step(new.loss_fn, new.tx))
    ours = step(new.params, new.tx.init(new.params), new.batches[0])
    assert_trained(new.optimizer, ours, new.params, new.batches[:1], new.loss_fn, HALF)


def open_window(old, new):
    loss, weight = new.loss_fn(old.params, new.microbatches[0])
    np.testing.assert_allclose(new.m.loss, loss, rtol=1e-3)
    total = jax.tree.map(lambda x: np.reshape(x, (4, *x.shape[-2:])).sum(0), new.state.buffer)
    wanted = gradient(new.loss_fn, old.params, new.microbatches[0])
    assert_close(optax.tree.scale(2.0**-16 / weight, total), wanted, HALF)


def mapped_flush(old, new):
    ours = optax.apply_updates(new.replicated, new.updates), new.state
    assert_trained(new.optimizer, ours, new.params, new.microbatches[:1], new.loss_fn, HALF)


def norms(old, new):
    ours = new.params, new.state
    assert_trained(new.optimizer, ours, old.params, new.batches, new.loss_fn, 1e-3)
    table = list(new.history)
    first = gradient(new.loss_fn, old.params, new.batches[0])["head"]
    assert len(table) == 25
    assert_close(table[0]["gradient_norm/head"], np.linalg.norm(first), 1e-4)


def scaled_gradient(old, new):
    wanted = gradient(new.loss_fn, old.params, new.microbatches[0])
    assert_close(optax.tree.scale(2.0**-15, new.scaled_grads), wanted, HALF)
    assert new.state.window.total_weight == (new.microbatches[0][:, 1:] != 0).sum()


def linen_loss(names):
    return lambda v, x: names.masked_loss(names.linen_model.apply(v, x[:, :-1]), x)


def linen(old, new):
    start = new.linen_model.init(jax.random.key(0), new.batches[0])
    ours = new.variables, new.state
    assert_trained(new.optimizer, ours, start, new.batches[:1], linen_loss(new), HALF)


def linen_loop(old, new):
    ours, batches = (new.state.params, new.state.opt_state), windows(new, 32, 16)
    assert_trained(new.optimizer, ours, new.variables, batches, linen_loss(new), HALF)


def nnx_lora(old, new):
    nnx, plain = new.nnx, new.nnx.view(new.model, deterministic=True)
    assert_close(new.result.loss, new.module_loss(plain, new.microbatches[4])[0], 1e-5)
    start = nnx.LoRALinear(16, 40, lora_rank=2, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(new.head.kernel[...], start.kernel[...])
    # Adam's first update has the size of its rate, whatever dropout has drawn.
    assert_close(np.median(abs(new.head.lora.lora_b[...])), 1e-2, 1e-2)


def nnx_loop(old, new):
    nnx, rngs = new.nnx, new.nnx.Rngs(0)
    layers = nnx.Embed(40, 16, rngs=rngs), nnx.Linear(16, 40, rngs=rngs)
    graph, start = nnx.split(nnx.Sequential(*layers))

    def loss_fn(params, tokens):
        return new.module_loss(nnx.merge(graph, params), tokens)

    ours = nnx.state(new.model), new.nnx_optimizer.opt_state
    assert_trained(new.optimizer, ours, start, windows(new, 32, 16), loss_fn, HALF)


def equinox(old, new):
    eqx = new.eqx
    start, rest = eqx.partition(eqx.nn.MLP(40, 40, 16, 1, key=jax.random.key(0)), eqx.is_array)

    def loss_fn(params, tokens):
        return new.equinox_loss(eqx.combine(params, rest), tokens)

    ours = eqx.filter(new.model, eqx.is_array), new.state
    assert_trained(new.optimizer, ours, start, new.batches[:1], loss_fn, HALF)


def frozen_part(old, new):
    ones = optax.tree.ones_like(new.params)
    updates, _ = new.tx.update(ones, new.state, new.params, weight=1, flush=True)
    assert not updates["embed"].any()
    np.testing.assert_allclose(updates["head"], -1e-4, rtol=1e-4)


def dp_sgd(old, new):
    each = new.each_row(old.params, new.batches[0])
    noiseless, noisy = (
        aggregate.update(each, aggregate.init(old.params))[0]
        for noise in (0.0, new.multiplier)
        for aggregate in [optax.contrib.differentially_private_aggregate(new.clip, noise, key=2)]
    )
    ours = optax.tree.scale(-10, optax.tree.sub(new.params, old.params))
    found, wanted = (optax.tree.norm(optax.tree.sub(x, noiseless)) for x in (ours, noisy))
    assert_close(found, wanted, 0.1)


def exported(old, new):
    grads = gradient(new.loss_fn, old.params, new.microbatches[0])
    assert_close(new.params, optax.tree.add_scale(old.params, -0.1, grads), 1e-3, start=old.params)


def lora(old, new):
    start = {"a": jnp.ones((16, 2)) / 16, "b": jnp.zeros((2, 40))}
    base = optax.tree.cast(new.base, jnp.float32)
    ours = new.adapter, new.lora_state
    assert_trained(
        new.optimizer, ours, start, [new.batch], lambda p, x: new.lora_loss(p, x, base), HALF
    )


def keys_and_aux(old, new):
    assert new.m.aux["tokens"] == (new.batch[:, 1:] != 0).sum()
    assert new.m.aux["longest"] == (new.batch != 0).sum(1).max()
    # Dropout draws other numbers for the whole batch, from the same distribution.
    whole = new.noisy_loss(old.params, new.batch, key=jax.random.key(1), model_state={"calls": 0})
    assert_close(new.m.loss, whole[0], 0.3)


def pairs(old, new):
    ours, batch = (new.params, new.state), new.batch.reshape(15, 2, -1)
    assert_trained(new.optimizer, ours, old.params, [batch], new.pair_loss)


def carried_over(old, new):
    state = new.optimizer.init(new.params)
    for first, second in new.microbatches[:4].reshape(2, 2, 8, 32):
        both = (gradient(new.loss_fn, new.params, x) for x in (first, second))
        _, state = new.optimizer.update(
            optax.tree.scale(0.5, optax.tree.add(*both)), state, new.params
        )
    assert_close(optax.tree.get(new.state, "mu"), optax.tree.get(state, "mu"), 1e-4)


CHECKS = {
    "README.md": [readme_step, readme_step, readme_loop],
    "buckets.md": [one_update(), its_own, best_widths, *[its_own] * 3],
    "checkpoints.md": [resumed_run, *[its_own] * 5],
    "checking.md": [its_own] * 2,
    "concepts.md": [its_own, all_wrappers, one_update(24), its_own],
    "devices.md": [
        *[one_update(tolerance=4 * HALF, name="sharded"), one_update(name="sharded")],
        *[its_own, one_update(tolerance=HALF, name="sharded")],
        *[open_window, mapped_flush, open_window, its_own],
    ],
    "diagnostics.md": [norms],
    "float16.md": [one_update(32, HALF), scaled_gradient, one_update(32, 4 * HALF), its_own],
    "frameworks.md": [
        *[linen, nnx_lora, equinox, frozen_part],
        *[linen_loop, nnx_loop, dp_sgd, exported],
    ],
    "fused-step.md": [
        *[one_update(30), lora, keys_and_aux, its_own],
        *[one_update(30, HALF), its_own, pairs],
    ],
    "losses.md": [its_own] * 4,
    "memory.md": [bfloat16_alone, there_and_back, largest_size],
    "migrating.md": [carried_over],
    "packing.md": [its_own] * 4,
    "paths.md": [one_update()],
}
