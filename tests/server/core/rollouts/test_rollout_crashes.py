"""The crash test for rollouts in its short form."""

import subprocess
import sys

from programs import ROOT, source_environment


def test_no_group_is_split_skipped_or_repeated_through_kills():
    command = [sys.executable, ROOT / "tests/run_rollout_crashes.py", "--kills=12"]
    result = subprocess.run(command, capture_output=True, text=True, env=source_environment())
    assert result.returncode == 0, result.stderr
    assert "no group was split" in result.stdout
