import json
import re

from helpers import ROOT, finish, start_python

import optax_accum as oa
from docs.build_api import public_objects, signature


def test_the_public_names_and_signatures_are_those_released():
    found = [f"{module}.{name}{signature(item)}" for module, name, item in public_objects()]
    assert found == (ROOT / "tests/public_api.txt").read_text().splitlines()
    codes = {"ACCUMULATING": 0, "APPLIED": 1, "EMPTY": 2, "NONFINITE": 3, "SPIKE": 4}
    assert dict(oa.Outcome.__members__) == codes


def test_importing_loads_neither_orbax_nor_matplotlib():
    code = "import sys, optax_accum, optax_accum.history, optax_accum.linen; print(*sys.modules)"
    loaded = {name.split(".")[0] for name in finish(start_python("-c", code)).split()}
    assert "optax" in loaded
    assert not loaded & {"orbax", "matplotlib"}


def test_imports_point_one_way():
    table = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("## The map")[2]
    rows = re.findall(r"^\| \w+ \| (`.*?) \|", table, re.MULTILINE)
    layer = {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    for path in (ROOT / "optax_accum").rglob("*.py"):
        owner = path.relative_to(ROOT / "optax_accum").parts[0].removesuffix(".py")
        pattern = r"^from optax_accum(?:\.(\w+)| import \(?([\w, ]+|[^)]+))"
        for match in re.findall(pattern, path.read_text("utf-8"), re.MULTILINE):
            for name in re.findall(r"\w+", " ".join(match)):
                assert owner == "__init__" or layer[name] <= layer[owner], f"{path} imports {name}"


def test_the_benchmarks_run_and_their_contenders_agree(tmp_path):
    only = ["--only", "optimizer", "scanned", "ragged", "leaves"]
    finish(
        start_python("-m", "benchmarks", "--size", "tiny", "--rounds", 1, "--out", tmp_path, *only)
    )
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert results["scanned"]["contenders"]["make_step"]["gradient_error"] < 1e-4
    assert (tmp_path / "results.png").exists()
