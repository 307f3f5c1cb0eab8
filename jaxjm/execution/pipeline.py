"""Overlaps the stages of a stream. The caller's own stage stays where Ctrl-C reaches it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")


def ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The same items, none of them None. A thread makes the next while the caller uses this one."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(lambda: next(iterator, None))
        while (item := coming.result()) is not None:
            coming = pool.submit(lambda: next(iterator, None))
            yield item


def behind(use: Callable[..., None], items: Iterable[tuple[Any, ...]]) -> None:
    """`use(*item)` for each in turn, in a thread, while the caller makes the next."""
    with ThreadPoolExecutor(1) as pool:
        last = pool.submit(lambda: None)
        for item in items:
            last.result()
            last = pool.submit(use, *item)
        last.result()
