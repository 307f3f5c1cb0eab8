"""Diagnoses the end of a search: failures to converge, and findings about a valid optimum."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxjm.design.naming import covariance_name, suffixes
from jaxjm.errors import listing
from jaxjm.fitting.cohort import CohortLikelihood
from jaxjm.fitting.coordinates import Coordinates
from jaxjm.fitting.curvature import Curvature
from jaxjm.fitting.optimiser import NEWTON_RIDGE, Objective, Optimum, Status, axes_of
from jaxjm.fitting.result import Trouble
from jaxjm.fitting.settings import DEFAULT_TOLERANCE, SearchSettings
from jaxjm.fitting.studies import Studies
from jaxjm.kernels import DiscreteEffects

# In standard errors.
NEAR_BOUNDARY, INTEGRATION_SHIFT, WILD_INFLUENCE = 0.02, 0.1, 5
MAX_VALUE_ERROR = 25  # multiples of the log-likelihood's tolerance: 0.05, except in huge cohorts
LEAST_EVENTS, EVENTS_PER_PARAMETER = 10, 3
LEAST_SHARE = 1e-3  # of a parameter that lies in a flat direction
ROUNDING = 1e-9  # a curvature that is zero but for it


class Finding(NamedTuple):
    """A trouble, and the parameters whose standard errors it spoils."""

    trouble: Trouble
    spoils: list[str]


@dataclass(frozen=True)
class Diagnosis:
    """`jacobian` is the derivative of the parameters, in the order of `names`."""

    studies: Studies
    coordinates: Coordinates
    objective: Objective
    settings: SearchSettings
    optimum: Optimum
    curvature: Curvature
    names: list[str]
    jacobian: Float[np.ndarray, "parameters free"]

    @property
    def likelihood(self) -> CohortLikelihood:
        return self.objective.likelihood

    def findings(
        self, n_events: dict[str, float], influence: Float[np.ndarray, " patients"]
    ) -> list[Finding]:
        """The likely causes come before their symptoms."""
        if self.optimum.status == Status.ITERATION_LIMIT:  # the other tests assume an optimum
            return [self._describe_iteration_limit(), *self._check_integration()]
        return [
            *self._wild_records(influence),
            *self._few_events(n_events),
            *self._boundaries(),
            *self._flat_directions(),
            *self._no_optimum(),
            *self._check_integration(),
        ]

    def _describe_iteration_limit(self) -> Finding:
        message = (
            f"The search reached max_iterations={self.settings.max_iterations} before the optimum. "
            "Raise max_iterations, or continue from this fit with start."
        )
        return Finding(Trouble("iteration_limit", message), self.names)

    def _check_integration(self) -> Iterator[Finding]:
        likelihood = self.likelihood
        error = abs(likelihood.residual_errors @ likelihood.weights)
        if troubles := unsettled_integration(likelihood.unsettled):
            yield Finding(troubles[0], [])
        elif not error <= MAX_VALUE_ERROR * likelihood.value_tolerance:
            message = (
                f"The finest integration rule still moved the log-likelihood by {error:.2g}, but "
                "not the estimates. Allow for that when comparing fits, or use fewer random terms."
            )
            yield Finding(Trouble("inexact_log_likelihood", message), [])

    def _wild_records(self, influence: np.ndarray) -> Iterator[Finding]:
        if len(wild := np.flatnonzero(influence > WILD_INFLUENCE)):
            worst = self.studies.ids(wild[np.argsort(-influence[wild])][:10])
            message = (
                f"The record of {len(wild):,} patient(s) holds the estimates up to "
                f"{influence.max():.0f} standard errors from where the others would put them. Look "
                "for a wild value, unit or weight, or transform the marker."
            )
            yield Finding(Trouble("wild_value", message, tuple(worst.to_pylist())), [])

    def _few_events(self, counts: dict[str, float]) -> Iterator[Finding]:
        # A penalty or a prior stands in for events.
        freedom = (self.curvature.covariance @ self.optimum.information).diagonal()
        slices = self.coordinates.hazard_slices
        for (name, n_events), own in zip(
            counts.items(), (freedom[x].sum() for x in slices), strict=True
        ):
            if n_events < max(LEAST_EVENTS * (own > 1), EVENTS_PER_PARAMETER * round(own, 3)):
                message = (
                    f"Too few events: {n_events:g}, for the hazard of {name!r} with {own:.3g} free "
                    "parameters. Use fewer terms, a simpler baseline, priors or more data."
                )
                yield Finding(Trouble("few_events", message), [])

    def _boundaries(self) -> Iterator[Finding]:
        coordinates, design = self.coordinates, self.studies.design
        if isinstance(coordinates.origin.effects, DiscreteEffects):
            return
        slices, names = coordinates.effects.slices(coordinates.origin.effects), design.effect_names
        for own, suffix in zip(slices, suffixes(design.covariance_groups), strict=True):
            if at_fault := self._without_variance(own):
                message = (
                    f"The random effect {listing(names[k] + suffix for k in at_fault)} has a "
                    "variance at 0, or none apart from the other effects (a correlation of 1 or "
                    "-1): the optimum is on that boundary. Leave the effect out of "
                    "Marker(random=...), or leave out the frailty."
                )
                pairs = [(max(j, k), min(j, k)) for k in at_fault for j in range(len(names))]
                spoilt = [covariance_name(names, *pair) + suffix for pair in pairs]
                yield Finding(Trouble("boundary", message), spoilt)

    def _without_variance(self, own: slice) -> list[int]:
        """The effects that lie most in the empty directions of one covariance."""
        effects = self.coordinates.effects
        left, singular, right = np.linalg.svd(effects.standard_root(self.optimum.point.free[own]))
        slopes = (left.T[:, :, None] * right[:, None])[:, *np.transpose(effects.pairs)]
        errors = np.linalg.norm(slopes @ self._newton_axes()[own], axis=1)
        empty, scale = left[:, singular < NEAR_BOUNDARY * errors], np.asarray(effects.scale)
        shares = np.linalg.solve(scale.T, empty) * np.linalg.norm(scale, axis=1)[:, None]
        return sorted(np.argsort(-np.linalg.norm(shares, axis=1))[: empty.shape[1]].tolist())

    def _flat_directions(self) -> Iterator[Finding]:
        flat, n_patients = self.curvature.flat, self.likelihood.weights.sum()
        exact = np.abs(flat.T @ self.optimum.information @ flat).diagonal() < ROUNDING * n_patients
        if names := self._moved_by(flat[:, exact]):
            message = (
                f"The data cannot tell {listing(names, 10)} apart, or say nothing about them: "
                "their columns are collinear, constant or empty. Leave one out."
            )
            yield Finding(Trouble("collinear", message), names)
        if names := self._moved_by(flat[:, ~exact]):
            message = (
                f"The data do not pin down {listing(names, 10)}, as when a group or a period has "
                "no events, or one term repeats others. Simplify the model, or give a prior."
            )
            yield Finding(Trouble("undetermined", message), names)

    def _no_optimum(self) -> Iterator[Finding]:
        if not self._is_optimum():
            message = (
                "The search ended at no maximum of the likelihood. Check the data for wild "
                "values, and try a simpler model."
            )
            if self.settings.tolerance < DEFAULT_TOLERANCE:
                message += (
                    f" tolerance={self.settings.tolerance:g} may be below the quadrature's noise: "
                    "leave it out."
                )
            if self.optimum.has_rejected_steps:
                message += (
                    " It was restricted by hazards too steep to integrate, as when few events are "
                    "predicted almost perfectly. Give the hazard's coefficients a prior."
                )
            if self.objective.priors:
                message += (
                    " A prior must be smooth: one with a kink, such as Laplace's, can do this."
                )
            yield Finding(Trouble("no_optimum", message), self.names)

    def _is_optimum(self) -> bool:
        distance = np.linalg.norm(self._newton_axes().T @ self.optimum.gradient)
        return self.curvature.is_maximum and bool(distance < self.settings.max_distance)

    def _newton_axes(self) -> np.ndarray:
        return axes_of(self.optimum.information + self.optimum.penalty, NEWTON_RIDGE)

    def _moved_by(self, directions: Float[np.ndarray, "free directions"]) -> list[str]:
        along, whole = (
            np.linalg.norm(x, axis=1) for x in (self.jacobian @ directions, self.jacobian)
        )
        return [name for name, x in zip(self.names, along > LEAST_SHARE * whole, strict=True) if x]


def unsettled_integration(shift: float) -> list[Trouble]:
    message = (
        f"The finest integration rule still moved the estimates by {shift:.2g} "
        "standard errors. Use fewer random terms or, for a very large association, a prior."
    )
    return [] if shift < INTEGRATION_SHIFT else [Trouble("integration", message)]
