import copy

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from pettingzoo.utils import parallel_to_aec

from replayhub import InvalidRequestError, SchemaError
from replayhub.integrations.pettingzoo import RecordParallel

pytestmark = pytest.mark.also_on_shards

LIVES = {"a": (0, 2, "terminated"), "b": (0, 5, "truncated"), "c": (3, 4, "terminated")}


class Lives(ParallelEnv):
    """Each agent joins and leaves at set times. It sees the time, in an array that is reused."""

    def __init__(self, lives=LIVES, wide=()):
        self.metadata, self.render_mode, self.closed = {}, None, False
        self.lives, self.possible_agents = lives, list(lives)
        self.clocks = {a: np.zeros(1 + (a in wide), np.float32) for a in lives}
        self.moves = spaces.Discrete(9)
        self.sights = {
            a: spaces.Dict(
                time=spaces.Box(0, 99, clock.shape), more=spaces.Tuple([spaces.Text(9), self.moves])
            )
            for a, clock in self.clocks.items()
        }

    def observation_space(self, agent):
        return self.sights[agent]

    def action_space(self, agent):
        return self.moves

    def look(self, agents):
        for clock in self.clocks.values():
            clock[:] = self.time
        return {a: {"time": self.clocks[a], "more": (a, 1)} for a in agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, [a for a, life in self.lives.items() if life[0] == 0]
        return self.look(self.agents), {a: {} for a in self.agents}

    def step(self, actions):
        self.time += 1
        ends = {a: how for a, (_, end, how) in self.lives.items() if end == self.time}
        told = self.agents + [a for a, life in self.lives.items() if life[0] == self.time]
        self.agents = [a for a in told if a not in ends]
        told = [a for a in told if ends.get(a) != "untold"]
        flags = ({a: ends.get(a) == how for a in told} for how in ("terminated", "truncated"))
        return self.look(told), dict.fromkeys(told, self.time), *flags, {a: {} for a in told}

    def close(self):
        self.closed = True


def play(env, steps=99):
    env.reset()
    while env.agents and env.time < steps:
        env.step(dict.fromkeys(env.agents, env.time + 1))


def episodes(buffer):
    """Each episode's agent, the times that it saw, and its last flags."""
    found = []
    for steps in buffer.episodes():
        times, (agent,) = steps["obs"]["time"][:, 0], set(steps["agent"].tolist())
        for after in (steps["next_obs"]["time"][:, 0], steps["action"], steps["reward"]):
            assert after.tolist() == (times + 1).tolist()
        assert set(steps["obs"]["more"][0]) == {"abc"[agent]}
        found.append((agent, times.tolist(), steps["terminated"][-1], steps["truncated"][-1]))
    return sorted(found)


WHOLE = [(0, [0, 1], True, False), (1, [0, 1, 2, 3, 4], False, True), (2, [3], True, False)]


def test_agents_that_leave_early_or_join_late_have_their_own_episodes(make):
    buffer = make()
    with RecordParallel(Lives(), buffer) as env:
        play(env)
        play(env)
    assert env.closed
    assert (episodes(buffer), len(buffer)) == (sorted(WHOLE * 2), 16)


def test_a_reset_truncates_and_a_close_leaves_episodes_open(make):
    buffer = make()
    env = RecordParallel(Lives(), buffer)
    play(env, 3)
    env.writer.flush()
    play(env, 1)
    env.close()
    assert (episodes(buffer), len(buffer)) == ([WHOLE[0], (1, [0, 1, 2], False, True)], 7)


def test_an_agent_that_leaves_without_a_flag_is_truncated(make):
    buffer = make()
    with RecordParallel(Lives({"a": (0, 2, "unflagged"), "b": (0, 4, "untold")}), buffer) as env:
        play(env)
    assert episodes(buffer) == [(0, [0, 1], False, True), (1, [0, 1, 2], False, True)]


def test_only_a_terminated_agent_may_lack_its_final_observation(make):
    class Unseeing(Lives):
        def look(self, agents):
            return super().look(self.agents)

    buffer = make()
    with RecordParallel(Unseeing(), buffer) as env:
        with pytest.raises(SchemaError, match=r"agent 'b' left .* its final observation"):
            play(env)
        env.flush()
        first = next(steps for steps in buffer.episodes() if steps["agent"][0] == 0)
    assert first["next_obs.time"].tolist() == [[1], [1]]
    assert (first["reward"].tolist(), first["terminated"].tolist()) == ([1, 2], [False, True])


def test_agents_with_unequal_spaces_need_their_own_buffers(make):
    narrow, wide = make(), make()
    with pytest.raises(SchemaError, match=r"'obs.time' .* agent 'a'.* agent 'b'.* pass a dict"):
        RecordParallel(Lives(wide="b"), narrow)
    with RecordParallel(Lives(wide="b"), {"a": narrow, "b": wide, "c": narrow}) as env:
        play(env)
        env.flush()
        assert (episodes(narrow), episodes(wide)) == (WHOLE[::2], WHOLE[1:2])


def test_an_agent_without_a_buffer_and_a_copy_store_nothing(make):
    buffer = make()
    with RecordParallel(Lives(), {"a": None, "b": None, "c": buffer}) as env:
        play(copy.deepcopy(env))
        play(env)
    assert (episodes(buffer), len(buffer)) == (WHOLE[2:], 1)


def test_a_bad_action_is_refused_before_the_step_and_a_failed_step_needs_a_reset(make):
    with RecordParallel(Lives(), make()) as env:
        with pytest.raises(ResetNeeded):
            env.step({})
        env.reset()
        with pytest.raises(SchemaError, match=r"agent 'b' .* has no 'action'"):
            env.step({"a": 1})
        with pytest.raises(SchemaError, match=r"'action.b' has shape \(2,\)"):
            env.step({"a": 1, "b": [1, 1]})
        assert env.time == 0
        env.unwrapped.agents.append("stranger")
        env.unwrapped.clocks["stranger"] = np.zeros(1)
        with pytest.raises(SchemaError, match="'stranger' is not among"):
            env.step({"a": 1, "b": 1})
        with pytest.raises(ResetNeeded):
            env.step({"a": 1, "b": 1})


def test_what_cannot_be_recorded_is_refused_with_the_cure(make):
    buffer = make()
    for env, target, options, message in [
        (parallel_to_aec(Lives()), buffer, {}, "aec_to_parallel"),
        (generated_agents_parallel_v0.parallel_env(), buffer, {}, "possible_agents"),
        (Lives(), {"a": buffer}, {}, "lacks the agent 'b'"),
        (Lives(), {"z": buffer}, {}, "names 'z'"),
        (Lives(), buffer, {"num_envs": 3}, "no num_envs"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            RecordParallel(env, target, **options)


def test_it_passes_pettingzoos_own_test(make):
    buffer = make()
    with RecordParallel(Lives(), buffer) as env:
        parallel_api_test(env)
    assert buffer.info().episodes == 6
