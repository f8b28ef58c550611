"""What an open dashboard and a scrape of /metrics every second cost a learner."""

import contextlib
import http.client
import itertools
import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

import psutil

from machinery import ROOT, ours
from machinery.common import alternate, private_server, ratios, report, say
from machinery.loops import step_rate
from machinery.work import chunks

CAPACITY = 1_000_000
# The page polls once a second and draws at every other poll, so this is one whole cycle.
SECONDS = 2
# Rounds of learning that the page sees before anything is timed.
SETTLE = 3
# Single rounds swing by several times the loss that is to be measured.
ROUNDS = 48
POLL_NOW = "document.dispatchEvent(new Event('visibilitychange'))"
FLAGS = (ROOT / "tests/server/api/dashboard/chromium-flags.txt").read_text().split()
# The requests that the page has finished since it was last asked.
REQUESTS = """() => {
    const entries = performance.getEntriesByType("resource");
    performance.clearResourceTimings();
    return entries.map((entry) => [entry.name, entry.responseStatus]);
}"""
ALONE = "ReplayHub, unwatched"
REMOTE = "ReplayHub, the requests alone"
LOCAL = "ReplayHub, with Chromium here"


def fetch(url: str, orders: Connection) -> None:
    """Gets the paths that it is sent once a second for a round, and says if all were served."""
    while True:
        paths, served = orders.recv(), True
        started = time.monotonic()
        with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
            for second, path in itertools.product(range(SECONDS), paths):
                time.sleep(max(0, started + second + 0.3 - time.monotonic()))
                connection.request("GET", path, headers={"accept-encoding": "gzip"})
                reply = connection.getresponse()
                served &= bool(reply.read()) and reply.status == 200
        orders.send(served)


@contextlib.contextmanager
def fetcher(url: str) -> Iterator[Connection]:
    """A process, because a thread would take the learner's interpreter lock."""
    pipe, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=fetch, args=(url, theirs))
    process.start()
    theirs.close()
    try:
        yield pipe
    finally:
        process.terminate()
        process.join()


def while_fetching(orders: Connection, learn: Callable[[], float], *paths: str) -> float:
    orders.send(paths)
    rate = learn()
    if not orders.poll() or not orders.recv():
        raise AssertionError("a request was refused, or outlasted its round")
    return rate


def lost(rates: dict[str, list[float]], name: str) -> list[float]:
    """In percent, for each round."""
    return [100 * (1 - share) for share in ratios(rates[name], rates[ALONE])]


class Tab:
    """A page whose browser is stopped between its rounds, so that it is truly quiet."""

    def __init__(self, page: Any, processes: list[psutil.Process], url: str) -> None:
        self._page, self._processes, self._url = page, processes, url
        self.cpu_seconds: list[float] = []

    def each(self, action: Callable[[psutil.Process], Any]) -> list[Any]:
        results = []
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                results.append(action(process))
        return results

    def _cpu(self) -> float:
        return sum(self.each(lambda process: sum(process.cpu_times()[:2])))

    def polls(self) -> list[str]:
        requests = [entry for entry in self._page.evaluate(REQUESTS) if "/watch/" in entry[0]]
        if not requests or any(status != 200 for _, status in requests):
            raise AssertionError(f"the page did not poll, or was refused: {requests}")
        return [address.removeprefix(self._url) for address, _ in requests]

    def during(self, learn: Callable[..., float], measure: Callable[[], float]) -> float:
        # Waking, and the poll that sets the page's rhythm, fall before the round.
        self.each(psutil.Process.resume)
        self._page.evaluate(POLL_NOW)
        learn(seconds=0.5)
        self._page.evaluate(REQUESTS)
        before = self._cpu()
        rate = measure()
        self.cpu_seconds.append(self._cpu() - before)
        self.polls()
        self.each(psutil.Process.suspend)
        return rate


@contextlib.contextmanager
def dashboard(chromium: str, url: str, learn: Callable[[], float]) -> Iterator[tuple[Tab, str]]:
    """Yields the buffer's page, settled and stopped, and the path that it polls."""
    from playwright.sync_api import sync_playwright

    before = set(psutil.Process().children(recursive=True))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        page.goto(f"{url}/#/buffers/watched")
        for _ in range(SETTLE):
            learn()
        page.locator(".chart canvas").first.wait_for()
        tab = Tab(page, list(set(psutil.Process().children(recursive=True)) - before), url)
        path = tab.polls()[-1]
        try:
            tab.each(psutil.Process.suspend)
            yield tab, path
        finally:
            tab.each(psutil.Process.resume)


def run() -> bool:
    with private_server() as (client, _), contextlib.ExitStack() as stack:
        buffer = ours.filled(client, "watched", CAPACITY, chunks(CAPACITY))
        learn = partial(step_rate, partial(ours.through_batches, buffer), seconds=SECONDS)
        orders = stack.enter_context(fetcher(client.url))
        fetching = partial(while_fetching, orders, learn)
        if (chromium := shutil.which("chromium")) is None:
            say("chromium is not on PATH")
            return report("% lost to a dashboard and a scrape", [], most=5)
        say("opening the dashboard")
        tab, path = stack.enter_context(dashboard(chromium, client.url, learn))
        rates = alternate(
            {
                REMOTE: partial(fetching, path, "/metrics"),
                ALONE: learn,
                LOCAL: partial(tab.during, learn, partial(fetching, "/metrics")),
            },
            rounds=ROUNDS,
            title="Learner steps a second, with a dashboard and a scrape every second",
        )

    report("Chromium's CPU, % of one core", [100 * cpu / SECONDS for cpu in tab.cpu_seconds[1:]])
    return all(
        [
            report("% lost to a dashboard and a scrape", lost(rates, LOCAL), most=5),
            report("% lost to their requests, without a browser", lost(rates, REMOTE), most=5),
        ]
    )
