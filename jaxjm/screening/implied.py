"""What a model's parameters imply about its inputs, for a model without a training summary."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxjm import kernels
from jaxjm.design.expressions import Apply, sources, walk
from jaxjm.design.layout import Design
from jaxjm.design.markers import MarkerDesign
from jaxjm.design.ragged import Histories, Ragged
from jaxjm.design.readings import Reading
from jaxjm.design.summaries import ColumnSummary
from jaxjm.kernels import families
from jaxjm.kernels.columns import time_functions
from jaxjm.kernels.groups import members
from jaxjm.screening.ranges import Limits, Range

STANDARD_NORMAL = ColumnSummary(-2.33, 0, 2.33)
UNBOUNDED = Range(-np.inf, np.inf)
# In standard deviations. A skewed marker that is modelled without a logarithm has real values far
# beyond a normal distribution's.
MAX_ORDINARY_SCORE = 4
MAX_LOG_SCORE = 6
MAX_LINEAR_SCORE = 20
LOG_LINK_FAMILIES = families.PoissonFamily | families.NegativeBinomialFamily | families.GammaFamily
SAMPLE_SIZE = 10_000  # patients, at least, by whom a larger partition's unit is judged

# A covariate is implausible if it alone moves the log hazard by more than the first, and the log
# of the expected number of events is then outside the second.
MAX_LOG_HAZARD_RATIO = 10
PLAUSIBLE_LOG_EVENTS = Range(-25, 7)


class MarkerScores(NamedTuple):
    """One marker's values as normal scores.

    A score is the distance from the population mean at that time, over the standard deviation of
    the random effects and the residual together.

    Attributes:
        name: The marker's column.
        extremes: The scores of at least those values that are outside the ordinary range.
        limits: The limits for `extremes`.
        sample: All scores of one patient in `sample_step`, for judging the cohort's unit.
    """

    name: str
    extremes: Reading
    limits: Limits
    sample: Reading
    sample_step: int

    @property
    def min_median_shift(self) -> float:
        """In tail lengths. Without a logarithm, the sickest patients may fill a skewed tail."""
        return 0 if self.limits.plausible.upper == MAX_LOG_SCORE else 1


def standardize_markers(
    design: Design, model: kernels.Model, histories: Histories
) -> Iterator[MarkerScores]:
    """Yield the scores of each marker whose family is unbounded."""
    all_moments = _compute_second_moments(model.effects)
    step = max(1, len(histories.covariates) // SAMPLE_SIZE)
    parts = design.markers.values(), model.markers, model.effect_slices, histories.markers
    for marker_design, marker, effect_slice, rows in zip(*parts, strict=True):
        if not marker_design.has_unbounded_values:
            continue
        arguments = marker, all_moments[effect_slice, effect_slice], rows, histories
        counts = rows.counts[::step]
        offsets = np.repeat(rows.starts[::step] - (counts.cumsum() - counts), counts)
        with jax.enable_x64(True):
            sample = extremes = _compute_scores(*arguments, offsets + np.arange(len(offsets)))
            if step > 1:
                extremes = _compute_scores(*arguments, _find_candidate_rows(*arguments))
        sample = sample._replace(patient_indices=sample.patient_indices // step, counts=counts)
        name, limits = sources(marker_design.response)[0].name, _get_limits(marker_design, marker)
        yield MarkerScores(name, extremes, limits, sample, step)


def find_implausible_covariates(
    design: Design, model: kernels.Model, histories: Histories, times: Float[np.ndarray, " #n"]
) -> Iterator[tuple[str, Int[np.ndarray, " rows"]]]:
    """Yield each hazard covariate's name, and the patients whose hazard it makes implausible.

    The expected number of events is that of the mean trajectory, from time 0 to `times`.
    """
    covariates, expressions = histories.covariates, list(design.covariates)
    times = np.broadcast_to(times, len(covariates))
    for hazard in (x for x in model.events if not any(link.transform for link in x.links)):
        for column, coefficient in zip(hazard.columns, hazard.coefficients, strict=True):
            if column.covariate is None or column.time != kernels.CONSTANT:
                continue
            effect = coefficient * covariates[:, column.covariate]
            rows = np.flatnonzero(np.abs(effect) > MAX_LOG_HAZARD_RATIO)
            if len(rows):
                lowest, highest = _bound_log_events(model, hazard, covariates[rows], times[rows])
                is_low, is_high = (
                    highest < PLAUSIBLE_LOG_EVENTS.lower,
                    lowest > PLAUSIBLE_LOG_EVENTS.upper,
                )
                rows = rows[np.where(effect[rows] > 0, is_high, is_low)]
            yield sources(expressions[column.covariate])[0].name, rows


def _get_limits(design: MarkerDesign, marker: Any) -> Limits:
    family = getattr(marker, "family", None)
    if family is not None and family.has_heavy_tails:  # the model itself allows for outliers
        return Limits(STANDARD_NORMAL, UNBOUNDED, UNBOUNDED)
    functions = (node.function for node in walk(design.response) if isinstance(node, Apply))
    has_log_link = isinstance(family, LOG_LINK_FAMILIES)
    is_logarithm = has_log_link or any(name.startswith("log") for name in functions)
    # A logarithm has a long lower tail near 0.
    upper = MAX_LOG_SCORE if is_logarithm else MAX_LINEAR_SCORE
    ordinary = Range(-MAX_ORDINARY_SCORE, MAX_ORDINARY_SCORE)
    return Limits(STANDARD_NORMAL, ordinary, Range(-MAX_LINEAR_SCORE, upper))


def _find_candidate_rows(
    marker: Any, moments: Float[np.ndarray, "random random"], rows: Ragged, histories: Histories
) -> Int[np.ndarray, " candidates"]:
    """Return the rows whose score may be outside the ordinary range, by cheap bounds."""
    row_count = rows.counts.sum()
    if not isinstance(marker, kernels.GaussianMarker) or histories.changes or not row_count:
        return np.arange(row_count)

    def get_extremes(values: Any) -> list[float]:
        return [np.min(values), np.max(values)]

    functions = [x for x in time_functions(marker.fixed) if x != kernels.CONSTANT]
    times: Any = rows.times
    extremes = {function: get_extremes(function(times)) for function in functions}
    mean_bounds = np.zeros(2)
    for coefficient, column in zip(marker.coefficients, marker.fixed, strict=True):
        multipliers = (
            histories.covariates[:, column.covariate] if column.covariate is not None else 1
        )
        corners = coefficient * np.outer(extremes.get(column.time, 1), get_extremes(multipliers))
        mean_bounds += get_extremes(corners)
    variance = _compute_residual_variance(marker, None)
    if kernels.Column() in marker.random:  # the part of its variance that no other effect cancels
        k = marker.random.index(kernels.Column())
        others = np.delete(np.arange(len(moments)), k)
        slopes = np.linalg.lstsq(moments[np.ix_(others, others)], moments[others, k])[0]
        variance += max(0, moments[k, k] - slopes @ moments[others, k])
    margin = MAX_ORDINARY_SCORE * np.sqrt(variance)
    return np.flatnonzero(
        Range(mean_bounds[1] - margin, mean_bounds[0] + margin).find_outside(rows.values)
    )


def _compute_scores(
    marker: Any,
    moments: Float[np.ndarray, "random random"],
    rows: Ragged,
    histories: Histories,
    row_indices: Int[np.ndarray, " rows"],
) -> Reading:
    patient_indices = np.searchsorted(rows.starts, row_indices, "right") - 1
    times, values = rows.times[row_indices], rows.values[row_indices]
    covariates = histories.covariates_at(patient_indices, times)

    def combine_columns(weights: Any, columns: list[np.ndarray]) -> Any:
        return sum(weight * column for weight, column in zip(weights, columns, strict=True))

    fixed, random = (
        [np.asarray(column(times, covariates)) for column in columns]
        for columns in (marker.fixed, marker.random)
    )
    with np.errstate(all="ignore"):
        mean = combine_columns(marker.coefficients, fixed)
        variance = combine_columns(random, [combine_columns(row, random) for row in moments])
        variance = variance + _compute_residual_variance(marker, mean)
        if isinstance(marker, kernels.FamilyMarker):
            values = marker.family.linked(values, None)
        return Reading((values - mean) / np.sqrt(variance), patient_indices, times, rows.counts)


def _compute_second_moments(effects: Any) -> Float[np.ndarray, "effects effects"]:
    """Return E[b b'], or an upper bound on it where that differs between groups."""
    if isinstance(effects, kernels.DiscreteEffects):
        return np.asarray((effects.states.T * effects.masses) @ effects.states)
    means = [] if effects.means is None else effects.means.values
    return np.sum([*members(effects.covariance), *(np.outer(x, x) for x in means)], axis=0)


def _compute_residual_variance(marker: Any, mean: Any) -> Any:
    """Return the approximate variance of a measurement, on the scale of the linear predictor."""
    if isinstance(marker, kernels.GaussianMarker):
        return marker.noise + (marker.serial.sigma**2 if marker.serial else 0)
    family = marker.family
    if not isinstance(family, LOG_LINK_FAMILIES):
        return family.sigma**2
    variance = 0.0
    if family.is_discrete:  # `linked` adds a half to each count, which matters for a small mean
        rate = np.exp(mean)
        variance = 1 / (rate + 0.5) + np.log1p(0.5 / rate) ** 2
    for name in family.parameters():  # a gamma shape: this bounds the variance of its logarithm
        variance = variance + 1 / getattr(family, name) + 1 / getattr(family, name) ** 2
    return variance


def _bound_log_events(
    model: kernels.Model,
    hazard: kernels.Hazard,
    covariates: Float[np.ndarray, "rows covariates"],
    times: Float[np.ndarray, " rows"],
) -> tuple[np.ndarray, np.ndarray]:
    """Return rough lower and upper bounds on the log cumulative hazard at `times`, with b = 0."""
    terms: list[Any] = [term for term in model.terms(hazard) if term.effect is None]
    with np.errstate(all="ignore"):
        at_start, at_end = [
            sum(term.weight(covariates) * np.asarray(term.time(x)) for term in terms)
            for x in (np.zeros_like(times), times)
        ]
        levels = np.vstack([_compute_log_levels(x, times) for x in members(hazard.baseline)])
        return np.fmin(at_start, at_end) + levels.min(0), np.fmax(at_start, at_end) + levels.max(0)


def _compute_log_levels(baseline: Any, times: np.ndarray) -> Float[np.ndarray, "levels rows"]:
    """Return values whose range contains the log of the cumulative baseline hazard."""
    if isinstance(baseline, kernels.WeibullBaseline):
        return (baseline.intercept + baseline.shape * np.log(times))[None]
    log_rates = getattr(baseline, baseline.parameters[0])
    return np.array([[log_rates.min()], [log_rates.max()]]) + np.log(times)
