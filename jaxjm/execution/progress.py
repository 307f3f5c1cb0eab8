"""A progress bar on standard error, for runs that turn out to be long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

QUIET_SECONDS = 2.0

Report = Callable[[str, int], None]


@contextmanager
def progress_bar(total: int | None, show: bool | None) -> Iterator[Report]:
    """Yields a function that takes a caption and how many patients are done.

    `show=None` shows only runs that still have work left after two seconds.
    """
    due = time.monotonic() + QUIET_SECONDS
    update: Report | None = None

    def report(caption: str, done: int) -> None:
        nonlocal update
        is_long = (total is None or done < total) and time.monotonic() > due
        if update is None and (is_long if show is None else show):
            update = stack.enter_context(_rich_bar(total))
        if update is not None:
            update(caption, done)

    with ExitStack() as stack:
        yield report


@contextmanager
def _rich_bar(total: int | None) -> Iterator[Report]:
    from rich.console import Console  # slow to import, and most runs are short
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda caption, done: bar.update(task, description=caption, completed=done)
