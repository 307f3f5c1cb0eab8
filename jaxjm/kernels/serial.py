"""Residuals that are correlated over time: continuous-time AR(1)."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Filtered(NamedTuple):
    """The process at the `last` visit, were each column the residuals; and `log det L`."""

    mean: Float[Array, "columns *patients"]
    variance: Float[Array, "*patients"]
    last: Float[Array, "*patients"]
    started: Bool[Array, "*patients"]
    log_determinant: Float[Array, "*patients"]


class SerialProcess(eqx.Module):
    """Stationary, with standard deviation `sigma` and correlation `exp(-gap / range)`."""

    sigma: Float[Array, ""]
    range: Float[Array, ""]

    def step(self, gap: Any) -> tuple[Any, Any]:
        """The share of the process that is left after a gap, and the variance that is added."""
        xp = gap.__array_namespace__()
        return xp.exp(-gap / self.range), -(self.sigma**2) * xp.expm1(-2 * gap / self.range)

    def whiten(
        self,
        rows: Float[Array, "visits columns *patients"],
        times: Float[Array, "visits *patients"],
        mask: Bool[Array, "visits *patients"],
        noise: Array | float,
    ) -> tuple[Float[Array, "visits columns *patients"], Filtered]:
        """`L^-1 rows`, where L L' is the covariance with `noise` on its diagonal.

        This is the Kalman filter. Visits that are not in order of time give NaN.
        """

        def update(state: Filtered, visit: tuple) -> tuple[Filtered, Array]:
            (mean, variance, last, started, log_det), (row, time, seen) = state, visit
            time = jnp.where(seen, time, last)
            gap = jnp.where(started, time - last, 0)
            left, added = self.step(jnp.where(gap >= 0, gap, jnp.nan))
            mean, variance = left[None] * mean, left**2 * variance + added
            total = jnp.where(seen, variance + noise, 1)
            gain, surprise = jnp.where(seen, variance / total, 0), seen[None] * (row - mean)
            state = Filtered(
                mean + gain[None] * surprise,
                variance * (1 - gain),
                time,
                started | seen,
                log_det + jnp.log(total) / 2,
            )
            return state, surprise * jax.lax.rsqrt(total)[None]

        zero = jnp.zeros(rows.shape[2:], rows.dtype)
        mean = jnp.zeros(rows.shape[1:], rows.dtype)
        start = Filtered(mean, zero + self.sigma**2, zero, zero > 0, zero)
        state, whitened = jax.lax.scan(update, start, (rows, times, mask))
        return whitened, state
