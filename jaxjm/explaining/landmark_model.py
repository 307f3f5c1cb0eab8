"""A simple landmark model: logistic regression on the covariates and each marker's last value."""

import numpy as np
from jaxtyping import Float

from jaxjm.errors import DataError
from jaxjm.logistic import expit, logistic_regression
from jaxjm.scoring.question import Answer, Question
from jaxjm.tables.results import Flag
from jaxjm.validation.censoring import FollowUp


def landmark_risks(question: Question, training: Question) -> Answer:
    """One regression for each event and horizon, weighted for censoring."""
    lengths, risk = question.lengths[0], np.full(question.shape, np.nan)
    follow_up = FollowUp.after(training.cohort, training.start, lengths)
    if not len(follow_up.rows):
        raise DataError("Nobody is followed past the landmark, so no landmark model can be fitted.")
    known, new = _standardised(_features(training)[follow_up.rows], _features(question))
    for h, horizon in enumerate(lengths):
        if (window := follow_up.window(horizon)).fault:
            continue
        for k in range(risk.shape[1]):
            if (fit := logistic_regression(known, window.cases(k), window.weights)) is not None:
                risk[:, k, h] = expit(fit.coefficients @ new)
    risk[~question.at_risk] = np.nan
    failed = Flag.NUMERICAL_FAILURE.where(np.isnan(risk) & question.at_risk[:, None, None])
    return Answer(risk, np.full_like(risk, np.nan), failed | question.outcomes[:, None, None])


def _features(question: Question) -> Float[np.ndarray, "patients features"]:
    """A marker that was never measured is NaN, and has a column that says so."""
    everyone, histories = np.arange(question.cohort.size), question.histories.in_time_order()
    columns = [histories.covariates_at(everyone, question.landmarks)]
    for own in histories.markers:
        last = own.values[own.lasts]
        columns += [np.where(own.counts > 0, last, np.nan), own.counts == 0]
    return np.column_stack(columns)


def _standardised(known: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As rows, after an intercept. A missing value is at the mean, and a constant is left out."""
    varies = np.fmax.reduce(known) > np.fmin.reduce(known)
    centre, spread = np.nanmean(known[:, varies], 0), np.nanstd(known[:, varies], 0)

    def scaled(x: np.ndarray) -> np.ndarray:
        return np.vstack([np.ones(len(x)), np.nan_to_num((x[:, varies] - centre) / spread).T])

    return scaled(known), scaled(new)
