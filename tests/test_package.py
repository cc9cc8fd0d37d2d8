import ast
import importlib.metadata
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import ROOT, finish, start_python

import optax_accum as oa
from docs.build_api import public_objects, signature

PACKAGE = ROOT / "optax_accum"
# Each imports only from those before it.
LAYERS = ["_util", "_devices", "_jaxpr", "_state", "_transforms", "_ops", "_batching", "_step"]
LAYERS += ["_serialization", "_check", "__init__", "linen", "nnx", "history", "checkpoint", "demo"]


@pytest.mark.nnx
def test_the_public_names_and_signatures_are_those_released():
    signatures = [f"{module}.{name}{signature(item)}" for module, name, item in public_objects()]
    assert signatures == (ROOT / "tests/public_api.txt").read_text().splitlines()
    codes = {"ACCUMULATING": 0, "APPLIED": 1, "EMPTY": 2, "NONFINITE": 3, "SPIKE": 4}
    assert dict(oa.Outcome.__members__) == codes


def test_importing_loads_no_library_that_the_user_has_not_asked_for():
    code = "import sys, optax_accum; print(*sys.modules, '|'); import optax_accum.history as _, "
    code += "optax_accum.linen; print(*sys.modules)"
    alone, with_more = (set(x.split()) for x in finish(start_python("-c", code)).split("|"))
    assert "optax" in alone
    assert not alone & {"tqdm", "flax.nnx", "orbax.checkpoint", "matplotlib"}
    assert not with_more & {"flax.nnx", "orbax.checkpoint", "matplotlib"}


def test_the_version_is_the_installed_one():
    assert oa.__version__ == importlib.metadata.version("optax-accum")


def imports():
    """`(file, module)` for each import in the package, the names of `from` imports included."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.relative_to(PACKAGE), prefix + x.name) for x in node.names)


def test_imports_point_one_way():
    folders = {path.stem for path in PACKAGE.iterdir()} - {"__pycache__", "py"}
    assert folders == set(LAYERS)
    for path, module in imports():
        package, layer, *_ = [*module.split("."), None]
        if package == "optax_accum" and layer in LAYERS:
            importing_layer = pathlib.Path(path.parts[0]).stem
            assert LAYERS.index(layer) <= LAYERS.index(importing_layer), f"{path} imports {module}"


def test_only_one_folder_touches_a_jaxpr_and_one_file_names_primitives():
    internals = {"eqns", "invars", "outvars", "constvars", "consts", "primitive", "aval"}
    internals |= {"jaxpr", "make_jaxpr", "eval_jaxpr"}
    tools = (
        "jax.extend",
        "jax.interpreters",
        "optax_accum._jaxpr.walk",
        "optax_accum._jaxpr.rewrite",
    )
    for path, module in imports():
        assert path.parts[0] == "_jaxpr" or not module.startswith(tools), f"{path}: {module}"
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text("utf-8")
        attributes = {x.attr for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Attribute)}
        assert path.parent.name == "_jaxpr" or not attributes & internals, path
        assert path.name == "primitives.py" or "primitive.name" not in text, path


def test_no_planner_knows_of_the_check():
    checking = ("verify", "weighing", "comparison")
    for path, module in imports():
        if path.parts[0] == "_batching" and path.stem not in checking:
            assert not set(checking) & set(module.split(".")), path


def test_one_file_knows_how_sums_are_laid_out_and_two_import_nnx():
    knowing = [
        x.name
        for x in PACKAGE.rglob("*.py")
        if x.parent.name != "_batching" and re.search(r"\.owners\b", x.read_text("utf-8"))
    ]
    assert knowing == ["sums.py"]
    importing = {path.name for path, module in imports() if module == "flax.nnx"}
    assert importing == {"nnx.py", "modules.py"}


@pytest.mark.parametrize("steps", [1, 2])
def test_an_exported_step_can_be_serialized(steps):
    plain = optax.GradientTransformation(lambda _: (), lambda grads, state, params: (grads, state))
    inner = oa.dynamic_loss_scale(
        oa.skip_spikes(oa.track_norms(plain, oa.by_path)), oa.LossScaleConfig(8.0)
    )
    tx, params = oa.accumulate(inner, steps, track_noise=True), {"w": jnp.zeros(())}
    step = oa.make_step(lambda p, x: (p["w"].astype("f4") * x.mean(), len(x)), tx)
    args = params, tx.init(params), jnp.array([1.0, 2.0, 6.0])
    exported = jax.export.deserialize(jax.export.export(jax.jit(step))(*args).serialize())
    params, state, m = exported.call(*args)
    assert (params["w"], m.group_names, m.precision.compute_dtype) == (3, ("w",), jnp.float16)
    assert jax.tree.structure(state) == jax.tree.structure(args[1])


@pytest.mark.slow
def test_the_benchmarks_run_and_their_contenders_agree(tmp_path):
    only = ["--only", "optimizer", "scanned", "terms", "leaves", "import"]
    finish(
        start_python("-m", "benchmarks", "--size", "tiny", "--rounds", 1, "--out", tmp_path, *only)
    )
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert results["scanned"]["contenders"]["make_step"]["gradient_error"] < 1e-4
    assert (tmp_path / "results.png").exists()


@pytest.mark.slow
def test_the_gpu_benchmark_runs_and_its_contenders_agree(tmp_path):
    options = ["--size", "tiny", "--rounds", 1, "--only", "step-one-row", "--out", tmp_path]
    finish(start_python("-m", "benchmarks.gpu", *options))
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert results["step-one-row"]["contenders"]["make_step"]["gradient_error"] < 0.02
