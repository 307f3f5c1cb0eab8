"""Checks of positivity: that every kind of patient has some probability of complete follow-up."""

import numpy as np
from jaxtyping import Float

from jaxjm.validation.censoring import ByPatient, Window

MAX_AFFECTED_FRACTION = 0.01  # of the patients at risk, or of their total weight
MIN_PROBABILITY = 0.02  # of complete follow-up
MIN_AFFECTED_COUNT = 3
MAX_UNREPRESENTED_FRACTION = 0.03  # of the patients at risk
SIGNIFICANCE_LEVEL = 1e-3  # for a group without survivors, under independent censoring


def has_low_probabilities(log_probabilities: ByPatient, weights: ByPatient) -> bool:
    """Test whether too many patients have a fitted probability under `MIN_PROBABILITY`."""
    is_low = log_probabilities < np.log(MIN_PROBABILITY)
    max_count = MAX_AFFECTED_FRACTION * len(weights)
    return bool(is_low.sum() > max(max_count, MIN_AFFECTED_COUNT) or weights @ is_low > max_count)


def has_unrepresented_group(
    window: Window, features: Float[np.ndarray, "columns patients"]
) -> bool:
    """Test for censored patients beyond a feature's range among those followed to the horizon.

    No weight can represent them, and a smooth regression need not show that. A group that mostly
    has events is harmless, so its size is multiplied by its Kaplan-Meier survival.
    """
    is_censored = window.follow_up.causes[: window.n_ended] < 0
    survivor_count, censored_count = window.size - window.n_ended, is_censored.sum()
    if not survivor_count or not censored_count:
        return False
    censored_fraction = censored_count / (censored_count + survivor_count)
    min_count = np.log(SIGNIFICANCE_LEVEL / max(1, len(features))) / np.log(censored_fraction)
    for column in features:
        exited, survivors = np.split(column, [window.n_ended])
        for is_outside in (exited < survivors.min(), exited > survivors.max()):
            group = is_censored[is_outside]  # in order of exit
            if group.sum() < min_count:
                continue
            # The last patient is omitted, since that one event would make the estimate 0.
            survival = np.prod(1 - ~group[:-1] / np.arange(len(group), 1, -1))
            if survival * len(group) > MAX_UNREPRESENTED_FRACTION * window.size:
                return True
    return False
