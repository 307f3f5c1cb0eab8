"""Baseline hazards. Each knows the change of variable under which it is easy to integrate."""

import abc
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxjm.errors import ArgumentError
from jaxjm.kernels import linalg

Knots = tuple[float, ...] | Float[Array, " knots"]

DEGREE = 3


class Interval(NamedTuple):
    """Times t(x) on an interval, with `h0(t) dt = exp(log_scale) * density dx` for x in [0, 1].

    `density` is of order one whatever the unit of time, and zero on an empty interval.
    """

    times: Float[Array, "nodes patients"]
    density: Float[Array, "#nodes patients"]
    log_scale: Float[Array, " patients"]


def even_in_root(lower: Array, upper: Array, x: Array, power: Array) -> tuple[Array, Array, Array]:
    """Times at which `r = (t / upper) ** (1 / power)` is linear in x; r; and its slope in x."""
    log_ratio = jnp.log(jnp.where(lower > 0, lower / upper, 1))
    width = jnp.where(lower > 0, -jnp.expm1(log_ratio / power), 1)
    r = 1 - width * (1 - x)
    return upper * jnp.exp(power * jnp.log(r)), r, width


class AbstractBaseline(eqx.Module):
    """`parameters` names the first fields. Any later leaf is a constant."""

    parameters: eqx.AbstractClassVar[tuple[str, ...]]

    @property
    def n_parameters(self) -> int:
        return sum(jnp.size(getattr(self, name)) for name in self.parameters)

    @abc.abstractmethod
    def knots(self) -> Knots:
        """The increasing, positive times at which the hazard is not smooth."""

    @abc.abstractmethod
    def log_hazard(self, time: Float[Array, " patients"]) -> Float[Array, " patients"]:
        """`log h0(time)`. At a jump it has the earlier value."""

    @abc.abstractmethod
    def interval(
        self,
        lower: Float[Array, " patients"],
        upper: Float[Array, " patients"],
        x: Float[Array, "nodes 1"],
    ) -> Interval:
        """Maps `x` onto `0 <= lower <= t <= upper`, where `upper > 0` and no knot lies inside."""

    @abc.abstractmethod
    def from_free(self, free: Float[Array, " parameters"], log_rate: Array, time: Array) -> Self:
        """The baseline at unconstrained numbers with no unit, given a typical `time`.

        Zeros give the constant hazard `exp(log_rate)`.
        """


class WeibullBaseline(AbstractBaseline):
    """`h0(t) = shape * t ** (shape - 1) * exp(intercept)`."""

    parameters: ClassVar = ("intercept", "shape")
    intercept: Float[Array, ""]
    shape: Float[Array, ""]

    def knots(self) -> Knots:
        return ()

    def log_hazard(self, time: Array) -> Array:
        return self.intercept + jnp.log(self.shape) + (self.shape - 1) * jnp.log(time)

    def interval(self, lower: Array, upper: Array, x: Array) -> Interval:
        # In r = (t / upper) ** (shape / 2) the hazard is linear, so the pole at zero is gone.
        times, r, width = even_in_root(lower[None], upper[None], x, 2 / self.shape)
        return Interval(times, 2 * r * width, self.intercept + self.shape * jnp.log(upper))

    def from_free(self, free: Array, log_rate: Array, time: Array) -> Self:
        shape = jnp.exp(free[1])
        return replace(
            self, intercept=free[0] + log_rate - (shape - 1) * jnp.log(time), shape=shape
        )


class PiecewiseBaseline(AbstractBaseline):
    """`h0(t) = exp(log_rates[k])` between cuts k - 1 and k; the last rate holds for ever."""

    parameters: ClassVar = ("log_rates",)
    log_rates: Float[Array, " pieces"]
    cuts: tuple[float, ...] = eqx.field(static=True, converter=lambda x: tuple(map(float, x)))

    def knots(self) -> Knots:
        if len(self.log_rates) != len(self.cuts) + 1:
            raise ArgumentError(f"The cuts {self.cuts} need {len(self.cuts) + 1} log_rates.")
        return self.cuts

    def log_hazard(self, time: Array) -> Array:
        return self.log_rates[_count([time > cut for cut in self.cuts], time)]

    def interval(self, lower: Array, upper: Array, x: Array) -> Interval:
        width = (upper - lower)[None]
        log_rate = self.log_rates[knots_passed(self.cuts, lower)]
        return Interval(lower[None] + width * x, width / upper[None], log_rate + jnp.log(upper))

    def from_free(self, free: Array, log_rate: Array, time: Array) -> Self:
        return replace(self, log_rates=free + log_rate)


class SplineBaseline(AbstractBaseline):
    """`log h0(t)` is a cubic B-spline on `edges`. It is level past the last.

    The first edge must not be after the hazard's start time. The edges are a leaf, so that new
    knots compile nothing, but no gradient reaches them.
    """

    parameters: ClassVar = ("coefficients",)
    coefficients: Float[Array, " edges+2"]
    edges: Float[Array, " edges"]

    def knots(self) -> Knots:
        if len(self.coefficients) != len(self.edges) + DEGREE - 1:
            raise ArgumentError(
                f"{len(self.edges)} edges need {len(self.edges) + DEGREE - 1} coefficients."
            )
        return jax.lax.stop_gradient(self.edges[1:])

    def log_hazard(self, time: Array) -> Array:
        return self._spline(time[None], time)[0][0]

    def interval(self, lower: Array, upper: Array, x: Array) -> Interval:
        width = (upper - lower)[None]
        times = lower[None] + width * x
        log_hazard, largest = self._spline(times, lower)
        density = jnp.exp(log_hazard - largest[None]) * (width / upper[None])
        return Interval(times, density, largest + jnp.log(upper))

    def from_free(self, free: Array, log_rate: Array, time: Array) -> Self:
        return replace(self, coefficients=free + log_rate)

    def _spline(self, times: Float[Array, "nodes patients"], start: Array) -> tuple[Array, Array]:
        """The spline at times in the same piece as `start`, and a bound on it there."""
        edges = jax.lax.stop_gradient(self.edges)
        bound, *powers = self._polynomials(edges)
        tables = jnp.stack([edges[:-1], 1 / jnp.diff(edges), bound]), jnp.stack(powers)
        piece = knots_passed(edges[1:-1], start)
        (origin, scale, largest), local = (
            linalg.once(table.at[:, piece].get(mode="promise_in_bounds")) for table in tables
        )
        u = (jnp.where(times > edges[-1], edges[-1], times) - origin[None]) * scale[None]
        return reduce(lambda value, c: value * u + c[None], local[1:], local[0][None]), largest

    def _polynomials(self, edges: Array) -> list[Float[Array, " pieces"]]:
        """A bound on each piece, then its coefficients over [0, 1], highest power first."""
        n, fractions = len(edges) - 1, np.linspace(0, 1, DEGREE + 1, dtype=edges.dtype)
        padded = jnp.pad(edges, DEGREE - 1, mode="edge")
        times = edges[None, :-1] + fractions[:, None] * jnp.diff(edges)[None]
        basis = _cox_de_boor(times, [padded[None, k : k + n] for k in range(2 * DEGREE)])
        local = jnp.stack([self.coefficients[k : k + n] for k in range(DEGREE + 1)])
        to_powers = jnp.asarray(np.linalg.inv(np.vander(fractions)), edges.dtype)[..., None]
        powers = linalg.matvec(to_powers, linalg.dot(basis, local[:, None]))
        return [jax.lax.stop_gradient(local.max(0)), *powers]


def _cox_de_boor(times: Array, knots: list[Array]) -> list[Array]:
    """The B-splines that are not zero between the two middle knots."""
    basis = [jnp.ones_like(times)]
    for degree in range(1, DEGREE + 1):
        spans = zip(knots[DEGREE - degree : DEGREE], knots[DEGREE:], strict=False)
        shares = [(times - left) * (1 / (right - left)) for left, right in spans]
        rising = [share * value for share, value in zip(shares, basis, strict=True)]
        falling = [value - part for value, part in zip(basis, rising, strict=True)]
        basis = [falling[0], *map(jnp.add, rising[:-1], falling[1:]), rising[-1]]
    return basis


def baseline_derivatives(
    function: Callable[[AbstractBaseline], tuple[Array, Any]], baseline: AbstractBaseline
) -> tuple[Array, Float[Array, "parameters ..."], Any]:
    """For a function that returns (x, extra): x, its derivative in each parameter, and extra.

    Forward mode, unlike reverse, keeps the patients apart.
    """
    flat, unflatten = ravel_pytree(baseline)

    def along(direction: Array) -> tuple[Array, Array, Any]:
        return jax.jvp(lambda x: function(unflatten(x)), (flat,), (direction,), has_aux=True)

    directions = jnp.eye(baseline.n_parameters, len(flat), dtype=flat.dtype)
    return jax.vmap(along, out_axes=(None, 0, None))(directions)


def knots_passed(knots: Knots, time: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """How many of the knots are at or before each time."""
    return _count([time >= knot for knot in knots], time)


def _count(conditions: list[Array], like: Array) -> Int[Array, "*shape"]:
    return sum((x.astype(jnp.int32) for x in conditions), jnp.zeros_like(like, jnp.int32))
