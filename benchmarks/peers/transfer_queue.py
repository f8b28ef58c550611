"""TransferQueue, whose controller and storage unit are Ray actors."""

import contextlib
import functools
import itertools
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from machinery.rollouts import DTYPES, GROUP_SIZE, PATIENCE_SECONDS
from machinery.work import Columns
from peers.ray_cluster import cluster
from peers.transfer_queue_install import HOME

# How rows of different lengths are handed over. Its examples use the first, which is the slower.
FORMS = ("jagged tensors", "NumPy rows")
_PARTITION = "rollouts"
# Its defaults of 8 threads each are for larger machines.
_THREADS = {"TQ_NUM_THREADS": "1", "TQ_CLIENT_ZMQ_IO_THREADS": "1", "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def started() -> Iterator[bytes]:
    """Yields its configuration, pickled, with the addresses of its actors."""
    os.environ.update(_THREADS)
    sys.path.append(str(HOME))
    # Each of its actors asks for one CPU, and would wait for ever without.
    with cluster(HOME, num_cpus=4):
        import transfer_queue
        from omegaconf import OmegaConf

        sampler = transfer_queue.GRPOGroupNSampler(GROUP_SIZE)
        settings = {
            # Without polling, its controller sleeps for 5 s whenever rows are short.
            "controller": {"sampler": sampler, "polling_mode": True},
            "backend": {"SimpleStorage": {"num_data_storage_units": 1}},
        }
        config = transfer_queue.init(OmegaConf.create(settings, flags={"allow_objects": True}))
        try:
            yield pickle.dumps(config)
        finally:
            transfer_queue.close()


@functools.cache
def _client(pickled: bytes) -> Any:
    """As `transfer_queue.init` makes it, but without making the worker a Ray driver too."""
    from transfer_queue import TransferQueueClient

    config = pickle.loads(pickled)
    client = TransferQueueClient(f"benchmark_{os.getpid()}", config.controller.zmq_info)
    client.initialize_storage_manager("SimpleStorage", config.backend.SimpleStorage)
    return client


@dataclass(frozen=True)
class Store:
    config: bytes
    form: str
    poll_seconds: float

    def putting(self, rows: Columns) -> Callable[[], object]:
        import torch
        from tensordict import NonTensorData, NonTensorStack, TensorDict

        def column(values: list[Any]) -> Any:
            if self.form == "NumPy rows":
                return NonTensorStack(*map(NonTensorData, values))
            tensors = list(map(torch.from_numpy, values))
            return torch.nested.as_nested_tensor(tensors, layout=torch.jagged)

        fields = {name: column(rows[name]) for name in DTYPES}
        prompts = torch.from_numpy(rows["prompt_id"])
        data = TensorDict({"prompt_id": prompts, **fields}, batch_size=len(prompts))
        return functools.partial(_client(self.config).put, data, partition_id=_PARTITION)

    @contextlib.contextmanager
    def taking(self, n: int) -> Iterator[Columns]:
        client, deadline = _client(self.config), time.monotonic() + PATIENCE_SECONDS
        names = ["prompt_id", *DTYPES]
        while not (meta := client.get_meta(names, n, _PARTITION, task_name="train")).size:
            if time.monotonic() > deadline:
                raise TimeoutError("TransferQueue gave no batch")
            time.sleep(self.poll_seconds)
        data = client.get_data(meta)
        fields = {name: self._rows(data.get(name)) for name in DTYPES}
        yield {"prompt_id": data["prompt_id"].numpy(), **fields}
        client.clear_samples(meta)

    def _rows(self, column: Any) -> list[Any]:
        if self.form == "NumPy rows":
            return column.tolist()
        # Much faster than `unbind`.
        values, offsets = column.values().numpy(), column.offsets().tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(offsets)]
