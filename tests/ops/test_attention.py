"""`attention` and `attention_mask`, against a walk up the tree in Python."""

import functools

import cudnn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from helpers import assert_close, make_mesh, place, sweep

import optax_accum as oa

WIDTH, LONGEST = 301, 40


def forest(seed, shared=True, width=WIDTH):
    """One packed row of random trees, with 60 or more columns of padding for an odd seed."""
    rng, segments, parents, path = np.random.default_rng(seed), [], [], []
    while len(segments) < width - 80 * (seed % 2):
        path = path[: rng.integers(len(path) + 1) if shared and rng.random() < 0.9 else 0]
        room = LONGEST - sum(length for _, length in path)
        if length := min(rng.choice([1, 1, 3, 12, 30]), room):
            number = len(set(segments)) + 1
            segments += [number] * length
            parents += [path[-1][0] if path else 0] * length
            path.append((number, length))
    return np.array([(x + [0] * width)[:width] for x in (segments, parents)], np.int32)


def ids(shared=True, rows=2):
    segments, parents = np.stack([forest(seed, shared) for seed in range(rows)], axis=1)
    return segments, parents if shared else None


def walked_mask(segments, parents=None, window=None):
    mask = np.zeros((*segments.shape, segments.shape[1]), bool)
    for row, query in np.ndindex(segments.shape):
        keys, segment = [], segments[row, query]
        while True:
            keys = [*np.flatnonzero(segments[row, : query + 1] == segment), *keys]
            if parents is None or not (segment := parents[row, keys[0]]):
                break
        mask[row, query, keys[-window:] if window else keys] = True
    return mask


def inputs(segments, key_heads=2, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    shapes = [(*segments.shape, heads, 8) for heads in (4, key_heads, key_heads)]
    return [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]


def with_gradients(attend, arrays, segments):
    """The outputs at real positions, and the gradients of a loss on them."""

    def loss(arrays):
        outputs = jnp.where((segments != 0)[..., None, None], attend(*arrays), 0)
        return jnp.sin(outputs.astype("f4")).sum(), outputs

    return jax.jit(jax.grad(loss, has_aux=True))(arrays)


def plain(segments, parents=None, window=None, **options):
    mask = walked_mask(segments, parents, window)[:, None]
    return functools.partial(jax.nn.dot_product_attention, mask=mask, **options)


def ours(segments, parents=None, max_length=LONGEST, **options):
    return lambda *x: oa.attention(*x, segments, parents, max_length=max_length, **options)


@pytest.mark.every_case
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("shared", [True, False])
def test_the_mask_shows_the_nearest_ancestors(shared, window):
    segments, parents = ids(shared, rows=6)
    mask = oa.attention_mask(segments, parents, window=window)
    np.testing.assert_array_equal(mask, walked_mask(segments, parents, window))


CASES = {
    "trees": (True, {}),
    "trees and a window": (True, {"window": 7, "scale": 0.9}),
    "segments": (False, {}),
    "a window alone": (False, {"window": 7, "max_length": None}),
    "a square mask": (True, {"window": 7, "max_length": None}),
}


@pytest.mark.parametrize("name", sweep(CASES, ["trees"]))
def test_values_and_gradients_equal_those_with_a_square_mask(name):
    shared, options = CASES[name]
    segments, parents = ids(shared)
    arrays, same = inputs(segments), {k: x for k, x in options.items() if k != "max_length"}
    assert_close(
        with_gradients(jax.checkpoint(ours(segments, parents, **options)), arrays, segments),
        with_gradients(plain(segments, parents, **same), arrays, segments),
    )


def test_unusual_ids_are_served():
    """Numbers from 0 or in no order, a node for each position, and padding anywhere."""
    columns = np.arange(WIDTH)
    from_zero, unordered = columns // LONGEST, 10**6 - 7 * (columns // LONGEST)
    gaps = np.where((columns % 100 < 20) | (columns % 100 > 85), 1 + columns // 100, 0)
    segments = np.stack([from_zero, unordered, gaps, 0 * columns, columns + 1])
    parents = np.stack([0 * columns] * 4 + [np.where(columns % LONGEST, columns, 0)])
    arrays = inputs(segments)
    outputs = jax.jit(ours(segments, parents, return_residual=True))(*arrays)
    wanted = plain(segments, parents, return_residual=True)(*arrays)
    compared = (segments != 0) | (segments == from_zero)
    compared[2:4] &= segments[2:4] != 0
    assert_close(*([x[compared] for x in pair] for pair in (outputs, wanted)))
    assert np.isfinite(outputs[0]).all()


def test_a_query_that_loses_a_key_gives_nan_and_all_others_are_right():
    segments, parents = ids()
    arrays = inputs(segments)
    grads, outputs = with_gradients(ours(segments, parents, max_length=10), arrays, segments)
    is_nan = np.isnan(outputs).all((2, 3))
    assert is_nan.any() and np.isnan(grads[0]).any()
    is_right = ~is_nan & (segments != 0)
    assert_close(outputs[is_right], plain(segments, parents)(*arrays)[is_right])


@pytest.mark.parametrize("max_length", sweep([LONGEST, None], [LONGEST]))
def test_cudnn_takes_an_odd_width(max_length, monkeypatch):
    cudnn.install(monkeypatch)
    segments, parents = ids()
    arrays = inputs(segments, dtype=jnp.bfloat16)
    attend = ours(segments, parents, max_length, implementation="cudnn")
    wanted = with_gradients(plain(segments, parents), optax.tree.cast(arrays, "f4"), segments)
    assert_close(with_gradients(attend, arrays, segments), wanted, 1e-2)


@pytest.mark.slow
def test_the_gradient_of_a_much_shared_key_is_summed_in_float32():
    width = 64 * 600
    segments = np.arange(1, width + 1)[None]
    parents, zeros = (segments > 1).astype(int), jnp.zeros((1, width, 1, 1), jnp.bfloat16)
    attend = ours(segments, parents, max_length=2)
    grads = jax.jit(jax.grad(lambda value: attend(zeros, zeros, value).sum(dtype="f4")))(zeros)
    np.testing.assert_allclose(float(grads[0, 0, 0, 0]), width / 2, rtol=1e-2)


@pytest.mark.parametrize("explicit", sweep([False, True], [False]))
def test_split_rows_and_heads_need_no_communication(explicit):
    mesh = make_mesh((2, 2), ("data", "model"), explicit)
    segments, parents = ids()
    arrays = inputs(segments)

    def loss(arrays, segments, parents):
        return jnp.sin(ours(segments, parents)(*arrays)).sum()

    wanted = jax.jit(jax.grad(loss))(arrays, segments, parents)
    given = place(arrays, mesh, "data", None, "model"), *place((segments, parents), mesh, "data")
    with jax.set_mesh(mesh):
        program = jax.jit(jax.grad(loss)).lower(*given).compile()
        mask = jax.jit(functools.partial(oa.attention_mask, window=3))(*given[1:])
    assert_close(program(*given), wanted)
    assert not any(name in program.as_text() for name in ("all-gather", "all-reduce", "all-to-all"))
    np.testing.assert_array_equal(mask, walked_mask(segments, parents, 3))


@pytest.mark.slow
def test_memory_is_linear_in_the_width():
    def temporaries(width):
        x, numbers = jax.ShapeDtypeStruct((1, width, 2, 8), "f4"), np.ones((1, width), "i4")
        grad = jax.grad(lambda x, *ids: ours(*ids)(x, x, x).sum())
        return (
            jax.jit(grad).lower(x, numbers, numbers).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporaries(20480) < 10.5 * temporaries(2048)


def attention_fn(query, key, value, mask, **_):
    return oa.attention(query, key, value, *mask, max_length=LONGEST, window=9)


@pytest.mark.parametrize("data_axis", sweep([None, "data"], [None]))
def test_a_step_on_trees_equals_the_padded_batch(data_axis):
    rng = np.random.default_rng(0)
    tokens = np.concatenate(
        [rng.integers(1, 9, (3, 25)).repeat(8, 0), rng.integers(1, 9, (24, 15))], 1
    )
    tokens *= np.arange(LONGEST) < rng.integers(27, LONGEST + 1, (24, 1))
    layers = [linen.MultiHeadAttention(2, **x) for x in ({"attention_fn": attention_fn}, {})]
    table = rng.normal(size=(9, 16)).astype("f4")
    params = {"table": table, "layer": layers[1].init(jax.random.key(0), table[tokens])}

    def log_probs(layer, params, tokens, mask):
        x = jax.checkpoint(layer.apply)(params["layer"], params["table"][tokens], mask=mask)
        logits = (x @ params["table"].T)[:, :-1]
        return -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])

    def encode(params, tokens, *, segment_ids, prefix_ids, positions):
        return log_probs(layers[0], params, tokens, (segment_ids, prefix_ids))

    def loss(params, values, *, batch):
        return -values.mean(1, where=batch[:, 1:] != 0).mean()

    band = np.tri(LONGEST, dtype=bool) & ~np.tri(LONGEST, k=-9, dtype=bool)
    grads = jax.jit(
        jax.grad(lambda p: loss(p, log_probs(layers[1], p, tokens, band), batch=tokens))
    )
    buckets, tx = oa.Buckets(lambda x: x != 0, [192], 192, pack=True, prefix=True), optax.sgd(1.0)
    step = oa.make_step(oa.whole_batch(encode, loss), tx, buckets=buckets, data_axis=data_axis)
    mesh = make_mesh((2 if data_axis else 1,))
    new, _, m = jax.jit(step)(place(params, mesh), tx.init(params), place(tokens, mesh, "data"))
    assert m.reason == oa.Reason.NONE and m.positions < (tokens != 0).sum()
    assert_close(new, optax.tree.sub(params, grads(params)), 1e-4, start=params)


def test_too_small_a_max_length_gives_a_step_no_wrong_update():
    tokens = np.random.default_rng(0).integers(1, 9, (2, 150))
    table = np.random.default_rng(1).normal(size=(9, 4)).astype("f4")

    def loss_fn(table, tokens, *, segment_ids, positions):
        x, is_real = table[tokens][:, :, None], segment_ids != 0
        y = oa.attention(x, x, x, segment_ids, max_length=8)
        return jnp.square(y).sum((2, 3)).mean(where=is_real), is_real.sum()

    buckets, tx = oa.Buckets(lambda x: x != 0, [320], 320, pack=True), optax.sgd(1.0)
    new, _, m = jax.jit(oa.make_step(loss_fn, tx, buckets=buckets))(table, tx.init(table), tokens)
    assert m.outcome == oa.Outcome.NONFINITE
    np.testing.assert_array_equal(new, table)


X, IDS = np.zeros((1, 6, 4, 8), "f4"), np.ones((1, 6), "i4")


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, X, X, IDS[:, 1:]), {}, r"segment_ids \(1, 5\).*slice the ids alike"),
        ((X, X, X, IDS, IDS[:, 1:]), {}, r"prefix_ids \(1, 5\)"),
        ((X[0], X[0], X[0], IDS), {}, r"query has the shape \(6, 4, 8\)"),
        ((X, X[:, :, :3], X[:, :, :3], IDS), {}, "multiple of its heads"),
        ((X, X, X, IDS), {"window": 0}, "window=0"),
        ((X, X, X, IDS), {"max_length": 2.5}, "max_length=2.5"),
        ((X, X, X, IDS), {"local_window_size": 3}, "Pass window="),
        ((X, X, X, IDS), {"bias": X}, "bias= refers to the columns"),
        ((X, X, X, IDS), {"is_causal": False}, "always causal"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        oa.attention(*arguments, **options)
