"""Which devices the kernels run on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

from jaxjm.errors import ArgumentError
from jaxjm.execution.forking import require_usable_backend

Devices = str | Any | Sequence[Any] | None
"""A platform, for all its devices; one JAX device or several; or None for the present choice."""

PLATFORMS = ("cpu", "gpu")

_chosen: ContextVar[tuple[Any, ...]] = ContextVar("devices", default=())


@contextmanager
def using(device: Devices) -> Iterator[None]:
    """In this thread alone."""
    devices = resolved(device)
    token = _chosen.set(devices)
    try:
        with jax.default_device(devices[0]), jax.set_mesh(None):  # a caller's mesh is not ours
            yield
    finally:
        _chosen.reset(token)


def chosen_devices() -> tuple[Any, ...]:
    """Those of `using`, or else JAX's default one."""
    require_usable_backend()
    if chosen := _chosen.get():
        return chosen
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    return (default,)


def devices_holding(tree: Any) -> tuple[Any, ...]:
    """Those that hold any of its arrays."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return tuple(sorted({device for x in arrays for device in x.devices()}, key=lambda x: x.id))


def on_cpu() -> bool:
    return chosen_devices()[0].platform == "cpu"


def resolved(device: Devices) -> tuple[Any, ...]:
    require_usable_backend()
    if device is None:
        return chosen_devices()
    if isinstance(device, str) and device in PLATFORMS:
        return _all_of(device)
    devices = tuple(device) if isinstance(device, list | tuple) else (device,)
    are_devices = all(isinstance(x, jax.Device) for x in devices)
    if not are_devices or len({x.platform for x in devices}) != 1 or len({*devices}) < len(devices):
        raise ArgumentError(
            "device must be 'cpu', 'gpu', a JAX device, or a list of distinct ones of one kind, "
            f"not {device!r:.200}."
        )
    return devices


def _all_of(platform: str) -> tuple[Any, ...]:
    try:
        return tuple(jax.local_devices(backend=platform))
    except RuntimeError:
        raise ArgumentError(
            f"device={platform!r} was asked for, but JAX has only {jax.local_devices()}. For an "
            "NVIDIA GPU, install jaxjm with its cuda extra, and check the driver with nvidia-smi."
        ) from None


def memory_in_gigabytes() -> float:
    """What JAX may use on a chosen device, or 0 where it does not say."""
    return (chosen_devices()[0].memory_stats() or {}).get("bytes_limit", 0) / 2**30
