"""A hazard's starting values and scales, from the crude event rate and the markers' start."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxjm.design.parameters import START_TIME
from jaxjm.design.records import Study
from jaxjm.errors import DataError
from jaxjm.fitting.coordinates import HazardAxes
from jaxjm.fitting.smoothing import place_knots
from jaxjm.fitting.studies import Studies
from jaxjm.fitting.whitening import Spread, diagonal, whitening
from jaxjm.kernels import Link, Model
from jaxjm.specification.events import Event, PiecewiseConstant, Spline, Weibull

MOST_FOR_LINKS = 5000  # patients, on whom the links' scales are worked out


def hazard_shapes(studies: Studies, name: str) -> dict[str, Any]:
    """Parameters of which only the shapes, the knots and the start time matter."""
    design, start_time = studies.design.hazards[name], studies.entries.min()
    _require_occurrences(studies, name)
    match design.event.baseline:
        case Weibull():
            baseline: dict[str, Any] = {"intercept": 0, "shape": 1}
        case PiecewiseConstant(cuts):
            baseline = {"log_rates": np.zeros(len(cuts) + 1)}
        case Spline(pieces):
            found = zip(*studies.parts.map(partial(_occurrences, name)), strict=True)
            times, weights = map(np.concatenate, found)
            knots = place_knots(times, weights, pieces, start_time, studies.ended.max())
            baseline = {"coefficients": np.zeros(len(knots) + 2), "knots": knots}
    parameters = {
        "coefficients": dict.fromkeys([*design.columns, *design.links], 0),
        "baseline": dict.fromkeys(design.strata.labels, baseline) if design.strata else baseline,
    }
    if studies.design.specification.entry is None:
        return parameters
    return parameters | {START_TIME: start_time}


def hazard_axes(
    studies: Studies, name: str, origin: Model, effects_scale: np.ndarray
) -> HazardAxes:
    """Terms are scaled as they are halfway through each patient's follow-up."""
    weights, ended = studies.weights, studies.ended
    time, exposure = (np.average(x, weights=weights) for x in (ended, ended - studies.entries))
    parts = [
        _standardised(studies.parts.map(partial(_column_spread, name, time))),
        _link_scales(studies, partial(_link_spread, name, time, origin, effects_scale)),
    ]
    scale, centre = diagonal(part[0] for part in parts), np.concatenate([part[1] for part in parts])
    rate = _count(studies, name) / weights.sum() / exposure
    baseline = studies.design.hazards[name].event.baseline
    cuts = baseline.cuts if isinstance(baseline, PiecewiseConstant) else ()
    unused_piece_count = sum(cut <= studies.entries.min() for cut in cuts)
    return HazardAxes(scale, centre, np.log(rate), np.float64(time), int(unused_piece_count))


def _occurrences(name: str, study: Study) -> tuple[np.ndarray, np.ndarray]:
    """Their times and their weights."""
    times, who = study.occurrences(name)
    return times, study.weights[who]


def _count(studies: Studies, name: str) -> float:
    return studies.total(lambda study: _occurrences(name, study)[1].sum())


def _require_occurrences(studies: Studies, name: str) -> None:
    model, event = studies.design.specification, studies.design.hazards[name].event
    if not _count(studies, name):
        if isinstance(event, Event):
            meaning = f"{event.code!r} in the column {model.status!r}"
        else:
            meaning = f"a 1 in the column {event.column!r}" if event.column else "a visit"
            meaning += " after entry"
        raise DataError(
            f"None of the {studies.size:,} patients has the event {name!r}, which is "
            f"{meaning}, so there is nothing to fit. Check {type(event).__name__}"
            f"({'code' if isinstance(event, Event) else 'column'}=...)."
        )
    if not (studies.ended > studies.entries).any():
        raise DataError(
            f"Every time in {model.event_time!r} is {'the entry time' if model.entry else 0}. "
            "Give the length of follow-up."
        )


def _halfway(study: Study, usual_end: float) -> tuple[Any, Any]:
    """Each patient's time, and their covariates then."""
    times = (study.cohort.entries + np.where(study.ended > 0, study.ended, usual_end)) / 2
    return times, study.histories.covariates_at(np.arange(len(times)), times)


def _column_spread(name: str, usual_end: float, study: Study) -> Spread:
    times, covariates = _halfway(study, usual_end)
    values = [column(times, covariates) for column in study.design.hazards[name].columns.values()]
    return _spread(study, np.arange(len(times)), np.reshape(values, (-1, len(times))).T)


def _link_scales(studies: Studies, spread: Callable[..., Spread]) -> tuple[np.ndarray, np.ndarray]:
    step = -(-studies.size // MOST_FOR_LINKS)
    parts = studies.parts.map(partial(spread, step))
    seen = np.any([(own.centre != 0) | own.root.any(0) for own in parts], axis=0)
    if step > 1 and not np.all(seen):  # a rare group was missed
        parts = studies.parts.map(partial(spread, 1))
    return _standardised(parts)


def _link_spread(
    name: str, usual_end: float, origin: Model, root: np.ndarray, step: int, study: Study
) -> Spread:
    """Over one patient in `step`, each at points that have the starting covariance `root root'`."""
    times, covariates = _halfway(study, usual_end)
    some = np.argsort(times, kind="stable")[::step]
    points = np.sqrt(len(root)) * np.hstack([root, -root])
    links = study.design.hazards[name].links.values()
    values = [_link_values(x, origin, points, times[some], covariates[some]) for x in links]
    rows = np.reshape(values, (len(values), len(some) * points.shape[1])).T
    return _spread(study, np.repeat(some, points.shape[1]), rows)


def _link_values(
    link: Link, origin: Model, b: Float[np.ndarray, "effects points"], times: Any, covariates: Any
) -> Float[np.ndarray, "patients points"]:
    x: Any = np.zeros((len(times), b.shape[1]))
    for term in link.terms(origin.markers):
        column = np.asarray(term.weight(covariates) * term.time(times))[:, None]
        x = x + column * (1 if term.effect is None else b[term.effect])
    return np.asarray(link.by(times, covariates))[:, None] * (link.transform or np.asarray)(x)


def _standardised(parts: list[Spread]) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the centre of some columns."""
    spread = Spread.pooled(parts)
    return whitening(spread.departures, spread.centre)[0], spread.centre


def _spread(study: Study, owners: np.ndarray, rows: np.ndarray) -> Spread:
    study.cohort.patients.take(owners).refuse(
        ~np.isfinite(rows).all(1),
        "A function of time in the event's formula is not finite during follow-up",
        "Change the formula.",
    )
    return Spread.of(rows, study.weights[owners])
