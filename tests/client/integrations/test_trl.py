"""The recipe of docs/trl.md, run as it is printed."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from programs import ROOT, python_blocks, run, source_environment


def test_each_completion_reaches_trl_beside_its_own_prompt(client, tmp_path):
    env = source_environment(
        HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1"
    )
    env["PYTHONPATH"] += os.pathsep + str(ROOT / "tests")
    run(sys.executable, Path(__file__).with_name("with_trl.py"), client.url, cwd=tmp_path, env=env)


def test_late_and_repeated_completions_are_left_out(client):
    recipe = {}
    exec("\n".join(python_blocks(ROOT / "docs/trl.md")), recipe)
    rollout_func = recipe["remote_rollouts"](client)
    trainer = SimpleNamespace(model=SimpleNamespace(state_dict=lambda: {"weight": 1.0}))

    def answer(call, row, token):
        tokens = {"prompt_ids": [row], "completion_ids": [token], "logprobs": [-1.0]}
        client.buffer("completions").add({"call": call, "row": row, **tokens})

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(rollout_func, ["a", "b", "c"], trainer)
        call = client.buffer("prompts").sample(3)["call"][0]
        for row in (2, 2, 0):
            answer(call, row, token=10 + row)
        for row in (0, 1):
            answer("an earlier call", row, token=99)
        answer(call, 1, token=11)
        assert result.result(20)["completion_ids"] == [[10], [11], [12]]
