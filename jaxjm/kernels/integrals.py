"""Integrals over the random effects, given the visits up to a landmark and survival to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxjm.errors import ArgumentError
from jaxjm.kernels import linalg
from jaxjm.kernels.batching import batch_shape, flatten, history, public_kernel, restore
from jaxjm.kernels.beliefs import NormalBelief, condition, effects_given_markers
from jaxjm.kernels.densities import log_prior, log_survival, marker_log_likelihood
from jaxjm.kernels.effects import DiscreteEffects, StudentEffects
from jaxjm.kernels.general import factors
from jaxjm.kernels.general import frame as general_frame
from jaxjm.kernels.general import risk as general_risk
from jaxjm.kernels.general.panels import Splits
from jaxjm.kernels.general.rows import as_points, mapped
from jaxjm.kernels.general.rules import Rules, mixture_rule
from jaxjm.kernels.methods import NUTS, AbstractMethod, Enumeration, Laplace, PlugIn
from jaxjm.kernels.mode import exact_mode
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.kernels.rules import TIME_NODES, hermite_grid, hermite_nodes, time_rule


class Risk(NamedTuple):
    """Risks, NaN on numerical failure, and their estimated absolute errors."""

    value: Float[Array, "*patients events horizons"]
    error: Float[Array, "*patients events horizons"]


class LaplaceMode(NamedTuple):
    """The posterior mode of `b`, NaN if not found, and the inverse of the curvature there."""

    mode: Float[Array, "*patients effects"]
    covariance: Float[Array, "*patients effects effects"]


class Posterior(NamedTuple):
    """Weighted values of `b`, and `log p(markers, no event by the landmark)`."""

    points: Float[Array, "*patients points effects"]
    weights: Float[Array, "*patients points"]
    log_evidence: Float[Array, "*patients"]

    @property
    def mean(self) -> Float[Array, "*patients effects"]:
        """Of the random effects."""
        return jnp.einsum("...p,...pi->...i", self.weights, self.points)

    @property
    def covariance(self) -> Float[Array, "*patients effects effects"]:
        """Of the random effects."""
        centred = self.points - self.mean[..., None, :]
        return jnp.einsum("...p,...pi,...pj->...ij", self.weights, centred, centred)


@public_kernel
def risk(
    model: Model,
    patients: Patients,
    landmark: Float[ArrayLike, "..."],
    horizons: Float[ArrayLike, "... horizons"],
    method: AbstractMethod | None = None,
    *,
    time_nodes: int = TIME_NODES,
) -> Risk:
    """`P(event within each horizon | visits so far, no event by the landmark)` by a fixed rule.

    Continuous random effects need a `method`; discrete ones are summed exactly and take none. The
    landmark and the horizons are common or per patient. `jaxjm.score` adds error control.
    """
    method = method_for(model, method)
    shape = batch_shape(patients)
    flat, start = history(patients, jnp.asarray(landmark))
    lengths = flatten(jnp.atleast_1d(horizons), shape, 1).T
    order = jnp.argsort(lengths, axis=0)
    times = start[None] + jnp.pad(jnp.take_along_axis(lengths, order, 0), ((1, 0), (0, 0)))
    if model.is_conjugate:
        timeline = model.timeline(model.events[0], time_rule(time_nodes), flat.entry)
        nodes = method.nodes_for(model.n_axes)
        estimate = method.estimate(condition(model, flat), timeline, times, nodes)
    else:
        nodes, splits = method.general_nodes(model.n_axes), Splits.like(time_nodes)
        rules = Rules(nodes, mixture_rule(model.effects), splits)
        estimate = general_risk.estimate(method.general, model, flat, times, rules, times.dtype)

    def arranged(values: Array) -> Array:
        values = values.reshape(len(model.events), *order.shape)
        values = jnp.take_along_axis(values, jnp.argsort(order, axis=0)[None], 1)
        valid = (lengths >= 0).all(0) & (start >= 0)
        return restore(jnp.where(valid[None, None], values, jnp.nan), shape)

    return Risk(arranged(estimate.risk), arranged(jax.lax.stop_gradient(estimate.errors.sum(0))))


def method_for(model: Model, method: AbstractMethod | None) -> AbstractMethod:
    """Checks that the method suits the model's random effects."""
    if isinstance(model.effects, DiscreteEffects):
        if method is not None:
            raise ArgumentError(
                f"Discrete random effects are summed exactly, so {method} does not apply. "
                "Leave out method=."
            )
        return Enumeration()
    if not isinstance(method, AbstractMethod):
        raise ArgumentError(
            f"These random effects need a method such as GaussHermite(25), not {method!r}."
        )
    if isinstance(method, Laplace | PlugIn | NUTS) and isinstance(model.effects, StudentEffects):
        raise ArgumentError(
            f"{method} needs normal effects, not MultivariateT. Use another method."
        )
    if isinstance(method, Laplace) and len(model.events) > 1:
        raise ArgumentError(f"{method} cannot part competing risks. Use another method.")
    return method


@public_kernel
def laplace_mode(
    model: Model,
    patients: Patients,
    landmark: Float[ArrayLike, "..."],
    *,
    time_nodes: int = TIME_NODES,
) -> LaplaceMode:
    """The mode of `p(b | visits so far, no event by the landmark)`, for normal random effects."""
    if isinstance(model.effects, DiscreteEffects):
        raise ArgumentError("Discrete random effects have no Laplace mode: use posterior().")
    normal = _laplace(model, *history(patients, jnp.asarray(landmark)), time_nodes)
    covariance = linalg.matmul(normal.root, linalg.transpose(normal.root))
    return LaplaceMode(*(restore(x, batch_shape(patients)) for x in (normal.mean, covariance)))


@public_kernel
def posterior(
    model: Model,
    patients: Patients,
    landmark: Float[ArrayLike, "..."],
    *,
    nodes: int = 15,
    time_nodes: int = TIME_NODES,
) -> Posterior:
    """`p(b | visits so far, no event by the landmark)` as weighted points.

    The points are the states of discrete effects. For normal ones they are a Gauss-Hermite grid at
    the Laplace mode, with `nodes` nodes for each effect.
    """
    flat, start = history(patients, jnp.asarray(landmark))
    points, log_volume = _posterior_points(model, flat, start, nodes, time_nodes)

    def log_joint(b: Float[Array, "patients effects"]) -> Float[Array, " patients"]:
        markers = marker_log_likelihood(model, b, flat)
        return (
            log_prior(model, b, flat.covariates)
            + markers
            + _log_events(model, flat, b, start, time_nodes)
        )

    log_weights = log_volume + jax.vmap(log_joint)(points)
    weights, log_evidence = jax.nn.softmax(log_weights, 0), jax.nn.logsumexp(log_weights, 0)
    results = (points.swapaxes(1, 2), weights, log_evidence)
    return Posterior(*(restore(x, batch_shape(patients)) for x in results))


def _laplace(model: Model, flat: Patients, landmark: Array, time_nodes: int) -> NormalBelief:
    """The Laplace approximation to the posterior of `b`."""
    if isinstance(model.effects, StudentEffects):
        raise ArgumentError("MultivariateT effects have no Laplace approximation to build on.")
    if not model.is_conjugate:
        return _general_laplace(model, flat, landmark, time_nodes)
    event, effects = model.events[0], effects_given_markers(model, flat)[0]
    belief = effects.mapped(*model.curve(event, jnp.asarray(flat.covariates)))
    mode = exact_mode(belief, model.timeline(event, time_rule(time_nodes), flat.entry), landmark)
    return effects.mapped_axes(jnp.where(mode.converged[None], mode.centre, jnp.nan), mode.root)


def _general_laplace(
    model: Model, flat: Patients, landmark: Array, time_nodes: int
) -> NormalBelief:
    def one(patient: Patients, landmark: Array) -> NormalBelief:
        past = factors.history(model, patient, landmark, Splits.like(time_nodes))
        effects = effects_given_markers(model, patient)[0]
        mean, root = effects.mean, effects.root
        mode = general_frame.exact_mode(model, mapped(past, mean, root), mean)
        return NormalBelief(
            jnp.where(mode.converged, mean + root @ mode.centre, jnp.nan), root @ mode.root
        )

    return jax.vmap(one, out_axes=-1)(flat, jnp.broadcast_to(landmark, batch_shape(flat)))


def _log_events(model: Model, flat: Patients, b: Array, landmark: Array, time_nodes: int) -> Array:
    """`log p(the recurrences, no event by the landmark | b)`."""
    if not model.recurrent:
        return log_survival(
            model,
            b,
            flat.covariates,
            landmark,
            changes=flat.changes,
            entry=flat.entry,
            time_nodes=time_nodes,
        )

    def one(patient: Patients, b: Array, landmark: Array) -> Array:
        past = factors.event_history(model, patient, landmark, Splits.like(time_nodes))
        points = as_points(b[:, None])
        return factors.add_up(past, lambda x: x.log_density(points)[0], jnp.zeros_like(landmark))

    return jax.vmap(one)(flat, b, jnp.broadcast_to(landmark, batch_shape(flat)))


def _posterior_points(
    model: Model, flat: Patients, landmark: Array, nodes: int, time_nodes: int
) -> tuple[Float[Array, "points patients effects"], Float[Array, "#points #patients"]]:
    """Values of `b`, and the log of the volume that each stands for."""
    if isinstance(model.effects, DiscreteEffects):
        points = jnp.repeat(model.effects.states[:, None], jnp.shape(flat.covariates)[0], axis=1)
        return points, jnp.zeros((1, 1), points.dtype)
    frame = jax.lax.stop_gradient(_laplace(model, flat, landmark, time_nodes))
    grid = hermite_grid([hermite_nodes(nodes, nodes)] * model.n_effects)
    x, log_weights = (jnp.asarray(table, landmark.dtype)[..., None] for table in grid)
    log_scale = linalg.log_determinant(frame.root) + model.n_effects * jnp.log(2 * jnp.pi) / 2
    return jnp.moveaxis(frame.at(x), 0, -1), log_weights + log_scale[None]
