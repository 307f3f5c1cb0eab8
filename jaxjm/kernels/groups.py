"""Parameters that differ between groups of patients."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg


class ByGroup(eqx.Module):
    """Arrays or baselines, all of one shape. A covariate holds each patient's group, from 0."""

    values: tuple[Any, ...]
    covariate: int = eqx.field(static=True)


def members(value: Any) -> tuple[Any, ...]:
    """Each group's value, or the one that all patients share."""
    return value.values if isinstance(value, ByGroup) else (value,)


def regrouped(like: Any, values: list[Any]) -> Any:
    """The inverse of `members`."""
    return ByGroup(tuple(values), like.covariate) if isinstance(like, ByGroup) else values[0]


def own(value: Any, covariates: Float[Array, " covariates"]) -> Any:
    """One patient's value."""
    if not isinstance(value, ByGroup):
        return value
    group = covariates[value.covariate].astype(jnp.int32)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves)[group], *value.values)


def for_each(value: Array | ByGroup, covariates: Float[Array, "*patients _"], rank: int) -> Array:
    """An array of that rank, plus any axis of patients, which it may have already."""
    if covariates.ndim == 1:
        return own(value, covariates)
    arrays = [x if x.ndim > rank else x[..., None] for x in members(value)]
    if not isinstance(value, ByGroup):
        return arrays[0]
    chosen = jnp.arange(len(arrays), dtype=covariates.dtype)[:, None]
    chosen = chosen == covariates[None, :, value.covariate]
    return linalg.total(
        jnp.where(jnp.expand_dims(chosen, range(1, rank + 1)), jnp.stack(arrays), 0)
    )
