"""A prediction's settings, apart from its tables: so they can score any part of a cohort."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from jaxjm.execution.devices import Devices, using
from jaxjm.scoring.invalid import Exclusions, exclude_invalid_patients
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.question import Answer, Known, Question
from jaxjm.scoring.uncertainty import Averaging
from jaxjm.screening.units import validate_units
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.policy import InputPolicy


class EncodedPartition(NamedTuple):
    """The patients of one partition, ready to score. `exclusions` is for `on_invalid="flag"`."""

    question: Question
    exclusions: Exclusions | None


@dataclass(frozen=True)
class Request:
    """Score a cohort in three steps: `encode_partition`, `compute_risks` and `build_table`.

    No result may be released until `validate_units` has accepted every partition's shift.
    """

    known: Known
    plan: Plan
    averaging: Averaging | None
    landmark: Any
    horizons: Any
    times: Any
    device: Devices
    policy: InputPolicy

    def encode_partition(self, visits: Any, patients: Any = None) -> EncodedPartition:
        if self.policy.on_invalid == "raise":
            return EncodedPartition(self._build_inputs(visits, patients), None)
        id_name = self.known.design.specification.id
        return EncodedPartition(
            *exclude_invalid_patients(self._build_inputs, visits, patients, id_name)
        )

    def compute_risks(self, partition: EncodedPartition, progress: bool | None) -> Answer:
        with using(self.device):
            return partition.question.answer(self.plan, progress, self.averaging)

    def build_table(self, partition: EncodedPartition, answer: Answer) -> Any:
        question, exclusions = partition
        if exclusions is None:
            return question.risk_table(answer)
        shared_columns = {"landmark"} if isinstance(self.landmark, Real) else set()
        if self.times is None or question.cohort.calendar is None:
            shared_columns.add("horizon" if self.times is None else "time")
        if len(shared_columns) == 2:
            shared_columns = {"landmark", "horizon", "time"}
        return exclusions.build_table(question, answer, shared_columns)

    def score_partition(self, partition: EncodedPartition, progress: bool | None = False) -> Any:
        return self.build_table(partition, self.compute_risks(partition, progress))

    def score_cohort(self, visits: Any, patients: Any = None, progress: bool | None = False) -> Any:
        """Return the table of risks for a cohort that is one partition."""
        partition = self.encode_partition(visits, patients)
        validate_units([partition.question.shift])
        return self.score_partition(partition, progress)

    def _build_inputs(self, visits: Any, patients: Any) -> Question:
        cohort = Cohort.join(visits, patients, self.known.design.specification, self.policy)
        windows = (self.landmark, self.horizons, self.times)
        return Question.of(self.known, cohort, *windows, is_partition=True)
