"""Moves parameters between the user's nested dictionary and the kernels' model.

Nothing is checked, so both directions work on JAX tracers, and on standard errors or positions.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxjm import kernels
from jaxjm.design.layout import Design, EventDesign, Groups
from jaxjm.design.parameters import START_TIME, Parameters
from jaxjm.kernels.baselines import AbstractBaseline
from jaxjm.kernels.effects import AbstractEffects
from jaxjm.specification.effects import Discrete, MultivariateT
from jaxjm.specification.events import Baseline, PiecewiseConstant, Spline, Weibull

Convert = Callable[[Any], Any]


def to_model(design: Design, parameters: Mapping[str, Any], array: Convert) -> kernels.Model:
    """`array` makes each leaf from a number or a list."""
    markers = []
    for name, marker in design.markers.items():
        own = parameters["markers"][name]
        values = {key: array(own[key]) for key in marker.parameter_names}
        markers.append(marker.kernel(array([own["coefficients"][k] for k in marker.fixed]), values))
    hazards = tuple(
        _hazard(h, parameters[h.section][name], array) for name, h in design.hazards.items()
    )
    effects = _effects(design, parameters["random_effects"], array)
    n, truncation = len(design.specification.events), design.specification.truncation
    return kernels.Model(
        tuple(markers), effects, hazards[:n], hazards[n:], design.varying, truncation
    )


def _grouped(groups: Groups | None, given: Any, convert: Convert) -> Any:
    if groups is None:
        return convert(given)
    return kernels.ByGroup(
        tuple(convert(given[label]) for label in groups.labels), groups.covariate
    )


def _ungrouped(groups: Groups | None, value: Any, convert: Convert) -> Any:
    if groups is None:
        return convert(value)
    return dict(zip(groups.labels, map(convert, value.values), strict=True))


def _effects(design: Design, given: Mapping[str, Any], array: Convert) -> AbstractEffects:
    stated = design.specification.random_effects
    if isinstance(stated, Discrete):
        return kernels.DiscreteEffects(array(given["states"]), array(given["masses"]))
    covariance = _grouped(design.covariance_groups, given["covariance"], array)
    groups = design.mean_groups
    means = _grouped(groups.but_reference(), given["means"], array) if groups else None
    if isinstance(stated, MultivariateT):
        return kernels.StudentEffects(covariance, means, stated.df)
    return kernels.NormalEffects(covariance, means)


def _hazard(design: EventDesign, given: Mapping[str, Any], array: Convert) -> kernels.Hazard:
    def baseline(values: Mapping[str, Any]) -> AbstractBaseline:
        return _baseline(design.event.baseline, {key: array(x) for key, x in values.items()})

    return kernels.Hazard(
        _grouped(design.strata, given["baseline"], baseline),
        tuple(design.columns.values()),
        array([given["coefficients"][key] for key in design.columns]),
        tuple(design.links.values()),
        array([given["coefficients"][key] for key in design.links]),
        design.frailty,
        array(given[START_TIME]) if START_TIME in given else None,
    )


def _baseline(baseline: Baseline, values: Mapping[str, Any]) -> AbstractBaseline:
    match baseline:
        case Weibull():
            return kernels.WeibullBaseline(**values)
        case PiecewiseConstant(cuts):
            return kernels.PiecewiseBaseline(values["log_rates"], cuts)
        case Spline():
            return kernels.SplineBaseline(values["coefficients"], values["knots"])


def to_parameters(design: Design, model: kernels.Model, leaf: Convert) -> Parameters:
    """`leaf` makes each entry from an array."""

    def named(keys: Any, *vectors: Any) -> dict[str, Any]:
        return dict(zip(keys, (leaf(x) for vector in vectors for x in vector), strict=True))

    def baseline(own: Any) -> dict[str, Any]:
        knots = {"knots": leaf(own.edges)} if isinstance(own, kernels.SplineBaseline) else {}
        return {key: leaf(getattr(own, key)) for key in own.parameters} | knots

    found: Parameters = {
        "markers": {},
        "random_effects": _effect_parameters(design, model.effects, leaf),
    }
    for (name, own), marker in zip(design.markers.items(), model.markers, strict=True):
        others = {key: leaf(value) for key, value in own.parameters(marker).items()}
        found["markers"][name] = {"coefficients": named(own.fixed, marker.coefficients), **others}
    for (name, event), hazard in zip(design.hazards.items(), model.hazards, strict=True):
        keys = [*event.columns, *event.links]
        found.setdefault(event.section, {})[name] = {
            "coefficients": named(keys, hazard.coefficients, hazard.association),
            "baseline": _ungrouped(event.strata, hazard.baseline, baseline),
        }
        if hazard.start_time is not None:
            found[event.section][name][START_TIME] = leaf(hazard.start_time)
    return found


def _effect_parameters(design: Design, effects: Any, leaf: Convert) -> Parameters:
    if isinstance(effects, kernels.DiscreteEffects):
        return {"states": leaf(effects.states), "masses": leaf(effects.masses)}
    found = {"covariance": _ungrouped(design.covariance_groups, effects.covariance, leaf)}
    if design.mean_groups:
        found["means"] = _ungrouped(design.mean_groups.but_reference(), effects.means, leaf)
    return found


def as_floats(value: Any) -> Any:
    return np.asarray(value, float)


def as_plain(value: Any) -> Any:
    return np.asarray(value).tolist()
