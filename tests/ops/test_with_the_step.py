"""`map_where` in the fused step and on many devices, against all logits of the whole batch."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from heads import BATCH, PARAMS, all_logits, gradient, hidden, loss_fn, tied
from helpers import assert_close, data_parallel, make_mesh, place, replicate, run_step, sweep
from jax import lax

import optax_accum as oa

SGD = optax.sgd(1.0)
REDUCTIONS = pytest.mark.parametrize("reduction", ["sum", None])


def assert_exact(params, tolerance=1e-5):
    assert_close(optax.tree.sub(PARAMS, jax.device_get(params)), gradient(), tolerance)


@REDUCTIONS
def test_the_step_and_evaluation(reduction):
    reducing = functools.partial(loss_fn, reduction=reduction)
    assert_exact(run_step(SGD, BATCH, reducing, PARAMS, microbatch_size=2)[0])
    evaluate = oa.make_eval_step(reducing, microbatch_size=2)
    assert_close(jax.jit(evaluate)(PARAMS, BATCH).loss, all_logits(PARAMS, BATCH))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype):
    tx = oa.dynamic_loss_scale(SGD, oa.LossScaleConfig(256.0), compute_dtype=dtype)
    assert_exact(run_step(tx, BATCH, loss_fn, PARAMS, microbatch_size=2)[0], 0.02)


@pytest.mark.slow
def test_check_loss_passes_it():
    assert oa.check_loss(loss_fn, PARAMS, BATCH)


def test_whole_batch():
    def encode(params, batch):
        x, labels = hidden(params, batch), batch["labels"]
        head = functools.partial(tied, params)
        return oa.map_where(head, x, labels, where=labels != -100, chunk_size=3).sum(1), len(x)

    def plain(params):
        where = BATCH["labels"] != -100
        return tied(params, hidden(params, BATCH), BATCH["labels"]).sum(1, where=where).std()

    loss = oa.whole_batch(encode, lambda params, x: x.std())
    actual = run_step(SGD, BATCH, loss, PARAMS, microbatch_size=2)[0]
    assert_close(optax.tree.sub(PARAMS, actual), jax.grad(plain)(PARAMS))


CASES = [(*x, reduction) for x in np.ndindex(2, 2, 2) for reduction in ("sum", None)]


@pytest.mark.parametrize(
    ("explicit", "data_axis", "split_words", "reduction"),
    sweep(CASES, quick=[(0, 0, 1, "sum"), (1, 0, 1, None), (1, 1, 1, "sum"), (0, 1, 0, None)]),
)
def test_sharded_jit(explicit, data_axis, split_words, reduction):
    def loss(params, batch):
        x = jnp.tanh(2 * params["embed"].at[batch["tokens"]].get(out_sharding=rows))
        where = batch["labels"] != -100
        head = functools.partial(tied, params)
        actual = oa.map_where(
            head, x, batch["labels"], where=where, chunk_size=3, reduction=reduction
        )
        return actual.sum() / where.sum(), where.sum()

    mesh = make_mesh((2, 2), ("data", "model"), explicit)
    rows, params = jax.P("data") if explicit else None, place(PARAMS, mesh)
    if split_words:
        params |= place({name: PARAMS[name] for name in ("embed", "bias")}, mesh, "model")
    step = oa.make_step(loss, SGD, microbatch_size=4, data_axis="data" if data_axis else None)
    with jax.set_mesh(mesh):
        actual = jax.jit(step)(params, SGD.init(params), place(BATCH, mesh, "data"))[0]
    assert_exact(actual)


@pytest.mark.parametrize("explicit", [False, True])
def test_each_device_of_a_sharded_jit_computes_only_its_own_rows(explicit):
    def total(x, w):
        return oa.map_where(
            lambda x: jnp.sin(x @ w).sum(1), x, where=x[..., 0] > 0, chunk_size=3, reduction="sum"
        )

    mesh = make_mesh((4,), explicit=explicit)
    x, w = place(np.ones((8, 5, 7), "f4"), mesh, "data"), place(np.ones((7, 11), "f4"), mesh)
    with jax.set_mesh(mesh if explicit else None):
        text = jax.jit(jax.grad(total, (0, 1))).lower(x, w).compile().as_text()
    assert {*re.findall(r"(\S+)\{\S+ sine\(", text)} <= {"f32[3,11]"} and "f32[12,11]" not in text
    assert not re.search(r"\[(8,5|4,10),7\]", text)


@REDUCTIONS
@pytest.mark.parametrize("how", ["shard_map", "unchecked", "pmap"])
def test_a_mapped_step(how, reduction):
    tx = oa.accumulate(SGD, 1, axis_name="data")
    step = oa.make_step(functools.partial(loss_fn, reduction=reduction), tx)
    if how == "pmap":
        batch = jax.tree.map(lambda x: x.reshape(4, 2, 5), BATCH)
        actual = jax.pmap(step, "data")(*replicate((PARAMS, tx.init(PARAMS)), 4), batch)[0]
        actual = jax.tree.map(lambda x: np.asarray(x)[0], actual)
    else:
        mapped = data_parallel(step, make_mesh((4,)), check_vma=how == "shard_map")
        actual = mapped(PARAMS, tx.init(PARAMS), BATCH)[0]
    assert_exact(actual)


@REDUCTIONS
@pytest.mark.parametrize("how", ["whole", "whole, in a jit", "gathered", "split vocabulary"])
def test_a_shard_map_of_ones_own_whose_devices_have_unequal_work(how, reduction):
    def head(params, x, labels):
        if how == "gathered":
            params = params | {"bias": lax.all_gather(params["bias"], "data", tiled=True)}
        if how != "split vocabulary":
            return (jax.jit(tied) if "jit" in how else tied)(params, x, labels)
        local_tokens = 6 * lax.axis_index("model") + jnp.arange(6)
        logits = x @ params["embed"][local_tokens].T + params["bias"]
        local_sums = jnp.exp(logits).sum(1), logits.sum(1, where=local_tokens == labels[:, None])
        total, picked = lax.psum(local_sums, "model")
        return jnp.log(total) - picked

    def local_sums(params, batch):
        where = batch["labels"] != -100
        x, function = hidden(params, batch), functools.partial(head, params)
        actual = oa.map_where(
            function, x, batch["labels"], where=where, chunk_size=3, reduction=reduction
        )
        return lax.psum(actual.sum(), "data") / lax.psum(where.sum(), "data")

    split = {"gathered": jax.P("data"), "split vocabulary": jax.P("model")}.get(how, jax.P())
    specs = dict.fromkeys(PARAMS, jax.P()) | {"bias": split}, jax.P("data")
    mesh = make_mesh((4, 2), ("data", "model"))
    grads = jax.jit(
        jax.grad(jax.shard_map(local_sums, mesh=mesh, in_specs=specs, out_specs=jax.P()))
    )
    assert_close(jax.device_get(grads(PARAMS, BATCH)), gradient())
    if how == "whole":  # The gradients are all-reduced once, and not for each chunk.
        assert "pmax" not in str(grads.trace(PARAMS, BATCH).jaxpr)


@pytest.mark.slow
def test_an_image_encoder_runs_only_on_the_images_that_exist_also_when_packed():
    rng = np.random.default_rng(0)
    counts, lengths = np.array([0, 3, 1, 0, 2, 1]), np.array([2, 5, 3, 4, 6, 2])
    exists = np.arange(3) < counts[:, None]
    images = np.where(exists[..., None, None, None], rng.normal(size=(6, 3, 4, 4, 1)), np.nan)
    # Each of a row's first tokens stands for one image, and holds its number from 1.
    numbers = np.pad(np.arange(1, 19).reshape(6, 3) * exists, ((0, 0), (0, 3)))
    batch = {
        "image": numbers,
        "token": (np.arange(6) < lengths[:, None]) * rng.integers(1, 12, (6, 6)),
    }
    params = {"kernel": np.float32(rng.normal(size=(3, 3, 1, 4))), "embed": PARAMS["embed"]}

    def encode(params, x):
        layout = "NHWC", "HWIO", "NHWC"
        return jnp.tanh(
            lax.conv_general_dilated(x, params["kernel"], (1, 1), "SAME", dimension_numbers=layout)
        ).mean((1, 2))

    def loss(params, batch, images, mapping=oa.map_where, **_):
        images = images.reshape(-1, 4, 4, 1)
        used = jnp.zeros(len(images) + 1, bool).at[batch["image"]].set(True)[1:]
        features = mapping(functools.partial(encode, params), images, where=used, chunk_size=2)
        x = jnp.where(batch["image"][..., None] > 0, features[batch["image"] - 1], 0)
        values = jnp.sin(x + params["embed"][batch["token"]]).sum(-1)
        return values.mean(where=batch["token"] > 0), (batch["token"] > 0).sum()

    def on_all(params):
        everything = lambda function, x, **_: function(x)  # noqa: E731
        return loss(params, batch, jnp.nan_to_num(images), everything)[0]

    buckets = oa.Buckets(lambda batch: batch["token"] > 0, (8,), 8, pack=True)
    step = jax.jit(oa.make_step(loss, SGD, buckets=buckets))
    actual, _, m = step(params, SGD.init(params), batch, np.float32(images))
    assert not m.reason
    assert_close(optax.tree.sub(params, actual), jax.grad(on_all)(jax.tree.map(jnp.array, params)))


def test_each_part_of_a_step_has_a_scope_for_profiles():
    def encode(params, tokens, *, segment_ids, positions):
        x = params[tokens][:, :, None]
        x = oa.attention(x, x, x, segment_ids)[:, :, 0]
        return oa.map_where(lambda x: x.sum(1), x, where=tokens > 0, chunk_size=2)

    tx, params = optax.sgd(1.0), jnp.ones((3, 2))
    buckets = oa.Buckets(lambda x: x > 0, [4], 4, pack=True)
    step = oa.make_step(oa.whole_batch(encode, lambda _, x: x.mean()), tx, buckets=buckets)
    lowered = jax.jit(step).lower(params, tx.init(params), jnp.ones((4, 4), int))
    scopes = set(re.findall(r"\w+(?=\)*/)", lowered.as_text(debug_info=True)))
    assert scopes >= {"plan_microbatches", "check_buckets", "microbatches", "optimizer"}
    assert scopes >= {"map_where", "packed_attention", "accumulate"}
