"""Rows that begin alike share that work, and give the padded batch's update and values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, place, sweep
from test_packing import COLUMNS, PARAMS, SGD, stepper, with_gaps_closed

import optax_accum as oa
from optax_accum._batching import prefix_tree, shards


def make_forest(seed=0, rows=16, left=False, gaps=False):
    """Each row copies, continues or leaves an earlier one, or is new or empty. 0 is padding."""
    rng, sequences = np.random.default_rng(seed), [[]]
    while len(sequences) <= rows:
        earlier = sequences[rng.integers(len(sequences))]
        kept = earlier[: rng.choice([len(earlier), rng.integers(len(earlier) + 1)])]
        sequences.append([*kept, *rng.integers(1, 10, rng.integers(6))][: COLUMNS - 2])
    tokens = np.zeros((rows, COLUMNS), np.int32)
    for row, sequence in zip(rng.permutation(rows), sequences[1:]):
        if gaps and len(sequence) > 1:
            sequence = np.insert(sequence, rng.integers(1, len(sequence)), [0] * rng.integers(3))
        start = rng.integers(COLUMNS + 1 - len(sequence)) * left
        tokens[row, start : start + len(sequence)] = sequence
    return {
        "tokens": tokens,
        "answer": (rng.random((rows, COLUMNS - 1)) < 0.7) & (tokens[:, 1:] != 0),
        "advantage": rng.normal(size=rows).astype("f4"),
        "unread": rng.normal(size=(rows, 5)).astype("f4"),
    }


def make_rollouts(prompts=4, answers=4, prompt_length=7):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 10, (prompts, answers, COLUMNS), np.int32)
    tokens[..., :prompt_length] = tokens[:, :1, :prompt_length]
    tokens[..., 0], tokens[..., prompt_length] = (
        1 + np.arange(prompts)[:, None],
        1 + np.arange(answers),
    )
    return make_forest(rows=prompts * answers) | {"tokens": tokens.reshape(-1, COLUMNS)}


def trees(widths=(24,), tokens=48, **options):
    return oa.Buckets(lambda b: b["tokens"] != 0, widths, tokens, pack=True, prefix=True, **options)


def embed(table, index):
    """With no indexing and no product of matrices, which Explicit axes would have to be told of."""
    return (jax.nn.one_hot(index, len(table))[..., None] * table).sum(-2)


def log_probs(params, batch, *, segment_ids, positions, prefix_ids, mask=oa.attention_mask):
    """Two layers of attention, so that a prefix's own context matters. No value is masked."""
    x = embed(params["embed"], batch["tokens"]) + embed(params["place"], positions)
    x += batch.get("style", jnp.zeros(()))[..., None] * params["head"][:, 0]
    for _ in range(2):
        scores = (x[:, :, None] * x[:, None]).sum(-1) / 8
        weights = jax.nn.softmax(scores, where=mask(segment_ids, prefix_ids))
        x = jnp.tanh(x + (weights[..., None] * x[:, None]).sum(2))
    logits = jax.nn.log_softmax((x[:, :-1, :, None] * params["head"]).sum(2))
    return (logits * jax.nn.one_hot(batch["tokens"][:, 1:], 10)).sum(-1)


def padded(function, params, batch):
    """The values of each row by itself, with a mask that owes nothing to the package."""

    def of_closed_rows(tokens):
        real = (tokens != 0).astype(jnp.int32)
        rows = jax.tree.map(lambda x: x[:, None].repeat(COLUMNS, 1) if x.ndim == 1 else x, batch)
        segments = {"segment_ids": real, "positions": real * np.arange(COLUMNS), "prefix_ids": None}
        causal = lambda *_: np.tri(COLUMNS, dtype=bool)  # noqa: E731
        return function(params, rows | {"tokens": tokens}, **segments, mask=causal)

    return with_gaps_closed(of_closed_rows, batch["tokens"])


def gspo(params, values, *, batch):
    ratio = jnp.exp((values * batch["answer"]).sum(-1) / batch["answer"].sum(-1).clip(1) + 2)
    loss = -(ratio * batch["advantage"]).mean()
    return loss + (values[..., -5:] * batch["unread"]).mean(), values


@functools.partial(jax.jit, static_argnums=(0, 1))
def truth(encode, loss, batch):
    def whole(params):
        return loss(params, padded(encode, params, batch), batch=batch)

    return jax.value_and_grad(whole, has_aux=True)(PARAMS)


def runner(way="one", encode=log_probs, buckets=None, loss=gspo, **options):
    objective = oa.whole_batch(encode, loss)
    return stepper(way, objective, buckets or trees(), has_aux=True, **options)


def assert_exact(run, batch, reason=oa.Reason.NONE, encode=log_probs, loss=gspo):
    (grads, m), ((value, values), wanted) = run(batch), truth(encode, loss, batch)
    assert oa.Reason(m.reason) == reason and m.weight == (batch["tokens"] != 0).sum()
    assert_close((grads, m.loss), (wanted, value), 1e-4)
    assert_close(m.aux, values, 1e-4)
    return m


@pytest.mark.parametrize("widths", sweep([[12], [5, 12, 40]], quick=[[12]]))
def test_any_forest_in_any_order_runs_in_one_program(widths):
    traces = []

    def counting(*args, **keywords):
        traces.append(len(traces))
        return log_probs(*args, **keywords)

    run = runner(encode=counting, buckets=trees(widths))
    run(make_forest())
    traces.clear()
    for seed in range(60):
        assert_exact(run, make_forest(seed, left=seed % 2, gaps=seed % 3 == 0))
    assert not traces


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", ["auto", "explicit", "data_axis", "explicit data_axis", "shard_map", "pmap"]
)
def test_devices_share_the_work_of_trees_whose_rows_lie_on_all_of_them(way):
    run = runner(way, buckets=trees([30], tokens=30 if way in ("shard_map", "pmap") else 120))
    for seed in range(3):
        assert_exact(run, make_forest(seed, left=True, gaps=True))
    order = np.arange(16).reshape(4, 4).T.ravel()  # Each device has one answer to each prompt.
    m = assert_exact(run, jax.tree.map(lambda x: x[order], make_rollouts()))
    # Under pmap any argument might differ by device, so rows stay, but not with only parameters.
    assert (m.positions, m.padding) == (4 * (6 + 4 * 6), 0) or way == "pmap"


@pytest.mark.slow
@pytest.mark.parametrize("can_move", [True, False])
def test_rows_that_do_not_divide_over_the_devices(can_move, monkeypatch):
    monkeypatch.setattr(shards, "MOST_BYTES", 2**28 * can_move)
    mesh, batch = make_mesh((3,)), make_forest()
    step = oa.make_step(
        oa.whole_batch(log_probs, gspo), SGD, buckets=trees(), has_aux=True, data_axis="data"
    )
    new, _, m = jax.jit(step)(place(PARAMS, mesh), SGD.init(PARAMS), batch)
    assert_close(
        optax.tree.sub(PARAMS, jax.device_get(new)), truth(log_probs, gspo, batch)[1], 1e-4
    )
    assert not m.reason and m.weight == (batch["tokens"] != 0).sum()


def layout_of(tokens, width):
    seen = []

    def encode(params, rows, **keywords):
        jax.debug.callback(lambda *x: seen.append(jax.device_get(x)), rows, keywords)
        return rows[:, 1:]

    buckets = oa.Buckets(lambda x: x != 0, [width], width, pack=True, prefix=True, check=False)
    jax.block_until_ready(jax.jit(oa.make_map(encode, buckets=buckets))(0.0, np.array(tokens)))
    jax.effects_barrier()
    return seen


def test_the_three_rows_of_the_planners_docstring():
    [(rows, keywords)] = layout_of([[5, 6, 7, 3, 0], [0, 0, 5, 6, 4], [5, 6, 7, 1, 2]], 10)
    assert rows.tolist() == [[5, 6, 7, 3, 7, 1, 2, 6, 4, 0]]
    assert keywords["positions"].tolist() == [[0, 1, 2, 3, 2, 3, 4, 1, 2, 0]]
    assert keywords["segment_ids"].tolist() == [[1, 2, 3, 3, 4, 4, 4, 5, 5, 0]]
    assert keywords["prefix_ids"].tolist() == [[0, 1, 2, 2, 2, 2, 2, 1, 1, 0]]


@pytest.mark.slow
def test_a_system_prompt_and_branching_turns_cost_little_more_than_their_distinct_tokens():
    rng = np.random.default_rng(0)
    rows = [list(rng.integers(1, 999, 60))]
    for branches in (4, 3, 2, 2):
        rows = [
            x + list(rng.integers(1, 999, rng.integers(10, 40)))
            for x in rows
            for _ in range(branches)
        ]
    tokens = rng.permutation([x + [0] * (220 - len(x)) for x in rows])
    distinct = len({tuple(x[:n]) for x in rows for n in range(1, len(x) + 1)})
    computed = sum((keywords["segment_ids"] > 0).sum() for _, keywords in layout_of(tokens, 4096))
    assert computed == distinct + len(rows) - 1  # Each branch repeats one position.
    assert 1024 * len(layout_of(tokens, 1024)) <= 1.4 * distinct


@pytest.mark.slow
def test_a_large_batch_in_chunks():
    tokens = np.concatenate([make_forest(seed, 100)["tokens"] for seed in range(12)])

    def running_sum(params, rows, *, segment_ids, positions, prefix_ids):
        return (oa.attention_mask(segment_ids, prefix_ids) * rows["tokens"][:, None]).sum(2)

    values = jax.jit(oa.make_map(running_sum, buckets=trees([64], 256)))(0.0, {"tokens": tokens})
    np.testing.assert_array_equal(values, tokens.cumsum(1) * (tokens != 0))


def test_the_order_keeps_each_subtree_together_even_in_a_chain_of_prefixes():
    rng = np.random.default_rng(0)
    chain = np.tril(np.ones((64, 64), np.uint32))
    for rows in (rng.permutation(chain), rng.integers(1, 3, (200, 9), np.uint32)):
        ordered = rows[np.asarray(jax.jit(prefix_tree.depth_first_order)(rows))]
        for depth in range(1, rows.shape[1] + 1):
            changes = (ordered[1:, :depth] != ordered[:-1, :depth]).any(1).sum()
            assert changes + 1 == len(np.unique(rows[:, :depth], axis=0))


@pytest.mark.slow
def test_values_for_each_position_may_be_shifted_either_way_and_groups_may_have_an_axis():
    def encode(params, batch, **segments):
        values = log_probs(params, batch, **segments)
        return {
            "at": jnp.pad(values, ((0, 0), (1, 0))),
            "before": jnp.pad(values, ((0, 0), (0, 1))),
        }

    score = jax.jit(oa.make_map(encode, buckets=trees(axis=2)))
    for seed in range(10):
        tokens = make_forest(seed)["tokens"]
        values = jax.device_get(score(PARAMS, {"tokens": tokens.reshape(8, 2, -1)}))
        wanted, is_label = padded(log_probs, PARAMS, {"tokens": tokens}), tokens[:, 1:] != 0
        for x in (values["at"][..., 1:], values["before"][..., :-1]):
            assert_close(x.reshape(16, -1) * is_label, wanted, 1e-5)


def faulty(params, batch, *, segment_ids, mask=oa.attention_mask, **rest):
    """The batch says which fault it has, so that one program serves for all."""
    fault = batch["fault"].max()

    def wrong(ids, parents):
        if parents is None:
            return mask(ids, parents)
        segment_mask, causal = oa.attention_mask(ids), np.tri(ids.shape[1], dtype=bool)
        options = [
            mask(ids, parents),
            segment_mask,
            segment_mask | ((parents[..., None] == ids[:, None]) & (ids[:, None] > 0)),
            mask(ids, parents) & ~np.tri(ids.shape[1], k=-COLUMNS, dtype=bool),
            segment_mask | causal,
        ]
        return jnp.stack(options)[fault % 5]

    values = log_probs(params, batch, segment_ids=segment_ids, mask=wrong, **rest)
    return jnp.where((fault == 5) & (segment_ids[:, 1:] != segment_ids[:, :-1]), 0, values)


FAULTS = {
    "no fault": "NONE",
    "the prefix is not seen": "UNSHARED",
    "only the parent is seen": "UNSHARED",
    "a window counts columns": "UNSHARED",
    "other rows are seen": "UNPACKED",
    "labels are masked by their segments": "UNSHARED",
}


def with_fault(name):
    return make_rollouts() | {
        "fault": np.full(16, list(FAULTS).index(name)),
        "style": np.zeros(16, "f4"),
    }


@pytest.mark.slow
def test_a_model_that_cannot_share_gets_plain_packing_and_rows_that_differ_share_nothing():
    run = runner(encode=faulty, buckets=trees([30], 30))
    for name, reason in FAULTS.items():
        m = assert_exact(run, with_fault(name), oa.Reason[reason], faulty)
        assert m.positions - m.padding == (4 * 30 if reason == "NONE" else 16 * COLUMNS), name
    batch = with_fault("no fault") | {"style": np.arange(16, dtype="f4") % 4}
    m = assert_exact(run, batch, encode=faulty)
    assert m.positions - m.padding == 16 * COLUMNS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:All rows have the same length")
def test_check_loss_passes_a_right_model_and_names_a_wrong_one():
    def check(name):
        loss = oa.whole_batch(faulty, gspo)
        return oa.check_loss(loss, PARAMS, with_fault(name), buckets=trees([30], 30), has_aux=True)

    assert "share their prefixes" in str(check("no fault"))
    with pytest.raises(AssertionError, match="when its prefix is shared"):
        check("a window counts columns")


def gates(params, batch, **segments):
    return jax.nn.softmax(embed(params["embed"], batch["tokens"]))


def balance(loads):
    return jnp.square(loads / loads.sum()).sum()


@pytest.mark.slow
@pytest.mark.parametrize("is_summed", [False, True])
def test_the_loads_of_experts_are_exact_and_are_shared_unless_encode_sums_them(is_summed):
    def summed(params, batch, *, segment_ids, **_):
        return (gates(params, batch) * (segment_ids > 0)[..., None]).sum((0, 1))

    loss = oa.whole_batch(gates, lambda params, x: balance(x.sum((0, 1))))
    loss = oa.whole_batch(summed, lambda params, x: balance(x), "sum") if is_summed else loss
    batch = make_rollouts()
    grads, m = stepper("one", loss, trees([34], 34))(batch)
    assert_close(grads, jax.grad(lambda p: balance(gates(p, batch).sum((0, 1))))(PARAMS), 1e-4)
    assert m.reason == oa.Reason.UNSHARED * is_summed
    assert m.positions - m.padding == (16 * COLUMNS if is_summed else 4 * (COLUMNS + 3 * 7))
    if is_summed:
        with pytest.raises(AssertionError, match="`encode` returns a total"):
            oa.check_loss(loss, PARAMS, batch, buckets=trees([34], 34))


@pytest.mark.slow
def test_nnx_trains_evaluates_and_maps_and_a_weight_counts_each_row(nnx):
    def values_of(model, batch, **segments):
        return log_probs({name: model[name][...] for name in PARAMS}, batch, **segments)

    def encode(model, batch, **segments):
        return values_of(model, batch, **segments), (batch["tokens"] > 4).sum()

    model, batch = nnx.Dict({name: nnx.Param(x) for name, x in PARAMS.items()}), make_forest()
    (value, values), grads = truth(log_probs, gspo, batch)
    loss = oa.whole_batch(encode, lambda *x, batch: gspo(*x, batch=batch)[0])
    result = nnx.jit(oa.make_eval_step(loss, buckets=trees()))(model, batch)
    mapped = nnx.jit(oa.make_map(values_of, buckets=trees()))(model, batch)
    step = nnx.jit(oa.nnx.make_step(loss, buckets=trees()))
    m = step(model, nnx.Optimizer(model, SGD, wrt=nnx.Param), batch)
    assert_close((result.loss, m.loss, mapped), (value, value, values), 1e-5)
    assert_close({name: PARAMS[name] - model[name][...] for name in PARAMS}, grads, 1e-4)
    assert m.weight == result.weight == (batch["tokens"] > 4).sum()
    assert m.reason == result.reason == 0 and m.positions - m.padding < (batch["tokens"] > 0).sum()


@pytest.mark.slow
def test_model_state_that_counts_tokens_counts_each_row():
    def encode(params, rows, *, model_state, segment_ids, **_):
        return params * rows["tokens"], None, model_state + (segment_ids > 0).sum()

    step = oa.make_step(oa.whole_batch(encode, lambda p, x: x.mean()), SGD, buckets=trees())
    _, _, m, count = jax.jit(step)(1.0, SGD.init(1.0), make_rollouts(), model_state=0)
    assert (count, m.reason) == (16 * COLUMNS, oa.Reason.UNSHARED)


def test_the_errors_give_the_step_to_upgrade():
    with pytest.raises(TypeError, match=r"no longer a function.*prefix=True.*whole_batch\("):
        oa.Buckets(len, [4], 4, pack=True, axis=2, prefix=lambda batch: batch["prompt"])
    for make in (functools.partial(oa.make_step, tx=SGD), oa.make_eval_step):
        with pytest.raises(TypeError, match=r"prefix=True needs whole_batch.*whole_batch\(encode"):
            make(lambda p, x, **_: (p, 1), buckets=trees())
    with pytest.raises(ValueError, match="Pass pack=True too"):
        oa.Buckets(len, [4], 4, prefix=True)
    with pytest.raises(TypeError, match="segment_ids, positions, prefix_ids"):
        oa.make_map(lambda p, x, *, segment_ids, positions: x, buckets=trees())
    with pytest.raises(ValueError, match=r"the shape \(1, 3\)"):
        oa.attention_mask(np.ones((1, 3)), np.ones((1, 2)))
