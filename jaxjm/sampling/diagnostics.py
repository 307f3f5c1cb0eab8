"""Whether the chains can be trusted: rank-normalised R-hat and effective sample sizes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy import special, stats

from jaxjm.errors import listing
from jaxjm.fitting.result import Trouble

Draws = Float[np.ndarray, "chains draws parameters"]

MOST_R_HAT, LEAST_ESS, TAILS = 1.01, 400, (0.05, 0.95)


class Diagnostics(NamedTuple):
    r_hat: Float[np.ndarray, " parameters"]
    ess_bulk: Float[np.ndarray, " parameters"]
    ess_tail: Float[np.ndarray, " parameters"]

    @staticmethod
    def of(draws: Draws) -> "Diagnostics":
        n = draws.shape[1] // 2
        halves = np.concatenate([draws[:, :n], draws[:, -n:]])
        bulk, folded = map(_normal_scores, (halves, np.abs(halves - np.median(halves, (0, 1)))))
        tails = (1.0 * (halves <= end) for end in np.quantile(draws, TAILS, (0, 1)))
        with np.errstate(all="ignore"):  # a chain that never moved has no variance
            r_hat = np.maximum(gelman_rubin(bulk), gelman_rubin(folded))
            return Diagnostics(r_hat, _ess(bulk), np.minimum(*map(_ess, tails)))

    def troubles(self, names: list[str], n_divergences: int) -> Iterator[Trouble]:
        if n_divergences:
            yield Trouble(
                "divergences",
                f"{n_divergences:,} draw(s) ended in a divergence, so part of the posterior may "
                "be missed. Raise target_accept, or use tighter priors.",
            )
        if len(bad := _worst_first(self.r_hat, MOST_R_HAT)):
            yield Trouble(
                "r_hat",
                f"The chains disagree about {listing(names[k] for k in bad)}: R-hat reaches "
                f"{self.r_hat[bad[0]]:.3f}, and should be under {MOST_R_HAT}. Take more draws.",
            )
        sizes = np.minimum(self.ess_bulk, self.ess_tail)
        if len(bad := _worst_first(-sizes, -LEAST_ESS)):
            yield Trouble(
                "few_draws",
                f"The effective sample size of {listing(names[k] for k in bad)} is as low as "
                f"{sizes[bad[0]]:.0f}, and should be over {LEAST_ESS}. Take more draws.",
            )


def _normal_scores(draws: Draws) -> Draws:
    ranks = stats.rankdata(draws.reshape(-1, draws.shape[-1]), axis=0)
    return special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(draws.shape)


def _ess(draws: Draws) -> np.ndarray:
    """Bounded, since antithetic chains can make the estimate wild or negative."""
    n, found = draws[..., 0].size, effective_sample_size(draws)
    return n / np.maximum(n / found, 1 / np.log10(n))


def _worst_first(values: np.ndarray, limit: float) -> np.ndarray:
    values = np.nan_to_num(values, nan=np.inf)
    return np.argsort(-values, kind="stable")[: np.sum(values >= limit)]
