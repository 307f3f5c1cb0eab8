"""Priors on named parameters, for a MAP fit."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxjm.design.conversion import to_parameters
from jaxjm.design.layout import Design
from jaxjm.design.parameters import START_TIME, Parameters, full_name
from jaxjm.errors import ArgumentError, suggestion
from jaxjm.fitting.coordinates import Coordinates

POSITIVE = ("sigma", "serial_sigma", "range", "size", "shape", "precision")
NOT_ELEMENTWISE = ("covariance", "masses")

Path = tuple[str, ...]


class Priors:
    """Densities in the parameters' own units, so that the MAP estimate is their posterior mode."""

    def __init__(self, design: Design, coordinates: Coordinates, given: Any) -> None:
        self.design, self.coordinates = design, coordinates
        origin = to_parameters(design, coordinates.origin, np.asarray)
        self.by_path = {
            path: _checked(prior, x, path) for path, prior, x in named_priors(given, origin)
        }
        self._slope = jax.jit(jax.value_and_grad(self._log_density))
        self._hessian = jax.jit(jax.hessian(self._log_density))

    def __bool__(self) -> bool:
        return bool(self.by_path)

    def at(self, free: Float[np.ndarray, " free"]) -> tuple[float, np.ndarray]:
        """The log density and its gradient."""
        if not self.by_path:
            return 0.0, np.zeros_like(free)
        return jax.tree.map(np.asarray, self._slope(free))

    def curvature(self, free: Float[np.ndarray, " free"]) -> Float[np.ndarray, "free free"]:
        return -np.asarray(self._hessian(free)) if self.by_path else np.zeros((len(free),) * 2)

    def _log_density(self, free: Array) -> Array:
        parameters = to_parameters(self.design, self.coordinates.model(free), jnp.asarray)
        terms = (self._sum_log_prob(path, parameters) for path in self.by_path)
        return sum(terms, jnp.zeros(()))

    def _sum_log_prob(self, path: Path, parameters: Parameters) -> Array:
        """Sum one prior's log density. Copies of a rate in unused pieces do not count again."""
        log_prob = self.by_path[path].log_prob(reduce(getitem, path, parameters))
        if kind_of(path) == "log_rates" and jnp.ndim(log_prob):
            hazard_index = list(self.design.hazards).index(path[1])
            log_prob = log_prob[self.coordinates.hazards[hazard_index].unused_piece_count :]
        return jnp.sum(log_prob)


def named_priors(given: Any, known: Any, path: Path = ()) -> Iterator[tuple[Path, Any, np.ndarray]]:
    """Each prior, and its `known` value. One in place of the coefficients applies to each."""
    if not isinstance(known, dict):
        yield path, given, known
    elif isinstance(given, Mapping):
        keys = [key for key in known if not _is_constant((*path, key))]
        for key, inner in given.items():
            if (name := full_name(key, keys)) not in keys:
                raise ArgumentError(
                    f"{label(path)} has the unknown {key!r}.{suggestion(str(key), keys)} "
                    f"It takes {keys}."
                )
            yield from named_priors(inner, known[name], (*path, name))
    elif path[2:] == ("coefficients",):
        yield from named_priors(dict.fromkeys(known, given), known, path)
    elif path or given is not None:
        raise ArgumentError(f"{label(path)} must be a dictionary with keys from {list(known)}.")


def _is_constant(path: Path) -> bool:
    """Whether `path` leads to a spline's knots or to a hazard's start time."""
    is_knots = path[2:3] == ("baseline",) and path[-1] == "knots"
    return is_knots or (path[0] in ("events", "recurrent") and path[2:] == (START_TIME,))


def label(path: Path) -> str:
    return "priors" + "".join(f"[{key!r}]" for key in path)


def kind_of(path: Path) -> str:
    """Such as "sigma" or "covariance". A coefficient's is empty, whatever its name."""
    return "" if path[2:3] == ("coefficients",) else path[1 if path[0] == "random_effects" else -1]


def check_shape(prior: Any, value: np.ndarray, path: Path) -> None:
    shape = (*getattr(prior, "batch_shape", ()), *getattr(prior, "event_shape", ()))
    if shape != value.shape and (shape or kind_of(path) in NOT_ELEMENTWISE):
        raise ArgumentError(
            f"{label(path)} has shape {shape}, but the parameter has {value.shape}."
        )


def _checked(prior: Any, value: np.ndarray, path: Path) -> Any:
    if isinstance(prior, type) or not callable(getattr(prior, "log_prob", None)):
        raise ArgumentError(
            f"{label(path)} must be an object with a log_prob method, such as NumPyro's "
            f"Normal(0, 1), but is {prior!r:.80}."
        )
    check_shape(prior, value, path)
    support = getattr(prior, "support", None)
    if callable(support) and not all(np.all(support(x)) for x in _extremes(kind_of(path), value)):
        raise ArgumentError(
            f"{label(path)} rules out values that the parameter can take, and a MAP fit has no "
            "bounds. Use a prior over its whole range."
        )
    return prior


def _extremes(name: str, value: np.ndarray) -> list[np.ndarray]:
    if name == "covariance":
        return [2 * value]
    if name in ("masses", "thresholds"):
        return [value]
    return [np.full_like(value, x) for x in (1e-30 if name in POSITIVE else -1e30, 1e30)]
