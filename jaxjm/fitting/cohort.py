"""A cohort's log-likelihood and its derivatives, in the optimiser's coordinates."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from jaxjm.execution.progress import Report
from jaxjm.fitting.integration import (
    Chosen,
    Integration,
    Rungs,
    climbed,
    is_schedule_truncated,
    ladder_for,
    packed,
)
from jaxjm.fitting.refinement import Graded, Tally
from jaxjm.fitting.studies import Studies
from jaxjm.kernels import Model
from jaxjm.kernels.likelihood import log_likelihood_and_score

# What a finer rule may still move.
ESTIMATE_TOLERANCE = 0.005  # standard errors
LOG_LIKELIHOOD_TOLERANCE = 0.002
TOLERANCE_PER_PATIENT = 2e-8  # a huge cohort's log-likelihood is not read so finely
DIFFERENCE_STEP = 0.005  # standard errors


class Chart(Protocol):
    """Unconstrained coordinates for the parameters, as `Coordinates` describes them."""

    @property
    def origin(self) -> Model: ...

    def start(self, seed: int) -> Float[np.ndarray, " free"]: ...

    def linearised(self, free: np.ndarray) -> tuple[Model, Float[np.ndarray, "leaves free"]]: ...


class Point(NamedTuple):
    """`outer` sums the outer products of the patients' scores: a cheap guess at the curvature."""

    free: Float[np.ndarray, " free"]
    value: float
    gradient: Float[np.ndarray, " free"]
    outer: Float[np.ndarray, "free free"]

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.outer).all())


class CohortLikelihood:
    """Each pass sends the parameters to the parts, and adds up what comes back.

    A patient counts by their weight in the study, over `unit`.
    """

    def __init__(
        self, coordinates: Chart, studies: Studies, report: Report, unit: float = 1.0
    ) -> None:
        self.coordinates, self.studies, self.report, self.unit = coordinates, studies, report, unit
        self.weights, self.top = studies.weights / unit, len(ladder_for(coordinates.origin)) - 1
        self.is_truncated = is_schedule_truncated(coordinates.origin)
        self.integrations = studies.parts.keep(partial(Integration, coordinates.origin))
        self.rungs = np.zeros(studies.size, np.int8)
        self.value_tolerance = max(
            LOG_LIKELIHOOD_TOLERANCE, TOLERANCE_PER_PATIENT * self.weights.sum()
        )
        self.n_passes = 0
        # From the second finest rule to the finest, at the last call of `refine`: the change in
        # each patient's log-likelihood, and the shift of the estimates in standard errors.
        self.residual_errors, self.unsettled = np.zeros(studies.size), 0.0

    def restart(self, rung: int) -> None:
        """Puts every patient on that rung."""
        self._move_to(np.full_like(self.rungs, rung))

    def raise_levels(self, mask: Chosen) -> None:
        """Give the next finer rule to the patients in `mask`."""
        self._move_to(self.rungs + mask)

    def at(self, free: Float[np.ndarray, " free"]) -> Point:
        return Point(free, *self.total(free, _sums))

    def total(self, free: np.ndarray, sums: Callable[..., tuple]) -> list[Any]:
        """Adds up each of `sums(weights, log-likelihoods, scores)` over batches of patients."""
        batches = (result for _, result in self._pass(free, partial(_unlabelled, sums)))
        return [np.sum(own, axis=0) for own in zip(*batches, strict=True)]

    def by_patient(self, free: np.ndarray, measure: Callable[..., np.ndarray]) -> np.ndarray:
        """`measure(log-likelihoods, scores)` for each patient."""
        found = np.zeros(self.studies.size)
        for start, (rows, values) in self._pass(free, partial(_labelled, measure)):
            found[start + rows] = values
        return found

    def information(self, point: Point, axes: Float[np.ndarray, "free free"]) -> np.ndarray:
        """Minus the Hessian, by differences of the gradient along axes a standard error long.

        The weights of the quadrature move too, so it includes the score's posterior variance.
        """
        gradients = [self.at(point.free + DIFFERENCE_STEP * axis).gradient for axis in axes.T]
        along_axes = (point.gradient - np.array(gradients)) @ axes / DIFFERENCE_STEP
        inverse = np.linalg.inv(axes)
        return inverse.T @ (along_axes + along_axes.T) @ inverse / 2

    def refine(self, free: np.ndarray, axes: Float[np.ndarray, "free free"], slack: float) -> bool:
        """Gives finer rules to the patients who need them, and says whether any did."""
        model, jacobian = self.coordinates.linearised(free)
        to_errors = (jacobian @ axes).T / ESTIMATE_TOLERANCE
        check = partial(_changes, model, to_errors, self.value_tolerance, self.unit, slack)
        tally, studies = Tally(self.studies.size, 1 + len(free), slack), self.studies

        def too_coarse(rungs: Rungs, chosen: Chosen) -> Chosen:
            each = studies.split(rungs), studies.split(chosen)
            for k, (rows, graded) in self.integrations.stream(check, *each):
                tally.add(studies.starts[k] + rows, graded)
            return tally.remove_largest()

        self.report("Checking the integration", 0)
        rungs = climbed(self.rungs, self.top, too_coarse)
        if changed := bool((rungs > self.rungs).any()):
            self._move_to(rungs)
        self.residual_errors, self.unsettled = self._compare_rules(free, axes, rungs == self.top)
        return changed

    def measure_errors(self, free: np.ndarray) -> Float[np.ndarray, " patients"]:
        """Return the change in each patient's log-likelihood under the next finer rule."""
        self.report("Checking the integration", 0)
        mask = np.ones(self.studies.size, bool)
        return self._compare_rules(free, np.zeros((len(free), 0)), mask)[0]

    def _compare_rules(
        self, free: np.ndarray, axes: Float[np.ndarray, "free axes"], mask: Chosen
    ) -> tuple[Float[np.ndarray, " patients"], float]:
        """Return the changes in log-likelihood of the patients in `mask`, and the estimates' shift.

        The finest rule is compared with the second finest. The shift is in units of `axes`, and at
        least the root sum of squares of the patients' own, in case those cancel by chance.
        """
        errors, studies = np.zeros(self.studies.size), self.studies
        if not mask.any():
            return errors, 0.0
        model, jacobian = self.coordinates.linearised(free)
        compare = partial(_compute_differences, model, (jacobian @ axes).T / self.unit)
        arguments = studies.split(np.minimum(self.rungs, self.top - 1)), studies.split(mask)
        sums = []
        for k, (rows, changes, batch_sums) in self.integrations.stream(compare, *arguments):
            errors[studies.starts[k] + rows] = changes
            sums.append(batch_sums)
        with np.errstate(all="ignore"):
            *total_shift, squares = np.sum(sums, axis=0)
            shift = np.maximum(np.linalg.norm(total_shift), np.sqrt(squares))
        return errors, float(shift if np.isfinite(shift) else np.inf)

    def _move_to(self, rungs: Rungs) -> None:
        """The cohort is packed as a whole, so that no rule depends on how it is partitioned."""
        self.rungs, each = rungs, self.studies.split(packed(rungs, self.coordinates.origin))
        self.integrations = self.integrations.keep(Integration.on, each)

    def _pass(self, free: np.ndarray, reduce: Callable[..., Any]) -> Iterator[tuple[int, Any]]:
        """Each batch's result, after the number of the first patient in its part."""
        work = partial(_scores, *self.coordinates.linearised(free), self.unit, reduce)
        self.n_passes += 1
        caption, done = f"Fitting, pass {self.n_passes}", 0
        self.report(caption, done)
        for k, (n_rows, result) in self.integrations.stream(work):
            self.report(caption, done := done + n_rows)
            yield self.studies.starts[k], result


def _scores(
    model: Model,
    jacobian: Float[np.ndarray, "leaves free"],
    unit: float,
    reduce: Callable[..., Any],
    integration: Integration,
) -> Iterator[tuple[int, Any]]:
    """Each batch's size, and `reduce(rows, weights, log-likelihoods, scores)`."""

    def reduced(rows: np.ndarray, results: tuple) -> tuple[int, Any]:
        weights = integration.study.weights[rows] / unit
        with np.errstate(all="ignore"):  # a trial step may overflow, and is then refused
            return len(rows), reduce(rows, weights, results[0], jacobian.T @ results[1])

    return integration.map(log_likelihood_and_score, model, reduced)


def _changes(
    model: Model,
    to_errors: Float[np.ndarray, "free leaves"],
    value_tolerance: float,
    unit: float,
    slack: float,
    integration: Integration,
    rungs: Rungs,
    chosen: Chosen,
) -> Iterator[tuple[np.ndarray, Graded]]:
    """What the next rung would do to the log-likelihood and the estimates, in tolerances."""

    def graded(rows: np.ndarray, coarse: tuple, fine: tuple) -> tuple[np.ndarray, Graded]:
        weights = integration.study.weights[rows] / unit
        with np.errstate(all="ignore"):
            value = (fine[0] - coarse[0]) / value_tolerance
            changes = np.vstack([value, to_errors @ (fine[1] - coarse[1])]) * weights
        return rows, Graded.of(changes, slack)

    return integration.compare(log_likelihood_and_score, model, graded, rungs, chosen)


def _compute_differences(
    model: Model,
    projection: Float[np.ndarray, "axes leaves"],
    integration: Integration,
    levels: Rungs,
    mask: Chosen,
) -> Iterator[tuple]:
    """Yield each batch's rows, changes in log-likelihood, and sums of shifts and squared shifts."""

    def subtract_results(rows: np.ndarray, coarse: tuple, fine: tuple) -> tuple:
        with np.errstate(all="ignore"):
            shifts = projection @ (fine[1] - coarse[1]) * integration.study.weights[rows]
            return rows, fine[0] - coarse[0], np.append(shifts.sum(1), (shifts**2).sum())

    return integration.compare(log_likelihood_and_score, model, subtract_results, levels, mask)


def _sums(weights: np.ndarray, values: np.ndarray, scores: np.ndarray) -> tuple:
    weighted = scores * weights
    return (values * weights).sum(), weighted.sum(1), weighted @ scores.T


def _unlabelled(sums: Callable[..., tuple], rows: np.ndarray, *results: np.ndarray) -> tuple:
    return sums(*results)


def _labelled(
    measure: Callable[..., np.ndarray], rows: np.ndarray, weights: np.ndarray, *results: np.ndarray
) -> tuple:
    return rows, measure(*results)
