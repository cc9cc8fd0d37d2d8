"""Correct programs that could wait forever. Each ends itself after two minutes."""

import faulthandler
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import assert_close, make_mesh, place
from jax import P, lax

import optax_accum as oa

RNG, SGD = np.random.default_rng(0), optax.sgd(1.0)


def negatives():
    """The loss samples until no negative equals its label."""

    def loss_fn(table, tokens, key):
        def sample_again(state):
            key, negatives = state
            key, subkey = jax.random.split(key)
            new = jax.random.randint(subkey, tokens.shape, 0, 3)
            return key, jnp.where(negatives == tokens, new, negatives)

        _, negatives = lax.while_loop(lambda x: (x[1] == tokens).any(), sample_again, (key, tokens))
        losses = table[tokens] + jnp.where(negatives == tokens, jnp.nan, 0) + 0.1 * negatives
        return losses.mean(where=tokens > 0), (tokens > 0).sum()

    lengths, table, key = np.array([[2, 6, 3, 2, 6, 3]]).T, jnp.ones(3), jax.random.key(0)
    tokens = np.int32((1 + np.arange(6) % 2) * (np.arange(6) < lengths))
    buckets = oa.Buckets(lambda x: (x > 0).sum(1), (3, 6), 12)
    new, _, m = jax.jit(oa.make_step(loss_fn, SGD, buckets=buckets))(
        table, SGD.init(table), tokens, key=key
    )
    assert m.reason == 0 and np.isfinite(m.loss)
    shares = np.bincount(tokens[tokens > 0]) / (tokens > 0).sum()
    np.testing.assert_allclose(table - new, shares, atol=1e-6)


def split_vocabulary():
    """The compiler puts a collective into the loop of `map_where`, whose masks differ by device."""
    head, hidden = np.float32(RNG.normal(size=(4, 16))), np.float32(RNG.normal(size=(4, 6, 4)))
    batch = {"x": hidden, "mask": np.arange(6) < np.array([[6, 5, 1, 0]]).T}
    mesh = make_mesh((2, 2), ("data", "model"))

    def token_loss(head, x):
        logits = x @ head
        return jax.nn.logsumexp(logits[..., 3:14], -1) - logits[..., 9]

    def make_loss(way):
        def total(head, rows):
            x = lax.with_sharding_constraint(rows["x"], P("data")) if way == "named" else rows["x"]
            losses = oa.map_where(
                lambda x: token_loss(head, x), x, where=rows["mask"], chunk_size=1
            )
            return losses.sum()

        def in_a_branch(head, rows):  # Only the first device has a first row with two labels.
            def plain():
                return oa.map_where(
                    lambda x: x.sum(-1), rows["x"], where=rows["mask"], chunk_size=1
                ).sum()

            return total(head, rows) + lax.cond(rows["mask"][0, 1], plain, lambda: 0.0)

        function = in_a_branch if way == "in a branch" else total
        return lambda head, rows: (function(head, rows) / rows["mask"].sum(), rows["mask"].sum())

    expected = jax.grad(lambda head: token_loss(head, hidden).mean(where=batch["mask"]))(head)
    arguments = place(head, mesh, None, "model"), SGD.init(head), place(batch, mesh, "data")
    for way in ("plain", "named", "in a branch"):
        step = oa.make_step(make_loss(way), SGD, microbatch_size=4, data_axis="data")
        with jax.set_mesh(mesh):
            assert_close(head - np.asarray(jax.jit(step)(*arguments)[0]), expected)

    tx = oa.accumulate(SGD, 1, axis_name="data")
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P(), "axis_names": {"data"}}
    mapped = jax.shard_map(oa.make_step(make_loss("plain"), tx), mesh=mesh, **specs)
    new = jax.jit(mapped)(arguments[0], tx.init(head), arguments[2])[0]
    assert_close(head - np.asarray(new), expected)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(120, exit=True)
    {"negatives": negatives, "split_vocabulary": split_vocabulary}[sys.argv[1]]()
    print("done")
