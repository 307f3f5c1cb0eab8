"""When a patient was seen, and how far past that a risk reaches."""

from typing import Any

import numpy as np

from jaxjm.scoring.question import Question


def timing_columns(question: Question) -> dict[str, Any]:
    """By patient, event and horizon. What needs more visits than a patient has is NaN."""
    who, times = question.histories.visits()
    first, last, longest = np.full((3, question.cohort.size), np.nan)
    is_next = np.diff(who) == 0
    np.fmin.at(first, who, times)
    np.fmax.at(last, who, times)
    np.fmax.at(longest, who[1:][is_next], np.diff(times)[is_next])
    span = np.where(last > first, last - first, np.nan)[:, None]
    ahead = question.ends - last[:, None]
    columns = {
        "n_visits": question.histories.n_visits[:, None],
        "since_last_visit": (question.start - last)[:, None],
        "longest_gap": longest[:, None],
        "past_last_visit": ahead,
        "spans_ahead": ahead / span,
        "past_follow_up": np.maximum(question.ends - question.known.until, 0),
    }
    return {name: values[:, None] for name, values in columns.items()}
