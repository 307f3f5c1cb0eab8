"""The options that control the search for the optimum."""

from dataclasses import dataclass
from numbers import Real

from jaxjm.errors import ArgumentError, require_count

DEFAULT_TOLERANCE, MIN_TOLERANCE, MAX_TOLERANCE = 1e-3, 1e-6, 0.5  # in standard errors
DEFAULT_MAX_ITERATIONS, MAX_ITERATIONS = 500, 1_000_000


@dataclass(frozen=True)
class SearchSettings:
    tolerance: float = DEFAULT_TOLERANCE
    max_iterations: int = DEFAULT_MAX_ITERATIONS

    def __post_init__(self) -> None:
        require_count("max_iterations", self.max_iterations, 1, MAX_ITERATIONS)
        is_number = isinstance(self.tolerance, Real)
        if not is_number or not MIN_TOLERANCE <= self.tolerance <= MAX_TOLERANCE:
            raise ArgumentError(
                f"tolerance must be a number from {MIN_TOLERANCE:g} to {MAX_TOLERANCE:g}, not "
                f"{self.tolerance!r:.80}. It is the distance from the optimum in standard errors."
            )

    @property
    def max_distance(self) -> float:
        """From the optimum, for a converged fit. The margin allows for quadrature noise."""
        return min(10 * self.tolerance, self.tolerance + 0.01)
