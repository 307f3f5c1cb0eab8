"""Each risk again: from less evidence, at one trajectory, and under other random effects."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxjm.execution.tiles import run_tiled
from jaxjm.kernels import DiscreteEffects, Model, NormalEffects, Patients, PlugIn
from jaxjm.kernels.before_survival import before_survival
from jaxjm.kernels.general.summary import risks_given_effects
from jaxjm.logistic import expit
from jaxjm.scoring.attempts import tiling_of_records
from jaxjm.scoring.batches import Times, patients_of, times_of
from jaxjm.scoring.plans import Plan, make_plan
from jaxjm.scoring.refinement import Refined, refine
from jaxjm.scoring.summaries import with_evidence

# Multiples of the covariance. Their mixture has the covariance itself, and a kurtosis of 6.
NARROWER, WIDER = 0.5, 3.0
WIDER_SHARE = (1 - NARROWER) / (WIDER - NARROWER)


def with_less_evidence(
    model: Model, patients: Patients, times: Times, plan: Plan
) -> dict[str, Refined]:
    ignoring_survival = replace(plan, method=before_survival(plan.method))
    firsts, places = _distinct_covariates(model, patients, times)
    blank_model, blank = _remove_record(model, patients_of(patients, firsts))

    def for_blank(own_plan: Plan) -> Refined:
        risk, error, settled = refine(blank_model, blank, times_of(times, firsts), own_plan)[:3]
        return Refined(risk[:, places], error[:, places], settled[places])

    return {
        "population": for_blank(ignoring_survival),
        "survival_only": for_blank(plan),
        "markers_only": refine(model, patients, times, ignoring_survival),
    }


def _remove_record(model: Model, patients: Patients) -> tuple[Model, Patients]:
    """Mask every visit, and give recurrent events an infinite start time, so that none counts."""
    visits = tuple(replace(own, mask=np.zeros_like(own.mask)) for own in patients.visits)
    recurrent = tuple(replace(hazard, start_time=np.array(np.inf)) for hazard in model.recurrent)
    return replace(model, recurrent=recurrent), replace(patients, visits=visits)


def _distinct_covariates(
    model: Model, patients: Patients, times: Times
) -> tuple[np.ndarray, np.ndarray]:
    """One patient of each kind that only a record tells apart, and everyone's place among them."""
    entry = patients.entry if model.is_conditional else None
    about = np.hstack(jax.tree.leaves((patients.covariates, patients.changes, entry))).T
    keys = np.vstack([about, np.broadcast_to(times, (len(times), about.shape[1]))])
    order = np.lexsort(keys)
    is_first = np.append(True, (keys[:, order[1:]] != keys[:, order[:-1]]).any(0))
    places = np.empty_like(order)
    places[order] = np.cumsum(is_first) - 1
    return order[is_first], places


def plugged_in(
    model: Model, patients: Patients, times: Times, mean: Float[np.ndarray, "effects patients"]
) -> Refined:
    """At the posterior mode or, for effects that are not normal, at its mean."""
    if isinstance(model.effects, NormalEffects):
        return refine(model, patients, times, make_plan(model, None, PlugIn(), "float64"))
    batch = (patients, np.broadcast_to(times.T, (mean.shape[1], len(times))), mean.T)
    tiling = tiling_of_records(model, patients, len(times))
    risk = run_tiled(risks_given_effects, model, batch, tiling)
    return Refined(risk, np.zeros_like(risk), np.ones(mean.shape[1], bool))


def under_other_effects(
    model: Model, patients: Patients, times: Times, plan: Plan
) -> dict[str, Refined]:
    (narrow, narrow_evidence), (wide, wide_evidence) = (
        with_evidence(replace(model, effects=_scaled(model.effects, factor)), patients, times, plan)
        for factor in (NARROWER, WIDER)
    )
    log_odds = np.log(WIDER_SHARE / (1 - WIDER_SHARE)) + wide_evidence - narrow_evidence
    share = expit(log_odds)
    risk, error = (a + share * (b - a) for a, b in zip(narrow[:2], wide[:2], strict=True))
    mixed = Refined(risk, error, narrow.settled & wide.settled)
    return {"narrower": narrow, "wider": wide, "heavier_tails": mixed}


def _scaled(effects: Any, factor: float) -> Any:
    if isinstance(effects, DiscreteEffects):
        centre = effects.masses @ effects.states
        return replace(effects, states=centre + factor**0.5 * (effects.states - centre))
    return replace(effects, covariance=jax.tree.map(lambda x: factor * x, effects.covariance))
