"""The crash test in its short form, and proof that it notices a server that is broken."""

import subprocess
import sys

from programs import ROOT, source_environment


def crash_test(kills, fault="", *flags):
    command = [sys.executable, ROOT / "tests/run_crashes.py", f"--kills={kills}", "--fault", fault]
    return subprocess.run(
        [*command, *flags], capture_output=True, text=True, env=source_environment()
    )


def test_a_mixed_workload_loses_and_doubles_nothing_through_kills():
    result = crash_test(10)
    assert result.returncode == 0, result.stderr
    assert "comparisons" in result.stdout


def test_so_does_one_on_disk():
    result = crash_test(10, "", "--disk")
    assert result.returncode == 0, result.stderr
    assert "comparisons" in result.stdout


def test_the_crash_test_notices_a_fault():
    fault = "from replayhub_server.persistence import changes; changes._positions = lambda *_: None"
    result = crash_test(50, fault)
    assert result.returncode == 1
    assert "in _compare_links" in result.stderr, result.stderr
