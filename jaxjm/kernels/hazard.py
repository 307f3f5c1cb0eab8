"""An event's hazard, and its integral over time.

Without strata, a transform or a covariate that varies, the hazard is `h0(t) exp(theta' phi(t))` for
a short list of time functions `phi`. The coefficients `theta`, called a curve, are all that the
random effects and the covariates contribute.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxjm.kernels.baselines import AbstractBaseline, baseline_derivatives, knots_passed
from jaxjm.kernels.columns import Column, TimeFunction
from jaxjm.kernels.groups import ByGroup
from jaxjm.kernels.linalg import dot, once, total
from jaxjm.kernels.links import Link
from jaxjm.kernels.rules import Rule

# How much of each of the two highest Legendre coefficients counts as error. Where the log hazard is
# a polynomial, the true error is far smaller than either, and the second only guards against the
# first vanishing by chance. Other functions can have a spike of which the nodes see just the edge.
POLYNOMIAL_SHARES, GENERAL_SHARES = (0.1, 0.005), (5.0, 5.0)
# The true error comes closer to the coefficients the larger they are beside the integral.
UNRESOLVED_MARGIN = 20


class Hazard(eqx.Module):
    """`h0(t) exp(columns' coefficients + association' links + frailty)`.

    Each entry of `markers` is a `Link`, or a marker's index for its value. `frailty` is the index
    of a random effect. The hazard is 0 before `start_time`, which defaults to 0. That is a leaf, so
    that a new value compiles nothing, but no gradient reaches it.
    """

    baseline: AbstractBaseline | ByGroup
    columns: tuple[Column, ...] = eqx.field(static=True)
    coefficients: Float[Array, " columns"]
    markers: tuple[int | Link, ...] = eqx.field(static=True)
    association: Float[Array, " markers"]
    frailty: int | None = eqx.field(static=True, default=None)
    start_time: Float[ArrayLike, ""] | None = None

    @property
    def links(self) -> list[Link]:
        return [entry if isinstance(entry, Link) else Link(entry) for entry in self.markers]


class Integrals(NamedTuple):
    """A cumulative hazard, its estimated error, and the same integral with extra factors.

    `by_baseline` is its derivative in each of the baseline's parameters, where that was asked for.
    """

    value: Array
    error: Array
    moments: tuple[Array, ...]
    by_baseline: Array | None = None


@jax.custom_jvp
def capped_exp(exponent: Array) -> Array:
    """`exp`, held where a product of a few results is still finite. Survival is 0 long before."""
    return jnp.exp(jnp.minimum(exponent, float(np.log(jnp.finfo(exponent.dtype).max)) / 3))


@capped_exp.defjvp
def _slope_of_exp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = capped_exp(*primals)
    return value, value * tangents[0]


def _relative_hazard(
    phi: list[Array], curves: Array, log_scale: Array
) -> Float[Array, "nodes points patients"]:
    terms = [f[:, None] * theta[None] for f, theta in zip(phi[:-1], curves[:-1], strict=True)]
    hazard = capped_exp(total([(curves[-1] + log_scale[None])[None], *terms]))
    return jnp.broadcast_to(hazard, (len(phi[-1]), *curves.shape[1:]))


def _clipped(edge: Array, lower: Array, upper: Array) -> Array:
    """Unlike `jnp.clip`, this does not halve the gradient where a bound is exactly on the edge."""
    return jnp.where(edge >= upper, upper, jnp.where(edge <= lower, lower, edge))


def clip_to_start(time: Array, start_time: Array | None) -> Array:
    """Return the later of the two. At a tie, the whole gradient goes to `time`."""
    return time if start_time is None else jnp.where(time < start_time, start_time, time)


class Timeline(eqx.Module):
    """Integrates `h0(t) exp(curve' functions(t))` over time. The last function is the constant.

    The integrand is 0 before `start_time`.
    """

    baseline: AbstractBaseline
    functions: tuple[TimeFunction, ...] = eqx.field(static=True)
    rule: Rule
    start_time: Float[Array, " #patients"] | None = None

    def integrate(
        self,
        curves: Float[Array, "functions points patients"],
        lower: Float[Array, " #patients"],
        upper: Float[Array, " #patients"],
        factors: Callable[[list[Array]], list[Array]] = lambda phi: [],
        *,
        by_baseline: bool = False,
    ) -> Integrals:
        """The integrals from `lower` to `upper`, each of shape (points, patients).

        There is one moment for each of `factors(phi)`, where `phi` lists the time functions.
        """
        lower, upper = jnp.broadcast_arrays(
            clip_to_start(lower, self.start_time), clip_to_start(upper, self.start_time)
        )
        zeros = self.zeros(curves, factors)
        if by_baseline:
            slopes = jnp.zeros((self.baseline.n_parameters, *curves.shape[1:]), curves.dtype)
            zeros = zeros._replace(by_baseline=slopes)
        return self._sum_between_knots(
            lambda a, b: self._smooth_piece(curves, a, b, factors, zeros), lower, upper, zeros
        )

    def zeros(self, curves: Array, factors: Callable[[list[Array]], list[Array]]) -> Integrals:
        """The integrals over an empty interval."""
        zero = jnp.zeros_like(curves[0])
        return Integrals(zero, zero, (zero,) * len(factors([zero] * len(self.functions))))

    def _knots(self, dtype: np.dtype) -> Float[Array, " knots"]:
        own = jnp.asarray(self.baseline.knots(), dtype)
        others = sorted({knot for f in self.functions for knot in f.knots if knot > 0})
        return jnp.sort(jnp.append(own, jnp.asarray(others, dtype))) if others else own

    def _sum_between_knots(
        self,
        piece: Callable[[Array, Array], Integrals],
        lower: Array,
        upper: Array,
        zeros: Integrals,
    ) -> Integrals:
        knots = self._knots(lower.dtype)
        if not len(knots):
            return piece(lower, upper)
        edges = jnp.pad(knots, 1, constant_values=(0, jnp.inf))
        first = knots_passed(knots, lower)

        def add(step: Array, sums: Integrals) -> Integrals:
            ends = (edges.at[first + step.astype(first.dtype) + i].get(mode="clip") for i in (0, 1))
            a, b = (_clipped(end, lower, upper) for end in ends)
            return jax.lax.cond(
                (a < b).any(), lambda: jax.tree.map(jnp.add, sums, piece(a, b)), lambda: sums
            )

        return jax.lax.fori_loop(0, len(knots) + 1, add, zeros)

    def _smooth_piece(
        self,
        curves: Array,
        lower: Array,
        upper: Array,
        factors: Callable[[list[Array]], list[Array]],
        zeros: Integrals,
    ) -> Integrals:
        # [0, 0] becomes [1, 1], which is as empty and has a finite logarithm.
        lower, upper = (jnp.where(upper > 0, end, 1) for end in (lower, upper))

        def sums(baseline: AbstractBaseline, x: Array, weights: Array) -> tuple[Array, list[Array]]:
            times, density, log_scale = baseline.interval(lower, upper, x[:, None])
            phi = [function(times) for function in self.functions]
            hazard = _relative_hazard(phi, curves, log_scale)
            rows = [row[:, None] * density for row in weights]
            rows += [rows[0] * factor for factor in factors(phi)]
            value, *others = (dot(once(row)[:, None], hazard) for row in rows)
            return value, others

        def block(x: Array, weights: Array) -> tuple[Array, Array | None, list[Array]]:
            if zeros.by_baseline is not None:
                return baseline_derivatives(partial(sums, x=x, weights=weights), self.baseline)
            value, others = sums(self.baseline, x, weights)
            return value, None, others

        start = (zeros.value, zeros.by_baseline, [zeros.value, zeros.value, *zeros.moments])
        value, slopes, (highest, second, *moments) = self.rule.sum(
            block, start, often_one_block=curves.shape[1] > 1
        )
        is_polynomial = all(function.polynomial for function in self.functions)
        error = time_error(value, highest, second, is_polynomial=is_polynomial)
        return Integrals(value, error, tuple(moments), slopes)


def time_error(size: Array, highest: Array, second: Array, *, is_polynomial: bool) -> Array:
    """An integral's error, from its size and its integrand's two highest Legendre coefficients."""
    size, highest, second = jax.lax.stop_gradient((size, jnp.abs(highest), jnp.abs(second)))
    shares = POLYNOMIAL_SHARES if is_polynomial else GENERAL_SHARES
    unresolved = (highest + second) / jnp.maximum(size, jnp.finfo(size.dtype).tiny)
    return (shares[0] * highest + shares[1] * second) * (1 + UNRESOLVED_MARGIN * unresolved)
