"""Coarse summaries of a fit's training data, which a model file stores."""

from typing import Annotated

import msgspec

from jaxjm.errors import ModelError

MAX_MARGIN = 6
Margin = Annotated[int, msgspec.Meta(ge=1, le=MAX_MARGIN)]


class ColumnSummary(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Rounded quantiles of a numeric column. None is a minimum or a maximum.

    Attributes:
        lower: About the 1% quantile, rounded down.
        median: The rounded median.
        upper: About the 99% quantile, rounded up.
        is_nonnegative: Whether negative values are absent. The quantiles then exclude zeros,
            which are the same in every unit.
        has_zero: Whether some value is 0.
        margins: How far the training range reaches below `lower` and above `upper`, in whole
            thirds of that tail's length.
    """

    lower: float
    median: float
    upper: float
    is_nonnegative: bool = False
    has_zero: bool = False
    margins: tuple[Margin, Margin] = (1, 1)

    def __post_init__(self) -> None:
        if not self.lower <= self.median <= self.upper or (self.is_nonnegative and self.lower <= 0):
            raise ModelError(
                "a column summary needs lower <= median <= upper, and lower > 0 if is_nonnegative"
            )


class TrainingSummary(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The summaries of the columns that a model reads, by column name.

    Attributes:
        markers: The columns of markers whose family has unbounded values.
        covariates: The numeric covariates.
        visit_times: The nonzero visit times, if there are any.
        visit_gap: The rounded mean time between a patient's consecutive visits, if any has two.
    """

    markers: dict[str, ColumnSummary]
    covariates: dict[str, ColumnSummary]
    visit_times: ColumnSummary | None
    visit_gap: float | None
