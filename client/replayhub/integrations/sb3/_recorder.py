"""Writes SB3's steps, as one stream per environment."""

from typing import Any

import numpy as np

from ... import Buffer
from ...protocol.data.dtypes import NDArrayAny
from ._converter import Obs, StepConverter


class Recorder:
    def __init__(
        self, buffer: Buffer, converter: StepConverter, n_envs: int, *, timeouts: bool
    ) -> None:
        """`timeouts` is SB3's `handle_timeout_termination`."""
        self.n_envs, self._converter, self._timeouts = n_envs, converter, timeouts
        # A writer of one stream is much faster without the axis.
        self._lead = (n_envs,) if n_envs > 1 else ()
        self.writer = buffer.writer(num_envs=n_envs if self._lead else None, timeout=None)
        # Whether each environment's last step ended its episode, and what they last showed.
        self._ended = np.ones(n_envs, bool)
        self._shown: list[bytes] | None = None

    def add(
        self,
        obs: Obs,
        next_obs: Obs,
        action: NDArrayAny,
        reward: NDArrayAny,
        done: NDArrayAny,
        infos: list[dict[str, Any]],
    ) -> None:
        lead, converter = self._lead, self._converter
        ended = np.array(done, bool).reshape(self.n_envs)
        truncated = np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        # SB3 stops a return at a timeout even if it is not `done`, unless it ignores timeouts.
        if self._timeouts:
            ended |= truncated
        else:
            truncated &= ended
        item = {
            "obs": converter.stored_obs(obs, lead),
            "action": converter.stored_action(action, lead),
            "reward": np.asarray(reward).reshape(lead),
            "next_obs": converter.stored_obs(next_obs, lead),
            "terminated": (ended ^ truncated).reshape(lead),
            "truncated": truncated.reshape(lead),
        }
        # A second learn() resets the environments, and only the observations tell of it.
        if (seen := _bytes(item["obs"])) != self._shown:
            self._interrupt(~self._ended & self._changed(seen))
        # If this raises, the step is missing, and no episode may go on across the gap.
        self._shown = None
        self.writer.add(item)
        self._ended, self._shown = ended, _bytes(item["next_obs"])

    def _changed(self, seen: list[bytes]) -> Any:
        """For each environment: whether it may not be where its last step left it."""
        if self._shown is None or list(map(len, seen)) != list(map(len, self._shown)):
            return True
        old, new = (
            np.hstack([np.frombuffer(part, np.uint8).reshape(self.n_envs, -1) for part in parts])
            for parts in (self._shown, seen)
        )
        return (old != new).any(axis=1)

    def _interrupt(self, chosen: NDArrayAny) -> None:
        if streams := np.flatnonzero(chosen).tolist():
            # Where a truncation counts as an end, marking a reset as one would change a target.
            if self._timeouts:
                self.writer.end_episode(streams)
            else:
                self.writer._cut(streams)


def _bytes(obs: Obs) -> list[bytes]:
    """A copy that is quick to compare, and in which a NaN equals itself."""
    return [part.tobytes() for part in obs.values()] if isinstance(obs, dict) else [obs.tobytes()]
