import re
import sys

from programs import ROOT, run


def test_the_agent_does_far_better_than_the_play_in_the_file(tmp_path):
    output = run(sys.executable, ROOT / "examples/offline_cartpole.py", cwd=tmp_path)
    assert "in 500 episodes" in output
    in_file, learned = map(int, re.findall(r"mean return.*: (\d+)", output))
    assert learned > 4 * in_file
