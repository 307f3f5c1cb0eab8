"""The factors of a patient's posterior, at given random effects `b`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxjm.errors import ArgumentError
from jaxjm.kernels import linalg
from jaxjm.kernels.batching import flatten, public_kernel
from jaxjm.kernels.general.factors import add_up, exposure
from jaxjm.kernels.general.panels import Splits, panels_for
from jaxjm.kernels.general.rows import as_points
from jaxjm.kernels.groups import ByGroup
from jaxjm.kernels.hazard import Hazard
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Changes, Patients
from jaxjm.kernels.rules import TIME_NODES, time_rule


@public_kernel
def log_prior(
    model: Model,
    b: Float[ArrayLike, "*batch effects"],
    covariates: Float[ArrayLike, "... covariates"] | None = None,
) -> Float[Array, "*batch"]:
    """`log p(b)`: a density, or a mass for discrete effects. Groups need the `covariates`."""
    b = _checked(model, b)
    if covariates is None and any(isinstance(x, ByGroup) for x in vars(model.effects).values()):
        raise ArgumentError("The random effects differ by group, so give the covariates too.")
    given = b[..., :0] if covariates is None else jnp.asarray(covariates)
    shape = jnp.broadcast_shapes(b.shape[:-1], given.shape[:-1])
    flat = (flatten(x, shape, 1) for x in (b, given))
    return jax.vmap(model.effects.log_prior)(*flat).reshape(shape)


@public_kernel
def marker_log_likelihood(
    model: Model, b: Float[ArrayLike, "... effects"], patients: Patients
) -> Float[Array, "..."]:
    """`log p(markers | b)` over the unmasked visits, with all constants.

    The leading axes of `b` broadcast against the patients'.
    """
    return model.marker_log_likelihood(_checked(model, b), patients)


@public_kernel
def log_survival(
    model: Model,
    b: Float[ArrayLike, "... effects"],
    covariates: Float[ArrayLike, "... covariates"],
    time: Float[ArrayLike, "..."],
    *,
    changes: Changes | None = None,
    entry: Float[ArrayLike, "... 1"] | None = None,
    time_nodes: int = TIME_NODES,
) -> Float[Array, "..."]:
    """`log P(no event by time | b)`, with about `time_nodes` Gauss-Legendre nodes between knots.

    The leading axes of `b`, `covariates`, `changes`, `entry` and `time` broadcast. Only a model
    with `truncation="conditional"` needs `entry`.
    """
    b, covariates, time = _checked(model, b), jnp.asarray(covariates), jnp.asarray(time)
    shape = jnp.broadcast_shapes(b.shape[:-1], covariates.shape[:-1], time.shape)
    if entry is not None:
        shape = jnp.broadcast_shapes(shape, jnp.shape(entry)[:-1])
    given: tuple = (b, Patients(covariates, (), changes=changes, entry=entry))
    (b, patients), time = (
        jax.tree.map(lambda x: flatten(x, shape, 1), given),
        flatten(time, shape, 0),
    )
    total = linalg.total(
        cumulative_hazard(model, event, patients, b, time, time_nodes) for event in model.events
    )
    return jnp.where(time >= 0, -total, jnp.nan).reshape(shape)


def cumulative_hazard(
    model: Model,
    hazard: Hazard,
    patients: Patients,
    b: Float[Array, "patients effects"],
    time: Float[Array, " patients"],
    time_nodes: int,
) -> Float[Array, " patients"]:
    """From the hazard's start time, for a flat batch."""
    if model.has_curve(hazard):
        offset, loading = model.curve(hazard, jnp.asarray(patients.covariates))
        curves = (offset + linalg.matvec(loading, b.T))[:, None]
        timeline = model.timeline(hazard, time_rule(time_nodes), patients.entry)
        return timeline.integrate(curves, jnp.zeros_like(time), time).value[0]

    def one(patient: Patients, b: Array, time: Array) -> Array:
        splits, points = Splits.like(time_nodes), as_points(b[:, None])
        panels = panels_for(model, [hazard], patient, (jnp.zeros_like(time), time), splits)
        blocks = exposure(model, [hazard], patient, panels, splits)
        return -add_up([blocks], lambda panel: panel.log_density(points)[0], jnp.zeros_like(time))

    return jax.vmap(one)(replace(patients, visits=()), b, time)


def _checked(model: Model, b: ArrayLike) -> Array:
    if jnp.shape(b)[-1:] != (model.n_effects,):
        raise ArgumentError(
            f"b has shape {jnp.shape(b)}, and needs a last axis of {model.n_effects}."
        )
    return jnp.asarray(b)
