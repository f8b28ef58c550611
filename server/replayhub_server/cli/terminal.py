"""Tables and numbers for a terminal, in which users' text stays text."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table

# In a pipe, nothing is folded.
_PIPE_WIDTH = 10_000


def plain(text: object) -> str:
    """One line, with whatever could command a terminal or cannot be encoded as an escape."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def console() -> "Console":
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A header that starts with ">" is that of a column of numbers. Empty ones are not shown."""
    from rich.table import Table
    from rich.text import Text

    result = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        if header.startswith(">"):
            result.add_column(header[1:], justify="right", overflow="fold")
        else:
            result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*(Text(plain(cell)) for cell in row))
    return result


def show(*parts: "RenderableType") -> None:
    with (screen := console()).capture() as captured:
        screen.print(*parts, sep="\n")
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_json(content: object) -> None:
    import json

    # Through the standard library, which escapes all but ASCII.
    print(json.dumps(json.loads(msgspec.json.encode(content)), indent=2))


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


def fill(size: int, capacity: int) -> str:
    """Only an empty buffer has 0%, and only a full one 100%."""
    if not capacity:
        return "-"
    return "<1%" if 0 < 100 * size < capacity else f"{100 * size // capacity}%"
