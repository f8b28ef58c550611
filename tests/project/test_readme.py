"""The code in the README and the docs runs as it is printed."""

import subprocess
import sys

import pytest

from programs import ROOT, python_blocks, source_environment, warnings_in


def scripts():
    """Each block of the README stands alone; a page's blocks build on one another."""
    for number, block in enumerate(python_blocks(ROOT / "README.md"), 1):
        yield pytest.param(block, id=f"README.md-{number}")
    for page in sorted(ROOT.glob("docs/*.md")):
        if blocks := python_blocks(page):
            yield pytest.param("\n".join(blocks), id=page.name)


@pytest.mark.parametrize("script", list(scripts()))
def test_code_runs_without_a_warning(script, tmp_path):
    # A file, since multiprocessing must be able to import the main module.
    (tmp_path / "main.py").write_text(script, "utf-8")
    command, env = [sys.executable, "main.py"], source_environment()
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert warnings_in(done.stderr) == []


def test_a_warning_would_be_seen(tmp_path):
    script = "import replayhub; replayhub.local().create_buffer('b', capacity=1, alpha=1)"
    with pytest.raises(AssertionError, match="ignores alpha"):
        test_code_runs_without_a_warning(script, tmp_path)


def test_only_python_blocks_are_run(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\na = 1\n```\n```py\nfragment\n```\n```sh\nls\n```\n"
        "- In a list:\n  ```python\n  if a:\n      b = 2\n  ```\n"
    )
    assert python_blocks(page) == ["a = 1\n", "if a:\n    b = 2\n"]
