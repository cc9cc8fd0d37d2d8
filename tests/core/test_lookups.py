"""A table's gradient goes straight into the sum, however else the table is used."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, data_parallel, make_mesh

import optax_accum as oa

RNG = np.random.default_rng(0)
TABLE = np.float32(RNG.normal(size=(6, 4)))
TOKENS = np.int32(RNG.integers(1, 6, (8, 5)) * (np.arange(8) % 4 > 0)[:, None])


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (2 * g[::-1],))
USES = {
    "a lookup": lambda t, x: t[x],
    "nn.Embed": lambda t, x: nn.Embed(6, 4).apply({"params": {"embedding": t}}, x),
    "tied": lambda t, x: (t[x] @ t.T)[..., :4],
    "two lookups": lambda t, x: t[x] * t[5 - x] + t[0],
    "scaled first": lambda t, x: (3 * t)[x] + t[x],
    "transposed": lambda t, x: t.T[:, x].transpose(1, 2, 0),
    "a custom gradient": lambda t, x: clipped(t)[x],
    "passed twice to a jit": lambda t, x: jax.jit(lambda a, b: a[x] * b[x] + b.sum())(t, t),
    "under checkpoint": lambda t, x: jax.checkpoint(lambda t: jnp.sin(t[x]))(t) + t[x],
    "in a loop and outside": lambda t, x: jax.lax.map(lambda row: t[row], x) * t[x],
    "out of bounds": lambda t, x: t.at[x + 3].get(mode="fill", fill_value=1),
    "of an activation": lambda t, x: jnp.take_along_axis(t[x], x[..., None] % 4, -1),
}


@pytest.mark.parametrize("name", USES)
def test_the_update_is_the_whole_batchs(name):
    def loss_fn(params, x):  # One microbatch is all padding, and has a NaN gradient.
        values = jnp.sin(USES[name](params["table"], x)).sum(-1) * params["gain"]
        return (values * (x > 0)).sum() / (x > 0).sum(), (x > 0).sum()

    params, tx = {"gain": jnp.ones(()), "table": jnp.array(TABLE)}, oa.accumulate(optax.sgd(1.0), 4)
    wanted = optax.tree.sub(params, jax.grad(loss_fn, has_aux=True)(params, TOKENS)[0])
    found = jax.jit(oa.make_step(loss_fn, tx))(params, tx.init(params), TOKENS)[0]
    assert_close(found, wanted, start=params)


def squares(table, x):
    return jnp.square(table[x].astype("f4")).mean(), len(x)


def test_under_shard_map():
    tx = oa.accumulate(optax.sgd(1.0), 2, axis_name="data")
    found = data_parallel(oa.make_step(squares, tx), make_mesh((2,)))(TABLE, tx.init(TABLE), TOKENS)
    assert_close(TABLE - found[0], jax.grad(squares, has_aux=True)(jnp.array(TABLE), TOKENS)[0])


def test_no_table_is_built_for_a_microbatch():
    def tables(**options):
        tx, table = oa.accumulate(optax.sgd(1.0), 4, **options), jnp.ones((4096, 16))
        step = jax.jit(oa.make_step(squares, tx), donate_argnums=(0, 1))
        memory = step.lower(table, tx.init(table), TOKENS).compile().memory_analysis()
        return memory.temp_size_in_bytes / table.nbytes

    assert tables() < tables(drop_nonfinite=True) - 0.9
