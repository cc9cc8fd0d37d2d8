import re

import pytest
from helpers import ROOT, need_devices

from docs import build_api

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run(*pages):
    names = {}
    for page in pages:
        for index, block in enumerate(blocks(page), 1):
            exec(compile(block, f"{page.name}, block {index}", "exec"), names)


def test_the_readmes_example_learns(capsys):
    run(README)
    losses = [float(x) for x in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_the_examples_run_and_their_own_assertions_hold(page, tmp_path, monkeypatch):
    need_devices(4 if page.name in ("devices.md", "checkpoints.md") else 1)
    monkeypatch.chdir(tmp_path)
    assert any("assert " in block for block in blocks(page))
    run(README, page)


def test_the_api_page_is_up_to_date():
    assert build_api.PAGE.read_text("utf-8") == build_api.render(), "Run `make api`."


@pytest.mark.parametrize("page", [README, ROOT / "CONTRIBUTING.md", *PAGES], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
