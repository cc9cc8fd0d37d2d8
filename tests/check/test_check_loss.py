"""What it takes, what it returns, and what it says when a batch can show nothing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_batch, make_mesh, make_params, mean_loss, place, summed_loss, take

import optax_accum as oa
from optax_accum._check import probe


def by_rows(params, batch):
    return mean_loss(params, batch)[0], len(batch["x"])


def test_the_report_says_what_was_tried_and_few_programs_are_compiled(monkeypatch):
    splits, window = [], probe._run_step
    monkeypatch.setattr(probe, "_run_step", lambda *x: splits.append(x[1]) or window(*x))
    buckets = oa.Buckets(lambda b: b["mask"].sum(1), (4, 9), 4096)
    report = oa.check_loss(mean_loss, make_params(), make_batch(7), buckets=buckets)
    assert report.error < 1e-6 < report.tolerance < 1e-3
    for phrase in ("microbatches of 2 rows", "shortened", "emptied", "trimmed to 2 or 4 columns"):
        assert phrase in str(report)
    assert len(splits) == 3


def test_a_compute_dtype_does_not_blunt_the_check():
    report = oa.check_loss(mean_loss, make_params(), make_batch(8), compute_dtype=jnp.bfloat16)
    assert report.error < 1e-6 < report.tolerance < 1e-3 and "In bfloat16" in str(report)


@pytest.mark.parametrize(
    ("batch", "scale", "cause"),
    [
        (make_batch(1), 1, "one row"),
        (take(make_batch(1), np.zeros(4, int)), 1, "only copies"),
        (make_batch(4, lengths=[0] * 4), 1, "weight is 0"),
        (make_batch(4), np.nan, "not finite"),
        (make_batch(4), 0, "gradient is zero"),
    ],
)
def test_a_batch_that_can_show_nothing_does_not_pass(batch, scale, cause):
    def loss_fn(params, batch, scale):
        loss, count = mean_loss(params, batch)
        return loss * scale, count

    with pytest.raises(AssertionError, match=f"(?s)Nothing was shown.*{cause}"):
        oa.check_loss(loss_fn, make_params(), batch, np.array(scale, "f4"))


def test_buckets_need_a_short_row():
    buckets = oa.Buckets(lambda b: b["mask"].sum(1), (4, 9), 36)
    with pytest.raises(AssertionError, match="no row is short enough"):
        oa.check_loss(mean_loss, make_params(), make_batch(4, lengths=[9] * 4), buckets=buckets)


def test_a_stored_count_is_not_contradicted_and_equal_rows_then_get_a_warning():
    batch = make_batch(4, lengths=[9] * 4) | {"count": np.full(4, 9)}
    with pytest.warns(UserWarning, match="nothing was shown for rows of unequal length"):
        oa.check_loss(lambda p, b: (mean_loss(p, b)[0], b["count"].sum()), make_params(), batch)


def test_a_mask_in_which_1_is_padding_can_be_emptied():
    def loss_fn(params, b):
        total, count = summed_loss(params, b | {"mask": 1 - b["mask"]})
        return total / count, count + 1e-9

    batch = make_batch(4, lengths=[0, 1, 2, 5])
    with pytest.raises(AssertionError, match="a NaN on an empty microbatch"):
        oa.check_loss(loss_fn, make_params(), batch | {"mask": batch["mask"].astype("f4")})


def test_a_whole_microbatch_of_a_whole_batch_is_emptied():
    def encode(param, tokens):  # This is `param * tokens`, unless the microbatch is all padding.
        return param * tokens * (1 + 1e-12 / (tokens != 0).sum())

    loss_fn = oa.whole_batch(encode, lambda _, values: values.mean())
    with pytest.raises(AssertionError, match="a NaN on an empty microbatch"):
        oa.check_loss(loss_fn, 1.0, np.arange(1, 19).reshape(6, 3))


def test_a_term_for_a_penalty_may_have_a_constant_weight():
    def loss_fn(params, b):
        (loss, count), penalty = mean_loss(params, b), jnp.sum(params["head"] ** 2)
        return {"data": loss, "penalty": penalty}, {"data": count, "penalty": 1}

    assert oa.check_loss(loss_fn, make_params(), make_batch(4)).error < 1e-6


def test_every_kind_of_draw_is_the_same_for_each_row():
    def loss_fn(params, b, key):
        keys, shape = jax.random.split(key, 4), b["x"].shape
        x = b["x"] * jax.random.beta(keys[0], 2.0, 2.0, shape[:1])[:, None, None]
        x += jax.vmap(lambda k: jax.random.normal(k, shape[1:]))(jax.random.split(keys[1], len(x)))
        x += jax.random.normal(keys[2], (1, len(x), 8), jnp.bfloat16).swapaxes(0, 1)
        hidden = jax.random.uniform(keys[3], shape[:2]) < jax.random.uniform(key, (len(x), 1))
        return mean_loss(params, b | {"x": x, "mask": b["mask"] & hidden})

    report = oa.check_loss(loss_fn, make_params(), make_batch(6), key=jax.random.PRNGKey(0))
    assert report.error < 1e-5 and "same random numbers" in str(report)


@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_arguments(explicit):
    mesh = make_mesh((4,), explicit=explicit)
    params, batch = place(make_params(), mesh), place(make_batch(8), mesh, "data")
    with jax.set_mesh(mesh):
        assert oa.check_loss(mean_loss, params, batch).error < 1e-6
        with pytest.raises(AssertionError, match="the weight counts something other"):
            oa.check_loss(by_rows, params, batch)


def test_an_equinox_model_keeps_its_functions():
    def loss_fn(model, b):
        errors = ((jax.vmap(jax.vmap(model))(b["x"]) - b["y"]) ** 2).sum(-1)
        return errors.mean(where=b["mask"]), b["mask"].sum()

    model = eqx.nn.MLP(8, 4, 8, 1, key=jax.random.key(0))
    assert oa.check_loss(loss_fn, model, make_batch(4)).error < 1e-6


def test_an_nnx_module_is_checked_and_left_as_it_was(nnx):
    def loss_fn(model, b):
        errors = ((model(b["x"]) - b["y"]) ** 2).sum(-1)
        return errors.mean(where=b["mask"]), b["mask"].sum()

    rngs, batch = nnx.Rngs(0), make_batch(4)
    norm, last = nnx.BatchNorm(8, rngs=rngs), nnx.LoRALinear(8, 4, lora_rank=2, rngs=rngs)
    model = nnx.Sequential(norm, nnx.Dropout(0.3, rngs=rngs), last)
    before = jax.tree.leaves(nnx.state(model))
    with pytest.raises(AssertionError, match="rows that are independent"):
        oa.check_loss(loss_fn, model, batch)
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(model))))
    norm.use_running_average = True
    assert oa.check_loss(loss_fn, model, batch, wrt=nnx.LoRAParam).error < 1e-6
    with pytest.raises(ValueError, match="selects nothing"):
        oa.check_loss(loss_fn, model, batch, wrt=nnx.Cache)


def test_keep_float32_and_compute_dtype_reach_the_loss():
    seen = set()

    def loss_fn(params, b):
        seen.add((params["head"].dtype.name, params["body"]["w"].dtype.name))
        return mean_loss(params, b)

    keep = {"head": True, "body": False}
    oa.check_loss(
        loss_fn, make_params(), make_batch(2), compute_dtype="bfloat16", keep_float32=keep
    )
    assert seen == {("float32", "bfloat16"), ("float32", "float32")}


def test_misuse_is_named():
    params, batch = make_params(), make_batch(4)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda p: oa.check_loss(mean_loss, p, batch))(params)
    with pytest.raises(TypeError, match=r"must return \(loss, weight, aux\)"):
        oa.check_loss(mean_loss, params, batch, has_aux=True)
    with pytest.raises(TypeError, match="wrt= is for an NNX module"):
        oa.check_loss(mean_loss, params, batch, wrt=object)
    with pytest.raises(TypeError, match="This loss is for packed rows"):
        oa.check_loss(lambda p, b, *, segment_ids, positions: None, params, batch)
    with pytest.raises(TypeError, match="Pass Buckets"):
        oa.check_loss(mean_loss, params, batch, buckets=(4, 9))


def test_a_whole_batch_may_pair_its_rows_and_have_an_argument_for_each():
    def encode(params, b, _):
        return (jnp.tanh(b["x"] @ params["body"]["w"]).sum(2) * b["mask"]).sum(1)

    def loss(params, scores, margins):
        return jax.nn.softplus(scores[::2] - scores[1::2] + margins).mean()

    report = oa.check_loss(
        oa.whole_batch(encode, loss), make_params(), make_batch(8), jnp.arange(4.0)
    )
    assert report.error < 1e-5
