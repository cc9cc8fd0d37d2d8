"""A table's or a scanned layer's gradient goes straight into the sum, however else it is used.

`MODELS=2000 make test-all ARGS="-k adds_what_jax"` tries more of the drawn models.
"""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, data_parallel, make_mesh, sweep
from jax import lax

import optax_accum as oa
from optax_accum._jaxpr import in_place
from optax_accum._jaxpr.backward import Backward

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
    actual = jax.jit(oa.make_step(loss_fn, tx))(params, tx.init(params), TOKENS)[0]
    assert_close(actual, wanted, start=params)


def squares(table, x):
    return jnp.square(table[x].astype("f4")).mean(), len(x)


def test_under_shard_map():
    tx = oa.accumulate(optax.sgd(1.0), 2, axis_name="data")
    actual = data_parallel(oa.make_step(squares, tx), make_mesh((2,)))(
        TABLE, tx.init(TABLE), TOKENS
    )
    assert_close(TABLE - actual[0], jax.grad(squares, has_aux=True)(jnp.array(TABLE), TOKENS)[0])


def test_no_table_is_built_for_a_microbatch():
    def tables(**options):
        tx, table = oa.accumulate(optax.sgd(1.0), 4, **options), jnp.ones((4096, 16))
        step = jax.jit(oa.make_step(squares, tx), donate_argnums=(0, 1))
        memory = step.lower(table, tx.init(table), TOKENS).compile().memory_analysis()
        return memory.temp_size_in_bytes / table.nbytes

    assert tables() < tables(drop_nonfinite=True) - 0.9


def layers(x, stack, **options):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack, **options)[0]


@jax.custom_vjp
def own_backward(x, stack):
    return layers(x, stack)


own_backward.defvjp(
    lambda x, stack: (layers(x, stack), (x, stack)), lambda saved, g: jax.vjp(layers, *saved)[1](g)
)
# What a model may do to a stack of [3, 3, 3] before it scans it, and the ways to use one.
VIEWS = {
    "itself": lambda s, p: s,
    "transposed": lambda s, p: s.transpose(0, 2, 1),
    "layers in the middle": lambda s, p: s.transpose(1, 0, 2),
    "rotated": lambda s, p: s.transpose(2, 0, 1),
    "added to another": lambda s, p: s + p["b"],
    "added to itself": lambda s, p: s + s.transpose(1, 2, 0),
    "scaled": lambda s, p: s * p["table"][0],
    "cast": lambda s, p: s.astype("c8").real,
    "jitted": lambda s, p: jax.jit(lambda s: s.transpose(1, 2, 0))(s),
    "a custom gradient": lambda s, p: clipped(s),
    "a lookup": lambda s, p: s[np.array([2, 0, 0])],
    "stopped": lambda s, p: lax.stop_gradient(s),
    "from a scan": lambda s, p: lax.map(jnp.sin, s),
    "one of a nest": lambda s, p: p["nest"][1],
}
BLOCKS = {
    "scan": lambda x, s, p: layers(x, s),
    "reversed": lambda x, s, p: layers(x, s, reverse=True),
    "unrolled": lambda x, s, p: layers(x, s, unroll=2),
    "passed twice": lambda x, s, p: lax.scan(
        lambda x, w: (jnp.tanh(x @ w[0]) @ w[1].T, None), x, (s, s)
    )[0],
    "also closed over": lambda x, s, p: lax.scan(lambda x, w: (x @ w @ s[0], None), x, s)[0],
    "also the carry": lambda x, s, p: x @ lax.scan(lambda c, w: (c * w, None), s[1], s)[0],
    "with results": lambda x, s, p: lax.scan(lambda x, w: (jnp.sin(x @ w), x @ w), x, s)[1][1],
    "ignored": lambda x, s, p: lax.scan(lambda x, w: (jnp.sin(x), w), x, s)[0],
    "outside a scan": lambda x, s, p: x @ s.sum(0),
    "nested": lambda x, s, p: lax.scan(lambda x, w: (layers(x, w), None), x, p["nest"])[0],
    "nested and tied": lambda x, s, p: lax.scan(
        lambda x, w: (layers(layers(x, w.transpose(2, 1, 0)), w) @ w[0] + layers(x, s), None),
        x,
        p["nest"].transpose(1, 0, 2, 3).reshape(3, 2, 3, 3)[:, np.array([0, 1, 1])],
    )[0],
    "nested, layers in the middle": lambda x, s, p: lax.scan(
        lambda x, w: (jax.jit(layers)(x, w.transpose(1, 2, 0)) @ w[2], None), x, p["nest"]
    )[0],
    "checkpointed layers": lambda x, s, p: lax.scan(
        jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, s
    )[0],
    "custom_vjp": lambda x, s, p: own_backward(x, s),
    "a lookup in each layer": lambda x, s, p: lax.scan(
        lambda x, w: (x * w[(x[..., 0] > 0).astype(int)], None), x, s
    )[0],
    "a tied head": lambda x, s, p: (x @ p["table"].T)[..., :3],
}
CALLS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "jit in jit": lambda f: jax.jit(lambda x, s, p: 2 * jax.jit(f)(x, s, p)),
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x, s, p: lax.cond(p["a"][0, 0, 0] > 0, f, lambda x, *_: x, x, s, p),
}
SHAPES = {"a": (3, 3, 3), "b": (3, 3, 3), "nest": (2, 3, 3, 3), "table": (6, 3)}


def drawn_model(seed):
    rng = np.random.default_rng(seed)

    def pick(options):  # The first is the usual one.
        return [*options][rng.integers(len(options)) * (rng.random() < 0.7)]

    parts = [
        (pick(CALLS), pick(BLOCKS), pick("ab"), [pick(VIEWS) for _ in range(rng.integers(3))])
        for _ in range(rng.integers(1, 4))
    ]
    print(parts)

    def loss_fn(params, tokens):
        x = params["table"][tokens]
        for call, block, name, views in parts:
            stack = params[name]
            for view in views:
                stack = VIEWS[view](stack, params)
            x += jnp.tanh(CALLS[call](BLOCKS[block])(x, stack, params))
        return (jnp.sin(x).sum(-1) * (tokens > 0)).sum() / (tokens > 0).sum(), (tokens > 0).sum()

    return loss_fn, {k: jnp.float32(0.5 * rng.normal(size=x)) for k, x in SHAPES.items()}


@pytest.mark.parametrize("seed", sweep(range(int(os.environ.get("MODELS", 40))), quick=range(6)))
def test_a_drawn_models_backward_pass_adds_what_jax_computes(seed):
    loss_fn, params = drawn_model(seed)
    sink = in_place.Sink(lambda old, x, _: old + 2 * x, lambda x: 2 * x, seed % 5 > 0)
    sink = sink if seed % 10 else sink._replace(weighted=None)

    @jax.jit
    def both(params):
        loss, pull, _ = jax.vjp(lambda p: loss_fn(p, TOKENS), params, has_aux=True)
        start, one = jax.tree.leaves(params), jnp.ones(())
        return in_place.add(start, [sink] * 4, Backward.from_vjp(pull, loss), one), pull(one)

    (actual, grads), start = jax.device_get(both(params)), jax.device_get(jax.tree.leaves(params))
    for x, old, grad in zip(actual, start, jax.tree.leaves(grads), strict=True):
        np.testing.assert_allclose(x, old + 2 * grad, atol=2e-5 * max(abs(grad).max(), 1))


@pytest.mark.parametrize("seed", sweep(range(8), quick=[0, 1]))
def test_the_step_gives_a_drawn_model_the_whole_batchs_update(seed):
    (loss_fn, params), tx = drawn_model(10**6 + seed), optax.sgd(1.0)
    grads = jax.jit(jax.grad(loss_fn, has_aux=True))(params, TOKENS)[0]
    actual = jax.jit(oa.make_step(loss_fn, tx, microbatch_size=1))(params, tx.init(params), TOKENS)
    assert_close(actual[0], optax.tree.sub(params, grads), 1e-4, start=params)


@pytest.mark.parametrize("view", ["itself", "rotated", "added to itself"])
def test_a_bfloat16_sum_has_the_bits_that_it_has_when_added_whole(view, monkeypatch):
    def loss_fn(params, tokens):
        x = layers(params["table"][tokens], VIEWS[view](params["a"], params))
        return BLOCKS["nested, layers in the middle"](x, None, params).mean(), len(tokens)

    def update():
        tx, params = oa.accumulate(optax.sgd(1.0), 8, dtype="bfloat16"), drawn_model(0)[1]
        return jax.jit(oa.make_step(loss_fn, tx))(params, tx.init(params), TOKENS)[0]

    actual = update()
    monkeypatch.setattr(in_place, "may_help", lambda _: False)
    np.testing.assert_equal(*jax.device_get((actual, update())))


class Scanned(nn.Module):
    """With the layers on the second axis of each weight, as in MaxText."""

    @nn.compact
    def __call__(self, x):
        def block(module, x, _):
            return jnp.tanh(nn.Dense(64)(x)), None

        options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 16}
        return nn.scan(nn.remat(block), **options)(self, x, None)[0]


@pytest.mark.parametrize("model", ["cast", "terms", "linen", "buckets"])
def test_no_stack_is_built_for_a_microbatch(model):
    def loss_fn(params, x):
        if model == "linen":
            return Scanned().apply(params, x).mean(), len(x)
        y = lax.scan(lambda x, w: (jnp.tanh(x @ w.astype(x.dtype)), None), x, params)[0]
        terms = (
            {"all": y.mean(), "some": y.mean(where=x > 0)},
            {"all": len(x), "some": (x > 0).sum()},
        )
        return terms if model == "terms" else (y.mean(), len(x))

    def stacks():
        tx, x = oa.accumulate(optax.sgd(1.0), 4), jnp.ones((4, 1, 64))
        params = (
            Scanned().init(jax.random.key(0), x) if model == "linen" else jnp.ones((16, 64, 64))
        )
        buckets = oa.Buckets(lambda x: x[..., 0] > 0, (1,), 1) if model == "buckets" else None
        step = jax.jit(oa.make_step(loss_fn, tx, buckets=buckets), donate_argnums=(0, 1))
        memory = step.lower(params, tx.init(params), x).compile().memory_analysis()
        return memory.temp_size_in_bytes / (16 * 64 * 64 * 4)

    actual = stacks()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_place, "may_help", lambda _: False)
        assert actual < stacks() - 0.7
