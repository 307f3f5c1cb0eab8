"""Markers, their families, and how they are laid out in the visits table."""

import msgspec

from jaxjm.errors import ModelError
from jaxjm.specification.parts import Part, are_labels, is_finite
from jaxjm.tables.columns import Label

MAX_LEVELS = 100


class Gaussian(Part, frozen=True, tag="gaussian"):
    """Measurements with mean m(t), and the parameter `sigma`."""


class StudentT(Part, frozen=True, tag="student-t"):
    """Measurements `m(t) + sigma * t(df)`, with the parameter `sigma`. `df` is fixed."""

    df: float = 4.0

    def __post_init__(self) -> None:
        self._require_above("df", 0)


class CensoredGaussian(Part, frozen=True, tag="censored-gaussian"):
    """Gaussian measurements. One at or past a limit is known only to be so.

    Each limit is a number in the units of the data's column, or the name of a column of limits.
    """

    lower: float | str | None = None
    upper: float | str | None = None

    def __post_init__(self) -> None:
        for name in ("lower", "upper"):
            self._require(name, int | float | str | None, "a number or a column's name")
            if isinstance(limit := getattr(self, name), int | float):
                self._check(name, is_finite(limit), "finite")
        if self.lower is None and self.upper is None:
            raise ModelError("CensoredGaussian needs a limit: give lower, upper or both.")
        if isinstance(self.lower, int | float) and isinstance(self.upper, int | float):
            self._check("upper", self.upper > self.lower, "above lower")


class Bernoulli(Part, frozen=True, tag="bernoulli"):
    """0 or 1 with log-odds m(t). The second of two `levels` is the 1."""

    levels: list[Label] | None = None

    def __post_init__(self) -> None:
        self._require("levels", list | None, "a list")
        if self.levels is not None:
            is_valid = len(self.levels) == 2 and are_labels(self.levels)
            self._check("levels", is_valid, "two distinct labels")


class Binomial(Part, frozen=True, tag="binomial"):
    """Successes with log-odds m(t), out of `trials`: a number, or the name of a column."""

    trials: int | str

    def __post_init__(self) -> None:
        self._require("trials", int | str, "a whole number or a column's name")
        if isinstance(self.trials, int):
            self._check("trials", self.trials > 0 and is_finite(self.trials), "1 or more")


class Poisson(Part, frozen=True, tag="poisson"):
    """Counts with mean exp(m(t))."""


class NegativeBinomial(Part, frozen=True, tag="negative-binomial"):
    """Counts with mean mu = exp(m(t)), and variance `mu + mu**2 / size`."""


class Gamma(Part, frozen=True, tag="gamma"):
    """Positive values with mean mu = exp(m(t)), and variance `mu**2 / shape`."""


class Beta(Part, frozen=True, tag="beta"):
    """Proportions with mean mu = expit(m(t)), and variance `mu * (1 - mu) / (1 + precision)`."""


class Ordinal(Part, frozen=True, tag="ordinal"):
    """One of `levels`, lowest first: at or below level k with log-odds `thresholds[k] - m(t)`."""

    levels: list[Label]

    def __post_init__(self) -> None:
        self._require("levels", list, "a list")
        is_valid = 2 <= len(self.levels) <= MAX_LEVELS and are_labels(self.levels)
        self._check("levels", is_valid, f"2 to {MAX_LEVELS} distinct labels, lowest first")


Family = (
    Gaussian
    | StudentT
    | CensoredGaussian
    | Bernoulli
    | Binomial
    | Poisson
    | NegativeBinomial
    | Gamma
    | Beta
    | Ordinal
)


class Autoregressive(Part, frozen=True, tag="autoregressive"):
    """Residuals with standard deviation `serial_sigma` and correlation `exp(-gap / range)`.

    With `measurement_error`, independent errors with standard deviation `sigma` are added.
    """

    measurement_error: bool = True

    def __post_init__(self) -> None:
        self._require("measurement_error", bool, "True or False")


class Marker(Part, frozen=True):
    """A marker, such as `Marker("log(bili) ~ year", random="1 + year")`.

    Args:
        formula: The response, and the fixed effects of its trajectory m(t).
        random: The terms that have a random effect for each patient.
        family: The distribution of a measurement given m(t). By default, `Gaussian()`.
        serial: `Autoregressive()`, if a Gaussian marker's residuals are correlated in time.
    """

    formula: str
    random: str = "1"
    family: Family = msgspec.field(default_factory=Gaussian)
    serial: Autoregressive | None = None

    def __post_init__(self) -> None:
        self._require("formula", str, "text")
        self._require("random", str, "text")
        self._require("family", Family, "a family such as Gaussian() or Bernoulli()")
        self._require("serial", Autoregressive | None, "Autoregressive() or None")
        if self.serial is not None and not isinstance(self.family, Gaussian):
            raise ModelError(
                f"The marker {self.formula!r} has serial correlation and the family "
                f"{self.family}, but only Gaussian() can have it. Leave out one of the two."
            )


class Long(Part, frozen=True):
    """The layout of a visits table that has a row per measurement.

    Args:
        name: The column that says what was measured, by the name that a marker's response uses.
        value: The column with the measurement.
        ignore: Labels in the `name` column that are not to be used.
    """

    name: str
    value: str
    ignore: list[str] = []  # noqa: RUF012

    def __post_init__(self) -> None:
        self._require("name", str, "a column's name")
        self._require("value", str, "a column's name")
        self._require_names("ignore", "a list of labels")
