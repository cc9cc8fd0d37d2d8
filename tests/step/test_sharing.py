"""A prompt that is packed once for its answers gives the padded batch's update and values."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, place, sweep
from test_packing import COLUMNS, PARAMS, SGD, stepper

import optax_accum as oa


def make_groups(seed=0, prompts=None, lengths=None, left=False, gaps=False, shape=(8, 3)):
    """`lengths` are the answers'. With -1, a row is empty and lacks even its prompt."""
    rng = np.random.default_rng(seed)
    prompts = np.asarray(rng.integers(0, 7, shape[0]) if prompts is None else prompts)
    lengths = np.asarray(rng.integers(-1, 6, shape) if lengths is None else lengths)
    tokens, answer = np.zeros((2, *lengths.shape, COLUMNS), np.int32)
    for group, count in enumerate(prompts):
        prompt = [*rng.integers(1, 10, count)]
        if gaps and count > 1:
            prompt.insert(rng.integers(1, count), 0)
        for row, length in enumerate(lengths[group]):
            if length >= 0:
                start = rng.integers(COLUMNS + 1 - len(prompt) - length) * left
                end = start + len(prompt) + length
                tokens[group, row, start:end] = [*prompt, *rng.integers(1, 10, length)]
                answer[group, row, end - length : end] = 1
    advantage = rng.normal(size=lengths.shape).astype("f4")
    return {"tokens": tokens, "answer": answer > 0, "advantage": advantage, "prompt": prompts}


GROUPS = make_groups(0, [6, 5, 0, 7], [[3, 5, 2], [4, -1, 6], [2, 3, 4], [0, 5, 5]])


def buckets(widths=(24,), prefix=lambda batch: batch["prompt"], tokens=48, **options):
    real = lambda batch: batch["tokens"] != 0  # noqa: E731
    return oa.Buckets(real, widths, tokens, pack=True, axis=2, prefix=prefix, **options)


def embed(table, index):
    """With no indexing and no product of matrices, which Explicit axes would have to be told of."""
    return (jax.nn.one_hot(index, len(table))[..., None] * table).sum(-2)


def log_probs(params, batch, *, segment_ids, positions, prefix_ids, mask=oa.attention_mask):
    """Two layers of attention, so that a prefix's own context matters. The prompt has values."""
    x = embed(params["embed"], batch["tokens"]) + embed(params["place"], positions)
    x += batch.get("style", jnp.zeros(()))[..., None] * params["head"][:, 0]
    for _ in range(2):
        scores = (x[:, :, None] * x[:, None]).sum(-1) / 8
        weights = jax.nn.softmax(scores, where=mask(segment_ids, prefix_ids))
        x = jnp.tanh(x + (weights[..., None] * x[:, None]).sum(2))
    found = jax.nn.log_softmax((x[:, :-1, :, None] * params["head"]).sum(2))
    picked = (found * jax.nn.one_hot(batch["tokens"][:, 1:], 10)).sum(-1)
    return jnp.where(has_label(segment_ids), picked, 0)


def has_label(ids):
    return (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != 0)


def loss_fn(params, batch, *, segment_ids, **rest):
    counted = has_label(segment_ids) & batch["answer"][:, 1:]
    values = jnp.where(counted, log_probs(params, batch, segment_ids=segment_ids, **rest), 0)
    return (values * batch["advantage"][:, 1:]).sum() / counted.sum(), counted.sum(), values


def padded(function, params, batch):
    """Each answer in a row of its own, with a mask that owes nothing to the package."""

    def rows(x):
        x = jnp.expand_dims(x, range(x.ndim, 3))
        shape = *batch["tokens"].shape[:2], COLUMNS if x.shape[2] == 1 else x.shape[2]
        return jnp.broadcast_to(x, shape).reshape(-1, shape[2])

    def mask(ids, _):
        return (ids[:, :, None] == ids[:, None]) & np.tri(COLUMNS, dtype=bool)

    real = rows(batch["tokens"] != 0).astype(jnp.int32)
    segments = {"segment_ids": real, "positions": (real.cumsum(1) - 1) * real, "prefix_ids": None}
    return function(params, jax.tree.map(rows, batch), **segments, mask=mask)


@functools.partial(jax.jit, static_argnums=0)
def truth(function, batch):
    def loss(params):
        value, weight, values = padded(function, params, batch)
        return value, (weight, values.reshape(*batch["tokens"].shape[:2], -1))

    return jax.grad(loss, has_aux=True)(PARAMS)


def assert_exact(run, batch, reason=oa.Reason.NONE, function=loss_fn):
    (grads, m), (wanted, (weight, values)) = run(batch), truth(function, batch)
    assert oa.Reason(m.reason) == reason and m.weight == weight
    assert_close(grads, wanted, 1e-4)
    assert_close(m.aux, values, 1e-4)
    return m


def runner(way="one", function=loss_fn, cut=None, **options):
    return stepper(way, function, cut or buckets(), has_aux=True, aux_reduction="concat", **options)


@pytest.mark.parametrize("widths", sweep([[12], [5, 12, 20]], quick=[[12]]))
def test_any_prompts_and_answers_in_one_program(widths):
    traces = []

    def counting(*args, **keywords):
        traces.append(len(traces))
        return loss_fn(*args, **keywords)

    run = runner(function=counting, cut=buckets(widths))
    run(make_groups())
    traces.clear()
    for seed in range(40):
        assert_exact(run, make_groups(seed, left=seed % 2, gaps=seed % 3 == 0))
    assert not traces


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    sweep(
        ["auto", "explicit", "data_axis", "explicit data_axis", "shard_map"], quick=["data_axis"]
    ),
)
def test_on_devices_which_share_the_work_and_decide_alike(way):
    run = runner(way, cut=buckets(tokens=24 if way == "shard_map" else 96))
    for seed in range(3):
        assert_exact(run, make_groups(seed, left=True))
    # The first two devices hold four long prompts, each of which fills a packed row.
    m = assert_exact(run, make_groups(0, [7] * 4 + [0] * 4, [[5] * 3] * 4 + [[-1] * 3] * 4))
    assert (m.positions, m.padding) == (4 * (6 + 3 * 6), 0)
    batch = make_groups(0, [5] * 8)
    batch["tokens"][7, 2, 1] = batch["tokens"][7, 2, 1] % 9 + 1
    batch["tokens"][7, :, :5] += batch["tokens"][7, :, :5] == 0
    assert_exact(run, batch, oa.Reason.UNSHARED)


@pytest.mark.slow
def test_prompts_that_do_not_divide_over_the_devices():
    mesh, batch = make_mesh((3,)), GROUPS
    step = oa.make_step(
        lambda *x, **y: loss_fn(*x, **y)[:2], SGD, buckets=buckets(), data_axis="data"
    )
    new, _, m = jax.jit(step)(place(PARAMS, mesh), SGD.init(PARAMS), batch)
    assert_close(optax.tree.sub(PARAMS, jax.device_get(new)), truth(loss_fn, batch)[0], 1e-4)
    assert not m.reason


def test_the_layout_that_the_loss_sees():
    def laid_out(params, tokens, **segments):
        values = tokens, segments["segment_ids"], segments["positions"], segments["prefix_ids"]
        return 0.0, segments["segment_ids"].max(), jnp.stack(values, -1)[0]

    tokens = np.array([[[0, 7, 8, 9, 1, 2], [7, 8, 9, 3, 0, 0]]])
    options = {"pack": True, "axis": 2, "prefix": lambda x: np.array([3]), "check": False}
    cut = oa.Buckets(lambda x: x != 0, [8], 8, **options)
    evaluate = oa.make_eval_step(laid_out, buckets=cut, has_aux=True, aux_reduction="max")
    assert jax.jit(evaluate)(0.0, tokens).aux.T.tolist() == [
        [7, 8, 9, 1, 2, 9, 3, 0],
        [1, 1, 2, 2, 2, 3, 3, 0],
        [0, 1, 2, 3, 4, 2, 3, 0],
        [0, 0, 1, 1, 1, 1, 1, 0],
    ]


def faulty(params, batch, *, segment_ids, mask=oa.attention_mask, **rest):
    """The batch says which fault it has, so that one program serves for all."""

    def wrong(ids, of):
        if of is None:
            return mask(ids, of)
        own, causal = oa.attention_mask(ids), np.tri(ids.shape[1], dtype=bool)
        options = [
            mask(ids, of),
            own,
            mask(ids, of) | (oa.attention_mask(of) & (of > 0)[:, None]),
            own | ((of > 0)[..., None] & (of == 0)[:, None] & causal),
            own | causal,
        ]
        return jnp.stack(options)[batch["mask"].max()]

    return loss_fn(params, batch, segment_ids=segment_ids, mask=wrong, **rest)


def changed(name, index, value, batch=GROUPS):
    batch = {"style": np.zeros((4, 3), "f4"), "mask": np.zeros(4, int)} | batch
    x = batch[name].copy()
    x[index] = value
    return batch | {name: x}


EVERY, UNSEEN = slice(None), "when its prefix is shared"
FAULTS = {
    "the prefix is not seen": (changed("mask", EVERY, 1), UNSEEN),
    "other answers are seen": (changed("mask", EVERY, 2), UNSEEN),
    "other prefixes are seen": (changed("mask", EVERY, 3), UNSEEN),
    "a token differs": (
        changed("tokens", (3, 2, 0), GROUPS["tokens"][3, 0, 0] % 9 + 1),
        "is not shared",
    ),
    "a value that the model reads differs": (changed("style", (3, 2), 1), UNSEEN),
    "the prefix has a loss": (changed("answer", EVERY, GROUPS["tokens"] != 0), "has weight"),
    "one prefix ends with a label": (
        changed("prompt", 0, 7, changed("tokens", (0, EVERY, 6), 1)),
        "has weight",
    ),
}


@pytest.mark.slow
def test_where_sharing_would_be_wrong_each_answer_is_packed_by_itself():
    run = runner(function=faulty)
    assert_exact(run, changed("mask", EVERY, 0), oa.Reason.NONE, faulty)
    for name, (batch, _) in FAULTS.items():
        print(name)
        m = assert_exact(run, batch, oa.Reason.UNSHARED, faulty)
        assert m.positions - m.padding == (batch["tokens"] != 0).sum()
    # In GRPO, many answers have no advantage, and so show nothing.
    only_one = changed(
        "advantage", EVERY, np.arange(12).reshape(4, 3) == 5, changed("mask", EVERY, 1)
    )
    assert_exact(run, only_one, oa.Reason.UNSHARED, faulty)
    assert_exact(run, changed("mask", EVERY, 4), oa.Reason.UNPACKED, faulty)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["the prefix is not seen", "a token differs", "one prefix ends with a label"]
)
def test_check_loss_names_the_cause(name):
    batch, cause = FAULTS[name]
    with pytest.raises(AssertionError, match=cause):
        oa.check_loss(faulty, PARAMS, batch, buckets=buckets(), has_aux=True)


@pytest.mark.slow
def test_check_loss_passes_the_right_loss():
    report = oa.check_loss(loss_fn, PARAMS, GROUPS, buckets=buckets(), has_aux=True)
    assert "share their prefix" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "features", sweep(["all positions", "all labels"], quick=["all positions"])
)
def test_whole_batch(features):
    def encode(params, batch, **segments):
        _, count, values = loss_fn(params, batch, **segments)
        if features == "all positions":  # The prefix's are computed once, and used by each answer.
            own = embed(params["embed"], batch["tokens"])[..., 0] * (segments["segment_ids"] > 0)
            values = jnp.pad(values, ((0, 0), (0, 1))) + own
        return log_probs(params, batch, **segments) if features == "all labels" else values, count

    def preference(params, values):
        return jnp.sin(values.sum(-1) * jnp.arange(1, 4) / 9).sum(1).var()

    def plain(params):
        return preference(params, padded(encode, params, GROUPS)[0].reshape(4, 3, -1))

    grads, m = stepper("one", oa.whole_batch(encode, preference), buckets([12]))(GROUPS)
    assert_close(grads, jax.jit(jax.grad(plain))(PARAMS), 1e-4)
    assert m.reason == (oa.Reason.UNSHARED if features == "all labels" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("cut", sweep(["shared", "packed", "trimmed"], quick=["shared", "trimmed"]))
def test_what_make_map_returns_goes_straight_into_the_next_batch(cut):
    def rows(function, params, batch):
        real = (batch["tokens"] != 0).astype(jnp.int32)
        positions = (real.cumsum(1) - 1) * real
        return function(params, batch, segment_ids=real, positions=positions, prefix_ids=0 * real)

    def ratios(params, batch, **segments):
        def token(values, old):  # With `map_where`, as a real head would be.
            return jnp.exp(values - old)

        counted = has_label(segments["segment_ids"]) & batch["answer"][:, 1:]
        values = log_probs(params, batch, **segments)
        found = oa.map_where(token, values, batch["old"], where=counted, chunk_size=4)
        return found.sum() / counted.sum(), counted.sum(), found

    batch = make_groups(3, left=True)
    how = buckets(prefix=None) if cut == "packed" else buckets()
    functions = (
        log_probs,
        lambda p, x, *, prefix_ids, **rest: ratios(p, x, prefix_ids=prefix_ids, **rest),
    )
    if cut == "trimmed":
        batch = {name: batch[name].reshape(-1, COLUMNS) for name in ("tokens", "answer")}
        how = oa.Buckets(lambda x: x["tokens"] != 0, [4, 8], 24)
        functions = [functools.partial(rows, x) for x in functions]
    old = jax.jit(oa.make_map(functions[0], buckets=how))(PARAMS, batch)
    groups = {name: batch[name].reshape(8, 3, -1) for name in ("tokens", "answer")}
    wanted = padded(log_probs, PARAMS, groups).reshape(old.shape)
    assert_close(old * batch["answer"][..., 1:], wanted * batch["answer"][..., 1:], 1e-5)

    grads, m = runner(function=functions[1], cut=how)(batch | {"old": old})
    assert_close(grads, truth(ratios, groups | {"old": wanted.reshape(8, 3, -1)})[0], 1e-4)
    assert not m.reason and abs(m.loss - 1) < 1e-5


def of_answers(params, batch, *, segment_ids, by_segment=False, **rest):
    """As the guide's: the mask of the answers alone says what a label is."""
    mask = functools.partial(rest.pop("mask", oa.attention_mask), segment_ids)
    ids = segment_ids if by_segment else jnp.ones_like(segment_ids)
    found = log_probs(params, batch, segment_ids=ids, mask=lambda _, of: mask(of), **rest)
    return found * batch["answer"][:, 1:]


@pytest.mark.slow
def test_make_map_shares_the_prefix():
    """Its values cannot tell, since it gives the same ones when it does not."""
    seen = []

    def watched(params, batch, *, prefix_ids, **rest):
        if prefix_ids.shape[1] == 24:  # The samples of its checks are narrower.
            jax.debug.callback(seen.append, prefix_ids)
        return of_answers(params, batch, prefix_ids=prefix_ids, **rest)

    found = jax.jit(oa.make_map(watched, buckets=buckets()))(PARAMS, GROUPS)
    assert_close(found, padded(of_answers, PARAMS, GROUPS).reshape(found.shape), 1e-5)
    jax.effects_barrier()
    assert np.any(seen)


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("by_segment", [False, True])
def test_make_map_is_right_with_a_prefix_that_reaches_into_the_answers(by_segment):
    function = functools.partial(of_answers, by_segment=by_segment)
    score = jax.jit(oa.make_map(function, buckets=buckets()))
    plain = jax.jit(functools.partial(padded, function, PARAMS))
    for seed, begin_alike, extra in itertools.product(range(4), (False, True), range(4)):
        batch = make_groups(seed, np.arange(2, 8), np.arange(18).reshape(6, 3) % 4 + 2, left=True)
        if begin_alike:
            batch["tokens"][batch["answer"] & (batch["answer"].cumsum(-1) == 1)] = 1
        found = score(PARAMS, batch | {"prompt": batch["prompt"] + extra})
        assert_close(found, plain(batch).reshape(found.shape), 1e-5)


def with_a_gap():
    """Its last prompt is padded on the right."""
    batch = make_groups(0, [3, 4, 5, 4], np.full((4, 3), 3))
    for name in ("tokens", "answer"):
        batch[name][3, :, 4:] = np.roll(batch[name][3, :, 4:], 2, -1)
    return batch


def answers_loss(params, batch, *, prefix_ids, **rest):
    count = batch["answer"][:, 1:].sum()
    return of_answers(params, batch, prefix_ids=prefix_ids, **rest).sum() / count, count


@pytest.mark.slow
@pytest.mark.parametrize("way", sweep(["one", "data_axis", "explicit"], quick=["one"]))
def test_a_label_that_follows_padding_is_rejected(way):
    run = stepper(way, answers_loss, buckets(prefix=None))
    assert run(with_a_gap())[1].reason == oa.Reason.LABEL_AFTER_GAP
    assert not run(make_groups(0, [3, 4, 5, 4], np.full((4, 3), 3), gaps=True))[1].reason


@pytest.mark.slow
def test_make_map_rejects_padding_between_a_prefix_and_its_answers():
    assert np.isnan(jax.jit(oa.make_map(of_answers, buckets=buckets()))(PARAMS, with_a_gap())).all()


@pytest.mark.slow
@pytest.mark.parametrize("way", sweep(["one", "data_axis", "explicit"], quick=["one"]))
def test_make_map_rejects_a_value_that_a_gap_would_lose(way):
    mesh = make_mesh((1 if way == "one" else 2,), explicit=way == "explicit")
    axis = "data" if way == "data_axis" else None
    function = functools.partial(of_answers, prefix_ids=None)
    score = jax.jit(oa.make_map(function, buckets=buckets(prefix=None), data_axis=axis))
    harmless = make_groups(0, [3, 4, 5, 4], np.full((4, 3), 3), gaps=True)
    with jax.set_mesh(mesh):
        lost, found = (score(PARAMS, place(x, mesh, "data")) for x in (with_a_gap(), harmless))
    assert np.isnan(lost).all()
    assert_close(found, padded(of_answers, PARAMS, harmless).reshape(found.shape), 1e-5)


@pytest.mark.slow
def test_check_loss_names_a_gap():
    with pytest.raises(AssertionError, match="a label follows padding"):
        oa.check_loss(answers_loss, PARAMS, with_a_gap(), buckets=buckets(prefix=None))


@pytest.mark.slow
def test_nnx_trains_evaluates_and_maps(nnx):
    def of_module(function):
        return lambda model, *x, **y: function({k: model[k][...] for k in PARAMS}, *x, **y)

    model = nnx.Dict({name: nnx.Param(x) for name, x in PARAMS.items()})
    grads, (weight, values) = truth(loss_fn, GROUPS)
    options = {"buckets": buckets(), "has_aux": True, "aux_reduction": "concat"}
    result = nnx.jit(oa.make_eval_step(of_module(loss_fn), **options))(model, GROUPS)
    mapped = nnx.jit(oa.make_map(of_module(log_probs), buckets=buckets()))(model, GROUPS)
    assert_close((result.aux, mapped * (values != 0)), (values, values), 1e-5)
    step = nnx.jit(oa.nnx.make_step(of_module(loss_fn), **options))
    m = step(model, nnx.Optimizer(model, SGD, wrt=nnx.Param), GROUPS)
    assert_close({k: PARAMS[k] - model[k][...] for k in PARAMS}, grads, 1e-4)
    assert (m.weight, m.reason, result.reason) == (weight, 0, 0)


def test_bad_arguments_are_refused():
    for options in ({"pack": False}, {"axis": 1}, {"prefix": 3}):
        with pytest.raises(ValueError, match="needs pack=True"):
            oa.Buckets(len, [4], 4, **{"pack": True, "axis": 2, "prefix": len} | options)
    with pytest.raises(ValueError, match=r"`prefix` gave int32\[4, 3\] for 4 prompts"):
        runner(cut=buckets(prefix=lambda x: x["answer"].sum(-1)))(GROUPS)
    with pytest.raises(TypeError, match="segment_ids, positions, prefix_ids"):
        oa.make_map(lambda p, x, *, segment_ids, positions: x, buckets=buckets())
    with pytest.raises(ValueError, match=r"the shape \(1, 3\)"):
        oa.attention_mask(np.ones((1, 3)), np.ones((1, 2)))
