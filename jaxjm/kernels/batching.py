"""Brings the public kernels' arguments to one precision and one flat axis of patients."""

import math
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels.linalg import at_full_precision
from jaxjm.kernels.records import Patients

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

SETTINGS = ("method", "nodes", "time_nodes")
TIMES = ("landmark", "horizons", "time")


def public_kernel(kernel: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compiles a kernel, and gives it every number in the float type of the model and data."""
    parameters = signature(kernel)

    @at_full_precision
    @wraps(kernel)
    def promoted(*args: Any, **kwargs: Any) -> Result:
        given = parameters.bind(*args, **kwargs).arguments
        arrays = {name: _arrays(value) for name, value in given.items() if name not in SETTINGS}
        deciding = [value for name, value in arrays.items() if name not in TIMES]
        dtype = jnp.result_type(float, *jax.tree.leaves(deciding))
        if "landmark" in arrays:
            arrays["patients"], arrays["landmark"] = comparable(
                arrays["patients"], arrays["landmark"]
            )
        given |= jax.tree.map(lambda x: x if x.dtype == jnp.bool_ else x.astype(dtype), arrays)
        return kernel(**given)  # type: ignore[call-arg]

    return jax.jit(promoted, static_argnames=[s for s in SETTINGS if s in parameters.parameters])


def _arrays(value: Any) -> Any:
    return (
        jnp.asarray(value) if isinstance(value, list | tuple) else jax.tree.map(jnp.asarray, value)
    )


def comparable(patients: Patients, landmark: Any) -> tuple[Patients, Any]:
    """Rounds the visit times and the landmark to float32 if any is, so that ties stay ties."""
    times: list[Any] = [landmark, *(visits.times for visits in patients.visits)]
    if all(x.dtype != jnp.float32 for x in times):
        return patients, landmark
    landmark, *rounded = (x.astype(jnp.float32) for x in times)
    return eqx.tree_at(lambda p: [visits.times for visits in p.visits], patients, rounded), landmark


def history(patients: Patients, landmark: Array) -> tuple[Patients, Float[Array, " #patients"]]:
    """The flattened patients without their visits after the landmark, and the flat landmark."""
    shape = batch_shape(patients)
    landmark = flatten(landmark, shape, 0) if landmark.ndim else landmark[None]
    return jax.tree.map(lambda x: flatten(x, shape, 1), patients).until(landmark), landmark


def batch_shape(patients: Patients) -> tuple[int, ...]:
    return jnp.shape(patients.covariates)[:-1]


def flatten(array: Array, shape: tuple[int, ...], n_trailing: int) -> Array:
    """Broadcasts all but the last `n_trailing` axes to `shape`, and merges them."""
    trailing = array.shape[array.ndim - n_trailing :]
    return jnp.broadcast_to(array, (*shape, *trailing)).reshape(math.prod(shape), *trailing)


def restore(array: Float[Array, "... patients"], shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Moves a trailing flat axis of patients to the front, as `shape`."""
    return jnp.moveaxis(array, -1, 0).reshape((*shape, *array.shape[:-1]))
