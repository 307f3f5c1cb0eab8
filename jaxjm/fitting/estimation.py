"""From a coded study to estimates, their covariance and their troubles."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxjm.design.conversion import as_plain, to_parameters
from jaxjm.design.naming import Flat
from jaxjm.design.parameters import Parameters
from jaxjm.errors import ArgumentError
from jaxjm.execution.progress import progress_bar
from jaxjm.fitting.cohort import CohortLikelihood
from jaxjm.fitting.curvature import Curvature
from jaxjm.fitting.diagnosis import Diagnosis
from jaxjm.fitting.optimiser import (
    CLIMBING_RIDGE,
    Matrix,
    Objective,
    Optimum,
    Start,
    axes_of,
    maximise,
)
from jaxjm.fitting.priors import Priors
from jaxjm.fitting.result import Estimation
from jaxjm.fitting.settings import SearchSettings
from jaxjm.fitting.sizes import sizes_of
from jaxjm.fitting.smoothing import Smoothing
from jaxjm.fitting.start import coordinates_for
from jaxjm.fitting.studies import Studies
from jaxjm.fitting.truncation import diagnose_truncation
from jaxjm.fitting.warm_start import StartValues, WarmStart
from jaxjm.kernels import DiscreteEffects

DISCRETE_STARTS = 8  # a mixture's likelihood has several peaks


def estimate(
    studies: Studies,
    settings: SearchSettings,
    start: StartValues | None,
    *,
    robust: bool | None,
    priors: Any,
    progress: bool | None,
) -> tuple[Parameters, Estimation]:
    if robust not in (True, False, None):
        raise ArgumentError(f"robust must be True or False, not {robust!r:.80}.")
    robust = bool((studies.weights % 1).any() if robust is None else robust)
    sampled = robust and bool((studies.weights != 1).any())
    # Sampling weights have no scale of their own, so they are given that of the patients.
    unit = studies.weights.mean() if sampled else 1.0
    with jax.enable_x64(True), progress_bar(studies.size, progress) as report:
        coordinates = coordinates_for(studies)
        likelihood = CohortLikelihood(coordinates, studies, report, unit)
        objective = Objective(
            likelihood, Priors(studies.design, coordinates, priors), Smoothing.of(coordinates)
        )
        warm_start = WarmStart(studies.design, coordinates, start) if start else None
        optimum = maximise(objective, starting_points(likelihood, warm_start), settings)
        curvature = Curvature.at(optimum, likelihood.weights.sum())
        spread = _gradient_variance(likelihood, optimum) if sampled else optimum.point.outer
        influence = _influence(likelihood, optimum, spread, sampled)
        model, jacobian = coordinates.linearised(optimum.point.free)
    flat = Flat(studies.design, model)
    names, jacobian = flat.names, jacobian[flat.positions]
    sizes = sizes_of(studies, np.ones(studies.size) if sampled else studies.weights)
    diagnosis = Diagnosis(
        studies, coordinates, objective, settings, optimum, curvature, names, jacobian
    )
    findings = diagnosis.findings(sizes.events, influence)
    covariance = curvature.covariance
    if robust:
        covariance = covariance @ (spread + optimum.penalty) @ covariance
    covariance = jacobian @ covariance @ jacobian.T
    wiggles = objective.smoothing.log_evidence(optimum.point.free, curvature.covariance)
    return to_parameters(studies.design, model, as_plain), Estimation(
        log_likelihood=float(optimum.point.value * unit),
        integrated_log_likelihood=float((optimum.point.value + wiggles) * unit),
        rank=curvature.rank,
        degrees_of_freedom=float(curvature.rank - np.sum(curvature.covariance * optimum.penalty)),
        covariance=as_plain(np.nan_to_num((covariance + covariance.T) / 2)),
        undetermined=[name for name in names if any(name in found.spoils for found in findings)],
        troubles=diagnose_truncation(model, studies) + [found.trouble for found in findings],
        sizes=sizes,
        robust=robust,
        sampling_weights=sampled,
        priors=bool(objective.priors),
    )


def starting_points(
    likelihood: CohortLikelihood, warm_start: WarmStart | None = None
) -> list[Start]:
    coordinates = likelihood.coordinates
    is_mixture = isinstance(coordinates.origin.effects, DiscreteEffects)
    start_count = (
        DISCRETE_STARTS if is_mixture and not (warm_start and warm_start.has_states) else 1
    )
    points = [likelihood.at(coordinates.start(k)) for k in range(start_count)]
    if not points[0].is_finite:
        sizes = likelihood.by_patient(
            points[0].free, lambda value, score: value + (score**2).sum(0)
        )
        likelihood.studies.refuse(
            ~np.isfinite(sizes),
            "The likelihood overflows",
            "Look for a wild value, or a function of time that is not finite during follow-up.",
        )
    return [Start(x, warm_start.solve_coordinates(x.free) if warm_start else None) for x in points]


def _gradient_variance(likelihood: CohortLikelihood, optimum: Optimum) -> Matrix:
    """Under sampling weights."""

    def squared(weights: np.ndarray, _: np.ndarray, scores: np.ndarray) -> tuple[Matrix]:
        weighted = scores * weights
        return (weighted @ weighted.T,)

    return likelihood.total(optimum.point.free, squared)[0]


def _influence(
    likelihood: CohortLikelihood, optimum: Optimum, variance: Matrix, sampled: bool
) -> Float[np.ndarray, " patients"]:
    """How many standard errors the others would move the estimates, without each patient.

    That is the score test. Unlike a Newton step, it sees a record to which the fit has bent.
    """
    axes = axes_of(np.nan_to_num(variance) + optimum.penalty, CLIMBING_RIDGE)
    share = likelihood.by_patient(optimum.point.free, lambda _, s: ((axes @ s) ** 2).sum(0))
    share = np.nan_to_num(share * (likelihood.weights**2 if sampled else 1)).clip(max=1 - 1e-12)
    return np.sqrt(share / (1 - share))
