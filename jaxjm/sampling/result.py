"""What sampling found. All of it is saved."""

import msgspec
import numpy as np
from jaxtyping import Float

from jaxjm.errors import ModelError
from jaxjm.fitting.result import Sizes, Trouble

DTYPE = np.dtype("<f8")


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`r_hat` and the sample sizes follow the rows of a summary, and are None where undefined.

    `divergences` are positions among all the draws, chain after chain. `covariate_fingerprint` is
    None in files of format 3.
    """

    chains: int
    warmup: int
    effects: str
    divergences: list[int]
    leapfrogs: int
    r_hat: list[float | None]
    ess_bulk: list[float | None]
    ess_tail: list[float | None]
    troubles: list[Trouble]
    sizes: Sizes
    draws: bytes
    covariate_fingerprint: str | None = None

    def unpacked(self, n_parameters: int) -> Float[np.ndarray, "chains draws parameters"]:
        step, lists = (
            self.chains * n_parameters * DTYPE.itemsize,
            (self.r_hat, self.ess_bulk, self.ess_tail),
        )
        is_whole = step > 0 and len(self.draws) > step and not len(self.draws) % step
        if is_whole and set(map(len, lists)) == {n_parameters}:
            draws = np.frombuffer(self.draws, DTYPE).reshape(self.chains, -1, n_parameters)
            if np.isfinite(draws).all():
                return draws
        raise ModelError(
            f"Each chain must have equally many draws of {n_parameters} finite numbers."
        )
