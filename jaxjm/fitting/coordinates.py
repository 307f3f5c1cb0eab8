"""Unconstrained coordinates for the parameters, which do not depend on the data's units.

A step of 1 in any of them is a large but not absurd change, and the origin is a starting point.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from jaxjm.execution.cache import remembered
from jaxjm.kernels import DiscreteEffects, FamilyMarker, Hazard, Model
from jaxjm.kernels.groups import members, regrouped

# Keeps a covariance positive definite when the optimum is on its boundary.
VARIANCE_FLOOR = 1e-9


class EffectsAxes(eqx.Module):
    """`pairs` are the entries of the covariance's lower half that are not held at 0."""

    scale: Float[ArrayLike, "effects effects"]
    pairs: tuple[tuple[int, int], ...] = eqx.field(static=True)

    def size(self, origin: Any) -> int:
        q = np.shape(self.scale)[0]
        if isinstance(origin, DiscreteEffects):
            return (len(origin.masses) - 1) * (q + 1)
        n_means = 0 if origin.means is None else len(origin.means.values)
        return len(members(origin.covariance)) * len(self.pairs) + n_means * q

    def at(self, origin: Any, free: Array) -> Any:
        scale = jnp.asarray(self.scale)
        if isinstance(origin, DiscreteEffects):
            rows = jnp.pad(free.reshape(-1, len(scale) + 1), ((1, 0), (0, 0)))
            masses, states = jax.nn.softmax(rows[:, 0]), rows[:, 1:] @ scale.T
            # Their mean is zero, as for normal effects: the fixed coefficients hold it.
            return DiscreteEffects(states - (masses @ states)[None], masses)
        owns = self.slices(origin)
        covariances = [self._covariance(free[own]) for own in owns]
        means = list(free[owns[-1].stop :].reshape(-1, len(scale)) @ scale.T)
        return replace(
            origin,
            covariance=regrouped(origin.covariance, covariances),
            means=origin.means and regrouped(origin.means, means),
        )

    def slices(self, origin: Any) -> list[slice]:
        """Of each group's covariance."""
        return _slices([len(self.pairs)] * len(members(origin.covariance)))

    def standard_root(self, free: Any) -> Float[Array, "effects effects"]:
        """Of a covariance, in units of `scale`.

        Its diagonal may take either sign, so a variance of 0 is an ordinary point that the
        optimiser reaches, and not one infinitely far away.
        """
        positions = np.zeros(np.shape(self.scale), int)
        positions[*np.transpose(self.pairs)] = np.arange(len(self.pairs)) + 1
        return free.__array_namespace__().append(0, free)[positions] + np.eye(len(positions))

    def _covariance(self, free: Array) -> Array:
        scale = jnp.asarray(self.scale)
        root = scale @ self.standard_root(free)
        covariance = root @ root.T
        floor = VARIANCE_FLOOR * (jnp.diag(covariance) + (scale**2).sum(1))
        return (covariance + covariance.T) / 2 + jnp.diag(floor)


class MarkerAxes(eqx.Module):
    """`centre` holds the typical value of each fixed column."""

    scale: Float[ArrayLike, "fixed fixed"]
    centre: Float[ArrayLike, " fixed"]

    def size(self, origin: Any) -> int:
        return sum(map(np.size, jax.tree.leaves(origin)))

    def at(self, origin: Any, free: Array) -> Any:
        change, rest = self.scale @ free[: len(origin.fixed)], free[len(origin.fixed) :]
        marker = replace(origin, coefficients=origin.coefficients + change)
        if isinstance(origin, FamilyMarker):
            return replace(
                marker, family=origin.family.from_free(rest, jnp.dot(self.centre, change))
            )
        spreads, structure = jax.tree.flatten((origin.sigma, origin.serial))
        sigma, serial = jax.tree.unflatten(
            structure, [x * jnp.exp(rest[k]) for k, x in enumerate(spreads)]
        )
        return replace(marker, sigma=sigma, serial=serial)


class HazardAxes(eqx.Module):
    """`centre` holds the typical value of the columns and links. The baselines come last.

    At the centre and at the origin, the hazard is `exp(log_rate)`. The first `unused_piece_count`
    rates of a piecewise baseline end by the hazard's start time, so they have no coordinate.
    """

    scale: Float[ArrayLike, "terms terms"]
    centre: Float[ArrayLike, " terms"]
    log_rate: Float[ArrayLike, ""]
    time: Float[ArrayLike, ""]
    unused_piece_count: int = eqx.field(static=True, default=0)

    def size(self, origin: Hazard) -> int:
        return self.slices(origin)[-1].stop

    def slices(self, origin: Hazard) -> list[slice]:
        """Of the terms, and then of each stratum's baseline."""
        sizes = (b.n_parameters - self.unused_piece_count for b in members(origin.baseline))
        return _slices([np.size(self.centre), *sizes])

    def pad_unused_pieces(self, free: Float[Array, " free"]) -> Float[Array, " parameters"]:
        """Give a baseline's unused pieces the coordinate of its first used piece."""
        return jnp.concatenate([*[free[:1]] * self.unused_piece_count, free])

    def at(self, origin: Hazard, free: Array) -> Hazard:
        first, *strata = (free[own] for own in self.slices(origin))
        terms = jnp.dot(self.scale, first)
        log_rate = jnp.subtract(self.log_rate, jnp.dot(terms, self.centre))
        baselines = [
            baseline.from_free(self.pad_unused_pieces(own), log_rate, jnp.asarray(self.time))
            for baseline, own in zip(members(origin.baseline), strata, strict=True)
        ]
        return replace(
            origin,
            baseline=regrouped(origin.baseline, baselines),
            coefficients=terms[: len(origin.columns)],
            association=terms[len(origin.columns) :],
        )


class Coordinates(eqx.Module):
    """The random effects come first, then the markers, then the hazards."""

    origin: Model
    effects: EffectsAxes
    markers: tuple[MarkerAxes, ...]
    hazards: tuple[HazardAxes, ...]

    @property
    def size(self) -> int:
        return self._slices()[-1].stop

    @property
    def hazard_slices(self) -> list[slice]:
        return self._slices()[-len(self.hazards) :]

    def model(self, free: Float[Array, " free"]) -> Model:
        parts = zip(self._parts(), self._slices(), strict=True)
        effects, *rest = (axes.at(origin, free[own]) for (axes, origin), own in parts)
        markers, events, recurrent = (
            tuple(rest[own])
            for own in _slices([len(self.markers), len(self.origin.events), len(rest)])
        )
        return replace(
            self.origin, markers=markers, effects=effects, events=events, recurrent=recurrent
        )

    def linearised(self, free: np.ndarray) -> tuple[Model, Float[np.ndarray, "leaves free"]]:
        """The model in NumPy arrays, and the derivative of `ravel_pytree(model)`."""
        return jax.tree.map(np.asarray, _linearised(self, free))

    def start(self, seed: int) -> Float[np.ndarray, " free"]:
        """The origin, except that discrete states are scattered: equal ones would never part."""
        free = np.zeros(self.size)
        if isinstance(self.origin.effects, DiscreteEffects):
            rows = free[self._slices()[0]].reshape(-1, self.origin.n_effects + 1)
            rows[:, 1:] = np.random.default_rng(seed).normal(0, 1.5, rows[:, 1:].shape)
        return free

    def _parts(self) -> list[tuple[Any, Any]]:
        origins = (self.origin.effects, *self.origin.markers, *self.origin.hazards)
        return list(zip((self.effects, *self.markers, *self.hazards), origins, strict=True))

    def _slices(self) -> list[slice]:
        return _slices([axes.size(origin) for axes, origin in self._parts()])


def _slices(sizes: list[int]) -> list[slice]:
    ends = list(accumulate(sizes, initial=0))
    return list(map(slice, ends, ends[1:]))


def _linearise(coordinates: Coordinates, free: Array) -> tuple[Model, Array]:
    def flat(x: Array) -> tuple[Array, Model]:
        model = coordinates.model(x)
        return ravel_pytree(model)[0], model

    jacobian, model = jax.jacfwd(flat, has_aux=True)(free)
    return model, jacobian


_linearised = jax.jit(remembered(_linearise))
