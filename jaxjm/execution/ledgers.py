"""Keeps each patient's latest results while a kernel is run again on some of them.

The kernel returns what to keep, and a small note for each patient. From arrays on a GPU, only the
notes and the numbers of the chosen rows ever cross to the host.
"""

import abc
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from jaxjm.execution.devices import chosen_devices
from jaxjm.execution.sharding import placed, sharded
from jaxjm.execution.tiles import Kernel, Tiling, compiled, run_tiled

Rows = Int[np.ndarray, " rows"]


class AbstractLedger(abc.ABC):
    kept: PyTree = None

    @abc.abstractmethod
    def run(self, kernel: Kernel, shared: PyTree, rows: Rows | None = None) -> Any:
        """The notes of those increasing rows. The first run is of everyone, without `rows`."""


def ledger_for(batch: PyTree, tiling: Tiling) -> AbstractLedger:
    """The results stay where the batch is."""
    is_resident = isinstance(jax.tree.leaves(batch)[0], jax.Array)
    return (DeviceLedger if is_resident else HostLedger)(batch, tiling)


class HostLedger(AbstractLedger):
    def __init__(self, batch: PyTree[np.ndarray], tiling: Tiling) -> None:
        self.batch, self.tiling = batch, tiling

    def run(self, kernel: Kernel, shared: PyTree, rows: Rows | None = None) -> Any:
        if rows is None:
            self.kept, notes = run_tiled(kernel, shared, self.batch, self.tiling)
            return notes
        batch = jax.tree.map(
            lambda x: x[rows] if self.tiling.axis == 0 else x[..., rows], self.batch
        )
        found, notes = run_tiled(kernel, shared, batch, self.tiling)
        for whole, part in zip(jax.tree.leaves(self.kept), jax.tree.leaves(found), strict=True):
            whole[..., rows] = part
        return notes


class DeviceLedger(AbstractLedger):
    """Each device has an equal share of the patients.

    Gathering and scattering are compiled apart from the kernel, which so serves any cohort size.
    """

    def __init__(self, batch: PyTree[Array], tiling: Tiling) -> None:
        self.devices, self.tiling = chosen_devices(), tiling
        self.batch = placed(batch, self.devices, tiling.axis)
        self.share = jax.tree.leaves(batch)[0].shape[tiling.axis] // len(self.devices)

    def run(self, kernel: Kernel, shared: PyTree, rows: Rows | None = None) -> Any:
        shared, n_devices = placed(shared, self.devices, None), len(self.devices)
        own = None if rows is None else self._by_device(rows)
        counts = np.full(n_devices, self.share) if own is None else np.array(list(map(len, own)))
        notes, start = [], 0
        while start < counts.max():
            tiling = self.tiling.single(counts.max() - start)
            index = _index(own, start, tiling.size, self.share, self.devices)
            notes.append(self._tile(kernel, shared, tiling, index, counts > start))
            start += tiling.size
        return jax.tree.map(partial(_joined, counts), *jax.device_get(notes))

    def _by_device(self, rows: Rows) -> list[Rows]:
        firsts = self.share * np.arange(len(self.devices))
        parts = np.split(rows, np.searchsorted(rows, firsts[1:]))
        return [part - first for part, first in zip(parts, firsts, strict=True)]

    def _tile(self, kernel: Kernel, shared: Any, tiling: Tiling, index: Any, busy: Any) -> Any:
        tile = _gather(tiling.axis, self.devices)(self.batch, index)
        found, notes = compiled(kernel, tiling, self.devices)(shared, tile, busy.astype(np.int32))
        if self.kept is None:
            self.kept = _allocate(self.share, self.devices)(found)
        self.kept = _scatter(self.devices)(self.kept, index, found)
        return notes


def _index(own: list[Rows] | None, start: int, size: int, share: int, devices: tuple) -> Any:
    """Each device's rows in one tile. Spare places are past its share."""
    if own is None:
        return _counting(size, devices)(np.full(len(devices), start, np.int32))
    index = np.full((len(own), size), share, np.int32)
    for places, rows in zip(index, own, strict=True):
        places[: len(rows[start : start + size])] = rows[start : start + size]
    return placed(index.ravel(), devices, 0)


def _joined(counts: Int[np.ndarray, " devices"], *tiles: np.ndarray) -> np.ndarray:
    by_device = np.concatenate([tile.reshape(len(counts), -1) for tile in tiles], axis=1)
    return np.concatenate([own[:n] for own, n in zip(by_device, counts, strict=True)])


@cache
def _counting(size: int, devices: tuple) -> Any:
    return jax.jit(sharded(lambda start: start + jnp.arange(size, dtype=np.int32), devices, (0,)))


@cache
def _gather(axis: int, devices: tuple) -> Any:
    def gather(batch: PyTree, index: Array) -> PyTree:
        return jax.tree.map(lambda x: jnp.take(x, index, axis, mode="clip"), batch)

    return jax.jit(sharded(gather, devices, (axis, 0), axis))


@cache
def _allocate(share: int, devices: tuple) -> Any:
    def zeros(like: Array) -> Array:
        return jnp.zeros((*like.shape[:-1], share), like.dtype)

    return jax.jit(sharded(partial(jax.tree.map, zeros), devices, (-1,)), keep_unused=True)


@cache
def _scatter(devices: tuple) -> Any:
    def scatter(kept: PyTree, index: Array, found: PyTree) -> PyTree:
        return jax.tree.map(lambda x, new: x.at[..., index].set(new, mode="drop"), kept, found)

    return jax.jit(sharded(scatter, devices, (-1, 0, -1)), donate_argnums=0)
