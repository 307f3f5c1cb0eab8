"""The prior as a NumPyro program: defaults on the fit's own scales, and the user's by name."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float

from jaxjm.design.layout import Design, Groups
from jaxjm.fitting.coordinates import Coordinates, HazardAxes, MarkerAxes
from jaxjm.fitting.priors import Path
from jaxjm.fitting.smoothing import FIRST_ROUGHNESS, spline_basis
from jaxjm.kernels import (
    DiscreteEffects,
    FamilyMarker,
    Hazard,
    Model,
    SplineBaseline,
    WeibullBaseline,
)
from jaxjm.kernels.groups import members, regrouped
from jaxjm.sampling.sites import draw
from jaxjm.specification.shrinkage import Horseshoe, Shrinkage

WIDE = 2.5  # standard deviations of a response or a log hazard, for one of a covariate
LOG_RATE_SPREAD, LOG_SHAPE_SPREAD, LOG_SCALE_SPREAD = 5.0, 1.0, 1.5
ROUGHNESS_SCALE, LKJ_CONCENTRATION, MASS_CONCENTRATION = 0.25, 2.0, 2.0


class Given(eqx.Module):
    """The user's priors, seen from one place in the nested parameters."""

    priors: dict[Path, Any]
    path: Path = eqx.field(static=True, default=())

    def __getitem__(self, key: str | None) -> "Given":
        """None, the label of a group that everyone is in, leads nowhere."""
        return self if key is None else Given(self.priors, (*self.path, key))

    @property
    def prior(self) -> Any:
        return self.priors.get(self.path)

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def draw(self, default: Any, start: Any, unit: Any = 1.0, **role: Any) -> Array:
        return draw(self.name, self.prior or default, start, unit, **role)

    def standardised(self, spread: ArrayLike) -> Array:
        """Normal numbers without units, from which the caller makes a default."""
        return draw(self["standardised"].name, dist.Normal(0.0, spread), np.zeros(np.shape(spread)))


def half_t(scale: ArrayLike, df: float = 4.0) -> Any:
    return dist.FoldedDistribution(dist.StudentT(df, 0.0, scale))


def coefficients(sources: list[Given], here: Given, start: Any, scale: Any) -> Array:
    """Those without a prior are normal, with the covariance of one observation's estimates."""
    found, scale = jnp.asarray(start), jnp.asarray(scale)
    if any(source.prior is None for source in sources):
        found += scale @ here.standardised(np.full(len(found), WIDE))
    for k, source in enumerate(sources):
        if source.prior is not None:
            found = found.at[k].set(source.draw(None, start[k], jnp.linalg.norm(scale[k])))
    return found


class MarkerPrior(eqx.Module):
    axes: MarkerAxes
    fixed: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, origin: Any, given: Given) -> Any:
        here = given["coefficients"]
        found = coefficients(
            [here[k] for k in self.fixed], here, origin.coefficients, self.axes.scale
        )
        marker = replace(origin, coefficients=found)
        if isinstance(origin, FamilyMarker):
            shift = jnp.dot(self.axes.centre, found - origin.coefficients)
            return replace(marker, family=self._family(origin.family, given, shift))
        serial = origin.serial and replace(
            origin.serial,
            sigma=_positive(given["serial_sigma"], origin.serial.sigma),
            range=_positive(given["range"], origin.serial.range),
        )
        sigma = None if origin.sigma is None else _positive(given["sigma"], origin.sigma)
        return replace(marker, sigma=sigma, serial=serial)

    @staticmethod
    def _family(origin: Any, given: Given, shift: Array) -> Any:
        if "thresholds" not in origin.parameters():
            own = {key: _positive(given[key], getattr(origin, key)) for key in origin.parameters()}
            return replace(origin, **own)
        if (here := given["thresholds"]).prior is not None:
            return replace(origin, thresholds=here.draw(None, origin.thresholds))
        spreads = [LOG_RATE_SPREAD, *[LOG_SCALE_SPREAD] * (len(origin.thresholds) - 1)]
        return origin.from_free(here.standardised(np.array(spreads)), shift)


def _positive(given: Given, start: Any) -> Array:
    return given.draw(dist.LogNormal(jnp.log(start), LOG_SCALE_SPREAD), start)


class HazardPrior(eqx.Module):
    """`link_spreads` are the standard deviations of the association terms."""

    axes: HazardAxes
    link_spreads: Float[ArrayLike, " links"]
    spline_basis: Float[ArrayLike, "coefficients coefficients"] | None
    columns: tuple[str, ...] = eqx.field(static=True)
    links: tuple[str, ...] = eqx.field(static=True)
    strata: tuple[str | None, ...] = eqx.field(static=True)

    def __call__(self, origin: Hazard, given: Given) -> Hazard:
        n, scale, here = len(self.columns), jnp.asarray(self.axes.scale), given["coefficients"]
        found = coefficients([here[k] for k in self.columns], here, np.zeros(n), scale[:n, :n])
        association = self._association(given, scale[n:, n:])
        log_rate = self.axes.log_rate - jnp.dot(jnp.append(found, association), self.axes.centre)
        baselines, roughness = members(origin.baseline), None
        places = [given["baseline"][label] for label in self.strata]
        if self.spline_basis is not None and any(x["coefficients"].prior is None for x in places):
            roughness = given["roughness"].draw(
                half_t(ROUGHNESS_SCALE), FIRST_ROUGHNESS, role="hyper"
            )
        drawn = [
            self._baseline(*x, log_rate, roughness) for x in zip(baselines, places, strict=True)
        ]
        baseline = regrouped(origin.baseline, drawn)
        return replace(origin, baseline=baseline, coefficients=found, association=association)

    def _association(self, given: Given, scale: Array) -> Array:
        here, sources = given["association"], [given["coefficients"][k] for k in self.links]
        if not isinstance(here.prior, Shrinkage):
            return coefficients(sources, here, np.zeros(len(sources)), scale)
        units = 1 / jnp.asarray(self.link_spreads)
        shrunk = iter(_shrunk(here, sum(source.prior is None for source in sources)))
        return jnp.stack(
            [
                next(shrunk) * unit if source.prior is None else source.draw(None, 0.0, unit)
                for source, unit in zip(sources, units, strict=True)
            ]
        )

    def _baseline(self, origin: Any, given: Given, log_rate: Any, roughness: Any) -> Any:
        """Its level has the prior at the typical time, covariates and markers."""
        here, time = given[origin.parameters[0]], jnp.asarray(self.axes.time)
        if isinstance(origin, WeibullBaseline):
            shape = given["shape"].draw(dist.LogNormal(0.0, LOG_SHAPE_SPREAD), 1.0)
            level = 0.0 if here.prior else here.standardised(LOG_RATE_SPREAD)
            free = jnp.array([level, jnp.log(shape)])
        elif here.prior:
            free = jnp.zeros(origin.n_parameters)
        elif isinstance(origin, SplineBaseline):
            line = here.standardised(np.array([LOG_RATE_SPREAD, WIDE]))
            zeros = np.zeros(origin.n_parameters - 2)
            rest = draw(here["departures"].name, dist.Normal(0.0, roughness), zeros, role="shrunk")
            free = jnp.dot(jnp.asarray(self.spline_basis), jnp.append(line, rest))
        else:
            piece_count = origin.n_parameters - self.axes.unused_piece_count
            free = here.standardised(np.full(piece_count, LOG_RATE_SPREAD))
            free = self.axes.pad_unused_pieces(free)
        baseline = origin.from_free(free, log_rate, time)
        if here.prior is None:
            return baseline
        start = getattr(baseline, key := origin.parameters[0])
        return replace(baseline, **{key: here.draw(None, start)})


def _shrunk(given: Given, size: int) -> Float[Array, " size"]:
    """Log hazard ratios for one standard deviation."""
    overall = draw(given["scale"].name, half_t(given.prior.scale, 1.0), 1.0, role="hyper")
    scales = jnp.full(size, overall)
    if isinstance(given.prior, Horseshoe):
        scales *= draw(given["local"].name, half_t(1.0, 1.0), np.ones(size), role="hyper")
    bounded = scales / jnp.hypot(1, scales / WIDE)  # never wider than the default
    return draw(
        given["standardised"].name, dist.Normal(0.0, bounded), np.zeros(size), role="shrunk"
    )


class EffectsPrior(eqx.Module):
    """`blocks` are the sets of effects that may be correlated."""

    scale: Float[ArrayLike, "effects effects"]
    blocks: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    covariance_groups: tuple[str | None, ...] = eqx.field(static=True)
    mean_groups: tuple[str | None, ...] = eqx.field(static=True)

    def __call__(self, origin: Any, given: Given) -> Any:
        if isinstance(origin, DiscreteEffects):
            return self._discrete(len(origin.masses), given)
        covariances = [self._covariance(given["covariance"][k]) for k in self.covariance_groups]
        means = [self._effects(given["means"][k]) for k in self.mean_groups[1:]]
        return replace(
            origin,
            covariance=regrouped(origin.covariance, covariances),
            means=origin.means and regrouped(origin.means, means),
        )

    @property
    def _spreads(self) -> Float[Array, " effects"]:
        return jnp.linalg.norm(jnp.asarray(self.scale), axis=1)

    def _effects(self, given: Given, *rows: int) -> Float[Array, "*rows effects"]:
        zeros = np.zeros((*rows, len(self._spreads)))
        if given.prior is not None:
            return given.draw(None, zeros, jnp.broadcast_to(self._spreads, zeros.shape))
        return given.standardised(zeros + WIDE) @ jnp.transpose(self.scale)

    def _discrete(self, n_states: int, given: Given) -> DiscreteEffects:
        states, even = self._effects(given["states"], n_states), np.ones(n_states)
        masses = given["masses"].draw(dist.Dirichlet(MASS_CONCENTRATION * even), even / n_states)
        is_centred = given["states"].prior is None
        return DiscreteEffects(states - is_centred * (masses @ states)[None], masses)

    def _covariance(self, given: Given) -> Float[Array, "effects effects"]:
        spreads = self._spreads
        if given.prior is not None:
            within = sum(np.outer(*[np.isin(range(len(spreads)), x)] * 2) for x in self.blocks)
            return jnp.where(within, given.draw(None, jnp.diag(spreads**2)), 0)
        root = jnp.eye(len(spreads))
        for k, block in enumerate(x for x in self.blocks if len(x) > 1):
            prior = dist.LKJCholesky(len(block), LKJ_CONCENTRATION)
            own = draw(given[f"correlation_root{k}"].name, prior, np.eye(len(block)))
            root = root.at[np.ix_(block, block)].set(own)
        root *= draw(given["sd"].name, half_t(WIDE * spreads), spreads)[:, None]
        return root @ root.T


class Prior(eqx.Module):
    """Calling it draws a kernel model. It is a pytree, so another cohort compiles nothing."""

    origin: Model
    given: Given
    effects: EffectsPrior
    markers: tuple[MarkerPrior, ...]
    hazards: tuple[HazardPrior, ...]
    places: tuple[tuple[str, str], ...] = eqx.field(static=True)

    @staticmethod
    def of(design: Design, coordinates: Coordinates, priors: dict[Path, Any]) -> "Prior":
        blocks = tuple(dict.fromkeys(tuple(np.flatnonzero(x).tolist()) for x in design.correlated))
        groups = map(_labels, (design.covariance_groups, design.mean_groups))
        fixed = (tuple(marker.fixed) for marker in design.markers.values())
        hazards = (design.hazards.values(), coordinates.hazards, coordinates.origin.hazards)
        places = [("markers", name) for name in design.markers]
        places += ((hazard.section, name) for name, hazard in design.hazards.items())
        return Prior(
            coordinates.origin,
            Given(priors),
            EffectsPrior(coordinates.effects.scale, blocks, *groups),
            tuple(map(MarkerPrior, coordinates.markers, fixed)),
            tuple(map(_hazard_prior, *hazards)),
            tuple(places),
        )

    def __call__(self) -> Model:
        origin, n = self.origin, len(self.markers)
        effects = self.effects(origin.effects, self.given["random_effects"])
        priors: tuple[Any, ...] = (*self.markers, *self.hazards)
        parts = zip(priors, (*origin.markers, *origin.hazards), self.places, strict=True)
        drawn = tuple(prior(x, self.given[section][name]) for prior, x, (section, name) in parts)
        events, recurrent = drawn[n:][: len(origin.events)], drawn[n:][len(origin.events) :]
        return replace(
            origin, markers=drawn[:n], effects=effects, events=events, recurrent=recurrent
        )


def _labels(groups: Groups | None) -> tuple[str | None, ...]:
    return groups.labels if groups else (None,)


def _hazard_prior(design: Any, axes: HazardAxes, origin: Hazard) -> HazardPrior:
    n, baseline = len(design.columns), members(origin.baseline)[0]
    return HazardPrior(
        axes,
        np.linalg.norm(np.linalg.inv(np.asarray(axes.scale)[n:, n:]), axis=0),
        spline_basis(baseline) if isinstance(baseline, SplineBaseline) else None,
        tuple(design.columns),
        tuple(design.links),
        _labels(design.strata),
    )
