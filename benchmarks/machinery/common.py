"""What the benchmarks share: the items, a server to measure, the rounds, and the report."""

import logging
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from machinery import figures
from machinery.options import OPTIONS
from machinery.servers import private_server as private_server
from machinery.work import ITEM_BYTES as ITEM_BYTES
from machinery.work import check as check
from machinery.work import items as items

# Many short rounds, because a shared machine's speed drifts from one second to the next.
ROUNDS = 25
T = TypeVar("T")

# The items' observations are random numbers, so that warning is right but says nothing new.
logging.getLogger("replayhub").addFilter(
    lambda record: "do not follow on" not in record.getMessage()
)


def say(text: str) -> None:
    print(f"  {text}", flush=True)


def counted(rounds: int) -> Iterator[int]:
    """The rounds' numbers, shown as they pass. Round 0 is the warm-up."""
    rounds = OPTIONS.rounds or rounds
    print(f"  rounds, {rounds} after a warm-up: ", end="", file=sys.stderr, flush=True)
    try:
        for number in range(rounds + 1):
            yield number
            print(".", end="", file=sys.stderr, flush=True)
    finally:
        print(file=sys.stderr)


def take_turns(contenders: dict[str, Callable[[], T] | None], rounds: int) -> dict[str, list[T]]:
    """Run the contenders in turn, after a round of warm-up. Returns each round's results.

    A peer that was left out is None, and has no results.
    """
    contenders = {name: measure for name, measure in contenders.items() if measure}
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for number in counted(rounds):
        # Back and forth, so that nobody always inherits the same neighbour's caches.
        for name in reversed(contenders) if number % 2 else contenders:
            result = contenders[name]()
            if number:
                results[name].append(result)
    return results


def alternate(
    contenders: dict[str, Callable[[], float] | None],
    *,
    rounds: int = ROUNDS,
    title: str | None = None,
) -> dict[str, list[float]]:
    """Take turns, and print the rates. With a title, they become a panel of the chart."""
    if title:
        say(f"{title}: median (least to most)")
    rates = take_turns(contenders, rounds)
    for name, measured in rates.items():
        spread = f"({min(measured):,.0f} to {max(measured):,.0f})"
        say(f"{name:<48}{statistics.median(measured):>9,.0f}  {spread}")
    if title:
        figures.record(figures.Panel(title, rates))
    return rates


def ratios(rates: list[float], others: list[float]) -> list[float]:
    """Each round, compared within itself."""
    return [rate / other for rate, other in zip(rates, others, strict=True)]


def ratio(rates: list[float], others: list[float]) -> float:
    return statistics.median(ratios(rates, others))


def report(
    name: str, value: float | list[float], *, least: float | None = None, most: float | None = None
) -> bool:
    """Print a figure, or the median of several, beside its target. Returns whether it meets it."""
    values = value if isinstance(value, list) else [value]
    figure = figures.Figure(name, [float(one) for one in values], least, most)
    figures.record(figure)
    say(str(figure))
    return not figure.missed


def compare(
    name: str,
    rates: list[float],
    others: list[float] | None,
    *,
    least: float | None = None,
    most: float | None = None,
) -> bool:
    """Report the rounds' ratios. Without `others`, the peer was left out, and the row says so."""
    return report(name, ratios(rates, others) if others else [], least=least, most=most)
