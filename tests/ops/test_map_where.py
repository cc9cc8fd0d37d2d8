"""`map_where` by itself, against indexing with a NumPy mask."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from heads import HEADS, HIDDEN, LABELS, PARAMS, WHERE, cross_entropy, plainly, tied
from helpers import assert_close

import optax_accum as oa

REDUCTIONS = pytest.mark.parametrize("reduction", ["sum", None])


def scalar(actual):
    """It gives each number a cotangent of its own."""
    floats = [x for x in jax.tree.leaves(actual) if jnp.issubdtype(x.dtype, jnp.floating)]
    return sum(
        (x * jnp.cos(i + jnp.arange(x.size)).reshape(x.shape)).sum() for i, x in enumerate(floats)
    )


def with_gradients(mapping, head, where=WHERE, params=PARAMS, x=HIDDEN, **options):
    def run(params, x):
        actual = mapping(functools.partial(head, params), x, LABELS, where=where, **options)
        return scalar(actual), actual

    return jax.jit(jax.grad(run, (0, 1), has_aux=True))(params, x)


def assert_plain(head, mapping=oa.map_where, chunk_size=4, **options):
    actual = with_gradients(mapping, head, chunk_size=chunk_size, **options)
    wanted = with_gradients(plainly, head, **options)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, wanted)
    chex.assert_trees_all_close(actual, wanted, rtol=1e-5, atol=2e-5)


@REDUCTIONS
@pytest.mark.parametrize("name", HEADS)
def test_values_and_gradients_whatever_is_left_out(name, reduction):
    assert_plain(HEADS[name], x=np.where(WHERE[..., None], HIDDEN, np.nan), reduction=reduction)


@pytest.mark.parametrize("chunk_size", [1, 1000])
def test_any_chunk_size(chunk_size):
    assert_plain(tied, chunk_size=chunk_size)


@REDUCTIONS
def test_the_function_sees_only_selected_entries_in_as_few_chunks_as_hold_them(reduction):
    seen, traces = [], []

    def function(x):
        traces.append(x.shape)
        jax.debug.callback(lambda x: seen.append(x.tolist()), x, ordered=True)
        return x * 2

    run = jax.jit(
        lambda where: oa.map_where(
            function, jnp.arange(12.0), where=where, chunk_size=4, reduction=reduction
        )
    )
    for count, chunks in ((0, 0), (4, 1), (5, 2), (12, 3)):
        seen.clear()
        assert run(np.arange(12) >= 12 - count).sum() == 2 * sum(range(12 - count, 12))
        jax.effects_barrier()
        assert len(seen) == chunks and {*np.ravel(seen)} == {*range(12 - count, 12)}
    assert traces == [(4,)]


@REDUCTIONS
@pytest.mark.parametrize("rows", [8, 0])
def test_a_mean_of_nothing_has_a_gradient_of_zero(rows, reduction):
    def loss(params, x):
        where = jnp.zeros((rows, 5), bool)
        actual = oa.map_where(
            functools.partial(tied, params),
            x,
            LABELS[:rows],
            where=where,
            chunk_size=4,
            reduction=reduction,
        )
        return actual.sum() / where.sum(), actual

    grads, actual = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(PARAMS, HIDDEN[:rows] * np.nan)
    assert actual.shape == (() if reduction else (rows, 5))
    assert not any(x.any() for x in jax.tree.leaves((grads, actual)))


def test_without_where_the_array_with_the_fewest_axes_gives_the_entries():
    actual = oa.map_where(functools.partial(tied, PARAMS), HIDDEN, LABELS, chunk_size=7)
    assert_close(actual, tied(PARAMS, HIDDEN, LABELS))
    trees = oa.map_where(
        lambda x: (x["a"] * x["b"]).sum((1, 2)), {"a": HIDDEN, "b": HIDDEN}, chunk_size=3
    )
    assert_close(trees, (HIDDEN**2).sum((1, 2)))


@REDUCTIONS
@pytest.mark.parametrize("name", ["checkpoint", "scan"])
def test_under_other_transformations(name, reduction):
    def mapping(function, *arrays, **options):
        def run(arrays):
            return oa.map_where(function, *arrays, **options)

        if name == "checkpoint":
            return jax.checkpoint(run)(arrays)
        return jax.lax.map(run, [jnp.stack([x, x]) for x in arrays])[1]

    assert_plain(tied, mapping, reduction=reduction)


@REDUCTIONS
def test_under_vmap_each_row_has_its_own_number_of_chunks(reduction):
    def mapping(function, *arrays, where, **options):
        actual = jax.vmap(lambda w, *x: oa.map_where(function, *x, where=w, **options))(
            where, *arrays
        )
        return actual.sum(0) if reduction else actual

    x = np.where(WHERE[..., None], HIDDEN, np.nan)
    assert_plain(tied, mapping, chunk_size=2, x=x, reduction=reduction)


@REDUCTIONS
def test_the_gradient_of_a_bfloat16_weight_is_added_up_in_float32(reduction):
    def total(weight, chunk_size):
        x = jnp.ones(2048, jnp.bfloat16)
        return oa.map_where(
            lambda x: x + weight, x, chunk_size=chunk_size, reduction=reduction
        ).sum()

    for chunk_size in (1, 2048):
        assert jax.grad(total)(jnp.ones((), jnp.bfloat16), chunk_size) == 2048


def test_a_float16_gradient_is_made_under_the_loss_scale():
    def total(w):
        small = lambda x: (x * w).astype(jnp.float32) * 2.0**-28  # noqa: E731
        return 2.0**20 * oa.map_where(small, jnp.ones(4, "f2"), chunk_size=2, reduction="sum")

    assert jax.grad(total)(jnp.ones((), "f2")) == 2.0**-6


def test_a_custom_gradient_gets_the_real_cotangent():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -2, 2),))
    total = lambda x: 5 * oa.map_where(clipped, x, chunk_size=2, reduction="sum")  # noqa: E731
    assert jax.grad(total)(jnp.ones(3)).tolist() == [2, 2, 2]


@REDUCTIONS
@pytest.mark.parametrize("head", ["trained", "frozen", "stopped"])
def test_memory_holds_one_chunk_and_a_sum_only_for_what_is_trained(head, reduction):
    def total(x, w):
        def function(x):
            return jax.nn.logsumexp(x @ (jax.lax.stop_gradient(w) if head == "stopped" else w), -1)

        return oa.map_where(function, x, chunk_size=8, reduction=reduction).sum() * w[0, 0]

    x, w = jnp.ones((1024, 128)), jnp.ones((128, 16384))
    grads = jax.grad(total, 0 if head == "frozen" else (0, 1))
    kept = lambda x, w: grads(x, w) if head != "stopped" else grads(x, w)[0]  # noqa: E731
    memory = jax.jit(kept).lower(x, w).compile().memory_analysis().temp_size_in_bytes
    assert memory < w.nbytes * (2.6 if head == "trained" else 0.6)  # All logits are 8 times it.


def test_one_total_takes_three_products_and_not_four():
    def count_matmuls(reduction):
        def total(params, x):
            return oa.map_where(
                functools.partial(tied, params), x, LABELS, chunk_size=4, reduction=reduction
            ).sum()

        return str(jax.make_jaxpr(jax.grad(total, (0, 1)))(PARAMS, HIDDEN)).count("dot_general")

    assert (count_matmuls("sum"), count_matmuls(None)) == (3, 4)


def test_each_entry_can_have_a_key_but_chunks_cannot_share_one():
    keys = jax.random.split(jax.random.key(0), WHERE.shape)
    draw = jax.vmap(jax.random.uniform)
    assert_close(
        oa.map_where(draw, keys, where=WHERE, chunk_size=3), plainly(draw, keys, where=WHERE)
    )
    with pytest.raises(ValueError, match="a key for each entry"):
        oa.map_where(lambda x: x + jax.random.uniform(keys[0, 0], x.shape), HIDDEN, chunk_size=3)


class LinenModel(nn.Module):
    mapping: object

    @nn.compact
    def __call__(self, x):
        head = nn.Dense(12)
        if self.is_initializing():
            head(x)
        return self.mapping(
            lambda x, y: cross_entropy(head(x), y), x, LABELS, where=WHERE, chunk_size=4
        ).sum()


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_it_may_close_over_a_module(library, request):
    key = jax.random.key(0)

    def loss(head, mapping):
        if library == "linen":
            return LinenModel(mapping).apply(head, HIDDEN)
        logits = jax.vmap(head) if library == "equinox" else head
        return mapping(
            lambda x, y: cross_entropy(logits(x), y), HIDDEN, LABELS, where=WHERE, chunk_size=4
        ).sum()

    if library == "linen":
        head = LinenModel(oa.map_where).init(key, HIDDEN)
    elif library == "nnx":
        nnx = request.getfixturevalue("nnx")
        head = nnx.Linear(4, 12, rngs=nnx.Rngs(0))
    else:
        head = pytest.importorskip("equinox").nn.Linear(4, 12, key=key)
    assert_close(
        *(jax.jit(jax.grad(loss), static_argnums=1)(head, x) for x in (oa.map_where, plainly))
    )


def test_flaxs_fp8_state_raises():
    head = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    variables = head.init(jax.random.key(0), HIDDEN[0])
    with pytest.raises(ValueError, match="FP8"):
        jax.grad(lambda v: oa.map_where(lambda x: head.apply(v, x), HIDDEN[0], chunk_size=2).sum())(
            variables
        )


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (
            (HIDDEN[:, 1:], LABELS),
            {},
            r"arrays\[0\] has the shape \(8, 4, 4\), but `where` has \(8, 5\)",
        ),
        (({"x": HIDDEN, "w": PARAMS["embed"]},), {}, r"arrays\[0\]\['w'\] has the shape \(12, 4\)"),
        ((HIDDEN, LABELS[:, 1:]), {"where": None}, r"but the entries have \(8, 4\)"),
        ((HIDDEN, 0.5), {}, r"arrays\[1\] is 0.5"),
        ((), {}, "what follows the function is None"),
        ((HIDDEN,), {"where": LABELS}, r"`where` is int32\[8, 5\]"),
        ((HIDDEN,), {"where": True}, r"`where` is bool\[\]"),
        ((HIDDEN,), {"chunk_size": 0}, "chunk_size=0"),
        ((HIDDEN,), {"reduction": "mean"}, "divide the sum"),
        ((HIDDEN,), {}, r"chunk of 3 entries, the function's result has the shape \(\)"),
    ],
)
def test_bad_arguments_are_named(arrays, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oa.map_where(lambda x, *_: x.sum(), *arrays, **{"where": WHERE, "chunk_size": 3} | options)
