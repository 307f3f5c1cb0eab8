"""Starting values and scales for a whole model."""

from typing import Any

import numpy as np

from jaxjm.design.conversion import as_floats, to_model
from jaxjm.design.layout import Design
from jaxjm.design.records import Study
from jaxjm.fitting.coordinates import Coordinates, EffectsAxes
from jaxjm.fitting.hazard_start import hazard_axes, hazard_shapes
from jaxjm.fitting.marker_start import marker_start
from jaxjm.fitting.studies import Studies
from jaxjm.fitting.whitening import diagonal
from jaxjm.specification.effects import Discrete

LARGEST = 1e75  # so that the squares of products are finite
FRAILTY_SPREAD = 0.5


def coordinates_for(study: Study | Studies) -> Coordinates:
    """At their origin every hazard is constant, and the same for all patients."""
    design, studies = study.design, Studies.of(study)
    studies.parts.map(_refuse_huge_values)
    parameters: dict[str, Any] = {"random_effects": _effects(design)}
    for name, hazard in design.hazards.items():
        parameters.setdefault(hazard.section, {})[name] = hazard_shapes(studies, name)
    markers = {name: marker_start(studies, k, name) for k, name in enumerate(design.markers)}
    parameters["markers"] = {name: marker.parameters for name, marker in markers.items()}
    origin = to_model(design, parameters, as_floats)
    frailties = FRAILTY_SPREAD * np.eye(len(design.specification.frailties))
    scale = diagonal([*(marker.random_scale for marker in markers.values()), frailties])
    return Coordinates(
        origin,
        EffectsAxes(
            scale, tuple((i, j) for i, j in np.argwhere(np.tril(design.correlated)).tolist())
        ),
        tuple(marker.axes for marker in markers.values()),
        tuple(hazard_axes(studies, name, origin, scale) for name in design.hazards),
    )


def _refuse_huge_values(study: Study) -> None:
    design, histories, everyone = study.design, study.histories, np.arange(study.cohort.size)
    arrays = [
        *zip(design.covariates.values(), histories.covariates.T, strict=True),
        (design.specification.event_time, study.ended),
    ]
    for name, own in zip(design.markers, histories.markers, strict=True):
        huge = np.repeat(everyone, own.counts)[np.abs(own.values[: own.counts.sum()]) >= LARGEST]
        arrays.append((name, LARGEST * np.isin(everyone, huge)))
    for subject, values in arrays:
        study.cohort.patients.refuse(
            ~(np.abs(values) < LARGEST), f"{subject!r} is past {LARGEST:g}", "Correct those values."
        )


def _effects(design: Design) -> dict[str, Any]:
    """Only the shapes matter."""
    size, groups = len(design.effect_names), design.covariance_groups
    if isinstance(distribution := design.specification.random_effects, Discrete):
        n = distribution.n_states
        return {"states": np.zeros((n, size)), "masses": np.ones(n) / n}
    return {
        "covariance": dict.fromkeys(groups.labels, np.eye(size)) if groups else np.eye(size),
        "means": design.mean_groups and dict.fromkeys(design.mean_groups.labels, np.zeros(size)),
    }
