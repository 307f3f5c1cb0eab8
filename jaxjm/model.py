"""The joint model that users start from."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import msgspec

from jaxjm import storage
from jaxjm.cluster.partitions import in_parts
from jaxjm.design.checks import check_formulas
from jaxjm.design.inputs import as_tables, tables_for
from jaxjm.design.layout import make_design
from jaxjm.design.memory import Learnt
from jaxjm.design.records import Study, code_parts, code_study
from jaxjm.design.training import TrainingSample
from jaxjm.errors import FitWarning, ModelError
from jaxjm.execution.devices import Devices
from jaxjm.execution.parts import Whole
from jaxjm.fit import Fit, get_start_values
from jaxjm.fitting.estimation import estimate
from jaxjm.fitting.result import Trouble
from jaxjm.fitting.settings import DEFAULT_MAX_ITERATIONS, DEFAULT_TOLERANCE, SearchSettings
from jaxjm.fitting.studies import Studies
from jaxjm.kernels.rules import TIME_NODES
from jaxjm.likelihood import LogLikelihood, Nodes
from jaxjm.posterior import Posterior
from jaxjm.predictor import Predictor
from jaxjm.scoring.question import Known
from jaxjm.screening.training import screen_training_data
from jaxjm.specification.joint import Specification
from jaxjm.specification.subclasses import reject_unsaved_attributes
from jaxjm.tables import results
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.policy import InputPolicy
from jaxjm.validation.folds import assign_folds, out_of_fold
from jaxjm.validation.landmarked import landmarks_in
from jaxjm.validation.tables import Validation
from jaxjm.validation.weighting import Weighting

if TYPE_CHECKING:
    from jaxjm.sampling.program import NumPyroModel


class JointModel(Specification, frozen=True):
    """Markers, events whose hazards depend on them, and the names of the tables' columns.

    Args:
        markers: Each marker by name. An event's formula refers to one as `value(name)`.
        events: Each event by name. Several are competing risks.
        id: The column that identifies a patient in both tables.
        time: The column of visit times, and the name of time in formulas.
        event_time: The column with the time of the event or of censoring.
        status: The column that says which of those it was.
        censored: The status value, or list of values, that means censoring.
        random_effects: `Normal()`, `MultivariateT()` or `Discrete(n_states)`.
        recurrent: Each recurrent event by name, such as the visits themselves.
        entry: The column with the time at which each patient came under observation.
        time_varying: The covariates that may change from one row of the visits to the next.
        long: `Long(name, value)`, if the visits have a row per measurement.
        origin: The column with each patient's date at time 0. Times are then dates.
        unit: Of time since the origin, such as `"years"`.
        truncation: How delayed entry is allowed for. With `"marginal"`, hazards run from the
            earliest entry, and the likelihood is divided by the probability of reaching one's own.
            With `"conditional"`, they run from each patient's entry, which `predict` then needs.
    """

    def __post_init__(self) -> None:
        reject_unsaved_attributes(type(self), Specification)
        super().__post_init__()
        if self.id in results.COLUMNS:
            raise ModelError(
                f"id={self.id!r} is also a column of the results. Rename the id column."
            )
        check_formulas(self)

    @staticmethod
    def from_toml(path: str | PathLike[str]) -> "JointModel":
        """Reads a model from a TOML file that has its arguments. Nothing in the file is run."""
        stated = storage.read_toml(path)
        with _blaming(path):
            return _joint_model(stated)

    def fit(
        self,
        visits: Any,
        patients: Any = None,
        *,
        weights: str | None = None,
        robust: bool | None = None,
        priors: Mapping[str, Any] | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
        max_iterations: int = DEFAULT_MAX_ITERATIONS,
        start: Predictor | Mapping[str, Any] | None = None,
        drop_late_visits: bool = False,
        device: Devices = None,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Fit:
        """Maximises the marginal likelihood. A `FitWarning` names any trouble.

        Args:
            visits: A row per visit: a pandas, Polars, Arrow or Dask table, or a path.
            patients: A table with a row per patient, unless `visits` repeats its columns.
            weights: A column about patients. Without `robust`, a weight counts identical
                patients; with it, they are sampling weights.
            robust: Whether to give sandwich standard errors. By default, only if some weight is
                not a whole number.
            priors: NumPyro distributions for any of the parameters, nested as those are. The
                estimate is then the posterior mode.
            tolerance: The distance from the optimum at which the search stops, in standard errors.
            max_iterations: The most steps of the search. A fit that needs more is not `converged`.
            start: Starting values: another fit, any `Predictor`, or nested parameters. They are
                matched by name, so the other model may be smaller or larger.
            drop_late_visits: Leave out visits after a patient's follow-up, which are else an error.
            device: `"cpu"`, `"gpu"` for all of them, or JAX devices. By default, JAX's own choice.
            check_inputs: Whether to refuse follow-up that is out of scale with the visits or with
                other patients', and to report extreme values.
            duplicate_visits: As in `Predictor.predict`.
            progress: Whether to show a progress bar. By default only long runs do.

        Returns:
            The estimates and their standard errors, as a model that can `predict` and `save`.
        """
        policy = InputPolicy(check_inputs, duplicate_visits)
        settings, start_values = SearchSettings(tolerance, max_iterations), get_start_values(start)
        with in_parts(self, visits, patients, weights, device) as tables:
            studies = Studies(*code_parts(self, tables, weights, drop_late_visits, policy))
            extremes = screen_training_data(studies, check_inputs)
            parameters, estimation = estimate(
                studies, settings, start_values, robust=robust, priors=priors, progress=progress
            )
        fit = Fit(studies.design, parameters, _append_troubles(estimation, extremes))
        for trouble in fit.troubles:
            message = trouble.format_message("The fit did not converge.")
            warnings.warn(message, FitWarning, stacklevel=2)
        return fit

    def cross_validate(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: Any,
        horizons: Any,
        censoring: str = "model",
        folds: int = 5,
        seed: int = 0,
        priors: Mapping[str, Any] | None = None,
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Validation:
        """Validates the model, with each patient scored by a `fit` to the other folds.

        `landmark`, `horizons` and `censoring` are as in `Predictor.validate`, and the other
        arguments as in `fit`.

        Args:
            folds: How many. Each has its share of each outcome.
            seed: The same seed gives the same folds, whatever the order of the rows.

        Returns:
            The pooled risks beside the outcomes, from which come metrics and curves.
        """

        def fit(*tables: Any) -> Known:
            return self.fit(
                *tables,
                priors=priors,
                drop_late_visits=drop_late_visits,
                check_inputs=check_inputs,
                duplicate_visits=duplicate_visits,
                progress=progress,
            )._known

        landmarks = landmarks_in(landmark)
        weighting = Weighting.from_arguments(censoring, horizons)
        visits, patients = tables_for(self, visits, patients, *landmarks)
        cohort = Cohort.join(visits, patients, self, InputPolicy(check_inputs, duplicate_visits))
        assigned = assign_folds(cohort, folds, seed)
        parts = out_of_fold(fit, cohort, assigned, landmarks, weighting, progress)
        return Validation(cohort, parts, horizons, censoring)

    def without_visit_model(self) -> "JointModel":
        """The same model, less the recurrent event that stands for the visits themselves."""
        kept = {name: event for name, event in self.recurrent.items() if event.column is not None}
        if kept == self.recurrent:
            raise ModelError("The model has no visit model: each recurrent event has a column.")
        return _joint_model(self, recurrent=kept)

    def sample(
        self,
        visits: Any,
        patients: Any = None,
        *,
        seed: int = 0,
        chains: int = 4,
        draws: int = 1000,
        warmup: int | None = None,
        target_accept: float = 0.8,
        effects: str = "marginal",
        priors: Mapping[str, Any] | None = None,
        weights: str | None = None,
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Posterior:
        """Draws from the posterior with NumPyro's NUTS. A `FitWarning` names any trouble.

        The tables, `drop_late_visits` and `progress` are as in `fit`, but Dask frames are not
        taken.

        Args:
            seed: The same seed gives the same draws.
            chains: How many to run, in parallel.
            draws: How many each chain keeps.
            warmup: How many it takes first: by default 150, or 500 with `effects="joint"`.
            target_accept: Nearer 1, steps are shorter and diverge less.
            effects: `"marginal"` integrates the random effects out, and `"joint"` samples them.
            priors: NumPyro distributions in place of any defaults, nested as the parameters are.
            weights: A column about patients, which counts identical ones.

        Returns:
            The draws, as a model that can `predict` and `save`.
        """
        from jaxjm.sampling.run import Settings, sample  # NumPyro is slow to import

        settings = Settings(chains, draws, warmup, target_accept, seed)
        policy = InputPolicy(check_inputs, duplicate_visits)
        study, extremes = self._encode_training_data(
            visits, patients, weights, drop_late_visits, policy
        )
        parameters, sampling = sample(study, priors, effects, settings, progress)
        posterior = Posterior(study.design, parameters, _append_troubles(sampling, extremes))
        for trouble in posterior.troubles:
            message = trouble.format_message("The draws cannot be trusted.")
            warnings.warn(message, FitWarning, stacklevel=2)
        return posterior

    def numpyro_model(
        self,
        visits: Any,
        patients: Any = None,
        *,
        effects: str = "marginal",
        priors: Mapping[str, Any] | None = None,
        weights: str | None = None,
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> "NumPyroModel":
        """The NumPyro model function that `sample` runs, for SVI or for use in a larger model.

        The arguments are those of `sample`.

        Returns:
            A function that records each parameter as a deterministic site, under its name in a
            summary, and returns them all as a nested dictionary.
        """
        from jaxjm.sampling.run import prepare  # NumPyro is slow to import

        policy = InputPolicy(check_inputs, duplicate_visits)
        study, extremes = self._encode_training_data(
            visits, patients, weights, drop_late_visits, policy
        )
        prepared = prepare(study, priors, effects, progress)
        for trouble in (*extremes, *prepared.troubles):
            warnings.warn(str(trouble), FitWarning, stacklevel=2)
        return prepared.model

    def log_likelihood(
        self,
        visits: Any,
        patients: Any = None,
        *,
        weights: str | None = None,
        drop_late_visits: bool = False,
        nodes: Nodes = None,
        time_nodes: int = TIME_NODES,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
    ) -> LogLikelihood:
        """The marginal log-likelihood of these tables, as a pure function of the parameters.

        The tables and their options are those of `fit`. The rule is fixed: `nodes` and
        `time_nodes` are those of `kernels.marginal_log_likelihood`.
        """
        policy = InputPolicy(check_inputs, duplicate_visits)
        study, extremes = self._encode_training_data(
            visits, patients, weights, drop_late_visits, policy
        )
        for trouble in extremes:
            warnings.warn(str(trouble), FitWarning, stacklevel=2)
        return LogLikelihood(study, nodes, time_nodes)

    def with_parameters(self, parameters: Mapping[str, Any], data: Any = None) -> Predictor:
        """The model with published or hypothetical parameter values, ready to `predict`.

        Args:
            parameters: `{"markers": ..., "random_effects": ..., "events": ...}`.
            data: `(visits, patients)`, or the visits alone. Needed only where the formulas must
                learn levels, knots, centres or scales; these are then frozen.
        """
        if data is None:
            return Predictor(make_design(self, Learnt()), parameters)
        visits, patients = tables_for(self, *as_tables("data", data))
        cohort = Whole(Cohort.join(visits, patients, self))
        return Predictor(make_design(self, Learnt(), partial(TrainingSample, cohort)), parameters)

    def _encode_training_data(
        self,
        visits: Any,
        patients: Any,
        weights: str | None,
        drop_late_visits: bool,
        policy: InputPolicy,
    ) -> tuple[Study, list[Trouble]]:
        """Return the screened records, and a trouble for each column with extreme values."""
        study = code_study(
            self, visits, patients, weights, drop_late_visits=drop_late_visits, policy=policy
        )
        return study, screen_training_data(Studies.of(study), policy.check_inputs)


def load(path: str | PathLike[str]) -> Predictor:
    """Opens a model that `save` wrote. The file is only data: nothing in it is run.

    Returns:
        A `Fit`, a `Posterior` or a plain `Predictor`, whichever was saved.
    """
    saved = storage.read(path)
    with _blaming(path):
        design = make_design(_joint_model(saved.model), saved.learnt)
        if saved.sampling is not None:
            return Posterior(design, saved.parameters, saved.sampling)
        if saved.estimation is None:
            return Predictor(design, saved.parameters)
        return Fit(design, saved.parameters, saved.estimation)


def _append_troubles(result: Any, troubles: list[Trouble]) -> Any:
    """Return an `Estimation` or a `Sampling` with `troubles` after its own."""
    return msgspec.structs.replace(result, troubles=[*result.troubles, *troubles])


def _joint_model(stated: Specification, **changes: Any) -> JointModel:
    """Through the constructor, which checks the formulas."""
    return JointModel(**msgspec.structs.asdict(stated) | changes)


@contextmanager
def _blaming(path: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"The model file {str(path)!r} is not valid. {error}") from None
