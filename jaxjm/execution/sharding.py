"""Splits patients evenly between devices. No device ever needs another's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

PATIENTS = "patients"


def sharded(
    function: Callable[..., PyTree],
    devices: tuple[Any, ...],
    axes: tuple[int | None, ...],
    result_axis: int = -1,
) -> Callable[..., PyTree]:
    """Each device runs `function` on its share.

    `axes` says where each argument has its patients, or None if all devices get the whole of it.
    """
    if len(devices) == 1:
        return function

    def local(*shares: PyTree) -> PyTree:
        # The results' ranks are not yet known, so the patients leave on the first axis.
        return _moved(function(*shares), result_axis, 0)

    def on_each(*arguments: PyTree) -> PyTree:
        mapped = jax.shard_map(
            local,
            mesh=_mesh(devices),
            in_specs=tuple(map(_specs, arguments, axes)),
            out_specs=PartitionSpec(PATIENTS),
            check_vma=False,
        )
        return _moved(mapped(*arguments), 0, result_axis)

    return on_each


def placed(tree: PyTree, devices: tuple[Any, ...], axis: int | None) -> PyTree:
    """On those devices, with the patients of that axis split between them."""
    if len(devices) == 1:
        return jax.device_put(tree, devices[0])
    shardings = jax.tree.map(partial(NamedSharding, _mesh(devices)), _specs(tree, axis))
    return jax.device_put(tree, shardings)


def _specs(tree: PyTree, axis: int | None) -> PyTree:
    if axis is None:
        return PartitionSpec()
    return jax.tree.map(lambda x: PartitionSpec(*[None] * (axis % x.ndim), PATIENTS), tree)


def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), (PATIENTS,))


def _moved(tree: PyTree, source: int, target: int) -> PyTree:
    return jax.tree.map(lambda x: jax.numpy.moveaxis(x, source, target), tree)
