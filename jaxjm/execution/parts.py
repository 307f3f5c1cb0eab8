"""Data that may lie in several parts, on other machines. A table in memory is one part."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

Part = TypeVar("Part", covariant=True)
Result = TypeVar("Result")


class Parts(abc.ABC, Generic[Part]):
    """Each method runs `work(part, *own)`, where each of `each` has an entry for every part.

    `work` must be pure, since it may be run again, and must hold no more than is worth sending.
    """

    @abc.abstractmethod
    def map(self, work: Callable[..., Result], *each: Sequence[Any]) -> list[Result]:
        """The results come to the caller, in order."""

    @abc.abstractmethod
    def keep(self, work: Callable[..., Result], *each: Sequence[Any]) -> "Parts[Result]":
        """The results stay where they were made."""

    @abc.abstractmethod
    def only(self, chosen: Sequence[int]) -> "Parts[Part]":
        """The parts at those positions, of which there is at least one."""

    def stream(
        self, work: Callable[..., Iterable[Result]], *each: Sequence[Any]
    ) -> Iterator[tuple[int, Result]]:
        """Every item that `work` yields, after the position of its part."""
        for k, items in enumerate(self.map(partial(_listed, work), *each)):
            yield from ((k, item) for item in items)


@dataclass(frozen=True)
class Whole(Parts[Part]):
    """One part, in this process."""

    part: Part

    def map(self, work: Callable[..., Result], *each: Sequence[Any]) -> list[Result]:
        return [work(self.part, *(own for (own,) in each))]

    def keep(self, work: Callable[..., Result], *each: Sequence[Any]) -> "Whole[Result]":
        return Whole(*self.map(work, *each))

    def only(self, chosen: Sequence[int]) -> "Whole[Part]":
        return self

    def stream(
        self, work: Callable[..., Iterable[Result]], *each: Sequence[Any]
    ) -> Iterator[tuple[int, Result]]:
        """As they come, so that progress shows within the part."""
        return ((0, item) for item in self.map(work, *each)[0])


def the_one(parts: Parts[Result]) -> Result:
    """Of data that are known to be in memory."""
    assert isinstance(parts, Whole)
    return parts.part


def _listed(work: Callable[..., Iterable[Result]], *arguments: Any) -> list[Result]:
    return list(work(*arguments))
