"""The errors that bad input raises, and the checks and wording that they share."""

import difflib
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from numbers import Integral, Real
from operator import length_hint
from typing import Any

import numpy as np
from jaxtyping import Float

SHOWN = 5
MAX_TIMES = 10_000


class InputError(ValueError):
    """Something given to jaxjm cannot be used. The message says what, and what to do."""


class ModelError(InputError):
    """A formula, a parameter or a model file is wrong."""


class DataError(InputError):
    """A table or a data file is wrong."""


class InvalidRowsError(DataError):
    """The rows of particular patients are wrong.

    `ids` and `reasons` are Arrow arrays with an entry for each patient, for `on_invalid="flag"`.
    """

    def __init__(self, message: str, ids: Any = None, reasons: Any = None) -> None:
        super().__init__(message)
        self.ids = ids
        self.reasons = reasons

    def __reduce__(self) -> tuple[type, tuple]:
        """Another process gets the message alone, and no list of patients."""
        return DataError, self.args


class ArgumentError(InputError):
    """An option of a call is wrong."""


class FitWarning(UserWarning):
    """A fit or a posterior has a trouble: a failure to converge, or a finding about the data."""


def require_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ArgumentError(
            f"{name} must be a whole number from {least} to {most:,}, not {value!r}."
        )


def require_number(
    name: str, value: object, most: float = 1e300, *, positive: bool = False
) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= most or (positive and not value):
        limits = "above 0" if positive else f"from 0 to {most}" if most < 1e300 else "of 0 or more"
        raise ArgumentError(f"{name} must be a number {limits}, not {value!r:.80}.")


def check_level(level: Any) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ArgumentError(f"level must be between 0 and 1, such as 0.95, not {level!r:.80}.")


def are_times(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and bool((np.isfinite(values) & (values >= 0)).all())


def checked_times(name: str, values: object) -> Float[np.ndarray, " times"]:
    """One or more finite numbers that are not negative."""
    if (count := length_hint(values)) > MAX_TIMES:  # before a range becomes an array
        raise ArgumentError(
            f"{count:,} {name} are past the limit of {MAX_TIMES:,}. Ask for fewer at a time."
        )
    with suppress(ValueError):  # uneven lists
        times = np.atleast_1d(np.asarray(values))
        if times.ndim == 1 and len(times) and are_times(times):
            return times.astype(float)
    raise ArgumentError(f"{name} must be finite numbers of 0 or more, not {values!r:.200}.")


def checked_names(name: str, given: object) -> list[str]:
    """One name, or a list of them."""
    names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(x, str) for x in names):
        raise ArgumentError(f"{name} must be a name, or a list of names, not {given!r:.80}.")
    return names


def listing(items: Iterable[object], most: int = SHOWN) -> str:
    """The first few items, quoted where they are text."""
    shown = [repr(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""
