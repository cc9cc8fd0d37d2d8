"""Each private name of another library still does what we need of it."""

import re

import fsspec
import optax
from etils import epath
from helpers import ROOT

from optax_accum._util import private


def test_listings_are_forgotten(monkeypatch):
    store, calls = fsspec.filesystem("memory"), []
    monkeypatch.setattr(store, "invalidate_cache", lambda: calls.append("forgotten"))
    path = epath.Path("gs://bucket/run")
    monkeypatch.setattr(type(path._backend), "fs", lambda self, path: store)
    private.forget_listings(path)
    assert calls == ["forgotten"]


def test_optaxs_placeholder_is_recognized():
    seen = []

    def init(params):
        seen.append(private.is_placeholder(params))
        return params

    optax.tree_map_params(init, lambda x: x, 1.0)
    assert seen == [True] and not private.is_placeholder({"w": 1.0})


def test_no_other_module_uses_a_private_name_of_a_library():
    pattern = r"\b(jax|jnp|lax|optax|flax|nnx|ocp|np|threading)(\.\w+)*\._[a-z]|__self__"
    files = (ROOT / "optax_accum").rglob("*.py")
    assert {x.name for x in files if re.search(pattern, x.read_text("utf-8"))} <= {"private.py"}
