"""The region of parameter space in which the quadrature rules have been validated.

A coarse rule can miss a steep hazard altogether, and then overstates the likelihood without bound.
An optimiser follows that error, so a step that leaves the region is checked against a finer rule.
"""

from enum import Enum, auto

import numpy as np
from jaxtyping import Float

from jaxjm.fitting.cohort import CohortLikelihood

# In any coordinate. An ordinary optimum is nearer than this to the default starting values.
INITIAL_RADIUS = 3.0
# Between two consecutive rules, in one patient's log-likelihood. Where the dimension truncates the
# schedule, moderate errors are unavoidable, so the finest rule must only avoid gross ones.
MAX_PATIENT_ERROR, GROSS_ERROR = 0.05, 1.0


class StepStatus(Enum):
    VALID = auto()
    RULES_REFINED = auto()  # values computed before are no longer comparable
    INVALID = auto()  # even the finest rule is inaccurate there


class TrustRegion:
    """`center` is the last validated point. Each failed check halves `radius`."""

    def __init__(self, likelihood: CohortLikelihood, center: Float[np.ndarray, " free"]) -> None:
        self.likelihood, self.center, self.radius = likelihood, center, INITIAL_RADIUS
        self.has_rejected = False
        self.max_error = GROSS_ERROR if likelihood.is_truncated else MAX_PATIENT_ERROR

    def validate_step(self, free: Float[np.ndarray, " free"]) -> StepStatus:
        """Check a step to `free`, and give the next finer rule to the patients who fail."""
        if np.abs(free - self.center).max() <= self.radius:
            return StepStatus.VALID
        errors = np.abs(self.likelihood.measure_errors(free))
        at_finest = self.likelihood.rungs == self.likelihood.top
        if not np.isfinite(errors).all() or (errors[at_finest] > self.max_error).any():
            self.reject_point(free)
            return StepStatus.INVALID
        if (too_coarse := ~at_finest & (errors > MAX_PATIENT_ERROR)).any():
            self.likelihood.raise_levels(too_coarse)
            self.radius /= 2
            return StepStatus.RULES_REFINED
        self.center = free
        return StepStatus.VALID

    def is_reachable(self, free: Float[np.ndarray, " free"]) -> bool:
        """Return whether the rules have no gross error on the line from `center` to `free`.

        Far away, two consecutive rules can agree because both miss the hazard. They disagree on
        the way there.
        """
        segment_count = int(np.ceil(np.abs(free - self.center).max() / self.radius))
        waypoints = np.linspace(self.center, free, segment_count, endpoint=False)[1:]
        errors = (np.abs(self.likelihood.measure_errors(x)).max() for x in waypoints)
        return all(error <= GROSS_ERROR for error in errors)

    def reject_point(self, free: Float[np.ndarray, " free"]) -> None:
        """Shrink the region so that it excludes `free`."""
        self.radius = min(self.radius, np.abs(free - self.center).max()) / 2
        self.has_rejected = True
