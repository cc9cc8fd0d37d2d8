"""Without NNX, so that it also runs on a JAX with which Flax cannot import that."""

import jax
import pytest

from optax_accum._jaxpr.dropped import raise_if_dropped


def watched(x):
    return raise_if_dropped({"new": x + 1, "other": x - 1}, x * 2, "The result is lost.")


def test_a_report_without_any_of_its_result_raises():
    with pytest.raises(TypeError, match="The result is lost"):
        jax.jit(lambda x: watched(x)[1])(3.0)


def test_what_is_kept_has_its_values():
    assert jax.jit(watched)(3.0) == ({"new": 4, "other": 2}, 6)
    assert jax.jit(lambda x: ((y := watched(x))[0]["new"], y[1]))(3.0) == (4, 6)
    assert jax.jit(lambda x: watched(x)[0]["other"])(3.0) == 2


def test_a_result_that_only_feeds_a_scans_next_iteration_is_not_dropped():
    def reports(x):
        return jax.lax.scan(lambda x, _: ((y := watched(x))[0]["new"], y[1]), x, length=3)[1]

    assert jax.jit(reports)(3.0).tolist() == [6, 8, 10]
