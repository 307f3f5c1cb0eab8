"""The limits on a model's size. Each is checked before the work that it bounds."""

from dataclasses import dataclass

from jaxjm.errors import ModelError

MAX_EFFECTS = 30
MAX_COLUMNS = 10_000
MAX_PARAMETERS = 100_000
MAX_LENGTH = 10_000  # characters in a formula


@dataclass
class Allowance:
    """A running count, which may reach `most`."""

    most: int
    unit: str
    remedy: str
    spent: int = 0

    def spend(self, count: int, subject: str = "The model") -> None:
        self.spent += count
        if self.spent > self.most:
            raise ModelError(
                f"{subject} goes past the limit of {self.most:,} {self.unit}. {self.remedy}"
            )


def effects_allowance() -> Allowance:
    return Allowance(MAX_EFFECTS, "random effects in a model", "Change Marker(random=...).")


def columns_allowance() -> Allowance:
    return Allowance(MAX_COLUMNS, "columns in a model", "Use fewer interactions, or merge levels.")


def parameters_allowance() -> Allowance:
    return Allowance(MAX_PARAMETERS, "parameters", "Use fewer strata, groups, cuts or states.")


def check_length(text: str) -> None:
    Allowance(MAX_LENGTH, "characters", "Shorten it.").spend(len(text), describe_formula(text))


def describe_formula(text: str) -> str:
    return f"The formula {text if len(text) <= 200 else text[:200] + '...'!r}"
