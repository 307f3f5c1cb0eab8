"""Checks that a fit's or a posterior's results belong to its model, as a file's may not."""

import numpy as np
from jaxtyping import Float

from jaxjm.design.layout import Design
from jaxjm.design.naming import Entry
from jaxjm.errors import ModelError
from jaxjm.fitting.result import Estimation, Sizes
from jaxjm.sampling.result import Sampling

LEAST_EIGENVALUE = -0.01  # of the estimates' correlations: far more than rounding explains
MEAN_TOLERANCE = 1e-6  # relative to a parameter's largest draw


def check_estimation(design: Design, entries: list[Entry], found: Estimation) -> None:
    size, names = len(entries), {entry.name for entry in entries}
    _check_sizes(design, found.sizes)
    _require(0 <= found.rank <= size, f"The fit's rank must be from 0 to {size}")
    _require(names.issuperset(found.undetermined), "Only parameters can be undetermined")
    is_square = [len(row) for row in found.covariance] == [size] * size
    _require(is_square, f"The estimates' covariance must have {size} rows and columns")
    covariance = np.array(found.covariance)
    _require((covariance == covariance.T).all(), "The estimates' covariance must be symmetric")
    _require(
        found.troubles or _is_semidefinite(covariance),
        "The covariance of a fit without troubles must be positive semidefinite",
    )


def check_sampling(
    design: Design,
    entries: list[Entry],
    found: Sampling,
    draws: Float[np.ndarray, "draws parameters"],
) -> None:
    _check_sizes(design, found.sizes)
    _require(min(found.warmup, found.leapfrogs) >= 0, "The counts of steps must be 0 or more")
    _require(
        all(0 <= position < len(draws) for position in found.divergences),
        "Each divergence must be the position of a draw",
    )
    least, most = draws.min(0), draws.max(0)
    with np.errstate(all="ignore"):
        gaps = np.abs(draws.mean(0) - [entry.value for entry in entries])
    for entry, gap, low, high in zip(entries, gaps, least, most, strict=True):
        _require(low >= 0 or not entry.positive, f"The draws of {entry.name!r} must be positive")
        is_mean = gap <= MEAN_TOLERANCE * max(-low, high)
        _require(is_mean, f"The parameter {entry.name!r} must be the mean of its draws")


def _check_sizes(design: Design, sizes: Sizes) -> None:
    _require(
        (set(sizes.events), set(sizes.measurements)) == (set(design.hazards), set(design.markers)),
        "The sizes must count each of the model's events and markers",
    )
    counts = (sizes.dropped_visits, *sizes.events.values(), *sizes.measurements.values())
    _require(sizes.patients > 0 and min(counts) >= 0, "The sizes must be counts of some patients")


def _is_semidefinite(covariance: Float[np.ndarray, "parameters parameters"]) -> bool:
    spread = np.sqrt(np.abs(covariance.diagonal())).clip(min=np.finfo(float).tiny ** 0.5)
    with np.errstate(over="ignore"):
        correlation = (covariance / spread / spread[:, None]).clip(-2, 2)
    return bool(np.linalg.eigvalsh(correlation)[0] > LEAST_EIGENVALUE)


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise ModelError(f"{rule}.")
