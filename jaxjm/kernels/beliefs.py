"""What the markers alone say about each patient's hazard.

Visits collapse once into a belief about the curve, the log hazard's coefficients. Everything after
that costs the same whatever the number of visits or of markers.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.effects import DiscreteEffects
from jaxjm.kernels.markers import Evidence, GaussianMarker
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients


class NormalBelief(eqx.Module):
    """The distribution of `mean + root z`, where z is standard normal."""

    mean: Float[Array, "rows patients"]
    root: Float[Array, "rows axes patients"]

    def at(self, z: Float[Array, "axes points #patients"]) -> Float[Array, "rows points patients"]:
        return self.mean[:, None] + linalg.matmul(self.root, z)

    def mapped(
        self, offset: Float[Array, "new patients"], matrix: Float[Array, "new rows patients"]
    ) -> "NormalBelief":
        """The distribution of `offset + matrix x`."""
        mean = offset + linalg.matvec(matrix, self.mean)
        return NormalBelief(mean, linalg.matmul(matrix, self.root))

    def mapped_axes(
        self, centre: Float[Array, "axes patients"], root: Float[Array, "axes new patients"]
    ) -> "NormalBelief":
        """The distribution when z is replaced by `centre + root x`."""
        return NormalBelief(centre, root).mapped(self.mean, self.root)


class DiscreteBelief(eqx.Module):
    """Finitely many curves, with weights known up to a constant."""

    curves: Float[Array, "functions points patients"]
    log_weights: Float[Array, "points patients"]


class Moments(eqx.Module):
    """A normal belief about the curve. The covariance is of its last, random, coefficients.

    Directions of `b` that the hazard cannot see have been integrated out exactly.
    """

    mean: Float[Array, "functions patients"]
    covariance: Float[Array, "axes axes patients"]

    def belief(self) -> NormalBelief:
        """The root is triangular, so its last axis moves only the last coefficient: the level."""
        n_fixed = len(self.mean) - len(self.covariance)
        root = jnp.pad(linalg.cholesky(self.covariance), ((n_fixed, 0), (0, 0), (0, 0)))
        return NormalBelief(self.mean, root)


Belief = NormalBelief | DiscreteBelief


def condition(model: Model, patients: Patients) -> Belief:
    """The belief about the curve, given the visits of a flat batch of patients."""
    belief, _ = curve_given_markers(model, patients)
    return belief.belief() if isinstance(belief, Moments) else belief


def curve_given_markers(
    model: Model, patients: Patients
) -> tuple[Moments | DiscreteBelief, Float[Array, " patients"]]:
    """The belief, and the log of the factor that makes it a joint density with the markers."""
    offset, loading = model.curve(model.events[0], jnp.asarray(patients.covariates))
    if isinstance(model.effects, DiscreteEffects):
        states, masses = linalg.for_patients(model.effects.states), model.effects.masses
        log_likelihood = jax.vmap(lambda b: model.marker_log_likelihood(b.T, patients))(states)
        curves = offset[:, None] + linalg.matmul(loading, linalg.transpose(states))
        log_weights = jnp.log(masses).reshape(len(masses), -1) + log_likelihood
        peak = jax.lax.stop_gradient(log_weights.max(0))
        return DiscreteBelief(curves, log_weights - peak[None]), peak
    effects, log_density = effects_given_markers(model, patients)
    curve = effects.mapped(offset, loading)
    rows = curve.root[-model.n_axes :]
    return Moments(curve.mean, linalg.matmul(rows, linalg.transpose(rows))), log_density


def effects_given_markers(
    model: Model, patients: Patients, node: Array | None = None
) -> tuple[NormalBelief, Float[Array, " patients"]]:
    """The posterior of `b` given the Gaussian markers, and their log density.

    It takes a flat batch, or one patient. The prior is normal, or one component of a mixture. It
    works in the prior's standard coordinates, and so holds up as a variance nears 0.
    """
    (centre, prior), log_weight = model.effects.component(node, jnp.asarray(patients.covariates))
    constant, information, precision = linalg.once(_evidence(model, patients))
    if centre is not None:
        pull = linalg.matvec(precision, centre)
        constant += log_weight + linalg.dot(centre, information - pull / 2)
        information -= pull
    standard = linalg.matmul(linalg.transpose(prior), linalg.matmul(precision, prior))
    shrinkage = linalg.inverse_root(standard + linalg.identity_like(standard))
    root = linalg.matmul(prior, shrinkage)
    z = linalg.matvec(linalg.transpose(root), information)
    log_density = constant + linalg.dot(z, z) / 2 + linalg.log_determinant(shrinkage)
    mean = linalg.matvec(root, z)
    return NormalBelief(mean if centre is None else mean + centre, root), log_density


def _evidence(model: Model, patients: Patients) -> Evidence:
    """Of all the Gaussian markers, about all the random effects."""
    covariates, parts = jnp.asarray(patients.covariates), []
    unpadded = [(0, 0)] * (covariates.ndim - 1)
    for marker, visits, own in zip(
        model.markers, patients.visits, model.effect_slices, strict=True
    ):
        if isinstance(marker, GaussianMarker):
            constant, information, precision = marker.evidence(
                visits, patients.covariates_for(visits)
            )
            others = (own.start, model.n_effects - own.stop)
            information = jnp.pad(information, (others, *unpadded))
            parts.append((constant, information, jnp.pad(precision, (others, others, *unpadded))))
    if not parts:
        zeros = jnp.zeros(
            (model.n_effects, model.n_effects, *covariates.shape[:-1]), covariates.dtype
        )
        return Evidence(zeros[0, 0], zeros[0], zeros)
    return Evidence(*map(linalg.total, zip(*parts, strict=True)))
