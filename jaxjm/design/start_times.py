"""Checks whole records against the start times of a model's hazards."""

import numpy as np

from jaxjm.design.records import Study
from jaxjm.kernels import Model


def validate_event_times(model: Model, study: Study) -> None:
    """Raise a `DataError` for an event before its hazard's start time, which has probability 0."""
    specification, end_times = study.design.specification, study.ended.astype(np.float32)
    for name, hazard, had_event in zip(
        specification.events, model.events, study.events.T, strict=True
    ):
        start_time = np.asarray(hazard.start_time or 0).item()
        study.cohort.patients.refuse(
            had_event & (end_times < np.float32(start_time)),
            f"The hazard of {name!r} is 0 before its start_time {start_time:g}, but "
            f"{specification.event_time!r} shows an earlier event",
            "The model describes only those who are event-free then: remove those patients.",
        )
