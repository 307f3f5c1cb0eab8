"""Each marker's trajectory and its next measurement, with bands."""

from statistics import NormalDist
from typing import Any

import numpy as np

from jaxjm.explaining.predictive import Belief, next_extra
from jaxjm.kernels import Patients
from jaxjm.scoring.batches import Rows, times_of
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.question import Question
from jaxjm.tables.results import Flag, Labels, long_table

COLUMNS = ("latent", "latent_sd", "latent_lower", "latent_upper", "expected", "lower", "upper")


def forecast(question: Question, plan: Plan, level: float, progress: bool | None) -> Any:
    """A row per patient, marker and time. The times may come before the landmark."""
    model, size, times = question.known.model, question.cohort.size, question.ends.T
    scores = NormalDist().inv_cdf((1 + level) / 2) * np.array([-1, 1])
    extras = [next_extra(model, k, own) for k, own in enumerate(question.histories.markers)]
    numbers = np.full((len(COLUMNS), len(model.markers), len(times), size), np.nan)
    settled = np.ones(size, bool)

    def work(rows: Rows, patients: Patients) -> None:
        belief = Belief.at(model, patients, times_of(question.start[None], rows)[0], plan)
        settled[rows] = belief.settled
        for k, extra in enumerate(extras):
            found = belief.forecast(k, times_of(times, rows))
            band = found.latent + scores[:, None, None] * found.latent_sd
            expected, ends = belief.measurement(k, found, scores, extra[rows])
            numbers[:, k][..., rows] = [found.latent, found.latent_sd, *band, expected, *ends]

    question.batches(plan).each(work, plan.n_curves + 2 * len(times), "Forecasting", progress)
    numbers = np.moveaxis(numbers, -1, 1)
    flags = (
        question.caveats[:, None]
        | Flag.EXTRAPOLATED.where(question.ends[:, None] < 0)
        | Flag.NUMERICAL_FAILURE.where(~np.isfinite(numbers[0]))
        | Flag.TOLERANCE_NOT_MET.where(~settled[:, None, None])
    ) * question.at_risk[:, None, None]
    windows = {name: x for name, x in question.windows().items() if name != "event"}
    return long_table(
        question.cohort,
        np.arange(size)[:, None, None],
        **windows,
        marker=Labels.along(question.known.design.markers, 1),
        **dict(zip(COLUMNS, numbers, strict=True)),
        flag=Labels.of_flags(flags | question.outcomes[:, None, None]),
    )
