"""The checks of `make reference` notice each fault. `make test` runs them on the real pages."""

import runpy

import pytest

from programs import ROOT

MODULE, PAGE = "replayhub.datasets", "replayhub/datasets.html"
MEMBERS = [f"Summary.{name}" for name in ("format", "steps", "episodes", "dropped", "skipped")]
MEMBERS += [f"Summary.{name}" for name in ("reasons", "layout", "alignment", "nbytes")]
WHOLE = "".join(f'<div id="{name}">' for name in ("load", "save", "Summary", *MEMBERS))


@pytest.fixture(scope="module")
def problems():
    return runpy.run_path(str(ROOT / "scripts/reference.py"))["problems"]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (WHOLE + '<a href="#load"><a href="../index.html"><a href="https://example.com">', []),
        (WHOLE.replace('"save"', '"x"'), [f"{MODULE}.save is missing"]),
        (WHOLE.replace("Summary.steps", "x"), [f"{MODULE}.Summary.steps is missing"]),
        (WHOLE + "<b>replayhub</b>._buffer.Buffer", [f"{PAGE} shows replayhub._buffer.Buffer"]),
        (WHOLE + "replayhub.protocol.errors", [f"{PAGE} shows replayhub.protocol.errors"]),
        (WHOLE + '<script src="//example.com/a.js">', [f"{PAGE} loads //example.com/a.js"]),
        (WHOLE + "url(https://example.com/a)", [f"{PAGE} loads https://example.com/a"]),
        (WHOLE + '<a href="#gone">', [f"{PAGE} has a broken link to {PAGE}#gone"]),
        (WHOLE + '<a href="../gone.html#x">', [f"{PAGE} has a broken link to gone.html#x"]),
    ],
    ids=["whole", "name", "member", "private", "protocol", "script", "style", "anchor", "page"],
)
def test_each_fault_of_a_page_is_named(problems, page, expected):
    assert list(problems({PAGE: page, "index.html": ""}, [MODULE])) == expected
