"""Rollouts of 256 to 4,096 tokens, from a worker to a trainer in groups of 8."""

import contextlib
import functools
import itertools
import operator
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import replayhub
from machinery import rollouts
from machinery.common import alternate, compare, private_server, say
from machinery.rollouts import DTYPES, GROUP_SIZE, Pipeline
from machinery.work import Columns
from peers import starting, transfer_queue

ROUNDS = 7
TARGET = 10
_steps = itertools.count()


@functools.cache
def _buffer(url: str, name: str) -> replayhub.Buffer:
    return replayhub.Client(url).buffer(name)


@dataclass(frozen=True)
class Leases:
    url: str
    name: str

    def putting(self, rows: Columns) -> Callable[[], object]:
        return functools.partial(_buffer(self.url, self.name).extend, rows)

    def taking(self, n: int) -> replayhub.Batch:
        return _buffer(self.url, self.name).take(n // GROUP_SIZE)


class Steps(Leases):
    @contextlib.contextmanager
    def taking(self, n: int) -> Iterator[Columns]:
        buffer, step = _buffer(self.url, self.name), next(_steps)
        yield buffer.take_step(step, n // GROUP_SIZE, balance="tokens", max_tokens=16384)
        buffer.commit_step(step)


@functools.cache
def _writer(url: str, name: str) -> replayhub.Writer:
    # Every round is a multiple of this, so no row is left to wait for the flush interval.
    return _buffer(url, name).writer(batch_size=64)


class Written(Leases):
    """Not the peer's work: a put returns before it is stored, and several travel together."""

    def putting(self, rows: Columns) -> Callable[[], object]:
        return functools.partial(_writer(self.url, self.name).extend, rows)


def create(client: replayhub.Client, name: str, durability: str = "none") -> tuple[str, str]:
    fields = {field: replayhub.Field(dtype, (None,)) for field, dtype in DTYPES.items()}
    client.create_buffer(
        name,
        kind="queue",
        capacity=rollouts.ROWS,
        durability=durability,
        group_by="prompt_id",
        group_size=GROUP_SIZE,
        schema={"prompt_id": replayhub.Field("int64"), **fields},
    )
    return client.url, name


def _peer(pipeline: Pipeline, config: bytes, put: int, get: int) -> dict[str, Callable[[], float]]:
    """Each form, at the better pause between polls."""
    rates = {}
    for form in transfer_queue.FORMS:
        polls = {
            f"polls every {ms} ms": pipeline.rate(
                transfer_queue.Store(config, form, ms / 1000), put, get
            )
            for ms in (5, 20)
        }
        name = f"TransferQueue, {form}"
        rates[name] = starting.best(name, operator.call, polls)
    return rates


def run() -> bool:
    met = []
    with contextlib.ExitStack() as stack:
        client, _ = stack.enter_context(
            private_server(data_dir=stack.enter_context(TemporaryDirectory()))
        )
        ours = {
            "take and ack": Leases(*create(client, "leases")),
            "take_step and commit_step": Steps(*create(client, "steps")),
            "take and ack, journal": Leases(*create(client, "journal", "journal")),
            "take and ack, writer": Written(*create(client, "writer")),
        }
        config = starting.start(stack, "TransferQueue", transfer_queue.started())
        pipeline = stack.enter_context(rollouts.pipeline())
        for put, get in ((8, 64), (256, 256)):
            say(f"{put} a put and {get} a get, rows a second: median (least to most)")
            peer = _peer(pipeline, config, put, get) if config else {}
            own = {f"ReplayHub, {way}": pipeline.rate(one, put, get) for way, one in ours.items()}
            rates = alternate(own | peer, rounds=ROUNDS)
            best = max((rates[name] for name in peer), key=statistics.median, default=None)
            for way in ours:
                least = TARGET if (put, way) == (8, "take and ack") else None
                name = f"{put} a put, {way} / best"
                met.append(compare(name, rates[f"ReplayHub, {way}"], best, least=least))
            jagged = rates.get("TransferQueue, jagged tensors")
            compare(f"{put} a put, take and ack / jagged", rates["ReplayHub, take and ack"], jagged)
    return all(met)
