"""Each example checks its own result. The Python in the docs runs too, a page at a time."""

import re
import subprocess
import sys

import pytest

from support import ROOT

EXAMPLES = [
    ["demo.py"],
    ["demo.py", "HuggingFaceTB/SmolLM2-135M-Instruct"],
    ["generate.py"],
    ["generate.py", "openai-community/gpt2"],
    ["shrink_minilm.py"],
]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if CODE.search(p.read_text())
]


def run_script(*arguments, directory):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=directory, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("example", EXAMPLES, ids=" ".join)
def test_example(example, tmp_path):
    run_script(ROOT / "examples" / example[0], *example[1:], directory=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(CODE.findall(page.read_text())))
    run_script("page.py", directory=tmp_path)
