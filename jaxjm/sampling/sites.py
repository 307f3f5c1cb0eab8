"""NumPyro sample sites that know where a search should start, and one vector for all of them."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Bool, Float
from numpyro.distributions import biject_to, constraints

# A "shrunk" site is normal about 0, with a scale that depends on the "hyper" sites alone.
Role = Literal["plain", "hyper", "shrunk"]
NUDGES = (0, 0.1, -0.1)  # in units, for a start on the edge of a prior's support


def draw(name: str, prior: Any, start: Any = 0.0, unit: Any = 1.0, role: Role = "plain") -> Array:
    """`unit` is a large but not absurd change."""
    shape = jnp.shape(start)
    prior = prior.expand(shape[: len(shape) - len(prior.event_shape)]).to_event()
    return numpyro.sample(name, prior, infer={"start": start, "unit": unit, "role": role})


class Evaluation(NamedTuple):
    """The log density is of the coordinates. `precision` is that of each shrunk one, and else 0."""

    result: Any
    log_density: Float[Array, ""]
    precision: Float[Array, " free"]
    values: dict[str, Array]


def evaluate(program: Callable[[], Any], free: Float[Array, " free"]) -> Evaluation:
    """Runs a NumPyro program at unconstrained coordinates, whose zeros are the sites' starts."""
    terms: list[Array] = []
    precisions: list[Array] = []
    values = {}

    def place(site: dict[str, Any]) -> Array | None:
        if site["type"] != "sample":
            return None
        if site["is_observed"]:
            terms.append(site["fn"].log_prob(site["value"]))
            return None
        used, size = sum(map(len, precisions)), _size(site)
        values[site["name"]], log_density = _placed(site, free[used : used + size])
        terms.append(log_density)
        is_shrunk = site["infer"]["role"] == "shrunk"
        precisions.append(1 / site["fn"].variance.ravel() if is_shrunk else jnp.zeros(size))
        return values[site["name"]]

    result = numpyro.handlers.substitute(program, substitute_fn=place)()
    return Evaluation(result, jnp.stack(terms).sum(), jnp.concatenate(precisions), values)


def hyper_coordinates(program: Callable[[], Any]) -> Bool[np.ndarray, " free"]:
    found = []

    def note(site: dict[str, Any]) -> Array | None:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        found.extend([site["infer"]["role"] == "hyper"] * _size(site))
        return jnp.zeros(site["fn"].shape())

    jax.eval_shape(lambda: numpyro.handlers.substitute(program, substitute_fn=note)())
    return np.array(found)


def _size(site: dict[str, Any]) -> int:
    return math.prod(biject_to(site["fn"].support).inverse_shape(site["fn"].shape()))


def _placed(site: dict[str, Any], own: Float[Array, " size"]) -> tuple[Array, Array]:
    prior, start, unit = site["fn"], site["infer"]["start"], site["infer"]["unit"]
    transform, support = biject_to(prior.support), prior.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.real)):
        value = start + unit * own.reshape(prior.shape())
        return value, prior.log_prob(value)
    origin = jnp.zeros(transform.inverse_shape(prior.shape()))
    for nudge in reversed(NUDGES[: 1 if support.event_dim else None]):
        candidate = jnp.asarray(start + nudge * unit)
        inverse = transform.inv(candidate)
        origin = jnp.where(prior.support(candidate) & jnp.isfinite(inverse), inverse, origin)
    x = origin + own.reshape(origin.shape)
    value = transform(x)
    return value, prior.log_prob(value) + transform.log_abs_det_jacobian(x, value)
