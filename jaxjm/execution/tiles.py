"""Runs a kernel over any number of patients with a single compilation.

Patients are copied into a buffer of fixed size, and the compiled loop visits only the tiles that
they fill. On a CPU a tile is small enough for the kernel's arrays to stay in the cache. On a GPU
it is large enough to hide the cost of launching each step. Several devices take a tile each.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxjm.execution.cache import remembered
from jaxjm.execution.devices import chosen_devices, memory_in_gigabytes, on_cpu
from jaxjm.execution.sharding import sharded
from jaxjm.kernels.linalg import at_full_precision

Kernel = Callable[[Any, Any], PyTree]

CELLS_PER_TILE = 1024  # patients times nodes, or times visits: what fits the first-level cache
GPU_TILE_FACTOR = 256
MOST_WIDENING, GIGABYTES_PER_WIDENING = 16, 2
USUAL_ROWS = 32
CPU_OPTIONS = {
    # XLA stops at 256-bit vectors by default, which halves the speed of `exp` under AVX-512.
    "xla_cpu_prefer_vector_width": 512,
    # This pass removes the kernels' optimisation barriers before fusion has seen them.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # Higher levels compile for longer, and make the likelihood's loops slower.
    "xla_backend_optimization_level": 1,
}


class Tiling(NamedTuple):
    """Patients per tile, tiles per call, and the axis of the inputs that holds the patients.

    A kernel that `is_light` on memory also gets a wider tile on a GPU, for large batches.
    """

    size: int
    per_call: int
    axis: int
    is_light: bool = False

    @property
    def capacity(self) -> int:
        return self.size * self.per_call

    def single(self, n_left: int) -> "Tiling":
        """One tile, for a device that has that many patients left."""
        wide = self.size * (widening() if self.is_light else 1)
        return Tiling(wide if n_left > wide / 4 else self.size, 1, self.axis)


def tile_size(width: int) -> int:
    """Patients per tile, for a kernel that holds `width` numbers for each at a time."""
    cells = CELLS_PER_TILE * (1 if on_cpu() else GPU_TILE_FACTOR)
    return 2 ** math.ceil(math.log2(max(1, cells / max(width, 4))))


def widening() -> int:
    """How many tiles a wide one is worth, which the device's memory limits."""
    room = max(1, memory_in_gigabytes() / GIGABYTES_PER_WIDENING)
    return 1 if on_cpu() else min(MOST_WIDENING, 2 ** int(math.log2(room)))


def tiling_for(size: int, per_call: int, n_rows: int) -> Tiling:
    """For patients on the first axis with that many rows each. Long records take smaller tiles."""
    return Tiling(max(1, size * USUAL_ROWS // max(USUAL_ROWS, n_rows)), per_call, 0)


def run_tiled(
    kernel: Kernel, shared: PyTree, batch: PyTree[np.ndarray], tiling: Tiling
) -> PyTree[np.ndarray]:
    """`kernel(shared, batch)`. The kernel returns patients on the last axis.

    It is compiled once if it is the same object each time: a module's function, or `bound`.
    """
    n_patients, devices = jax.tree.leaves(batch)[0].shape[tiling.axis], chosen_devices()
    outputs = None
    for own, start, n in _calls(n_patients, tiling, len(devices)):
        fill = partial(_buffer, start=start, n=n, tiling=own, capacity=own.capacity * len(devices))
        shares = (n - own.capacity * np.arange(len(devices))).clip(0, own.capacity)
        used = (-(-shares // own.size)).astype(np.int32)
        results = compiled(kernel, own, devices)(shared, jax.tree.map(fill, batch), used)
        if outputs is None:
            outputs = jax.tree.map(
                lambda x: np.empty((*x.shape[:-1], n_patients), x.dtype), results
            )
        arrived = jax.tree.leaves(jax.device_get(results))
        for output, result in zip(jax.tree.leaves(outputs), arrived, strict=True):
            output[..., start : start + n] = result[..., :n]
    return outputs


@cache
def bound(kernel: Callable[..., Any], *settings: Hashable) -> Callable[..., Any]:
    """`partial(kernel, *settings)`, but the same object each time."""
    return partial(kernel, *settings)


def compiler_options(for_cpu: bool) -> dict[str, Any]:
    return CPU_OPTIONS if for_cpu else {}


@cache
def compiled(kernel: Kernel, tiling: Tiling, devices: tuple[Any, ...]) -> Callable:
    """A function of what is shared, the buffers, and how many tiles each device has to do."""
    loop: Callable = partial(over_tiles, kernel, tiling)
    loop = sharded(loop, devices, (None, tiling.axis, 0)) if devices[1:] else remembered(loop)
    return jax.jit(loop, compiler_options=compiler_options(devices[0].platform == "cpu"))


def _calls(n_patients: int, tiling: Tiling, n_devices: int) -> Iterator[tuple[Tiling, int, int]]:
    """Each call's tiling, first patient and number of patients."""
    start, is_looped = 0, on_cpu() and n_devices == 1
    while (n_left := n_patients - start) > 0:
        own = tiling if is_looped else tiling.single(n_left // n_devices)
        yield own, start, min(n_left, own.capacity * n_devices)
        start += own.capacity * n_devices


def _buffer(array: np.ndarray, start: int, n: int, tiling: Tiling, capacity: int) -> np.ndarray:
    """`n` patients from `start`. The last tile is filled up with copies of the last patient."""
    before = (slice(None),) * (tiling.axis % array.ndim)
    part = array[*before, start : start + n]
    if n == capacity:
        return part
    buffer = np.empty(
        (*array.shape[: len(before)], capacity, *array.shape[len(before) + 1 :]), array.dtype
    )
    buffer[*before, :n] = part
    buffer[*before, n : n + tiling.size] = part[*before, -1:]
    return buffer


@at_full_precision
def over_tiles(
    kernel: Kernel, tiling: Tiling, shared: PyTree, batch: PyTree, used: Array
) -> PyTree:
    kernel = jax.jit(kernel)  # so that finding its shapes does not trace it a second time

    def results(index: Array) -> PyTree:
        def tile(x: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, index * tiling.size, tiling.size, tiling.axis)

        return kernel(shared, jax.tree.map(tile, batch))

    def store(index: Array, outputs: PyTree) -> PyTree:
        update = partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=index * tiling.size, axis=-1
        )
        return jax.tree.map(update, outputs, results(index))

    def allocate(like: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((*like.shape[:-1], tiling.capacity), like.dtype)

    zeros = jax.tree.map(allocate, jax.eval_shape(results, used[0]))
    return jax.lax.fori_loop(0, used[0], store, zeros)
