"""The options that decide how a verb treats duplicated, implausible and invalid rows."""

from dataclasses import dataclass

import numpy as np

from jaxjm.errors import ArgumentError, listing

CHOICES = {
    "check_inputs": (True, False),
    "duplicate_visits": ("raise", "drop", "keep"),
    "on_invalid": ("raise", "flag"),
}


@dataclass(frozen=True)
class InputPolicy:
    """The validated values of the keywords that `Predictor.predict` documents."""

    check_inputs: bool = True
    duplicate_visits: str = "raise"
    on_invalid: str = "raise"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, bool | np.bool_ | str) or value not in choices:
                raise ArgumentError(f"{name} must be one of {listing(choices)}, not {value!r:.80}.")


DEFAULT_POLICY = InputPolicy()
