"""The whole model's statement, and the checks on it that need no formula to be read."""

from collections.abc import Mapping
from typing import Any

from jaxjm.errors import ModelError, listing
from jaxjm.specification.effects import Continuous, Effects, MultivariateT, Normal
from jaxjm.specification.events import Event, Recurrent
from jaxjm.specification.markers import Long, Marker
from jaxjm.specification.parts import Part, are_labels
from jaxjm.tables.calendar import UNITS
from jaxjm.tables.columns import Label

MAX_NAMED = 200  # markers, events or recurrent events
TRUNCATIONS = ("marginal", "conditional")


class Specification(Part, frozen=True):
    """The fields of a `JointModel`."""

    markers: dict[str, Marker]
    events: dict[str, Event]
    id: str = "id"
    time: str = "time"
    event_time: str | None = None
    status: str | None = None
    censored: Label | list[Label] = 0
    random_effects: Effects = Normal()
    recurrent: dict[str, Recurrent] = {}  # noqa: RUF012
    entry: str | None = None
    time_varying: list[str] = []  # noqa: RUF012
    long: Long | None = None
    origin: str | None = None
    unit: str | None = None
    truncation: str = "marginal"

    def __post_init__(self) -> None:
        self._set("markers", _named("markers", self.markers, Marker))
        self._set("events", _named("events", self.events, Event))
        self._set("recurrent", _named("recurrent", self.recurrent, Recurrent, least=0))
        self._require("censored", Label | list, "a status value, or a list of them")
        self._check("censored", all(are_labels([x]) for x in self.status_labels), "finite or text")
        self._require("id", str, "a column's name")
        self._require("time", str, "a column's name")
        for name in ("event_time", "status", "entry", "origin"):
            self._require(name, str | None, "a column's name")
        self._require("random_effects", Effects, "Normal(), MultivariateT() or Discrete(n_states)")
        self._require_names("time_varying", "a list of columns' names")
        self._require("long", Long | None, "Long(name, value) or None")
        self._check_status()
        self._check_calendar()
        self._check_truncation()
        self._check_recurrent()
        self._check_blocks()

    @property
    def status_labels(self) -> list[Label]:
        """The events' codes, then the values that mean censoring."""
        censored = self.censored if isinstance(self.censored, list) else [self.censored]
        return [*(event.code for event in self.events.values()), *censored]

    @property
    def plain_columns(self) -> list[str]:
        """The columns of numbers, dates or statuses that are named outside any formula."""
        families = (marker.family for marker in self.markers.values())
        names = [self.time, self.event_time, self.status, self.entry, self.origin]
        names += (event.column for event in self.recurrent.values())
        names += (getattr(x, key, None) for x in families for key in ("trials", "lower", "upper"))
        return [name for name in names if isinstance(name, str)]

    @property
    def processes(self) -> dict[str, Event | Recurrent]:
        """The events, and then the recurrent ones, by name."""
        return {**self.events, **self.recurrent}

    @property
    def frailties(self) -> list[str]:
        """The names of the recurrent events that have a frailty."""
        return [name for name, event in self.recurrent.items() if event.frailty]

    @property
    def marker_blocks(self) -> list[list[str]]:
        """The markers whose random effects may be correlated."""
        blocks = self.random_effects.blocks if isinstance(self.random_effects, Continuous) else None
        if blocks == "markers":
            return [[name] for name in self.markers]
        return [list(self.markers)] if blocks is None else blocks

    def _check_status(self) -> None:
        if self.status is None:
            return
        if self.event_time is None:
            raise ModelError(f"status={self.status!r} needs event_time, the column that says when.")
        self.require_distinct_statuses()

    def require_distinct_statuses(self) -> None:
        """Raises a `ModelError` unless the status values are distinct, and of one kind."""
        if not are_labels(self.status_labels):
            raise ModelError(
                f"The events' codes and the censored values, {self.status_labels}, must be "
                "distinct, and all text or all numbers. Set Event(code=...) and "
                "JointModel(censored=...)."
            )

    def _check_calendar(self) -> None:
        if (self.origin is None) != (self.unit is None):
            raise ModelError(
                "Calendar dates need both origin (the column with each patient's time 0) and unit."
            )
        self._check("unit", self.unit in (None, *UNITS), f"one of {listing(UNITS, len(UNITS))}")

    def _check_truncation(self) -> None:
        self._require("truncation", str, "'marginal' or 'conditional'")
        self._check("truncation", self.truncation in TRUNCATIONS, "'marginal' or 'conditional'")
        if self.truncation == "conditional" and self.entry is None:
            raise ModelError(
                "truncation='conditional' needs entry, the column with the time at which each "
                "patient came under observation. Give JointModel(entry=...)."
            )

    def _check_recurrent(self) -> None:
        if twice := [name for name in self.recurrent if name in self.events]:
            raise ModelError(f"{twice[0]!r} is both an event and a recurrent event. Rename one.")
        columns = [event.column for event in self.recurrent.values()]
        if len(set(columns)) < len(columns):
            raise ModelError(
                f"The recurrent events {list(self.recurrent)} would count the same rows twice. "
                "Give each its own column; at most one, the visits, has none."
            )
        if self.frailties and isinstance(self.random_effects, MultivariateT):
            raise ModelError(
                f"The frailty of {self.frailties[0]!r} cannot be MultivariateT: the expected "
                "number of events would be infinite. Use Normal(), or leave out the frailty."
            )

    def _check_blocks(self) -> None:
        listed = [name for block in self.marker_blocks for name in block]
        if sorted(map(repr, listed)) != sorted(map(repr, self.markers)):
            raise ModelError(
                f"blocks must name each of the markers {list(self.markers)} once, but has {listed}."
            )


def _named(field: str, parts: Any, kind: type, least: int = 1) -> dict[str, Any]:
    if (
        not isinstance(parts, Mapping)
        or len(parts) < least
        or not all(isinstance(k, str) and isinstance(part, kind) for k, part in parts.items())
    ):
        count = "one or more " * least
        raise ModelError(
            f"{field} must be a dictionary of {count}names, each with its {kind.__name__}."
        )
    if len(parts) > MAX_NAMED:
        raise ModelError(
            f"{field} has {len(parts):,} entries, past the limit of {MAX_NAMED}. Leave some out."
        )
    return dict(parts)
