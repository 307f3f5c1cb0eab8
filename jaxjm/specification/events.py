"""Events that end follow-up, events that recur, and their baseline hazards."""

import msgspec
import numpy as np

from jaxjm.errors import ModelError
from jaxjm.specification.parts import Part, are_labels
from jaxjm.tables.columns import Label

MAX_CUTS = 200
MAX_PIECES = 30


class Weibull(Part, frozen=True, tag="weibull"):
    """The baseline hazard `shape * t ** (shape - 1) * exp(intercept)`."""

    @property
    def n_parameters(self) -> int:
        """How many numbers a fit estimates."""
        return 2


class PiecewiseConstant(Part, frozen=True, tag="piecewise-constant"):
    """A baseline hazard that is constant between `cuts`, and from the last cut on.

    Its parameter `log_rates` has one more entry than `cuts`. In a fit with delayed entry, pieces
    that end by the earliest entry have no effect, and repeat the rate of the next piece.
    """

    cuts: tuple[float, ...]

    def __post_init__(self) -> None:
        cuts = np.asarray(self.cuts)
        numeric = cuts.ndim == 1 and cuts.dtype.kind in "iuf" and np.isfinite(cuts).all()
        if (
            not numeric
            or len(cuts) > MAX_CUTS
            or not (np.diff(cuts.astype(float), prepend=0) > 0).all()
        ):
            raise ModelError(
                f"cuts must be at most {MAX_CUTS} positive times in increasing order, "
                f"not {self.cuts!r:.200}."
            )
        self._set("cuts", tuple(cuts.astype(float).tolist()))

    @property
    def n_parameters(self) -> int:
        """How many numbers a fit estimates."""
        return len(self.cuts) + 1


class Spline(Part, frozen=True, tag="spline"):
    """A log baseline hazard that is a penalised cubic B-spline, and level past its last knot.

    A fit places at most `pieces` pieces at quantiles of the event times, and chooses the smoothing.
    Its parameters are `knots`, from the hazard's start time, and two more `coefficients`.
    """

    pieces: int = 8

    def __post_init__(self) -> None:
        self._require("pieces", int, "an int")
        if type(self.pieces) is not int or not 1 <= self.pieces <= MAX_PIECES:
            raise ModelError(f"pieces must be an int from 1 to {MAX_PIECES}, not {self.pieces!r}.")

    @property
    def n_parameters(self) -> int:
        """How many numbers a fit estimates, at most."""
        return self.pieces + 3


Baseline = Spline | Weibull | PiecewiseConstant


class Process(Part, frozen=True):
    """What any hazard has."""

    formula: str
    baseline: Baseline = msgspec.field(default_factory=Spline)

    def __post_init__(self) -> None:
        self._require("formula", str, "text")
        self._require("baseline", Baseline, "Spline(), Weibull() or PiecewiseConstant(cuts)")
        self._require("strata", str | None, "a column's name")


class Event(Process, frozen=True):
    """An event that ends follow-up, such as `Event("age + value(bili)", baseline=Weibull())`.

    Args:
        formula: The log hazard's covariates and association terms. The baseline holds its
            intercept.
        baseline: `Spline()`, which is the default, `Weibull()` or `PiecewiseConstant(cuts)`.
        code: Its value in the status column.
        strata: A column, each of whose levels has its own baseline.
    """

    code: Label = 1
    strata: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("code", Label, "a number or text")
        self._check("code", are_labels([self.code]), "a finite number or text")


class Recurrent(Process, frozen=True):
    """An event that can happen again, such as an admission or a visit.

    Args:
        formula: The log intensity's covariates and association terms, as for an `Event`.
        baseline: `Spline()`, which is the default, `Weibull()` or `PiecewiseConstant(cuts)`.
        column: A column of the visits, which is 1 at each occurrence. By default, the event is the
            visits themselves.
        frailty: Whether to add a random effect to the log intensity.
        strata: A column, each of whose levels has its own baseline.
    """

    column: str | None = None
    frailty: bool = False
    strata: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("column", str | None, "a column's name")
        self._require("frailty", bool, "True or False")
