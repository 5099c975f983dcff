"""The docs' examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from helpers import SMOLLM, run_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/checkpoints.md"])
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), {})


def test_the_tensor_parallel_example():
    result = run_ranks(ROOT / "examples/tensor_parallel.py", SMOLLM, count=3)
    assert result.returncode == 0, result.stderr
    assert "Thursday, Friday" in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles}


def test_the_performance_page_is_its_template_with_the_stored_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.cpu import page

    written = page.PAGE.read_text(encoding="utf-8")
    assert written == page.render(ROOT / "docs/performance"), "run: python -m benchmarks.cpu.page"


def test_budgets_from_another_machine_leave_the_speed_figures_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.cpu import page

    path = tmp_path / "figures.json"
    monkeypatch.setattr(page, "setup", lambda: "first")
    page.store(path, {"test_chat::a": 1, "test_budget::a": 2, "test_budget::b": 3})
    monkeypatch.setattr(page, "setup", lambda: "second")
    assert page.store(path, {"test_budget::a": 4}) == {"test_chat::a": 1, "test_budget::a": 4}
    assert page.store(path, {"test_chat::b": 5}) == {"test_chat::b": 5, "test_budget::a": 4}


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert command in (ROOT / "README.md").read_text().splitlines()
