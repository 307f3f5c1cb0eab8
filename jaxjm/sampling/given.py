"""Checks the priors that a user gives for sampling."""

from typing import Any

import numpy as np
from numpyro.distributions import Distribution, biject_to, constraints

from jaxjm.design.conversion import to_parameters
from jaxjm.design.layout import Design
from jaxjm.design.naming import suffixes
from jaxjm.errors import ArgumentError
from jaxjm.fitting.priors import POSITIVE, Path, check_shape, kind_of, label, named_priors
from jaxjm.kernels import Model
from jaxjm.specification.events import Spline
from jaxjm.specification.shrinkage import Shrinkage

SUPPORTS = {
    "covariance": (constraints.positive_definite, "InverseWishart"),
    "masses": (constraints.simplex, "Dirichlet"),
    "thresholds": (constraints.ordered_vector, "a distribution with an OrderedTransform"),
}
FAR = 30.0  # in unconstrained coordinates, near the ends of a support


def checked_priors(design: Design, origin: Model, given: Any) -> dict[Path, Any]:
    """By path. Besides its parameters, a hazard has `association`, and a spline `roughness`."""
    known = to_parameters(design, origin, np.asarray)
    for name, hazard in design.hazards.items():
        extra = {
            "association": hazard.links,
            "roughness": isinstance(hazard.event.baseline, Spline),
        }
        known[hazard.section][name] |= {key: np.zeros(()) for key, has in extra.items() if has}
    found = {}
    for path, prior, value in named_priors(given, known):
        if not (isinstance(prior, Shrinkage) and path[2:] == ("association",)):
            _check(prior, value, path)
        found[path] = prior
    for name, hazard in design.hazards.items():
        _apply_association(found, (hazard.section, name), list(hazard.links))
        _check_roughness(found, (hazard.section, name), len(suffixes(hazard.strata)))
    return found


def _check_roughness(found: dict[Path, Any], place: Path, n_baselines: int) -> None:
    replaced = [path for path in found if path[:3] == (*place, "baseline")]
    if (path := (*place, "roughness")) in found and len(replaced) == n_baselines:
        raise ArgumentError(
            f"{label(path)} has no spline left to apply to: their coefficients have a prior. "
            "Leave out one of the two."
        )


def _apply_association(found: dict[Path, Any], place: Path, links: list[str]) -> None:
    """It is for each of the terms that has no prior under its own name."""
    if (path := (*place, "association")) not in found:
        return
    rest = [own for link in links if (own := (*place, "coefficients", link)) not in found]
    if not rest:
        raise ArgumentError(f"{label(path)} has no term left to apply to. Leave it out.")
    if not isinstance(found[path], Shrinkage):
        found |= dict.fromkeys(rest, found.pop(path))


def _check(prior: Any, value: np.ndarray, path: Path) -> None:
    if isinstance(prior, Shrinkage):
        raise ArgumentError(
            f"{label(path)} cannot be {prior}: give that as an event's 'association'."
        )
    if not isinstance(prior, Distribution) or prior.support.is_discrete:
        raise ArgumentError(
            f"{label(path)} must be a continuous NumPyro distribution, such as Normal(0, 1), "
            f"but is {prior!r:.80}."
        )
    check_shape(prior, value, path)
    if (kind := kind_of(path)) in SUPPORTS:
        is_valid, example = isinstance(prior.support, type(SUPPORTS[kind][0])), SUPPORTS[kind][1]
    elif kind in (*POSITIVE, "roughness"):
        ends = biject_to(prior.support)(np.array([-FAR, FAR]))
        is_valid, example = bool(np.all(ends >= 0)), "HalfNormal or LogNormal"
    else:
        return
    if not is_valid:
        raise ArgumentError(
            f"{label(path)} allows values that the parameter cannot take. Use a prior such as "
            f"{example}."
        )
