"""Private servers to measure, and their processes."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

import replayhub


@contextlib.contextmanager
def private_server(**settings: Any) -> Iterator[tuple[replayhub.Client, psutil.Process]]:
    before = set(psutil.Process().children())
    with replayhub.local(**settings) as client:
        (process,) = set(psutil.Process().children()) - before
        yield client, process


@contextlib.contextmanager
def private_servers(count: int) -> Iterator[dict[str, int]]:
    """Their process ids, by url."""
    before = set(psutil.Process().children())
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(2) as pool:
            clients = list(pool.map(lambda _: stack.enter_context(replayhub.local()), range(count)))
        pids = {
            f"http://127.0.0.1:{connection.laddr.port}": child.pid
            for child in set(psutil.Process().children()) - before
            for connection in child.net_connections()
        }
        yield {client.url: pids[client.url] for client in clients}


def cpu_seconds(pids: Iterable[int]) -> float:
    """Of all their threads, in the system too."""
    # Linux's id for a process's CPU clock. psutil counts in ticks of 10 ms, too coarse for a round.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
