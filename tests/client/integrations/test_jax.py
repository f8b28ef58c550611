"""Once JAX runs in a process, each fork there warns. So its tests have a process of their own."""

import sys

import pytest

from programs import ROOT, run, source_environment


def test_with_jax():
    tests = "tests/client/integrations/with_jax.py"
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests
    run(*command, cwd=ROOT, env=source_environment(JAX_PLATFORMS="cpu"))


def test_a_missing_jax_is_named(make, monkeypatch):
    buffer = make()
    buffer.add({"x": 1})
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ModuleNotFoundError, match="pip install jax"):
        buffer.sample(1).jax()
