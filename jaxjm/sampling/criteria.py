"""WAIC, and leave-one-out by Pareto-smoothed importance sampling. The unit is a patient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import logsumexp, softmax

from jaxjm.design.records import Study
from jaxjm.design.start_times import validate_event_times
from jaxjm.execution.progress import progress_bar
from jaxjm.fitting.integration import Integration
from jaxjm.fitting.verification import find_unconverged_patients, get_integration_flags
from jaxjm.kernels import Model
from jaxjm.kernels.likelihood import log_likelihood_and_score
from jaxjm.kernels.records import Records
from jaxjm.tables.results import Labels, long_table

LogLikelihoods = Float[np.ndarray, "patients draws"]
Columns = dict[str, Float[np.ndarray, " patients"]]

TOLERANCE = 1e-3  # in each patient's log-likelihood
VERIFIED_DRAW_COUNT = 16  # evenly spaced draws at which that tolerance is enforced
CELLS_PER_CHUNK = 2**18
MOST_VARIANCE, MOST_PARETO_K = 0.4, 0.7


@dataclass(frozen=True)
class Criterion:
    """`elpd` is the expected log density of a new cohort's records: higher is better.

    `pointwise` has a row per patient. `unreliable` counts those for whom the method breaks down,
    or whose likelihood has a `flag` from its integration.
    """

    name: str
    elpd: float
    standard_error: float
    effective_parameters: float
    unreliable: int
    pointwise: Any

    def __repr__(self) -> str:
        caveat = f" NOT RELIABLE for {self.unreliable:,} patient(s): see pointwise."
        return (
            f"{self.name}: elpd {self.elpd:.1f} (standard error {self.standard_error:.1f}), with "
            f"{self.effective_parameters:.1f} effective parameters.{caveat * bool(self.unreliable)}"
        )


class Pointwise(NamedTuple):
    """Each patient's log-likelihood under each draw, and the flags from its integration."""

    study: Study
    log_likelihoods: LogLikelihoods
    flags: Int[np.ndarray, " patients"]


def pointwise(study: Study, centre: Model, models: list[Model], progress: bool | None) -> Pointwise:
    """Marginal over the random effects, by rules refined at the `centre` and at some draws."""
    validate_event_times(centre, study)
    found = np.empty((study.cohort.size, len(models)))
    is_unconverged = np.zeros(study.cohort.size, bool)

    def differ(coarse: np.ndarray, fine: np.ndarray) -> np.ndarray:
        return ~(np.abs(fine - coarse) < TOLERANCE)

    with jax.enable_x64(True), progress_bar(len(models), progress) as report:
        integration = Integration(centre, study)
        for model in (centre, *models[:: math.ceil(len(models) / VERIFIED_DRAW_COUNT)]):
            integration.refine(_log_likelihood, model, differ)
            is_unconverged |= find_unconverged_patients(integration, _log_likelihood, model, differ)
        for k, model in enumerate(models):
            for rows, values in integration.map(_log_likelihood, model, lambda *x: x):
                found[rows, k] = values
            report("Likelihood of each draw", k + 1)
    flags = get_integration_flags(~np.isfinite(found.sum(1)), ~is_unconverged)
    return Pointwise(study, found, flags)


def _log_likelihood(model: Model, records: Records, rules: Any) -> Float[Array, " patients"]:
    """A kernel of its own, so that XLA leaves out the work for the score."""
    return log_likelihood_and_score(model, records, rules)[0]


def criterion(name: str, likelihoods: Pointwise) -> Criterion:
    study, values, flags = likelihoods
    chunks = np.array_split(values, min(len(values), math.ceil(values.size / CELLS_PER_CHUNK)))
    parts = list(map(METHODS[name], chunks))
    columns = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    columns["reliable"] = np.logical_and(columns["reliable"], flags == 0)
    counts, elpd = study.weights, columns["elpd"]
    return Criterion(
        name,
        float(counts @ elpd),
        float(np.sqrt(counts @ (elpd - np.average(elpd, weights=counts)) ** 2)),
        float(counts @ columns["effective_parameters"]),
        int(np.sum(~columns["reliable"])),
        long_table(study.cohort, np.arange(len(elpd)), **columns, flag=Labels.of_flags(flags)),
    )


def waic(values: LogLikelihoods) -> Columns:
    variance = values.var(1)
    elpd = _log_mean(values) - variance
    return {"elpd": elpd, "effective_parameters": variance, "reliable": variance < MOST_VARIANCE}


def loo(values: LogLikelihoods) -> Columns:
    """The largest importance ratios are replaced by the quantiles of a fitted Pareto tail."""
    values, n = np.sort(values, 1)[:, ::-1], values.shape[1]
    size, log_ratios = math.ceil(min(n / 5, 3 * math.sqrt(n))), values[:, -1:] - values
    cut = np.exp(log_ratios[:, -size - 1, None])
    with np.errstate(all="ignore"):  # a patient who adds nothing has no tail
        shape, scale = _pareto(np.exp(log_ratios[:, -size:]) - cut)
        rise = np.expm1(-shape * np.log1p(-(np.arange(size) + 0.5) / size)) / shape
        smooth = np.minimum(np.log(cut + scale * rise), 0)
    log_ratios[:, -size:] = np.where(np.isnan(smooth), log_ratios[:, -size:], smooth)
    elpd = logsumexp(log_ratios + values, 1) - logsumexp(log_ratios, 1)
    return {
        "elpd": elpd,
        "effective_parameters": _log_mean(values) - elpd,
        "pareto_k": shape[:, 0],
        "reliable": (shape[:, 0] < MOST_PARETO_K) | (np.ptp(values, 1) < TOLERANCE),
    }


def _pareto(x: Float[np.ndarray, "patients tail"]) -> tuple[np.ndarray, np.ndarray]:
    """The shape and scale by Zhang and Stephens (2009), with the shape pulled a little to 0.5."""
    n = x.shape[1]
    steps = np.arange(30 + math.isqrt(n)) + 0.5
    rates = 1 / x[:, -1:] + (1 - np.sqrt(len(steps) / steps)) / (3 * x[:, (n + 2) // 4 - 1, None])
    shapes = np.log1p(-rates[..., None] * x[:, None]).mean(-1)
    weights = softmax(n * (np.log(-rates / shapes) - shapes), 1)
    rate = (weights * rates).sum(1, keepdims=True)
    shape = np.log1p(-rate * x).mean(1, keepdims=True)
    return (n * shape + 5) / (n + 10), -shape / rate


def _log_mean(values: LogLikelihoods) -> np.ndarray:
    return logsumexp(values, 1) - math.log(values.shape[1])


METHODS: dict[str, Callable[[LogLikelihoods], Columns]] = {"WAIC": waic, "LOO": loo}
