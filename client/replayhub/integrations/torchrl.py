"""Use a buffer from TorchRL. Install TorchRL with `pip install '.[torchrl]'`.

```python
replay = RemoteReplayBuffer(buffer, 64, n_step=3, gamma=0.99)
for data in collector:
    replay.extend(data)
    sample = replay.sample()
    loss(sample)["loss"].backward()
    replay.update_tensordict_priority(sample)
```
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Unpack

import numpy as np
import torch
from tensordict import TensorDictBase

from .. import Batch, Buffer, InvalidRequestError, SchemaError
from .._backends.size_limit import is_too_large
from .._sampling.options import SampleOptions, Sampling
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.ragged import JSON
from ..protocol.data.tree import Path, dotted, flatten
from ..protocol.data.values import NO_ID, to_array, to_priorities, to_values
from ..protocol.errors import show
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_STREAMS, check_count
from ..protocol.problems import Problem
from ._tensordicts import FLAGS, columns_of, tensordict_of
from ._trajectories import StepKeys, Trajectories, fingerprints

__all__ = ["RemoteReplayBuffer"]

_MASK = ("collector", "mask")
_TRAJECTORY = ("collector", "traj_ids")
_STEPS = "steps_to_next_obs"
# Without one of these, the other fields would mean something else.
_ESSENTIAL = {(name,) for name in (*FLAGS, _STEPS)}
_REFUSED_OPTIONS = {
    "first_only": "every field of a TensorDict has its time axis",
    "offsets": "all fields of a TensorDict have the same time axis",
    "pad_mode": "it is for offsets",
    "burn_in": "TorchRL's losses would train on those steps too",
    "cross_episodes": "a trajectory is not linked to the one after it",
}
_COUNT_SECONDS = 0.1


class RemoteReplayBuffer:
    """Takes the place of TorchRL's `TensorDictReplayBuffer`, prioritized or not.

    The steps are kept in a buffer on a server, and each call has taken effect when it returns.
    The object can be pickled, so a multi-process collector can take it as `replay_buffer=`. It
    works with TorchRL's trainers and their checkpoints, but does not support its transforms,
    storages or samplers.

    An episode ends where `done`, `terminated` or `truncated` is true under `next`. A step continues
    an earlier step's episode if it starts in the state where that step ended, and has the same
    `("collector", "traj_ids")` or, without that key, comes from the same environment.

    The first steps that you store decide which keys the buffer has. Additional keys of later steps
    are left out, with a warning.
    """

    # A multi-process collector fills a buffer that lacks this with made-up steps, to allocate it.
    _storage = None
    # These are not set in __init__, since older pickles lack them.
    # The inserts that `write_count` leaves out.
    _uncounted = 0
    # The steps in one request, each of which may need a stream. Lowered when one is too large.
    _most_rows = MAX_STREAMS
    # The buffer's, once it has been asked. Without groups it is 1.
    _group_size: int | None = None

    def __init__(
        self,
        buffer: Buffer,
        batch_size: int | None = None,
        *,
        device: Any = "cpu",
        priority_key: str | tuple[str, ...] = "td_error",
        beta: float | Callable[[int], float] | None = None,
        timeout: float | None = None,
        **options: Unpack[SampleOptions],
    ) -> None:
        """Wrap a buffer, and set how it is sampled.

        Args:
            buffer: The buffer that holds the steps. For prioritized replay, create it with
                `kind="prioritized"`.
            batch_size: The number of rows in a sample. By default, every call of `sample` must give
                it. In a buffer with `group_by`, it must be a multiple of `group_size`.
            device: The device that samples are put on. Defaults to `"cpu"`.
            priority_key: The key that holds the steps' priorities. Defaults to `"td_error"`.
            beta: The exponent of the importance weights. Defaults to the buffer's `beta`. It may be
                a function of the number of samples so far, such as `replayhub.linear`.
            timeout: How many seconds to wait for steps to sample, or for room to store. Defaults to
                the client's timeout.
            **options: The other options of `replayhub.Buffer.sample`, except `first_only`,
                `cross_episodes`, `burn_in`, `offsets` and `pad_mode`:

                - `replace`: Whether a batch may hold an item twice. Defaults to the buffer's.
                - `normalize`: What the importance weights are divided by: the largest weight in
                  the "batch", the largest in the "buffer" (the default, as in
                  TorchRL), or "none".
                - `fields`: The names of the fields to return. Defaults to all of them.
                - `n_step`, `gamma`: Return n-step returns. Give the loss the same `gamma`.
                - `sequence_length`: Return windows of this many consecutive steps. `pad` and
                  `stride` adjust the windows.
                - `hindsight`: A `replayhub.Hindsight`, which relabels goals.

        Raises:
            InvalidRequestError: An option is unknown or not supported, or has a value of the
                wrong kind.
        """
        for option, reason in _REFUSED_OPTIONS.items():
            if options.get(option):
                raise InvalidRequestError(f"RemoteReplayBuffer cannot take {option}: {reason}")
        options.setdefault("normalize", "buffer")
        # A wrong option should fail here, and not after the collector's warm-up.
        size = 1 if batch_size is None else batch_size
        Sampling.of(buffer._backend, size, None if callable(beta) else beta, options)
        self._buffer, self._batch_size, self._options = buffer, batch_size, options
        self._device, self._priority_key = torch.device(device), priority_key
        self._beta, self._timeout = beta, timeout
        self._trajectories = Trajectories(buffer)
        self._surplus: set[Path] = set()
        self._samples = 0
        # When the server was last asked, and its answer.
        self._counted: tuple[float, int] | None = None

    def __repr__(self) -> str:
        return f"<RemoteReplayBuffer of {self._buffer!r}>"

    def __len__(self) -> int:
        """Return the number of steps in the buffer, from all processes that share it."""
        return len(self._buffer)

    def __iter__(self) -> Iterator[Any]:
        """Return an endless iterator, each step of which calls `sample`."""
        # A generator would be finished after a timeout or an interrupt.
        return map(self.sample, itertools.repeat(None))

    @property
    def batch_size(self) -> int | None:
        """The number of rows in a sample, as given to the constructor."""
        return self._batch_size

    @property
    def sampler(self) -> None:
        """Always `None`, since the server draws the samples. TorchRL's trainers look for one."""
        return None

    @property
    def storage(self) -> Any:
        """An object with only a `device`, which is where TorchRL's trainers put their samples."""
        return SimpleNamespace(device=self._device)

    @property
    def write_count(self) -> int:
        """The number of steps that all processes have ever stored in the buffer.

        Steps from other processes may be counted up to 0.1 s late. A collector compares this
        number with `init_random_frames`, so it skips its random steps if the buffer is from an
        earlier run.
        """
        # A collector with `init_random_frames` asks at every step of its whole run.
        counted, now = self._counted, time.monotonic()
        if counted is None or not 0 <= now - counted[0] < _COUNT_SECONDS:
            counted = self._counted = now, self._buffer.info().inserted
        return max(counted[1] - self._uncounted, 0)

    def add(self, data: Any) -> Any:
        """Store one step, or one step of each environment. Otherwise it works like `extend`.

        Args:
            data: A TensorDict. If it has batch axes, they count environments, not time.

        Returns:
            The step's id as an int. If `data` has batch axes, a one-dimensional tensor of ids.

        Raises:
            SchemaError: `data` is not a TensorDict, or does not fit the buffer's schema.
            WaitTimeoutError: The buffer had no room within `timeout`.
        """
        index = self._store(data, time_axes=0)
        return index if data.ndim else int(index)

    def extend(self, data: Any) -> torch.Tensor:
        """Store steps. A call with up to 65,536 steps stores all of them or none.

        If a proxy or the server refuses a request as too large, the steps go in several.

        Args:
            data: A TensorDict whose last batch axis is time. If it has the `priority_key`, that
                sets the priorities. Steps whose `("collector", "mask")` is false are not stored.

        Returns:
            The steps' ids as a one-dimensional int64 tensor, with -1 for a step that was not
            stored. They are also written to `data["index"]`, unless `data` is locked.

        Raises:
            SchemaError: `data` is not a TensorDict, has no batch axis, or does not fit the
                buffer's schema.
            WaitTimeoutError: The buffer had no room within `timeout`.
        """
        return self._store(data, time_axes=1)

    def _store(self, data: Any, time_axes: int) -> torch.Tensor:
        if not isinstance(data, TensorDictBase):
            raise SchemaError(f"steps must come as a TensorDict, not as {type(data).__name__}")
        if data.ndim < time_axes:
            raise SchemaError("extend() needs a TensorDict with a batch_size; for one step, add()")
        shape, count = tuple(data.batch_size), math.prod(data.batch_size)
        index = np.full(count, NO_ID)
        if not count:
            return torch.from_numpy(index)
        columns = columns_of(data.exclude("index", "priority_weight", self._priority_key, _MASK))
        columns = {path: _array(column, path) for path, column in columns.items()}
        priorities = self._priorities(data)
        if _TRAJECTORY in columns:
            keys = columns[_TRAJECTORY].reshape(count, -1)[:, 0].astype(np.int64)
        else:  # Negative, so that an environment's number is never taken for a trajectory's.
            keys = -1 - np.arange(count) // (shape[-1] if time_axes else 1)
        real = np.arange(count)
        if (mask := data.get(_MASK, None)) is not None:
            real = real[to_array(mask, _MASK).reshape(count, -1).any(axis=1)]
        start = 0
        while size := min(len(real) - start, self._most_rows):
            rows = slice(start, start + size)
            part = rows if mask is None else real[rows]
            try:
                index[part] = self._store_rows(
                    {path: column[part] for path, column in columns.items()},
                    None if priorities is None else priorities[part],
                    keys[part],
                )
            except unless_interrupt(InvalidRequestError) as error:
                if size == 1 or not is_too_large(error):
                    raise
                self._most_rows = size // 2
            else:
                start += size
        if not data.is_locked:
            data.set("index", torch.tensor(index).reshape(shape))
        return torch.from_numpy(index)

    def _store_rows(
        self, columns: dict[Path, NDArrayAny], priorities: NDArrayAny | None, keys: NDArrayAny
    ) -> NDArrayAny:
        count, state = len(keys), _state_fields(columns)
        ended = np.zeros(count, np.bool_)
        for flag in FLAGS:
            if (column := columns.get((flag,))) is not None and column.size == count:
                ended |= column.reshape(count) != 0
        before = fingerprints((columns[path] for path in state), count)
        after = fingerprints((columns["next", *path] for path in state), count)
        steps = StepKeys(keys, before, after, ended)

        def store() -> tuple[NDArrayAny, bool]:
            kept = {path: column for path, column in columns.items() if path not in self._surplus}
            return self._trajectories.store(to_values(kept), priorities, steps, self._timeout)

        try:
            ids, broken = store()
        except unless_interrupt(SchemaError):
            if not self._find_surplus(columns):
                raise
            ids, broken = store()
        finally:
            self._counted = None
        if broken and _TRAJECTORY in columns and (_STEPS,) not in columns:
            self._report(
                "trajectory gap",
                f"buffer {self._buffer.name!r} got steps of one trajectory that do not follow on: "
                f"one of {show([dotted(path) for path in state])} differs from the last step's "
                "under 'next'. They are stored, but n-step returns and windows stop at each gap; "
                "pass each trajectory's steps whole and in order",
            )
        return ids

    def _report(self, cause: str, sentence: str) -> None:
        self._buffer._backend.report(Problem(cause, sentence))

    def _find_surplus(self, columns: dict[Path, NDArrayAny]) -> bool:
        """A collector's random steps come first and fix the schema, without the policy's keys."""
        schema = self._buffer.info().schema
        if not schema:
            surplus, lacking = set[Path](), False
        else:
            fields = flatten(schema)
            surplus = columns.keys() - fields.keys()
            lacking = any(not fields[path].late for path in fields.keys() - columns.keys())
        if surplus == self._surplus or lacking or surplus & _ESSENTIAL:
            return False
        self._surplus = surplus
        if surplus:
            self._buffer._backend.context.warn_once(
                f"buffer {self._buffer.name!r} has no fields {sorted(map(dotted, surplus))}, so "
                "they are not stored: the first steps, or schema=, decide which keys are kept"
            )
        return True

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Draw a sample, and wait until the buffer can supply one.

        Args:
            batch_size: The number of rows. Defaults to the constructor's `batch_size`.
            return_info: Whether to return a dict with `index` and `priority_weight` as well.
                Defaults to `False`.

        Returns:
            A TensorDict on `device`, or with `return_info` that TensorDict and the dict. It
            includes each step's id as `index`, and its importance weight as `priority_weight`.
            With `n_step` above 1, it includes `steps_to_next_obs`. With `sequence_length`, it has
            a time axis and includes `("collector", "mask")`.

        Raises:
            WaitTimeoutError: The buffer could not supply a sample within `timeout`.
            InvalidRequestError: There is no `batch_size`, or the buffer cannot serve the options.
        """
        if (size := self._batch_size if batch_size is None else batch_size) is None:
            raise InvalidRequestError("give a batch_size, to RemoteReplayBuffer or to sample()")
        beta = self._beta(self._samples) if callable(self._beta) else self._beta
        batch = self._buffer.sample(
            self._draws(size), beta=beta, timeout=self._timeout, **self._options
        )
        self._samples += 1
        ids = batch.ids if batch.step_ids is None else batch.step_ids
        steps = self._steps_ahead(batch)
        batch = batch.torch(self._device)
        json = {path for path, form in batch._forms.items() if form.text == JSON}
        data = tensordict_of(batch.data, ids.shape, self._device, json)
        data.set("index", torch.from_numpy(ids))
        if batch.mask is None:
            data.set("priority_weight", batch.weights)
        else:
            data.set("priority_weight", batch.weights[:, None].repeat(1, ids.shape[1]))
            data.set(_MASK, batch.mask)
            data.refine_names(..., "time")
        if steps is not None:
            data.set(_STEPS, torch.from_numpy(steps))
        if return_info:
            return data, {key: data.get(key) for key in ("index", "priority_weight")}
        return data

    def _draws(self, rows: int) -> int:
        """TorchRL counts rows, and a buffer with groups counts those."""
        if self._group_size is None:
            self._group_size = self._buffer._backend.usable_info().config.get("group_size") or 1
        if check_count(rows, "batch_size") % self._group_size:
            raise InvalidRequestError(
                f"batch_size is {rows}, but buffer {self._buffer.name!r} gives whole groups, so it "
                f"must be a multiple of the group_size {self._group_size}"
            )
        return rows // self._group_size

    def _steps_ahead(self, batch: Batch) -> NDArrayAny | None:
        """TorchRL's losses take the k of our discount, gamma ** k."""
        n_step, gamma = self._options.get("n_step") or 1, self._options.get("gamma") or 0
        if n_step == 1:
            return None
        if _STEPS in batch.data:
            raise InvalidRequestError(
                f"n_step={n_step} cannot work with buffer {self._buffer.name!r}, whose {_STEPS!r} "
                "shows that its rewards are sums already: drop either it or TorchRL's MultiStep"
            )
        for path in flatten(batch.data):
            if path[0] == "next" and path[-1] == "reward":
                raise InvalidRequestError(
                    f"n_step={n_step} sums only ('next', 'reward'), and would leave {path} as one "
                    "step's: sum rewards with TorchRL's MultiStep instead"
                )
        # Where the discount does not tell k, k makes no difference to the target.
        steps = np.full(batch.discounts.shape, n_step)
        if 0 < gamma < 1:
            told = batch.discounts > 0
            steps[told] = np.rint(np.log(batch.discounts[told], dtype=np.float64) / math.log(gamma))
        # The estimators view it as the reward, also where agents share their flags and so their k.
        # The distributional loss needs a last axis, to broadcast it against its atoms.
        rest = np.shape(batch.data.get("reward", 0))[steps.ndim :] or (1,)
        return steps.repeat(math.prod(rest)).reshape(steps.shape + rest)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of steps. Steps that are no longer in the buffer are ignored.

        Args:
            index: The steps' ids, such as a sample's `index`. Their dtype must stay int64.
            priority: One priority for each id, or one number for all of them.

        Raises:
            InvalidRequestError: A priority is negative or not finite, the shapes do not match, or
                the ids have another dtype.
        """
        ids, values = to_array(index, "index"), to_array(priority, "priority")
        if values.size == 1:
            values = np.broadcast_to(values.reshape(()), ids.shape)
        self._buffer.update_priorities(ids, values)

    def update_tensordict_priority(self, data: Any) -> None:
        """Give the steps of a sample the priorities that a loss wrote into it.

        Args:
            data: The sample, with its `index` and the `priority_key`. If a step has several
                values under that key, the largest is used.

        Raises:
            InvalidRequestError: One of the two keys is missing, or a priority is negative or not
                finite. A buffer that makes no use of priorities needs no `priority_key`.
        """
        index, priorities = data.get("index", None), self._priorities(data)
        # A trainer calls this after every loss, also after one that writes no priorities.
        if priorities is None and not _uses_priorities(self._buffer._backend.usable_info().config):
            return
        if index is None or priorities is None:
            missing = "index" if index is None else self._priority_key
            raise InvalidRequestError(
                f"the TensorDict has no {show(missing)}: pass the very sample that the loss was "
                "called on, with the same priority key in the loss and in RemoteReplayBuffer"
            )
        self._buffer.update_priorities(index.reshape(-1), priorities)

    def _priorities(self, data: Any) -> NDArrayAny | None:
        """Of several values for one step the largest counts, as in TorchRL."""
        if (errors := data.get(self._priority_key, None)) is None:
            return None
        count = math.prod(data.batch_size)
        return to_priorities(errors.reshape(count, -1).amax(dim=1), (count,))

    def empty(self, empty_write_count: bool = False) -> None:
        """Remove every step, for every process that shares the buffer.

        Args:
            empty_write_count: Whether this object's `write_count` starts again from 0. Defaults to
                `False`, unlike in TorchRL, since the count of other processes goes on.

        Raises:
            ServerUnavailableError: The server could not be reached within the client's timeout.
        """
        self._buffer.clear()
        if empty_write_count:
            self._uncounted, self._counted = self._buffer.info().inserted, None

    def state_dict(self) -> dict[str, Any]:
        """Return what a trainer's checkpoint needs, without the steps, which stay on the server.

        Returns:
            A dict of numbers and strings: where a `beta` schedule stands, which buffer this is and
            how many steps it has. It holds neither the server's address nor a token.

        Raises:
            ServerUnavailableError: The server could not be reached within the client's timeout.
        """
        info = self._buffer.info()
        return {
            "name": info.name,
            "created_at": info.created_at.isoformat(),
            "size": info.size,
            "inserted": info.inserted,
            "samples": self._samples,
            "uncounted": self._uncounted,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. The buffer is left as it is, since others may be using it.

        This logs a warning if the buffer is not the one that was saved, has gone back to an earlier
        state, or has been emptied.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            InvalidRequestError: The dict does not come from this class's `state_dict`.
            ServerUnavailableError: The server could not be reached within the client's timeout.
        """
        saved, now = state_dict, self.state_dict()
        if not isinstance(saved, Mapping) or now.keys() - saved.keys():
            raise InvalidRequestError(
                "this is not the state_dict of a RemoteReplayBuffer; to take over the steps of one "
                "of TorchRL's own buffers, load it there and call extend(that_buffer[:])"
            )
        same = all(saved[key] == now[key] for key in ("name", "created_at"))
        if saved["size"] and not (same and now["size"] and now["inserted"] >= saved["inserted"]):
            self._report(
                "checkpoint",
                f"buffer {self._buffer.name!r} holds {now['size']:,} steps, and "
                f"{'has lost steps since' if same else 'is not the buffer of'} the checkpoint, "
                f"which counted {saved['size']:,}. A checkpoint holds no steps: to keep them, give "
                "the server a data directory, and call buffer.snapshot() when you save",
            )
        self._samples, self._uncounted = int(saved["samples"]), int(saved["uncounted"]) * same
        # The steps that come now do not follow on from those that were stored last.
        self._trajectories, self._counted = Trajectories(self._buffer), None


def _uses_priorities(config: Mapping[str, Any]) -> bool:
    return "priorit" in config["sampler"] or "priorit" in config["eviction"]


def _array(column: Any, path: Path) -> NDArrayAny:
    return column if isinstance(column, np.ndarray) else to_array(column, path)


def _state_fields(columns: dict[Path, NDArrayAny]) -> list[Path]:
    """The fields that an environment copies from under "next" to the top of its next step."""
    return [
        path
        for path, column in columns.items()
        if (later := columns.get(("next", *path))) is not None
        and (later.dtype, later.shape) == (column.dtype, column.shape)
        and column.size
        and column.dtype != object
        and path[-1] not in ("reward", *FLAGS)
    ]
