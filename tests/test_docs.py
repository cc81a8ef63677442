"""Every Python block of the manual and every example runs, and prints what its page shows."""

import doctest
import re
import runpy
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A Python block, and the text block that directly follows it, which shows its output.
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```(?:\n+\1```text\n(.*?)^\1```)?", re.DOTALL | re.MULTILINE)
# A comment on a call to print shows its output if it contains the wildcard "...".
OUTPUT_COMMENT = re.compile(r"^ *print\(.*\)  # (.*\.\.\..*)$", re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


def contains_output(output, expected):
    """Whether `output` contains `expected`, ignoring whitespace and quote style."""
    pattern, output = (text.replace('"', "'") for text in (f"...{expected.strip()}...", output))
    return doctest.OutputChecker().check_output(pattern, output, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # A real module, since pydantic and dataclasses look up the module of a class.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text("utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(2))  # Tracebacks then give the line of the page.
        exec(compile(padding + textwrap.dedent(block[2]), str(page), "exec"), vars(module))
        output = capsys.readouterr().out
        for expected in filter(None, [block[3], *OUTPUT_COMMENT.findall(block[2])]):
            assert contains_output(output, expected), f"{page.name} shows {expected!r}, but printed {output!r}."


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example_runs(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
