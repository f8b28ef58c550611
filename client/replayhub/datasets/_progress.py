"""A progress bar, where a person can see one."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(task: str, steps: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that counts steps as done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        line = bar.add_task(task, total=steps)
        yield lambda count: bar.advance(line, count)
