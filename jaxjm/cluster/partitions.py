"""Parts that Dask holds. Each is made by a pure task, so Dask makes again any that it loses."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax

from jaxjm.cluster.frames import aligned, is_dask
from jaxjm.design.inputs import tables_for
from jaxjm.design.wanted import wanted_by
from jaxjm.errors import InputError
from jaxjm.execution.devices import Devices, using
from jaxjm.execution.parts import Part, Parts, Result, Whole
from jaxjm.execution.threads import limit_blas_threads
from jaxjm.specification.joint import Specification


@contextmanager
def in_parts(
    model: Specification, visits: Any, patients: Any, weights: object, device: Devices
) -> Iterator[Parts[tuple[Any, Any]]]:
    """Pairs of tables with whole patients, whose work runs on `device`."""
    visits, patients = tables_for(model, visits, patients, weights)
    if not (is_dask(visits) or is_dask(patients)):
        with using(device):
            yield Whole((visits, patients))
        return
    with limit_blas_threads():  # Dask's threads share the cores
        yield Partitions(aligned(visits, patients, wanted_by(model, weights)), device)


@dataclass(frozen=True)
class Partitions(Parts[Part]):
    """Run by Dask's present scheduler: a `Client`, or else threads."""

    delayed: Sequence[Any]
    device: Devices

    def map(self, work: Callable[..., Result], *each: Sequence[Any]) -> list[Result]:
        import dask

        outcomes = dask.compute(*self._tasks(work, each))
        _raise_first([outcome.error for outcome in outcomes])
        return [outcome.value for outcome in outcomes]

    def keep(self, work: Callable[..., Result], *each: Sequence[Any]) -> "Partitions[Result]":
        import dask

        kept: Partitions[Result] = Partitions(dask.persist(*self._tasks(work, each)), self.device)
        kept.map(_nothing)  # so that errors come in the order of the steps
        return kept

    def only(self, chosen: Sequence[int]) -> "Partitions[Part]":
        return Partitions([self.delayed[k] for k in chosen], self.device)

    def _tasks(self, work: Callable[..., Any], each: Sequence[Sequence[Any]]) -> list[Any]:
        import dask
        from dask.utils import funcname

        name = f"jaxjm-{funcname(work).strip('_')}"
        step = partial(Step, work, name, self.device)
        return [
            dask.delayed(step(own), pure=False, traverse=False)(part, pure=False)
            for part, *own in zip(self.delayed, *each, strict=True)
        ]


@dataclass(frozen=True, repr=False)
class Outcome:
    """Bad input is a result, since workers would log an exception with the patients' rows."""

    value: Any = None
    error: InputError | None = None

    def __sizeof__(self) -> int:
        """By this, Dask decides what to spill to disk, and what is too large to move."""
        return self._n_bytes

    @cached_property
    def _n_bytes(self) -> int:
        arrays: list[pickle.PickleBuffer] = []  # which are not copied
        rest = pickle.dumps(self.value, protocol=5, buffer_callback=arrays.append)
        return len(rest) + sum(memoryview(array).nbytes for array in arrays)


class Step:
    """Holds the work and its arguments where Dask does not search them for tasks."""

    def __init__(
        self, work: Callable[..., Any], name: str, device: Devices, own: Sequence[Any]
    ) -> None:
        self.work, self.__name__, self.device, self.own = work, name, device, own

    def __call__(self, given: Any) -> Outcome:
        before = given if isinstance(given, Outcome) else Outcome(given)
        if before.error is not None:
            return before
        try:
            with jax.enable_x64(True), using(self.device):  # both are local to a thread
                return Outcome(self.work(before.value, *self.own))
        except InputError as error:
            return Outcome(error=error.with_traceback(None))


def _raise_first(errors: list[InputError | None]) -> None:
    found = list({str(error): error for error in errors if error is not None}.values())
    if len(found) > 1:
        raise type(found[0])(f"{found[0]} That is in one partition; others have faults too.")
    if found:
        raise found[0]


def _nothing(_: object) -> None:
    return None
