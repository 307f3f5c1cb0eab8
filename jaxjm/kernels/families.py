"""How a marker's measurements scatter around its linear predictor `m`, where not as a Gaussian's.

`extra` is a second number about each measurement: a binomial's trials, or the side of a limit.
"""

import abc
import math
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc, gammaln
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxjm.kernels.linalg import once

Values = Float[np.ndarray, " measurements"]


def _numpyro(name: str, *arguments: Any) -> Any:
    from numpyro import distributions  # slow to import, and Gaussian markers do not need it

    return getattr(distributions, name)(*arguments, validate_args=False)


def _bounded(m: Array) -> Array:
    """Held where a product of a few exponentials is neither 0 nor infinite."""
    limit = math.log(jnp.finfo(m.dtype).max) / 3
    return jnp.clip(m, -limit, limit)


def _softplus(m: Array) -> Array:
    """`log(1 + exp(m))`. Unlike JAX's, its derivatives take no further exponential."""
    is_positive = m >= 0
    return jnp.where(is_positive, m, 0) + jnp.log1p(jnp.exp(jnp.where(is_positive, -m, m)))


def _log_orders(successes: Array, failures: Array) -> Array:
    """The log of the binomial coefficient."""
    return once(gammaln(successes + failures + 1) - gammaln(successes + 1) - gammaln(failures + 1))


def _logit(share: Values) -> Values:
    return np.log(share / (1 - share))


class AbstractFamily(eqx.Module):
    """Its fields that are not static are its parameters, which are positive unless it says."""

    support: ClassVar[str] = "a number"
    is_log_concave: ClassVar[bool] = True
    has_heavy_tails: ClassVar[bool] = False
    is_discrete: ClassVar[bool] = False

    @classmethod
    def parameters(cls) -> list[str]:
        return [field.name for field in fields(cls) if not field.metadata.get("static")]

    @abc.abstractmethod
    def distribution(self, m: Array, extra: Array) -> Any:
        """NumPyro's."""

    def log_prob(self, m: Array, values: Array, extra: Array) -> Array:
        """Taken at many `m` for each value. On the logit scale, NumPyro's does twice the work."""
        return self.distribution(m, extra).log_prob(values).astype(m.dtype)

    def sample(self, key: PRNGKeyArray, m: Array, extra: Array) -> Array:
        return self.distribution(m, extra).sample(key).astype(m.dtype)

    def mean(self, m: Array, extra: Array) -> Array:
        return self.distribution(m, extra).mean

    def cdf(self, m: Array, values: Array, extra: Array) -> Array:
        return self.distribution(m, extra).cdf(values)

    def rank(self, m: Array, values: Array, extra: Array) -> tuple[Array, Array]:
        """The chance of a lower measurement, and that of one that is no higher."""
        upper = self.cdf(m, values, extra)
        if not self.is_discrete:
            return upper, upper
        return upper - jnp.exp(self.log_prob(m, values, extra)), upper

    @property
    def steepness(self) -> Array | float:
        """How sharply the likelihood can fall along `m`. Survival, along a log hazard, has 1."""
        return 1.0

    def from_free(self, free: Float[Array, " parameters"], shift: Array) -> Self:
        """Zeros give this family. `shift` is how far the typical `m` has moved."""
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, [x * jnp.exp(free[k]) for k, x in enumerate(leaves)])

    @staticmethod
    def allows(values: Values, extra: Any) -> Bool[np.ndarray, " measurements"]:
        """Which finite values are in the `support`."""
        return np.ones(len(values), bool)

    @staticmethod
    def linked(values: Values, extra: Any) -> Values:
        """A rough `m` from each value alone."""
        return values

    @staticmethod
    def guess(noise: float, values: Values) -> dict[str, Any]:
        """Rough parameters, given the variance of the `linked` values around `m`."""
        return {}


class StudentTFamily(AbstractFamily):
    """`m + sigma * t(df)`."""

    is_log_concave: ClassVar = False
    has_heavy_tails: ClassVar = True
    sigma: Float[Array, ""]
    df: float = eqx.field(static=True)

    def distribution(self, m: Array, extra: Array) -> Any:
        return _numpyro("StudentT", self.df, m, self.sigma)

    @property
    def steepness(self) -> Array:
        return math.pi / 2 / (self.sigma * math.sqrt(self.df))

    @staticmethod
    def guess(noise: float, values: Values) -> dict[str, Any]:
        return {"sigma": math.sqrt(noise)}


class CensoredGaussianFamily(AbstractFamily):
    """`extra` is -1 for "at most this value", 1 for "at least", else 0. Draws are not censored."""

    sigma: Float[Array, ""]

    def distribution(self, m: Array, extra: Array) -> Any:
        return _numpyro("Normal", m, self.sigma)

    def log_prob(self, m: Array, values: Array, extra: Array) -> Array:
        past_limit = self.distribution(-extra * m, extra).log_cdf(-extra * values)
        return jnp.where(extra == 0, super().log_prob(m, values, extra), past_limit)

    def rank(self, m: Array, values: Array, extra: Array) -> tuple[Array, Array]:
        below = self.cdf(m, values, extra)
        return jnp.where(extra < 0, 0, below), jnp.where(extra > 0, 1, below)

    @property
    def steepness(self) -> Array:
        return 0.5 / self.sigma

    guess = staticmethod(StudentTFamily.guess)


class BernoulliFamily(AbstractFamily):
    """1 with log-odds `m`."""

    support: ClassVar = "0 or 1"
    is_discrete: ClassVar = True

    def distribution(self, m: Array, extra: Array) -> Any:
        return _numpyro("BernoulliLogits", m)

    def log_prob(self, m: Array, values: Array, extra: Array) -> Array:
        return -_softplus(jnp.where(values == 0, m, -m))

    def cdf(self, m: Array, values: Array, extra: Array) -> Array:
        return jnp.where(values < 1, jax.nn.sigmoid(-m), 1)

    @property
    def steepness(self) -> float:
        return 0.5

    @staticmethod
    def allows(values: Values, extra: Any) -> np.ndarray:
        return (values == 0) | (values == 1)

    @staticmethod
    def linked(values: Values, extra: Any) -> Values:
        return 4 * values - 2


class BinomialFamily(AbstractFamily):
    """Successes in `extra` trials, each with log-odds `m`."""

    support: ClassVar = "a whole number from 0 to its trials"
    is_discrete: ClassVar = True

    def distribution(self, m: Array, extra: Array) -> Any:
        return _numpyro("BinomialLogits", m, extra)

    def log_prob(self, m: Array, values: Array, extra: Array) -> Array:
        return _log_orders(values, extra - values) + values * m - extra * _softplus(m)

    def sample(self, key: PRNGKeyArray, m: Array, extra: Array) -> Array:
        return super().sample(key, m, extra.astype(int))  # as NumPyro 0.21 needs

    def cdf(self, m: Array, values: Array, extra: Array) -> Array:
        failures = jnp.maximum(extra - values, 1)
        return jnp.where(values < extra, betainc(failures, values + 1, jax.nn.sigmoid(-m)), 1)

    @staticmethod
    def allows(values: Values, extra: Any) -> np.ndarray:
        return PoissonFamily.allows(values, extra) & (values <= extra)

    @staticmethod
    def linked(values: Values, extra: Any) -> Values:
        return _logit((values + 0.5) / (extra + 1))


class PoissonFamily(AbstractFamily):
    """A count with mean `exp(m)`."""

    support: ClassVar = "a whole number of 0 or more"
    is_discrete: ClassVar = True

    def distribution(self, m: Array, extra: Array) -> Any:
        return _numpyro("Poisson", jnp.exp(_bounded(m)))

    @staticmethod
    def allows(values: Values, extra: Any) -> np.ndarray:
        return (values >= 0) & (values % 1 == 0)

    @staticmethod
    def linked(values: Values, extra: Any) -> Values:
        return np.log(values + 0.5)


class NegativeBinomialFamily(AbstractFamily):
    """A count with mean `mu = exp(m)` and variance `mu + mu**2 / size`."""

    support: ClassVar = PoissonFamily.support
    is_discrete: ClassVar = True
    size: Float[Array, ""]

    def distribution(self, m: Array, extra: Array) -> Any:
        return _numpyro("NegativeBinomialLogits", self.size, m - jnp.log(self.size))

    def log_prob(self, m: Array, values: Array, extra: Array) -> Array:
        logit, trials = m - jnp.log(self.size), values + self.size
        return _log_orders(values, self.size - 1) + values * logit - trials * _softplus(logit)

    def cdf(self, m: Array, values: Array, extra: Array) -> Array:
        return betainc(self.size, values + 1, jax.nn.sigmoid(jnp.log(self.size) - m))

    allows = staticmethod(PoissonFamily.allows)
    linked = staticmethod(PoissonFamily.linked)

    @staticmethod
    def guess(noise: float, values: Values) -> dict[str, Any]:
        return {"size": 1 / noise}


class GammaFamily(AbstractFamily):
    """Mean `mu = exp(m)` and variance `mu**2 / shape`."""

    support: ClassVar = "above 0"
    shape: Float[Array, ""]

    def distribution(self, m: Array, extra: Array) -> Any:
        return _numpyro("Gamma", self.shape, self.shape * jnp.exp(-_bounded(m)))

    @staticmethod
    def allows(values: Values, extra: Any) -> np.ndarray:
        return values > 0

    @staticmethod
    def linked(values: Values, extra: Any) -> Values:
        return np.log(values)

    @staticmethod
    def guess(noise: float, values: Values) -> dict[str, Any]:
        return {"shape": 0.5 + 1 / noise}


class BetaFamily(AbstractFamily):
    """Mean `mu = expit(m)` and variance `mu (1 - mu) / (1 + precision)`."""

    support: ClassVar = "above 0 and below 1"
    is_log_concave: ClassVar = False
    precision: Float[Array, ""]

    def distribution(self, m: Array, extra: Array) -> Any:
        shares = (jax.nn.sigmoid(sign * _bounded(m)) for sign in (1, -1))
        return _numpyro("Beta", *(self.precision * share for share in shares))

    @staticmethod
    def allows(values: Values, extra: Any) -> np.ndarray:
        return (values > 0) & (values < 1)

    @staticmethod
    def linked(values: Values, extra: Any) -> Values:
        return _logit(values)

    @staticmethod
    def guess(noise: float, values: Values) -> dict[str, Any]:
        return {"precision": 1 + 4 / noise}


class OrdinalFamily(AbstractFamily):
    """Values are the positions of the levels, from 0. The `thresholds` increase."""

    is_discrete: ClassVar = True
    thresholds: Float[Array, " levels-1"]

    def distribution(self, m: Array, extra: Array) -> Any:
        return _numpyro("OrderedLogistic", m, self.thresholds)

    def log_prob(self, m: Array, values: Array, extra: Array) -> Array:
        """As a product: NumPyro's difference of two probabilities rounds to 0 in the tails."""
        level, n = values.astype(jnp.int32), len(self.thresholds)
        lower, upper = (self.thresholds[jnp.clip(k, 0, n - 1)] for k in (level - 1, level))
        binary, inner = BernoulliFamily(), (level > 0) & (level < n)
        above = jnp.where(level > 0, binary.log_prob(m - lower, jnp.ones_like(m), extra), 0)
        below = jnp.where(level < n, binary.log_prob(upper - m, jnp.ones_like(m), extra), 0)
        return above + below + jnp.log(-jnp.expm1(jnp.where(inner, lower - upper, -100)))

    def mean(self, m: Array, extra: Array) -> Array:
        return sum((jax.nn.sigmoid(m - cut) for cut in self.thresholds), jnp.zeros_like(m))

    def cdf(self, m: Array, values: Array, extra: Array) -> Array:
        return jax.nn.sigmoid(jnp.append(self.thresholds, jnp.inf)[values.astype(jnp.int32)] - m)

    @property
    def steepness(self) -> float:
        return 0.5

    def from_free(self, free: Array, shift: Array) -> Self:
        gaps = jnp.diff(self.thresholds) * jnp.exp(free[1:])
        return replace(
            self, thresholds=jnp.cumsum(jnp.append(self.thresholds[0] + free[0] + shift, gaps))
        )

    @staticmethod
    def linked(values: Values, extra: Any) -> Values:
        shares = np.bincount(values.astype(int)) / len(values)
        return _logit((np.cumsum(shares) - shares / 2)[values.astype(int)])

    @staticmethod
    def guess(noise: float, values: Values) -> dict[str, Any]:
        return {"thresholds": _logit(np.cumsum(np.bincount(values.astype(int)))[:-1] / len(values))}
