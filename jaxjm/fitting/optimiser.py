"""Climbs to the optimum by Optax's L-BFGS, restarted in ever better scaled coordinates.

Early rounds are scaled by the outer product of the patients' scores, which comes free. The last
use the Hessian, which the standard errors need anyway, and so are Newton's method.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float

from jaxjm.fitting.cohort import CohortLikelihood, Point
from jaxjm.fitting.settings import DEFAULT_TOLERANCE, SearchSettings
from jaxjm.fitting.smoothing import Smoothing
from jaxjm.fitting.trust_region import StepStatus, TrustRegion

CHEAP_ROUNDS, MAX_STALLED_ROUNDS, MAX_HESSIANS = 3, 20, 8
STEPS_PER_ROUND, MAX_BACKTRACKS = 8, 12
LONGEST_STEP, NEGLIGIBLE_STEP = 2.0, 0.01  # in any coordinate
START_FRACTIONS = (1, 0.5, 0.25)  # of the step from the default start to the user's
# Distances from the optimum, in standard errors.
ROUGHLY, NEGLIGIBLY = 0.5, 0.02
LEAST_GAIN = ROUGHLY**2 / 2  # below it, a Hessian is better spent on Newton's last rounds
CURVATURE_TOLERANCE = 0.01  # relative, and so half of that in a standard error
ROUGH_SLACK, FINAL_SLACK, LEAST_SLACK = 30, 2, 0.01  # multiples of the integration's tolerance
# Added to the curvature, so that no direction's scale is longer than their inverse roots.
CLIMBING_RIDGE, DIFFERENCING_RIDGE, NEWTON_RIDGE = 1.0, 100.0, 1e-3

Matrix = Float[np.ndarray, "free free"]


class Status(Enum):
    """Why a round of L-BFGS ended."""

    CONVERGED = auto()
    UNFINISHED = auto()
    LINE_SEARCH_FAILED = auto()
    RULES_REFINED = auto()
    ITERATION_LIMIT = auto()


class Start(NamedTuple):
    """A default starting point, and the coordinates of the user's starting values, if any."""

    default: Point
    requested: Float[np.ndarray, " free"] | None = None


class Optimum(NamedTuple):
    """`point` and `information` are the likelihood's own; `penalty` adds to its curvature.

    `has_rejected_steps` says whether the finest quadrature rule ever restricted the search.
    """

    point: Point
    information: Matrix
    penalty: Matrix
    gradient: Float[np.ndarray, " free"]
    status: Status
    has_rejected_steps: bool


class LogDensity(Protocol):
    def at(self, free: Float[np.ndarray, " free"]) -> tuple[float, np.ndarray]:
        """The value and the gradient."""

    def curvature(self, free: Float[np.ndarray, " free"]) -> Matrix:
        """Minus the Hessian."""


@dataclass
class Objective:
    """The log-likelihood, plus the log prior, less the spline's penalty."""

    likelihood: CohortLikelihood
    priors: LogDensity
    smoothing: Smoothing

    def total(self, point: Point) -> tuple[float, np.ndarray]:
        """The value and the gradient."""
        value, gradient = self.priors.at(point.free)
        pull = self.smoothing.curvature @ point.free
        return point.value + value - point.free @ pull / 2, point.gradient + gradient - pull

    def penalty(self, point: Point) -> Matrix:
        return self.priors.curvature(point.free) + self.smoothing.curvature

    def axes(self, point: Point, curvature: Matrix, ridge: float) -> Matrix:
        return axes_of(curvature + self.penalty(point), ridge)

    def choose_smoothing(self, point: Point, curvature: Matrix) -> None:
        gradient = self.priors.at(point.free)[1]
        axes = axes_of(curvature + self.priors.curvature(point.free), NEWTON_RIDGE)
        covariance = axes @ axes.T
        optimum = point.free + covariance @ (point.gradient + gradient)
        self.smoothing = self.smoothing.chosen(optimum, covariance)


def axes_of(curvature: Matrix, ridge: float) -> Matrix:
    """Columns a standard error long, in which the curvature is the identity."""
    values, vectors = np.linalg.eigh(curvature)
    return (vectors / np.sqrt(np.abs(values) + ridge)) @ vectors.T


def maximise(objective: Objective, starts: list[Start], settings: SearchSettings) -> Optimum:
    """Return the optimum from the best of `starts`, with its value checked by a finer rule."""
    search, point = _select_search(objective, starts, settings)
    objective.choose_smoothing(point, point.outer)
    point = search.approach_optimum(search.refine_rules(point, 1), settings.tolerance, LEAST_GAIN)
    slack = float(np.clip(settings.tolerance / DEFAULT_TOLERANCE, LEAST_SLACK, 1))
    for attempt in range(MAX_HESSIANS):
        point = measured_at = search.refine_rules(point, slack)
        information = _information(objective, point)
        if not attempt:
            objective.choose_smoothing(point, information)
        axes = objective.axes(point, information, NEWTON_RIDGE)
        point, status = search.run_lbfgs(point, axes, settings.tolerance)
        is_final = status in (Status.CONVERGED, Status.ITERATION_LIMIT) or slack == LEAST_SLACK
        if is_final and _same_curvature(point, measured_at, axes):
            break
        if status != Status.CONVERGED:  # where the peak is flat, quadrature noise can hide it
            slack = max(slack / 10, LEAST_SLACK)
    if np.abs(point.free - measured_at.free).max() > NEGLIGIBLE_STEP:
        point = search.refine_rules(point, FINAL_SLACK)
    return search.build_optimum(point, information, status)


def approximately(objective: Objective, starts: list[Start], slack: float) -> Optimum:
    """Near enough to the optimum to give the posterior's shape."""
    search, point = _select_search(objective, starts, SearchSettings())
    refined = search.refine_rules(point, slack)
    point = search.approach_optimum(refined, ROUGHLY)
    if point is not refined:
        point = search.refine_rules(point, slack)
    return search.build_optimum(point, _information(objective, point), Status.UNFINISHED)


def _select_search(
    objective: Objective, starts: list[Start], settings: SearchSettings
) -> tuple["Search", Point]:
    """Approach an optimum from each start, and return the search that got highest."""
    likelihood = objective.likelihood
    results: list[tuple[Search, Point]] = []
    for start in starts:
        if results:
            likelihood.restart(0)
        search = Search(objective, start.default, settings.max_iterations)
        results.append((search, search.approach_optimum(search.apply_start(start), ROUGHLY)))
    if len(results) == 1:
        return results[0]
    likelihood.restart(likelihood.top)  # so that all are compared under one rule
    values = [objective.total(likelihood.at(point.free))[0] for _, point in results]
    likelihood.restart(0)
    search, point = results[np.argmax(np.nan_to_num(values, nan=-np.inf))]
    return search, search.refine_rules(likelihood.at(point.free), ROUGH_SLACK)


def _same_curvature(point: Point, other: Point, axes: Matrix) -> bool:
    """The scores show cheaply how fast the curvature changes, except at a boundary."""
    moved = np.linalg.norm(np.linalg.solve(axes, point.free - other.free))
    change = np.linalg.norm(axes.T @ (point.outer - other.outer) @ axes, 2)
    return bool(moved < NEGLIGIBLY or (moved < ROUGHLY and change < CURVATURE_TOLERANCE))


def _information(objective: Objective, point: Point) -> Matrix:
    information = objective.likelihood.information(point, axes_of(point.outer, DIFFERENCING_RIDGE))
    return information if np.isfinite(information).all() else np.zeros_like(information)


class Search:
    """The steps from one starting point. Each line search counts as an iteration."""

    def __init__(self, objective: Objective, start: Point, max_iterations: int) -> None:
        self.objective, self.likelihood = objective, objective.likelihood
        self.region = TrustRegion(self.likelihood, start.free)
        self.remaining_iterations = max_iterations

    def apply_start(self, start: Start) -> Point:
        """Return the user's starting point, backtracked until it improves on the default."""
        if start.requested is not None:
            step, value = (
                start.requested - start.default.free,
                self.objective.total(start.default)[0],
            )
            for fraction in START_FRACTIONS:
                trial = self.likelihood.at(start.default.free + fraction * step)
                is_better = trial.is_finite and self.objective.total(trial)[0] > value
                if is_better and self.region.is_reachable(trial.free):
                    status = self.region.validate_step(trial.free)
                    if status != StepStatus.INVALID:
                        return (
                            trial if status == StepStatus.VALID else self._reevaluate_point(trial)
                        )
        return start.default

    def approach_optimum(self, point: Point, tolerance: float, min_gain: float = -np.inf) -> Point:
        """Run rounds of L-BFGS until the optimum is near, or progress stalls.

        From the last cheap round on, a gain below `min_gain` stops it. A small gain may be due to
        the quadrature rules, so they are then refined.
        """
        objective, round_count, stall_count = self.objective, 0, 0
        while stall_count < MAX_STALLED_ROUNDS and self.remaining_iterations:
            # Where the model fits badly, the scores are a poor guide to the curvature.
            is_cheap = round_count < CHEAP_ROUNDS
            curvature = point.outer if is_cheap else _information(objective, point)
            axes = objective.axes(point, curvature, CLIMBING_RIDGE)
            start, (point, status) = point, self.run_lbfgs(point, axes, tolerance)
            if status == Status.CONVERGED:
                break
            if status == Status.RULES_REFINED:
                continue
            gain = objective.total(point)[0] - objective.total(start)[0]
            round_count, stall_count = round_count + 1, stall_count + (gain < 1)
            if round_count >= CHEAP_ROUNDS and gain < min_gain:
                break
            if status == Status.LINE_SEARCH_FAILED or gain < 1:
                point = self.refine_rules(point, ROUGH_SLACK)
            if point is start:
                break
        return point

    def refine_rules(self, point: Point, slack: float) -> Point:
        """Return `point` under rules within `slack` times their tolerance there.

        If even the finest rule is inaccurate at `point`, return the last validated point instead.
        """
        axes = self.objective.axes(point, point.outer, CLIMBING_RIDGE)
        if self.likelihood.refine(point.free, axes, slack):
            point = self._reevaluate_point(point)
        if np.abs(self.likelihood.residual_errors).max() <= self.region.max_error:
            self.region.center = point.free
        elif (point.free != self.region.center).any():
            self.region.reject_point(point.free)
            if (center := self.likelihood.at(self.region.center)).is_finite:
                return self.refine_rules(center, slack)
        return point

    def run_lbfgs(self, point: Point, axes: Matrix, tolerance: float) -> tuple[Point, Status]:
        """Run one round of L-BFGS along `axes`."""
        start, direction_for = _lbfgs()
        position = np.zeros(len(axes))
        state = start(position)
        for _ in range(STEPS_PER_ROUND):
            gradient = axes.T @ self.objective.total(point)[1]
            if np.linalg.norm(gradient) < tolerance:
                return point, Status.CONVERGED
            if not self.remaining_iterations:
                return point, Status.ITERATION_LIMIT
            downhill, state = direction_for(-gradient, state, position)
            direction = -np.asarray(downhill)
            if not direction @ gradient > 0:  # the last step saw the wrong curvature
                break
            self.remaining_iterations -= 1
            result = self._search_line(point, axes @ direction)
            if result == Status.RULES_REFINED:
                return self._reevaluate_point(point), result
            if isinstance(result, Status):
                return point, result
            point, length = result
            position = position + length * direction
        return point, Status.UNFINISHED

    def build_optimum(self, point: Point, information: Matrix, status: Status) -> Optimum:
        penalty, gradient = self.objective.penalty(point), self.objective.total(point)[1]
        return Optimum(point, information, penalty, gradient, status, self.region.has_rejected)

    def _reevaluate_point(self, point: Point) -> Point:
        """Return `point` under the current rules. `refine_rules` detects where they overflow."""
        updated = self.likelihood.at(point.free)
        return updated if updated.is_finite else point

    def _search_line(
        self, point: Point, step: Float[np.ndarray, " free"]
    ) -> tuple[Point, float] | Status:
        """Backtrack to a fraction of `step` that gains enough, where the quadrature is valid."""
        value, gradient = self.objective.total(point)
        noise = self.likelihood.value_tolerance
        slope, length = gradient @ step, min(1, LONGEST_STEP / np.abs(step).max())
        for _ in range(MAX_BACKTRACKS):
            trial = self.likelihood.at(point.free + length * step)
            new_value, new_gradient = self.objective.total(trial)
            gain, new_slope = new_value - value, new_gradient @ step
            # A gain far beyond the slope's promise means that the quadrature has broken down.
            if not trial.is_finite or not gain < 10 * (length * slope + 1):
                length /= 10
                continue
            # The quadrature's gradient is not exactly that of its value. Within noise, it decides.
            if gain >= 1e-4 * length * slope or (gain > -noise and new_slope > -0.9 * slope):
                status = self.region.validate_step(trial.free)
                if status == StepStatus.VALID:
                    return trial, length
                if status == StepStatus.RULES_REFINED:
                    return Status.RULES_REFINED
                length /= 4
                continue
            if new_slope > 0 and max(-gain, length * slope) < 1:
                break  # `new_slope` contradicts `gain`, so quadrature error dominates
            length *= np.clip(length * slope / (2 * (length * slope - gain)), 0.1, 0.5)
        return Status.LINE_SEARCH_FAILED


@cache
def _lbfgs() -> tuple[Callable[..., Any], Callable[..., Any]]:
    import optax  # slow to import, and scoring does not need it

    transform = optax.scale_by_lbfgs(STEPS_PER_ROUND, scale_init_precond=False)
    return jax.jit(transform.init), jax.jit(transform.update)
