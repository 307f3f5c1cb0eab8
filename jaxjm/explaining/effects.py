"""Tables of each patient's random effects at the landmark, beside the population's."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxjm.kernels import ByGroup, DiscreteEffects
from jaxjm.kernels.groups import members
from jaxjm.scoring.question import Question
from jaxjm.tables.results import Labels, long_table

Covariances = Float[np.ndarray, "patients effects effects"]
PatientFlags = Int[np.ndarray, " patients"]


def effects_table(
    question: Question, mean: np.ndarray, covariance: Covariances, flags: PatientFlags
) -> Any:
    variance, prior = _variances(covariance), _prior_variances(question)
    return long_table(
        question.cohort,
        np.arange(len(mean))[:, None],
        landmark=question.start[:, None],
        effect=Labels.along(question.known.design.effect_names),
        mean=mean,
        sd=np.sqrt(variance),
        prior_sd=np.sqrt(prior),
        variance_removed=1 - variance / np.where(prior > 0, prior, np.nan),
        flag=Labels.of_flags(flags[:, None]),
    )


def correlations_table(question: Question, covariance: Covariances, flags: PatientFlags) -> Any:
    names, spread = question.known.design.effect_names, np.sqrt(_variances(covariance))
    first, second = np.triu_indices(len(names), 1)
    scale = spread[:, first] * spread[:, second]
    return long_table(
        question.cohort,
        np.arange(len(spread))[:, None],
        landmark=question.start[:, None],
        effect=Labels(names, first),
        other=Labels(names, second),
        correlation=(covariance[:, first, second] / np.where(scale > 0, scale, np.nan)).clip(-1, 1),
        flag=Labels.of_flags(flags[:, None]),
    )


def _variances(covariance: Covariances) -> np.ndarray:
    return covariance.diagonal(0, 1, 2).clip(min=0)


def _prior_variances(question: Question) -> Float[np.ndarray, "#patients effects"]:
    effects: Any = question.known.model.effects
    if isinstance(effects, DiscreteEffects):
        centred = effects.states - effects.masses @ effects.states
        return np.asarray(effects.masses @ centred**2)[None]
    by_group = np.array([x.diagonal() for x in members(effects.covariance)])
    if not isinstance(effects.covariance, ByGroup):
        return by_group
    return by_group[question.histories.covariates[:, effects.covariance.covariate].astype(int)]
