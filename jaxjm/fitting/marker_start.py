"""A marker's starting values and scales, by least squares on the scale of its linear predictor."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxjm.design.ragged import Ragged
from jaxjm.design.records import Study, compacted
from jaxjm.errors import DataError, listing
from jaxjm.fitting.coordinates import MarkerAxes
from jaxjm.fitting.studies import Studies
from jaxjm.fitting.whitening import Spread, few_rows, whitening
from jaxjm.kernels import Column
from jaxjm.specification.markers import Bernoulli, Ordinal

MOST_FOR_LEVELS = 10**6  # values, which stand in for all of a marker's


class MarkerStart(NamedTuple):
    parameters: dict[str, Any]
    axes: MarkerAxes
    random_scale: Float[np.ndarray, "random random"]


class Digest(NamedTuple):
    """What one part adds. `fixed` has few rows for the fixed design, the values and 1s."""

    fixed: Float[np.ndarray, "_ fixed+2"]
    random: Float[np.ndarray, "_ random"]
    values: Spread
    within: tuple[float, float]
    gaps: tuple[float, int]


def marker_start(studies: Studies, k: int, name: str) -> MarkerStart:
    own = studies.design.markers[name]
    count = studies.total(lambda study: study.weights @ study.histories.markers[k].counts)
    if not count:
        raise DataError(f"The marker {name!r} is never measured. Fill it in, or leave it out.")
    levels, by_level = _levels(studies, k, name)
    digests = studies.parts.map(partial(_digest, k, name, by_level, count))
    rows, random = np.vstack([x.fixed for x in digests]), np.vstack([x.random for x in digests])
    fixed, values, ones = rows[:, :-2], rows[:, -2], rows[:, -1]
    # An ordinal marker's thresholds stand in for its intercept.
    centre = ones @ fixed if isinstance(own.marker.family, Ordinal) else np.zeros(len(own.fixed))
    fixed = fixed - np.outer(ones, centre) if centre.any() else fixed
    scale, determined = whitening(fixed, centre)
    coefficients = scale @ ((fixed @ scale).T @ values * determined)
    total = np.sum((values - fixed @ coefficients) ** 2)
    _require_variation(name, Spread.pooled([x.values for x in digests]), total)
    noise = np.clip(_noise(digests, studies.weights) or total / 2, total * 1e-8, total * 0.9)
    between = np.sqrt((total - noise) / max(1, len(own.random)))
    parameters = {"coefficients": dict(zip(own.fixed, coefficients, strict=True))}
    parameters |= own.family.guess(noise, levels) if own.family else _spreads(own, noise, digests)
    if "thresholds" in parameters:
        parameters["thresholds"] += centre @ coefficients
    axes = MarkerAxes(np.sqrt(total) * scale, centre)
    return MarkerStart(parameters, axes, between * whitening(random)[0])


def _levels(studies: Studies, k: int, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """For a marker with levels: values in their proportions, and each level's linked value."""
    own = studies.design.markers[name]
    if own.family is None or not isinstance(stated := own.marker.family, Bernoulli | Ordinal):
        return np.empty(0), None
    labels = stated.levels or (0, 1)
    seen = studies.total(partial(_count_levels, k, len(labels)))
    if absent := [x for x, n in zip(labels, seen, strict=True) if not n]:
        raise DataError(
            f"The marker {name!r} never has the level {listing(absent)}, so nothing can "
            "estimate its chance. Leave out that level, or the marker."
        )
    counts = np.ceil(seen * min(1, MOST_FOR_LEVELS / seen.sum())).astype(int)
    values = np.repeat(np.arange(len(labels), dtype=float), counts)
    return values, own.family.linked(values, None)[counts.cumsum() - 1]


def _count_levels(k: int, n_levels: int, study: Study) -> np.ndarray:
    raw = study.histories.markers[k]
    return np.bincount(raw.values[: raw.counts.sum()].astype(int), minlength=n_levels)


def _digest(k: int, name: str, by_level: np.ndarray | None, count: float, study: Study) -> Digest:
    own, measured = study.design.markers[name], study.histories.markers[k]
    if not measured.counts.any():
        fixed, random = np.empty((0, len(own.fixed) + 2)), np.empty((0, len(own.random)))
        return Digest(fixed, random, Spread.of(np.empty((0, 1)), np.empty(0)), (0, 0), (0, 0))
    if by_level is not None:
        measured = replace(measured, values=by_level[measured.values.astype(int)])
    elif own.family:
        measured = replace(measured, values=own.family.linked(measured.values, measured.extra))
    compact = study.compact[k] or compacted(own, measured, study.histories)
    fixed, random = map(few_rows, _rows(study, k, measured, study.weights / count))
    values = Spread.of(measured.values[:, None], np.repeat(study.weights, measured.counts))
    gaps = np.diff(measured.times)[np.diff(measured.owners) == 0] if own.marker.serial else []
    return Digest(fixed, random, values, _within(compact, study.weights), (np.sum(gaps), len(gaps)))


def _require_variation(name: str, values: Spread, left: float) -> None:
    mean, spread = values.centre[0], np.linalg.norm(values.departures)
    if not np.sqrt(left) > 1e-12 * (abs(mean) + spread) or not spread > 1e-12 * abs(mean):
        raise DataError(
            f"The marker {name!r} is constant, or its formula's fixed part gives it exactly. "
            "Check its column, and the formula."
        )


def _spreads(own: Any, noise: float, digests: list[Digest]) -> dict[str, Any]:
    """Of a Gaussian marker. Serial correlation starts with the mean gap as its range."""
    if own.marker.serial is None:
        return {"sigma": np.sqrt(noise)}
    length, n_gaps = np.sum([x.gaps for x in digests], axis=0)
    if not length:
        raise DataError(
            f"Nobody has {own.marker.formula!r} measured at two times, so its serial correlation "
            "cannot be estimated. Leave out serial=."
        )
    return {"sigma": np.sqrt(noise / 2), "serial_sigma": np.sqrt(noise), "range": length / n_gaps}


def _rows(study: Study, k: int, measured: Ragged, shares: np.ndarray) -> list[np.ndarray]:
    """The fixed design with the values and 1s, and the random one. Sums of squares are means."""
    own, compact = list(study.design.markers.values())[k], study.compact[k]
    covariates: Any
    functions: Any
    values: Any
    if compact is None:
        who = np.repeat(np.arange(len(shares)), measured.counts)
        covariates = study.histories.covariates_at(who, measured.times)
        times: Any = measured.times[:, None]
        root, values = np.sqrt(shares)[who, None], measured.values[:, None]
        functions = {column.time: column.time(times) for column in own.columns}
    else:
        covariates, root = study.histories.covariates, np.sqrt(shares)[:, None]
        values, functions = (
            compact.columns[-1],
            dict(zip(compact.functions, compact.columns, strict=False)),
        )

    def design(columns: dict[str, Column], *others: np.ndarray) -> np.ndarray:
        rows = np.empty((np.size(values), len(columns) + len(others)), order="F")
        for j, column in enumerate(columns.values()):
            multiplier = root * column.multiplier(covariates)[:, None]
            rows[:, j] = (functions[column.time] * multiplier).ravel()
        for j, other in enumerate(others, len(columns)):
            rows[:, j] = (other * root).ravel()
        return rows

    return [design(own.fixed, values, np.ones_like(values)), design(own.random)]


def _within(visits: Any, weights: np.ndarray) -> tuple[float, float]:
    """The sum of squares left by a separate curve for each patient, and its degrees of freedom."""
    n_functions = len(visits.functions)
    spare = weights @ np.maximum(visits.n_measurements[:, 0] - n_functions, 0)
    return weights @ (visits.columns[-1][:, n_functions:] ** 2).sum(1), spare


def _noise(digests: list[Digest], weights: np.ndarray) -> float:
    """The variance within patients, or 0 if too few visits show it."""
    left, spare = np.sum([x.within for x in digests], axis=0)
    return left / spare if spare >= 10 * weights.mean() else 0
