import contextlib
import re
import runpy

from programs import ROOT


def test_the_agent_does_far_better_than_the_play_in_the_file(client, monkeypatch, capsys, caplog):
    # In this process and on the tests' server, since starting both anew takes most of its time.
    monkeypatch.setattr("replayhub.local", lambda: contextlib.nullcontext(client))
    monkeypatch.setattr("sys.argv", ["offline_cartpole.py"])
    runpy.run_path(str(ROOT / "examples/offline_cartpole.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "in 500 episodes" in output
    in_file, learned = map(int, re.findall(r"mean return.*: (\d+)", output))
    assert learned > 4 * in_file
    assert [info.problems for info in client.buffers()] == [[]]
    assert caplog.messages == []
