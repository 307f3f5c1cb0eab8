"""Runs every part of an explanation over a cohort, and makes its tables."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jaxjm.design.coding import MAX_RESCORED_VISITS, refuse_long_records
from jaxjm.explaining.effects import correlations_table, effects_table
from jaxjm.explaining.influence import Influence, influences
from jaxjm.explaining.timing import timing_columns
from jaxjm.explaining.variants import plugged_in, under_other_effects, with_less_evidence
from jaxjm.fitting.verification import get_integration_flags
from jaxjm.kernels import Patients
from jaxjm.scoring.batches import Rows, arranged, in_order, times_of
from jaxjm.scoring.cohort import Scores
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.question import Answer, Question
from jaxjm.scoring.refinement import refine
from jaxjm.scoring.summaries import settled_summary
from jaxjm.tables.results import Flag, Labels, long_table

EVIDENCE = ("population", "survival_only", "markers_only", "risk", "risk_sd", "plug_in")
SENSITIVITY = ("risk", "narrower", "wider", "heavier_tails", "finer_rule")
COST = 8  # times that of scoring, in memory


@dataclass(frozen=True)
class Explanation:
    """What `Predictor.explain` found, as tables of the same kind as the visits.

    Attributes:
        evidence: Each risk from the covariates alone, and as survival and the markers are added.
        sensitivity: Each risk under other distributions of the random effects, and a finer rule.
        effects: Each patient's random effects at the landmark, beside the population's spread.
        correlations: The posterior correlation of each pair of them.
        timing: The gaps between visits, and how far past the last one each risk reaches.
        influence: Each risk without each measurement, and its derivatives by that one's value and
            time.
    """

    evidence: Any
    sensitivity: Any
    effects: Any
    correlations: Any
    timing: Any
    influence: Any

    def __repr__(self) -> str:
        sizes = (f"{x.name} ({len(getattr(self, x.name)):,} rows)" for x in fields(self))
        return f"<Explanation with the tables {', '.join(sizes)}>"


def explain(question: Question, plan: Plan, progress: bool | None) -> Explanation:
    lengths = question.histories.lengths * question.at_risk
    refuse_long_records(question.cohort, lengths, MAX_RESCORED_VISITS, " in an explanation")
    question = replace(question, histories=question.histories.in_time_order())
    found = _Findings(question, plan)
    size = max(COST * plan.n_curves, (1 + question.known.model.n_effects) ** 2)
    question.batches(plan).each(found.add, size * len(found.times) / 4, "Explaining", progress)
    answer = question.flagged(found.scores, plan.tolerance, found.risks.values())
    doubt = Flag.TOLERANCE_NOT_MET.where(found.unsettled[:, None, None] & ~np.isnan(answer.risk))
    flag, risks = Labels.of_flags(answer.flags | doubt), {"risk": answer.risk} | found.risks
    moment_flags = get_integration_flags(np.isnan(found.mean).any(1), found.moments_converged)
    moment_flags = moment_flags * question.at_risk | question.outcomes
    return Explanation(
        question.table(**{name: risks[name] for name in EVIDENCE}, flag=flag),
        question.table(**{name: risks[name] for name in SENSITIVITY}, flag=flag),
        effects_table(question, found.mean, found.covariance, moment_flags),
        correlations_table(question, found.covariance, moment_flags),
        question.table(**timing_columns(question), flag=flag),
        _influence_table(question, answer._replace(flags=flag.codes), found.influence),
    )


class _Findings:
    """Arrays for the whole cohort, which each batch fills in. The rest stays NaN."""

    def __init__(self, question: Question, plan: Plan) -> None:
        self.model, self.markers, self.plan = question.known.model, question.histories.markers, plan
        self.times, self.places = in_order(question.times)
        shape, n_effects = question.shape, self.model.n_effects
        self.scores, self.unsettled = Scores.missing(shape), np.zeros(shape[0], bool)
        self.risks = {x: np.full(shape, np.nan) for x in (*EVIDENCE, *SENSITIVITY) if x != "risk"}
        self.moments_converged = np.ones(shape[0], bool)
        self.mean = np.full((shape[0], n_effects), np.nan)
        self.covariance = np.full((shape[0], n_effects, n_effects), np.nan)
        self.influence = [np.full((3, x.counts.sum(), *shape[1:]), np.nan) for x in self.markers]

    def add(self, rows: Rows, patients: Patients) -> None:
        case = (self.model, patients, times_of(self.times, rows))
        scored = refine(*case, self.plan)
        summary, settled = settled_summary(*case, self.plan, scored.rungs)
        variants = with_less_evidence(*case, self.plan) | under_other_effects(*case, self.plan)
        variants["plug_in"] = plugged_in(*case, summary.mean)
        risks = {name: own.risk for name, own in variants.items()}
        risks |= {"risk_sd": summary.risk_sd, "finer_rule": summary.risk}
        for name, risk in risks.items():
            self.risks[name][rows] = arranged(risk, self.places)
        self.scores.store(rows, scored, self.places)
        self.unsettled[rows] = ~np.all([settled, *(x.settled for x in variants.values())], 0)
        self.moments_converged[rows] = settled
        self.mean[rows], self.covariance[rows] = summary.mean.T, summary.covariance.T
        for k, own in enumerate(influences(*case, self.plan, summary)):
            self._add_influence(k, rows[own.who], own)

    def _add_influence(self, k: int, who: Rows, found: Influence) -> None:
        measurements = self.markers[k].starts[who] + found.slots
        for whole, part in zip(self.influence[k], found.numbers, strict=True):
            whole[measurements] = arranged(part, self.places)
        self.unsettled[who[~found.settled]] = True


def _influence_table(question: Question, answer: Answer, influence: list[np.ndarray]) -> Any:
    """A row per measurement, event and horizon, for the patients who are at risk."""
    who, markers, times, values, order = question.histories.measurements()
    order = order[question.at_risk[who[order]]]
    who, numbers = who[order], np.concatenate(influence, 1).take(order, 1)
    risk = answer.risk[who]
    np.copyto(numbers, np.nan, where=np.isnan(risk))
    return long_table(
        question.cohort,
        who[:, None, None],
        marker=Labels(list(question.known.design.markers), markers[order, None, None]),
        visit_time=times[order, None, None],
        value=values[order, None, None],
        **question.windows(who),
        risk=risk,
        risk_without=numbers[2],
        by_value=numbers[1],
        by_time=numbers[0],
        flag=Labels.of_flags(answer.flags[who]),
    )
