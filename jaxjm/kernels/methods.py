"""Fixed rules for averaging risk over the random effects."""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxjm.errors import ArgumentError, require_count
from jaxjm.kernels import linalg, nuts
from jaxjm.kernels.beliefs import DiscreteBelief, NormalBelief
from jaxjm.kernels.estimate import Estimate, Sums, over_replicates, weighted_sums
from jaxjm.kernels.frame import MODE_TOLERANCE
from jaxjm.kernels.general import risk as general_risk
from jaxjm.kernels.general.rules import Points, hermite_points
from jaxjm.kernels.hazard import Timeline
from jaxjm.kernels.mode import exact_mode, find_mode
from jaxjm.kernels.quadrature import hermite_risk
from jaxjm.kernels.rules import Grid, Rule, in_blocks, product_grid

Times = Float[Array, "times #patients"]

REPLICATES, DRAWS_BLOCK = 16, 16
MAX_DRAWS = 2**22


class AbstractMethod(abc.ABC):
    """A method holds only settings, and is hashable, so it can be a static argument of `jit`."""

    def n_curves(self, n_axes: int) -> int:
        """About how many hazard curves are integrated for each patient: a measure of cost."""
        return 1

    def nodes_for(self, n_axes: int) -> Any:
        """The arrays that `estimate` needs for a belief with this many axes."""
        return None

    @staticmethod
    @abc.abstractmethod
    def estimate(belief: Any, timeline: Timeline, times: Times, nodes: Any) -> Estimate:
        """The risk from `times[0]` to each later time. An error that is not estimated is NaN."""

    def general_nodes(self, n_axes: int) -> Any:
        """The arrays that `general` needs."""
        return self.nodes_for(n_axes)

    @staticmethod
    @abc.abstractmethod
    def general(problem: general_risk.Problem, nodes: Any) -> tuple[Array, Estimate]:
        """The same rule, for a model that is not conjugate."""


@dataclass(frozen=True)
class GaussHermite(AbstractMethod):
    """Gauss-Hermite quadrature at the Laplace mode, with `nodes` nodes on each axis."""

    nodes: int = 9

    def __post_init__(self) -> None:
        require_count("nodes", self.nodes, 2, 200)

    def n_curves(self, n_axes: int) -> int:
        return self.nodes ** (n_axes - 1)

    def nodes_for(self, n_axes: int) -> Grid:
        return product_grid((self.nodes,) * n_axes)

    @staticmethod
    def estimate(belief: NormalBelief, timeline: Timeline, times: Times, nodes: Grid) -> Estimate:
        return hermite_risk(belief, timeline, times, nodes)

    def general_nodes(self, n_axes: int) -> Points:
        return hermite_points((self.nodes,) * n_axes)

    general = staticmethod(general_risk.on_grid)


@dataclass(frozen=True)
class PlugIn(AbstractMethod):
    """The risk at the posterior mode. It ignores the uncertainty in the trajectory."""

    @staticmethod
    def estimate(belief: NormalBelief, timeline: Timeline, times: Times, nodes: None) -> Estimate:
        mode = exact_mode(belief, timeline, times[0])
        sums = weighted_sums(timeline, belief.at(mode.centre[:, None]), mode.hazard[None], times)
        return sums.estimate(sums.unknown_error, mode.converged)

    general = staticmethod(general_risk.at_mode)


@dataclass(frozen=True)
class Laplace(AbstractMethod):
    """The ratio of two Laplace integrals, to the horizon and to the landmark, each at its mode."""

    @staticmethod
    def estimate(belief: NormalBelief, timeline: Timeline, times: Times, nodes: None) -> Estimate:
        def at(time: Array) -> tuple[Array, Array, Array]:
            mode = exact_mode(belief, timeline, time)
            return mode.log_survival, mode.hazard_error, mode.converged

        return Sums.laplace(*jax.lax.map(at, times))

    general = staticmethod(general_risk.by_laplace)


@dataclass(frozen=True)
class AbstractSampling(AbstractMethod):
    """Importance sampling around the mode. Every patient shares the same draws.

    The error is three standard errors, from independent replicates.
    """

    draws: int = 4096
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("draws", self.draws, REPLICATES, MAX_DRAWS)
        require_count("seed", self.seed, 0, 2**63)

    @abc.abstractmethod
    def normal_draws(self, rng: np.random.Generator, n: int, n_axes: int) -> np.ndarray:
        """One replicate of standard normal points, of shape (n, n_axes)."""

    def n_curves(self, n_axes: int) -> int:
        return self.draws

    def nodes_for(self, n_axes: int) -> Rule:
        rng = np.random.default_rng(self.seed)
        size = -(-self.draws // REPLICATES)
        points = np.stack([self.normal_draws(rng, size, n_axes).T for _ in range(REPLICATES)])
        spare = self.draws <= np.arange(size * REPLICATES).reshape(size, REPLICATES).T
        return in_blocks(points, np.where(spare, -np.inf, 0), min(size, DRAWS_BLOCK), -np.inf)

    @staticmethod
    def estimate(belief: NormalBelief, timeline: Timeline, times: Times, nodes: Rule) -> Estimate:
        mode = find_mode(belief, timeline, times[0], MODE_TOLERANCE)

        # With the belief's spread, and not the mode's narrower one, the weights are bounded.
        def block(x: Array, log_weights: Array) -> Sums:
            tilt = mode.hazard[None] - linalg.dot(mode.centre[:, None], x[..., None])
            curves = belief.at(mode.centre[:, None] + x[..., None])
            return weighted_sums(timeline, curves, log_weights[:, None] + tilt, times)

        zeros = Sums.zeros(times, mode.hazard)
        sums, error = over_replicates(lambda rule: rule.sum(block, zeros), nodes)
        return sums.estimate(error[None], mode.converged)

    general = staticmethod(general_risk.by_sampling)


@dataclass(frozen=True)
class MonteCarlo(AbstractSampling):
    """Importance sampling with `draws` pseudo-random points."""

    def normal_draws(self, rng: np.random.Generator, n: int, n_axes: int) -> np.ndarray:
        return rng.standard_normal((n, n_axes))


@dataclass(frozen=True)
class QuasiMonteCarlo(AbstractSampling):
    """Importance sampling with `draws` scrambled Sobol points; `draws` is a power of two."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if int(self.draws).bit_count() != 1:
            raise ArgumentError(f"Sobol points need draws to be a power of two, not {self.draws}.")

    def normal_draws(self, rng: np.random.Generator, n: int, n_axes: int) -> np.ndarray:
        from scipy.stats import qmc  # slow to import

        return qmc.MultivariateNormalQMC(np.zeros(n_axes), rng=rng).random(n)


@dataclass(frozen=True)
class NUTS(AbstractMethod):
    """NumPyro's NUTS over each patient's effects, in 16 chains. `draws` is a multiple of 256.

    The error is three standard errors, from the chains.
    """

    draws: int = 4096
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("draws", self.draws, REPLICATES * DRAWS_BLOCK, 2**16)
        require_count("seed", self.seed, 0, 2**63)
        if self.draws % (size := REPLICATES * DRAWS_BLOCK):
            raise ArgumentError(f"NUTS needs draws to be a multiple of {size}, not {self.draws}.")

    def n_curves(self, n_axes: int) -> int:
        return 8 * self.draws

    def nodes_for(self, n_axes: int) -> nuts.Chains:
        seeds = np.random.default_rng(self.seed).integers(
            2**32, size=(REPLICATES, 2), dtype=np.uint32
        )
        return nuts.Chains(seeds, np.zeros(self.draws).reshape(-1, REPLICATES, DRAWS_BLOCK))

    estimate = staticmethod(nuts.conjugate_risk)
    general = staticmethod(nuts.general_risk)


@dataclass(frozen=True)
class Enumeration(AbstractMethod):
    """The exact sum over the states of discrete random effects."""

    @staticmethod
    def estimate(belief: DiscreteBelief, timeline: Timeline, times: Times, nodes: None) -> Estimate:
        past = timeline.integrate(belief.curves, jnp.zeros_like(times[0]), times[0]).value
        peak = jax.lax.stop_gradient((belief.log_weights - past).max(0))
        sums = weighted_sums(timeline, belief.curves, belief.log_weights - peak[None], times)
        return sums.estimate(jnp.zeros_like(sums.risk)[None], jnp.isfinite(peak))

    def general_nodes(self, n_axes: int) -> Points:
        return hermite_points((2,))  # a state has no spread, so any rule is exact

    general = staticmethod(general_risk.on_grid)
