"""Writes SB3's steps, as one stream per environment."""

from typing import Any

import numpy as np

from ... import Buffer
from ...protocol.dtypes import NDArrayAny
from ._layout import Layout, Obs


class Recorder:
    def __init__(self, buffer: Buffer, layout: Layout, n_envs: int, *, mark_resets: bool) -> None:
        self.n_envs, self._layout, self._mark_resets = n_envs, layout, mark_resets
        self.writer = buffer.writer(num_envs=n_envs, timeout=None)
        # The environments whose episodes are under way, and what each last showed.
        self._running = np.zeros(n_envs, bool)
        self._shown: NDArrayAny | None = None

    def add(
        self,
        obs: Obs,
        next_obs: Obs,
        action: NDArrayAny,
        reward: NDArrayAny,
        done: NDArrayAny,
        infos: list[dict[str, Any]],
    ) -> None:
        count, layout = self.n_envs, self._layout
        ended = np.array(done, bool).reshape(count)
        truncated = ended & np.array([i.get("TimeLimit.truncated", False) for i in infos], bool)
        item = {
            "obs": layout.stored_obs(obs, count),
            "action": layout.stored_action(action, count),
            "reward": np.asarray(reward).reshape(count),
            "next_obs": layout.stored_obs(next_obs, count),
            "terminated": ended & ~truncated,
            "truncated": truncated,
        }
        self._end_interrupted(_row_bytes(item["obs"]))
        # If this raises, the step is missing, and no episode may go on across the gap.
        self._shown = None
        self.writer.add(item)
        self._running, self._shown = ~ended, _row_bytes(item["next_obs"])

    def _end_interrupted(self, obs: NDArrayAny) -> None:
        """A second learn() resets the environments, and only the observations tell of it."""
        interrupted = self._running
        if self._shown is not None and self._shown.shape == obs.shape:
            interrupted = interrupted & (self._shown != obs).any(axis=1)
        if interrupted.any():
            streams = np.flatnonzero(interrupted).tolist()
            if self._mark_resets:
                self.writer.end_episode(streams)
            else:
                self.writer._cut(streams)


def _row_bytes(obs: Obs) -> NDArrayAny:
    """A copy, with a row for each environment. As bytes, a NaN equals itself."""
    parts = obs.values() if isinstance(obs, dict) else [obs]
    rows = [np.ascontiguousarray(part).reshape(len(part), -1).view(np.uint8) for part in parts]
    return np.concatenate(rows, axis=1)
