"""Several answers to one question, in one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxjm.scoring.question import Answer, Question
from jaxjm.tables.results import Labels, long_table


def side_by_side(question: Question, answers: Mapping[str, Answer], title: str) -> Any:
    """A row per patient, event, horizon and answer. `difference` is from the first answer."""
    risks = np.stack([answer.risk for answer in answers.values()], -1)
    flags = np.stack([np.broadcast_to(x.flags, question.shape) for x in answers.values()], -1)
    windows = {
        name: x._replace(codes=x.codes[..., None]) if isinstance(x, Labels) else x[..., None]
        for name, x in question.windows().items()
    }
    return long_table(
        question.cohort,
        np.arange(len(risks)).reshape(-1, 1, 1, 1),
        **windows,
        **{title: Labels.along(answers)},
        risk=risks,
        difference=risks - risks[..., :1],
        flag=Labels.of_flags(flags),
    )
