"""What a fit found besides its estimates. All of it is saved, except any patient's id."""

from collections.abc import Iterable
from typing import Any

import msgspec

from jaxjm.errors import listing

# The kinds of trouble under which the estimates, and so the risks, are still valid. Any other kind
# is a failure: the result is not `converged`, and `predict` flags its risks.
FINDING_KINDS = frozenset(
    {"boundary", "few_events", "wild_value", "extreme_value", "inexact_log_likelihood", "few_draws"}
)


class Trouble(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A failure of a fit, or a finding about it. `message` names parameters and the remedy."""

    kind: str
    message: str
    patients: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return self.message + (f" See the id {listing(self.patients)}." if self.patients else "")

    @property
    def is_failure(self) -> bool:
        """Whether it invalidates the estimates. Otherwise it is a finding about a valid fit."""
        return self.kind not in FINDING_KINDS

    def format_message(self, failure_prefix: str) -> str:
        """Return the text, after `failure_prefix` for a failure and after "Finding:" otherwise."""
        return f"{failure_prefix if self.is_failure else 'Finding:'} {self}"


def has_failure(troubles: Iterable[Trouble]) -> bool:
    return any(trouble.is_failure for trouble in troubles)


class Sizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Counts in the data, with frequency weights applied. `fingerprint` is a hash of them all."""

    patients: float
    events: dict[str, float]
    measurements: dict[str, float]
    dropped_visits: int
    fingerprint: str


class Estimation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`covariance` follows the rows of a summary, and means nothing for the `undetermined` ones.

    `integrated_log_likelihood` averages over a spline's wiggles, and else is `log_likelihood`.
    `rank` counts the directions that the data determine, and `degrees_of_freedom` counts each by
    how little it is penalised.
    """

    log_likelihood: float
    integrated_log_likelihood: float
    rank: int
    degrees_of_freedom: float
    covariance: list[list[float]]
    undetermined: list[str]
    troubles: list[Trouble]
    sizes: Sizes
    robust: bool
    sampling_weights: bool
    priors: bool
