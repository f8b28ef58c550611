"""A buffer as a PyTorch data set."""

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
    """Endless batches of CPU tensors, for `DataLoader(dataset, batch_size=None)`.

    The options are those of `Buffer.batches`. The server makes the draws, so workers need no seeds.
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
        # A wrong option should fail here, and not later in a worker. This sends nothing.
        buffer.batches(batch_size, prefetch=prefetch, beta=beta, timeout=timeout, **options).close()
        self._buffer, self._batch_size, self._options = buffer, batch_size, options
        self._prefetch, self._timeout = prefetch, timeout
        self._beta = _SharedSchedule(beta) if callable(beta) else beta

    def __iter__(self) -> Iterator[Batch]:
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
