"""Read a buffer through a PyTorch `DataLoader`. Install PyTorch with `pip install '.[torch]'`."""

import math
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, Unpack

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from .. import Batch, Buffer, InvalidRequestError
from .._batch.batch import _IDS, _each_array, _map
from .._batch.tensors import to_tensor
from .._sampling.options import SampleOptions
from ..protocol.data.values import to_array

__all__ = ["ReplayDataset"]

_MAX_WORKERS = 1024
# Below this, a copy through the pipe costs less than a block of shared memory.
_SHARE_BYTES = 256 << 10


class ReplayDataset(IterableDataset[Batch]):
    """An endless series of batches from a buffer, as a PyTorch data set.

    Give the loader `batch_size=None`, because the data set already yields whole batches:

    ```python
    for batch in DataLoader(ReplayDataset(buffer, 32), batch_size=None):
        td_error = learn(batch)
        buffer.update_priorities(batch.ids, td_error.abs())
    ```

    `num_workers`, `persistent_workers` and `pin_memory` work as usual. The server draws the
    samples, so each worker gets different batches and needs no seed. Workers that are spawned
    need the functions in `beta` and `hindsight` to be picklable.
    """

    def __init__(
        self,
        buffer: Buffer,
        batch_size: int,
        *,
        prefetch: int | None = None,
        beta: float | Callable[[int], float] | None = None,
        timeout: float | None = math.inf,
        **options: Unpack[SampleOptions],
    ) -> None:
        """Check the options. Nothing is sampled until you iterate.

        Args:
            buffer: The buffer to sample from.
            batch_size: The number of rows in each batch, or of groups if the buffer has `group_by`.
            prefetch: How many batches to fetch ahead. Defaults to 2. It is 0 in a loader's workers,
                and for a buffer where sampling consumes items, such as a queue. Workers refuse such
                a buffer, because the loader discards the batches that they fetched ahead when the
                loop ends. To accept that loss, pass 1.
            beta: The exponent of the importance weights. Defaults to the buffer's `beta`. It may be
                a function, such as `replayhub.linear`, of the number of batches requested so far by
                all workers in all epochs.
            timeout: How many seconds to wait for each batch. Defaults to `math.inf`, and `None`
                means the client's timeout.
            **options: The other options of `replayhub.Buffer.sample`:

                - `replace`: Whether a batch may hold an item twice. Defaults to the buffer's.
                - `normalize`: What the importance weights are divided by: the largest weight in
                  the "batch" (the default), the largest in the "buffer", or "none".
                - `fields`: The names of the fields to return. Defaults to all of them.
                - `n_step`, `gamma`: Return n-step returns and their discounts.
                - `sequence_length`: Return windows of this many consecutive steps. `pad`,
                  `cross_episodes`, `stride`, `first_only` and `burn_in` adjust the windows.
                - `offsets`, `pad_mode`: Return some fields from the steps around each drawn step.
                - `hindsight`: A `replayhub.Hindsight`, which relabels goals.

        Raises:
            InvalidRequestError: An option is unknown, or has a value of the wrong kind.
        """
        # A wrong option should fail here, and not later in a worker. This sends nothing.
        buffer.batches(batch_size, prefetch=prefetch, beta=beta, timeout=timeout, **options).close()
        self._buffer, self._batch_size, self._options = buffer, batch_size, options
        self._prefetch, self._timeout = prefetch, timeout
        self._beta = _SharedSchedule(beta) if callable(beta) else beta

    def __iter__(self) -> Iterator[Batch]:
        """Start sampling.

        Returns:
            An endless iterator of `replayhub.Batch` objects that hold CPU tensors. Their `ids`
            remain NumPy arrays.

        Raises:
            WaitTimeoutError: A batch did not come within `timeout`. The iterator stays usable.
            InvalidRequestError: The buffer cannot serve the options, or this is a loader's worker
                and sampling consumes the buffer's items.
        """
        prefetch = self._prefetch
        if get_worker_info() is not None and not prefetch:
            self._refuse_to_lose_items()
            # The loader fetches ahead already. More would only make priorities staler.
            prefetch = 0
        batches = self._buffer.batches(
            self._batch_size,
            prefetch=prefetch,
            beta=self._beta,
            timeout=self._timeout,
            **self._options,
        )
        # Not a generator, which would end for good at the first timeout.
        return map(Batch.torch, batches)

    def _refuse_to_lose_items(self) -> None:
        if self._buffer._backend.usable_info().traits().consumes:
            raise InvalidRequestError(
                f"sampling consumes the items of buffer {self._buffer.name!r}, and a DataLoader's "
                "workers lose the batches that they fetched ahead when the loop ends: use "
                "num_workers=0, or accept that with ReplayDataset(..., prefetch=1)"
            )


class _SharedSchedule:
    """Counts steps in shared memory, since workers are many and may be replaced each epoch."""

    def __init__(self, schedule: Callable[[int], float]) -> None:
        self._schedule = schedule
        # A count for each worker, so that none needs a lock.
        self._counts = torch.zeros(_MAX_WORKERS, dtype=torch.int64)
        self._counts.share_memory_()  # type: ignore[no-untyped-call]

    def __call__(self, own_step: int) -> float:
        worker, counts = get_worker_info(), self._counts.numpy()
        step = int(counts.sum())
        counts[0 if worker is None else worker.id % _MAX_WORKERS] += 1
        return self._schedule(step)


class _Copied:
    """Pickles as an array, and unpickles as a tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = to_array(tensor, "a tensor")

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor, (self._array,)


def _tensor(array: Any) -> Any:
    return to_tensor(array, torch)


def _reduce_batch(batch: Batch) -> Any:
    """torch gives each tensor a file descriptor: slow for small ones, and too many for rows."""

    def copied(value: Any) -> Any:
        plain = isinstance(value, torch.Tensor) and value.is_cpu and not value.requires_grad
        return _Copied(value) if plain else value

    def column(value: Any) -> Any:
        large = getattr(value, "nbytes", 0) >= _SHARE_BYTES
        return value if large else _each_array(copied)(value)

    return _map(batch, column, _IDS).__reduce_ex__(2)


def _refuse_to_collate(batches: list[Batch], **_: object) -> NoReturn:
    raise InvalidRequestError(
        "a ReplayDataset yields whole batches, which the loader must not batch again: "
        "use DataLoader(dataset, batch_size=None)"
    )


ForkingPickler.register(Batch, _reduce_batch)
default_collate_fn_map[Batch] = _refuse_to_collate
