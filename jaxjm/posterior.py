"""A sampled model: a predictor with draws of its parameters."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxjm.design.consistency import check_sampling
from jaxjm.design.layout import Design
from jaxjm.errors import ArgumentError, DataError, listing, require_count
from jaxjm.estimated import Estimated
from jaxjm.fitting.sizes import compute_covariate_fingerprint, sizes_of
from jaxjm.fitting.verification import warn_of_flagged_patients
from jaxjm.predictor import Predictor
from jaxjm.sampling.result import Sampling
from jaxjm.summary import Summary, posterior_summary
from jaxjm.tables.policy import DEFAULT_POLICY, InputPolicy

if TYPE_CHECKING:  # SciPy is slow to import, and scoring does not need it
    from jaxjm.sampling.criteria import Criterion, Pointwise


class Posterior(Estimated):
    """A `Predictor` with draws of its parameters from their posterior.

    `JointModel.sample` returns one, and so does `load` for a saved posterior. Its `parameters` and
    `standard_errors` are the posterior means and standard deviations.
    """

    sampling: Sampling

    def __init__(self, design: Design, parameters: Mapping[str, Any], found: Sampling) -> None:
        super().__init__(design, parameters)
        self.sampling = found
        self._chains = found.unpacked(len(self._flat.names))
        check_sampling(design, self._entries, found, self._draws())

    @property
    def divergences(self) -> int:
        """How many of the kept draws came from a divergent transition."""
        return len(self.sampling.divergences)

    @property
    def draws(self) -> Any:
        """A pandas table with a row for each chain and draw, and a column for each parameter."""
        import pandas as pd  # slow to import, and the kernels do not need it

        index = pd.MultiIndex.from_product(
            map(range, self._chains.shape[:2]), names=["chain", "draw"]
        )
        return pd.DataFrame(self._draws(), index, self._flat.names, copy=True)

    def draw(self, position: int) -> Predictor:
        """The model under the row of `draws` at that position, counting from 0."""
        require_count("position", position, 0, len(self._draws()) - 1)
        return self.with_parameters(self._flat.parameters(self._draws()[position]))

    def summary(self, level: float = 0.95) -> Summary:
        """Means, diagnostics, and central credible intervals with the probability `level`.

        Returns:
            An object that prints as text or HTML. Its `table` is in pandas, with a row per
            parameter.
        """
        return posterior_summary(self._entries, self._draws(), self.sampling, level)

    def loo(
        self,
        visits: Any,
        patients: Any = None,
        *,
        weights: str | None = None,
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> "Criterion":
        """Leave-one-patient-out cross-validation, marginal over the random effects.

        It needs the tables that were sampled from, with the same `weights` and `drop_late_visits`,
        and uses Pareto-smoothed importance sampling.

        Returns:
            An object with `elpd` (higher is better), its `standard_error`, `effective_parameters`,
            a `pointwise` table, and the number of patients for whom it is `unreliable`.
        """
        from jaxjm.sampling.criteria import criterion

        policy = InputPolicy(check_inputs, duplicate_visits)
        found = self._pointwise(visits, patients, weights, drop_late_visits, policy, progress)
        return criterion("LOO", found)

    def waic(
        self,
        visits: Any,
        patients: Any = None,
        *,
        weights: str | None = None,
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> "Criterion":
        """The widely applicable information criterion, marginal over the random effects.

        The arguments and the result are as in `loo`.
        """
        from jaxjm.sampling.criteria import criterion

        policy = InputPolicy(check_inputs, duplicate_visits)
        found = self._pointwise(visits, patients, weights, drop_late_visits, policy, progress)
        return criterion("WAIC", found)

    def predictive_checks(
        self,
        visits: Any,
        patients: Any = None,
        *,
        replicates: int = 200,
        seed: int = 0,
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Any:
        """Sets statistics of any cohort beside those of replicates from the posterior.

        Args:
            replicates: How many cohorts to draw, under evenly spaced draws of the parameters.
            seed: The same seed gives the same table.
            drop_late_visits: As in `JointModel.fit`.

        Returns:
            A pandas table with each statistic's `observed` and `replicated` means, and the
            `share_above` of replicates that exceed the observed. Near 0 or 1, that shows a misfit.
        """
        from jaxjm.sampling.checks import predictive_checks

        require_count("replicates", replicates, 1, 100_000)
        require_count("seed", seed, 0, 2**63)
        policy = InputPolicy(check_inputs, duplicate_visits)
        study = self._encode_records(visits, patients, policy, drop_late_visits)
        chosen = self._draws()[np.arange(replicates) * len(self._draws()) // replicates]
        return predictive_checks(study, list(map(self._flat.model, chosen)), seed, progress)

    def to_arviz(
        self,
        visits: Any = None,
        patients: Any = None,
        *,
        weights: str | None = None,
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Any:
        """The draws as ArviZ takes them. It needs the `arviz` extra.

        With the arguments of `loo`, each patient's log-likelihood is added. A `FitWarning` names
        any patient whose integral missed its tolerance.
        """
        from jaxjm.sampling.export import to_arviz

        found = None
        policy = InputPolicy(check_inputs, duplicate_visits)
        if visits is not None:
            found = self._pointwise(visits, patients, weights, drop_late_visits, policy, progress)
            warn_of_flagged_patients(found.study.cohort, found.flags, "The log-likelihood")
        elif (
            patients is not None
            or weights is not None
            or drop_late_visits
            or policy != DEFAULT_POLICY
        ):
            raise ArgumentError(
                "patients, weights, drop_late_visits, check_inputs and duplicate_visits apply only "
                "with visits. Give those too."
            )
        return to_arviz(self._chains, self._flat.names, self.sampling, found)

    def _headline(self) -> str:
        return f"{len(self._draws()):,} draws"

    def _standard_errors(self) -> Float[np.ndarray, " parameters"]:
        return self._draws().std(0, ddof=1)

    def _draws(self) -> Float[np.ndarray, "draws parameters"]:
        return self._chains.reshape(-1, self._chains.shape[-1])

    def _pointwise(
        self,
        visits: Any,
        patients: Any,
        weights: str | None,
        drop_late_visits: bool,
        policy: InputPolicy,
        progress: bool | None,
    ) -> "Pointwise":
        from jaxjm.sampling.criteria import pointwise

        study = self._encode_records(visits, patients, policy, drop_late_visits, weights)
        if sizes_of(study, study.weights).fingerprint != self.sampling.sizes.fingerprint:
            raise DataError(
                "These are not the outcomes and measurements that the posterior was sampled from. "
                "Give those tables, with the same weights and drop_late_visits."
            )
        if self.sampling.covariate_fingerprint not in (None, compute_covariate_fingerprint(study)):
            names = listing(dict.fromkeys(x.name for x in self.design.covariate_sources), 20)
            raise DataError(
                f"The covariates ({names}), or a marker's trials or limits, differ from those that "
                "the posterior was sampled from. Give those tables."
            )
        models = list(map(self._flat.model, self._draws()))
        return pointwise(study, self._kernel_model, models, progress)
