"""Works on batches of patients in float64, one batch per processor core at a time."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Int
from threadpoolctl import ThreadpoolController

from jaxjm.execution.devices import chosen_devices, using

Batch = TypeVar("Batch")
Result = TypeVar("Result")

MAX_WORKERS = 8  # beyond this, threads mostly wait for the interpreter

_blas_limit_lock = threading.Lock()


def split(rows: Int[np.ndarray, " rows"], most: float) -> list[np.ndarray]:
    """Equal batches of at most about `most`; more of them if that would leave a core idle."""
    if not len(rows):
        return []
    workers = min(_n_workers(), math.ceil(64 * len(rows) / most))
    return np.array_split(rows, min(len(rows), workers * math.ceil(len(rows) / most / workers)))


def map_in_threads(
    work: Callable[[Batch], Result], batches: Sequence[Batch], *, is_brief: bool = False
) -> Iterator[Result]:
    """The results in order, computed on the caller's device. Brief work is not worth a thread."""
    devices = chosen_devices()

    def run(batch: Batch) -> Result:
        # Both settings are local to a thread.
        with jax.enable_x64(True), using(devices):
            return work(batch)

    if is_brief or len(batches) < 2:
        yield from map(run, batches)
        return
    with limit_blas_threads(), ThreadPoolExecutor(_n_workers()) as pool:
        yield from pool.map(run, batches)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since its own threads would spin on the workers' cores.

    The limit is process-wide, so only the first of several overlapping callers sets and restores
    it. A later one would save the limit of 1, and restore that after the first had finished.
    """
    if not _blas_limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with _native_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        _blas_limit_lock.release()


@cache
def _native_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _n_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_WORKERS)
