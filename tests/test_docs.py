import collections
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from helpers import ROOT, need_devices
from recipes import CHECKS, its_own

import optax_accum as oa
from docs import build_api

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def marked(page):
    marks = [pytest.mark.nnx] * any("nnx" in block for block in blocks(page))
    return pytest.param(page, marks=marks, id=page.name)


def anchors(page):
    """The fragments that GitHub gives a page's headings. A repeated one gets a number."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    seen = collections.Counter()
    for heading in re.findall(r"^#+ (.*)", prose, re.MULTILINE):
        name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def kept(x):
    """An example may donate an array, or an earlier one may have."""
    return None if isinstance(x, jax.Array) and x.is_deleted() else jnp.copy(x)


def run(page):
    """From an empty file."""
    names = {}
    for index, (block, check) in enumerate(zip(blocks(page), CHECKS[page.name], strict=True), 1):
        assert check is not its_own or "assert " in block
        start = jax.tree.map(kept, names.get("params"))
        exec(compile(block, f"{page.name}, block {index}", "exec"), names)
        check(start, SimpleNamespace(**names))


def test_the_readmes_examples_learn_as_the_whole_batch_does(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(README)
    losses = [float(x) for x in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("page", [marked(page) for page in PAGES if blocks(page)])
def test_each_example_gives_an_independent_value(page, tmp_path, monkeypatch):
    need_devices(4 if page.name in ("devices.md", "pre-training.md", "wide-rows.md") else 1)
    if page.name == "tunix.md":
        pytest.importorskip("tunix", reason="`make test-tunix` installs Tunix and runs this")
    monkeypatch.chdir(tmp_path)
    run(page)


def test_the_guide_explains_each_outcome_and_reason():
    text = (ROOT / "docs/guide/troubleshooting.md").read_text("utf-8")
    names = {*oa.Outcome.__members__, *oa.Reason.__members__} - {"NONE"}
    assert set(re.findall(r"^\| `([A-Z_]+)` \|", text, re.MULTILINE)) == names


@pytest.mark.nnx
def test_the_api_page_is_up_to_date():
    assert build_api.PAGE.read_text("utf-8") == build_api.render(), "Run `make api`."


@pytest.mark.every_case
@pytest.mark.parametrize("page", [README, ROOT / "CONTRIBUTING.md", *PAGES], ids=lambda p: p.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_guide_for_contributors_names_files_that_exist():
    files = [
        x.as_posix() for folder in ("optax_accum", "tests") for x in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    assert named and [x for x in named if not any(path.endswith("/" + x) for path in files)] == []
