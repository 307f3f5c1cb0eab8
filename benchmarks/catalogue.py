"""A simulated cohort for each modelling option, with true parameters and brute-force answers.

    case = CASES["competing_risks"]
    visits, patients = case.at_risk(6)
    known = case.model.with_parameters(case.parameters, data=case.simulate(200))
    expected = case.true_risk(visits, patients)

The "combined" cases cover the options in few models, each with at most three random effects.
`dataclasses.replace(case, parameters=...)` gives the answers under other values.
"""

import json
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg, special, stats

from benchmarks import reference
from benchmarks.reference_simulation import Censored, Independent, Ordinal, Serial, simulate

LAG, CUTS, LIMITS, MARKER_DF = 2, (2.5, 5.5, 8.5), (0.0, 3.0), 4
ANSWERS, GRADES = ["No", "Yes"], ["none", "mild", "moderate", "severe"]
DAY, DAYS_A_YEAR = pd.Timedelta(days=1), 365.25


def _exp(m):
    """Bounded, as is `_expit`, so that SciPy accepts the far corners of a grid."""
    return np.exp(np.clip(m, -30, 30))


def _expit(m):
    return special.expit(np.clip(m, -30, 30))


def _family(kind, p):
    """The reference's family of this kind, under a marker's parameters."""
    if kind in ("serial", "serial_only"):
        return Serial(p["serial_sigma"], p["range"], p.get("sigma", 0.0))
    if kind == "censored":
        return Censored(p["sigma"], *LIMITS)
    if kind == "ordinal":
        return Ordinal(p["thresholds"])
    size, shape, precision = p.get("size"), p.get("shape"), p.get("precision")
    families = {
        "gaussian": (stats.norm, lambda m, w: (m, p["sigma"])),
        "student_t": (stats.t, lambda m, w: (MARKER_DF, m, p["sigma"])),
        "bernoulli": (stats.bernoulli, lambda m, w: (_expit(m),)),
        "yes_no": (stats.bernoulli, lambda m, w: (_expit(m),)),
        "binomial": (stats.binom, lambda m, w: (w["trials"], _expit(m))),
        "poisson": (stats.poisson, lambda m, w: (_exp(m),)),
        "negative_binomial": (stats.nbinom, lambda m, w: (size, size / (size + _exp(m)))),
        "gamma": (stats.gamma, lambda m, w: (shape, 0, _exp(m) / shape)),
        "beta": (stats.beta, lambda m, w: (precision * _expit(m), precision * _expit(-m))),
    }
    return Independent(*families[kind])


def _marker_options(jm, kind):
    """The library's statement of the same."""
    if kind in ("serial", "serial_only"):
        return {"serial": jm.Autoregressive(measurement_error=kind == "serial")}
    families = {
        "gaussian": jm.Gaussian(),
        "student_t": jm.StudentT(df=MARKER_DF),
        "censored": jm.CensoredGaussian(lower=LIMITS[0], upper=LIMITS[1]),
        "bernoulli": jm.Bernoulli(),
        "yes_no": jm.Bernoulli(levels=ANSWERS),
        "binomial": jm.Binomial("trials"),
        "poisson": jm.Poisson(),
        "negative_binomial": jm.NegativeBinomial(),
        "gamma": jm.Gamma(),
        "beta": jm.Beta(),
        "ordinal": jm.Ordinal(GRADES),
    }
    return {"family": families[kind]}


def _marker_terms(y, beta, first, count):
    """Each association term of a straight-line marker whose effects start at b[first]."""

    def effect(b, k):
        return b[first + k] if k < count else 0.0

    def slope(t, w, b):
        return beta["t"] + beta.get("t:trt", 0) * w["trt"] + effect(b, 1)

    def value(t, w, b):
        level = beta.get("Intercept", 0) + beta.get("dose", 0) * w.get("dose", 0) + effect(b, 0)
        return level + slope(t, w, b) * t

    return {
        f"value({y})": value,
        f"slope({y})": slope,
        f"integral({y})": lambda t, w, b: t * value(t / 2, w, b),
        f"average({y})": lambda t, w, b: value(t / 2, w, b),
        f"value({y}, lag={LAG})": lambda t, w, b: value(np.maximum(t - LAG, 0), w, b),
        f"shared({y})[Intercept]": lambda t, w, b: effect(b, 0),
        f"shared({y})[t]": lambda t, w, b: effect(b, 1),
        f"expit(value({y}))": lambda t, w, b: special.expit(value(t, w, b)),
        f"value({y}):trt": lambda t, w, b: value(t, w, b) * w["trt"],
        f"value({y}):t": lambda t, w, b: value(t, w, b) * t,
    }


def _strata(baseline):
    return {} if {"shape", "log_rates"} & set(baseline) else baseline


def _log_baseline(p, t, w):
    if _strata(p):
        return sum((w["centre"] == level) * _log_baseline(p[level], t, w) for level in p)
    if "log_rates" in p:
        return np.asarray(p["log_rates"])[np.searchsorted(CUTS, t)]
    return p["intercept"] + np.log(p["shape"]) + (p["shape"] - 1) * np.log(t)


def _log_rate(p, terms, frailty=False):
    def log_rate(t, w, b):
        total = _log_baseline(p["baseline"], t, w) + (b[-1] if frailty else 0)
        total = sum((c * terms[name](t, w, b) for name, c in p["coefficients"].items()), total)
        return np.where(t < p["start_time"], -np.inf, total) if p.get("start_time") else total

    return log_rate


def _formula(p):
    names = (name.split("[")[0] for name in p["coefficients"] if name != "Intercept")
    return " + ".join(dict.fromkeys(names))


def _event_options(jm, p):
    strata = _strata(p["baseline"])
    piecewise = "log_rates" in next(iter(strata.values()), p["baseline"])
    baseline = jm.PiecewiseConstant(list(CUTS)) if piecewise else jm.Weibull()
    return {"baseline": baseline} | ({"strata": "centre"} if strata else {})


@dataclass(frozen=True)
class Case:
    """The formulas are the coefficients' names. Groups are by `sex`, and strata by `centre`."""

    parameters: dict
    markers: dict[str, tuple[str, int]]  # each one's kind, and its number of random effects
    frailty: bool = False  # of the one recurrent event, "visit" or "readmission"
    blocks: str | list | None = None
    df: float | None = None
    earliest_entry: float = 0.0
    latest_entry: float = 0.0
    truncation: str = "marginal"
    time_varying: str | None = None
    long: bool = False
    dates: bool = False
    visit_gap: float = 1.0
    landmark: float = 5.0
    horizons: list[float] = field(default_factory=lambda: [1.0, 3.0, 5.0])

    @cached_property
    def model(self):
        import jaxjm as jm  # Here, so that the true answers do not depend on the library.

        p, markers, events = self.parameters, {}, {}
        for y, (kind, count) in self.markers.items():
            formula, random = f"{y} ~ {_formula(p['markers'][y])}", ("0", "1", "1 + t")[count]
            markers[y] = jm.Marker(formula, random=random, **_marker_options(jm, kind))
        for code, (name, event) in enumerate(p["events"].items(), 1):
            events[name] = jm.Event(_formula(event), code=code, **_event_options(jm, event))
        columns = {"time": "t", "event_time": "time", "status": "status"}
        return jm.JointModel(markers=markers, events=events, **columns, **self._options(jm))

    def _options(self, jm):
        effects = {"blocks": self.blocks} if self.blocks else {}
        if "means" in self.parameters["random_effects"]:
            effects |= {"mean_by": "sex", "covariance_by": "sex"}
        prior = jm.MultivariateT(df=self.df, **effects) if self.df else jm.Normal(**effects)
        options = {"random_effects": prior}
        for name, p in self.parameters.get("recurrent", {}).items():
            more = {"column": None if name == "visit" else name, "frailty": self.frailty}
            options["recurrent"] = {
                name: jm.Recurrent(_formula(p), **more, **_event_options(jm, p))
            }
        if self.latest_entry:
            options |= {"entry": "entry", "truncation": self.truncation}
        if self.time_varying:
            options["time_varying"] = [self.time_varying]
        if self.long:
            options["long"] = jm.Long(name="test", value="result")
        return options | ({"origin": "enrolled", "unit": "years"} if self.dates else {})

    @cached_property
    def truth(self):
        p, markers, first = self.parameters, {}, 0
        terms = {name: lambda t, w, b, name=name: w[name] for name in ("trt", "age", "dose")}
        terms |= {f"frailty({name})": lambda t, w, b: b[-1] for name in p.get("recurrent", {})}
        for y, (kind, count) in self.markers.items():
            terms |= _marker_terms(y, p["markers"][y]["coefficients"], first, count)
            markers[y] = reference.Marker(terms[f"value({y})"], _family(kind, p["markers"][y]))
            first += count
        recurrent = {
            None if name == "visit" else name: _log_rate(event, terms, self.frailty)
            for name, event in p.get("recurrent", {}).items()
        }
        hazards = [_log_rate(event, terms) for event in p["events"].values()]
        rest = self.df, recurrent, self._breaks(), self.time_varying
        return reference.Truth(
            markers, hazards, self._effects, *rest, self.truncation == "conditional"
        )

    def _breaks(self):
        events = self.parameters["events"].values()
        piecewise = any("log_rates" in event["baseline"] for event in events)
        lagged = any("lag=" in name for event in events for name in event["coefficients"])
        hazards = (*events, *self.parameters.get("recurrent", {}).values())
        start_times = tuple(p["start_time"] for p in hazards if p.get("start_time"))
        return CUTS * piecewise + (LAG,) * lagged + start_times

    def _effects(self, w):
        p = self.parameters["random_effects"]
        covariance = p["covariance"][w["sex"]] if "means" in p else p["covariance"]
        return p.get("means", {}).get(w["sex"], [0.0] * len(covariance)), covariance

    def _covariates(self, rng, n):
        patients = {
            "id": np.arange(n),
            "trt": rng.integers(0, 2, n),
            "age": rng.normal(50, 10, n).round(1),
            "sex": rng.choice(["f", "m"], n),
            "centre": rng.choice(["A", "B", "C"], n),
            "trials": rng.integers(4, 13, n),
        }
        if self.latest_entry:  # Several share the earliest entry, which pins down the early hazard.
            entries = rng.uniform(self.earliest_entry - 0.5, self.latest_entry, n)
            patients["entry"] = entries.clip(self.earliest_entry)
        return pd.DataFrame(patients)

    def simulate(self, n, seed=0):
        """Visits and patients, in the form that `model` takes."""
        rng = np.random.default_rng(seed)
        candidates = self._covariates(rng, 2 * n + 30 if self.latest_entry else n)
        visits, patients = simulate(self.truth, candidates, rng, self.visit_gap)
        visits, patients = _subset(visits, patients, n)
        for y, labels in self._labels().items():
            visits[y] = visits[y].map(dict(enumerate(labels)))
        if self.long:
            visits = _lengthen(visits, text=bool(self._labels()))
        return _with_dates(visits, patients, rng) if self.dates else (visits, patients)

    def at_risk(self, n, seed=0):
        """Exactly `n` patients who are followed past the landmark, with all their visits."""
        visits, patients = self.simulate(3 * n + 50, seed)
        followed = self._plain(visits, patients)[1].time > self.landmark
        return _subset(visits, patients[followed], n)

    def _labels(self):
        labels = {"yes_no": ANSWERS, "ordinal": GRADES}
        return {y: labels[kind] for y, (kind, _) in self.markers.items() if kind in labels}

    def _plain(self, visits, patients):
        """The tables as the reference takes them: numbers only, and a column for each marker."""
        if self.dates:
            origin = visits.id.map(patients.set_index("id").enrolled)
            visits = visits.assign(t=(visits.t - origin) / DAY / DAYS_A_YEAR)
            patients = patients.assign(time=(patients.time - patients.enrolled) / DAY / DAYS_A_YEAR)
        if self.long:
            visits = visits.assign(
                **{y: visits.result.where(visits.test == y) for y in self.markers}
            )
        for y, labels in self._labels().items():
            visits = visits.assign(**{y: visits[y].map({v: k for k, v in enumerate(labels)})})
        return visits.astype(dict.fromkeys(self.markers, float)), patients

    def true_risk(self, visits, patients, landmark=None, horizons=None, **options):
        """Shape (patients, events, horizons). Each patient is taken to reach the landmark."""
        landmark = self.landmark if landmark is None else landmark
        horizons = self.horizons if horizons is None else horizons
        tables = self._plain(visits, patients)
        return reference.risk(self.truth, *tables, landmark, horizons, **options)

    def true_log_likelihood(self, visits, patients, **options):
        return reference.log_likelihood(self.truth, *self._plain(visits, patients), **options)

    def true_effects(self, visits, patients, landmark=None, **options):
        """Posterior means and covariances, from the whole record or up to a landmark."""
        return reference.effects(self.truth, *self._plain(visits, patients), landmark, **options)


def _subset(visits, patients, n):
    patients = patients.head(n).reset_index(drop=True)
    assert len(patients) == n
    return visits[visits.id.isin(patients.id)].reset_index(drop=True), patients


def _lengthen(visits, text):
    """A row for each measurement. Beside labels numbers are text too, as when read from a CSV."""
    rows = visits.melt(["id", "t"], var_name="test", value_name="result").dropna()
    if text:
        rows["result"] = [x if isinstance(x, str) else f"{x:.17g}" for x in rows.result]
    return rows.sort_values(["id", "t"], ignore_index=True)


def _with_dates(visits, patients, rng):
    """Whole days, rounded so that no visit passes the end of follow-up."""
    enrolled = pd.Timestamp("2005-01-01") + DAY * pd.Series(rng.integers(0, 2000, len(patients)))
    origin = visits.id.map(enrolled.set_axis(patients.id))
    visits = visits.assign(t=origin + DAY * (visits.t * DAYS_A_YEAR).astype(int))
    time = enrolled + DAY * np.ceil(patients.time * DAYS_A_YEAR).astype(int)
    return visits, patients.assign(enrolled=enrolled, time=time)


# Building blocks

D = [[1.0, 0.07], [0.07, 0.032]]
NARROW = [[0.36, 0.015], [0.015, 0.008]]  # for a log link, where D would give huge values
LINE = {"Intercept": 0.5, "t": 0.18, "t:trt": -0.05}
GENTLE = {"Intercept": 0.8, "t": 0.08, "t:trt": -0.04}
MARKERS = {
    "gaussian": {"coefficients": LINE, "sigma": 0.35},
    "serial": {"coefficients": LINE, "sigma": 0.25, "serial_sigma": 0.5, "range": 1.0},
    "serial_only": {"coefficients": LINE, "serial_sigma": 0.45, "range": 0.7},
    "student_t": {"coefficients": LINE, "sigma": 0.35},
    "censored": {"coefficients": LINE, "sigma": 0.5},
    "bernoulli": {"coefficients": LINE | {"Intercept": -0.5}},
    "yes_no": {"coefficients": LINE | {"Intercept": -0.5}},
    "binomial": {"coefficients": LINE | {"Intercept": -0.5}},
    "poisson": {"coefficients": GENTLE},
    "negative_binomial": {"coefficients": GENTLE, "size": 4.0},
    "gamma": {"coefficients": GENTLE, "shape": 6.0},
    "beta": {"coefficients": GENTLE | {"Intercept": -0.5}, "precision": 15.0},
    "ordinal": {"coefficients": {"t": 0.18, "t:trt": -0.05}, "thresholds": [-1.0, 0.5, 2.0]},
}
GROUPS = {
    "covariance": {"f": D, "m": [[0.5, -0.02], [-0.02, 0.05]]},
    "means": {"m": [0.5, -0.08]},
}
VALUE = {"value(y)": 1.0}


def weibull(intercept, shape=1.2):
    return {"intercept": intercept, "shape": shape}


def steps(first):
    return {"log_rates": [first + rise for rise in (0.0, 0.3, 0.1, 0.4)]}


def rate(baseline, coefficients):
    return {"coefficients": coefficients, "baseline": baseline}


def death(baseline, terms=VALUE):
    return {"death": rate(baseline, {"trt": -0.3, "age": 0.04} | terms)}


def set_start_time(hazards, start_time):
    return {name: hazard | {"start_time": start_time} for name, hazard in hazards.items()}


def dosed(kind):
    return MARKERS[kind] | {"coefficients": LINE | {"dose": -0.3}}


def diagonal(*blocks):
    return linalg.block_diag(*blocks).tolist()


def exchangeable(count, correlation, block):
    return np.kron(correlation + (1 - correlation) * np.eye(count), block).tolist()


def case(events, markers=("gaussian", 2), effects=D, recurrent=None, values=None, **options):
    """`markers` is a (kind, number of effects) for `y`, or several of them by name."""
    markers = markers if isinstance(markers, dict) else {"y": markers}
    parameters = {
        "markers": {y: MARKERS[kind] for y, (kind, _) in markers.items()} | (values or {}),
        "random_effects": effects if isinstance(effects, dict) else {"covariance": effects},
        "events": events,
    }
    parameters |= {"recurrent": recurrent} if recurrent else {}
    # Unlike deepcopy, this leaves no block shared, so that changing one value changes no other.
    return Case(json.loads(json.dumps(parameters)), markers, **options)


def gaussians(count, covariance, **options):
    """Markers y1, y2, ..., no two alike, so that mixing them up shows."""
    names = [f"y{k + 1}" for k in range(count)]
    values = {
        y: {"coefficients": LINE | {"Intercept": 0.5 - 0.2 * k}, "sigma": 0.35 + 0.05 * k}
        for k, y in enumerate(names)
    }
    alphas = zip(names, (0.7, -0.4, 0.5, 0.3, -0.25), strict=False)
    events = death(weibull(-6.2), {f"value({y})": alpha for y, alpha in alphas})
    scales = np.repeat(1 - 0.08 * np.arange(count), 2)
    covariance = (np.outer(scales, scales) * covariance).tolist()
    markers = dict.fromkeys(names, ("gaussian", 2))
    return case(events, markers, covariance, values=values, **options)


def causes(first, terms=VALUE):
    return death(first, terms) | {
        "transplant": rate(weibull(-5.9, 1.6), {"trt": 0.3, "value(y)": 0.5}),
    }


DEATH = death(weibull(-6.5))
VISITS = {"visit": rate(weibull(-0.3, 0.9), {"trt": 0.2, "value(y)": 0.4})}
READMISSIONS = {"readmission": rate(weibull(-1.9, 1.1), {"trt": -0.3, "value(y)": 0.4})}
WIDE = [[2.0, 0.1], [0.1, 0.08]]  # for yes-or-no answers, each of which says little
OTHER = {"trt": 0.2, "value(y)": -0.3}

CASES: dict[str, Case] = {
    "standard": case(DEATH),
    "serial": case(DEATH, ("serial", 2), visit_gap=0.5),
    "serial_no_error": case(DEATH, ("serial_only", 2), visit_gap=0.5),
    "informative_visits": case(DEATH, recurrent=VISITS),
    "informative_visits_frailty": case(
        death(weibull(-6.5), VALUE | {"frailty(visit)": 0.6}),
        effects=diagonal(D, 0.3),
        recurrent=VISITS,
        frailty=True,
    ),
    "readmissions_frailty": case(
        DEATH, effects=diagonal(D, 0.5), recurrent=READMISSIONS, frailty=True
    ),
    "three_markers": gaussians(3, exchangeable(3, 0.4, D)),
    "block_diagonal": gaussians(
        3, diagonal(exchangeable(2, 0.4, D), D), blocks=[["y1", "y2"], ["y3"]]
    ),
    "five_markers": gaussians(5, exchangeable(5, 0.3, D)),
    "long_table": gaussians(2, exchangeable(2, 0.4, D), long=True),
    "student_t": case(DEATH, ("student_t", 2)),
    "censored_gaussian": case(DEATH, ("censored", 2)),
    "bernoulli": case(
        death(weibull(-5.4), {"value(y)": 0.6}), ("bernoulli", 2), WIDE, visit_gap=0.5
    ),
    "binomial": case(death(weibull(-5.5)), ("binomial", 2)),
    "poisson": case(death(weibull(-6.3)), ("poisson", 2), NARROW),
    "negative_binomial": case(death(weibull(-6.3)), ("negative_binomial", 2), NARROW),
    "gamma": case(death(weibull(-6.3)), ("gamma", 2), NARROW),
    "beta": case(death(weibull(-5.0)), ("beta", 2), NARROW),
    "ordinal": case(death(weibull(-5.7), {"value(y)": 0.6}), ("ordinal", 2), WIDE),
    "three_counts": case(
        death(weibull(-7.0), {"value(y1)": 0.6, "value(y2)": 0.5, "value(y3)": 0.4}),
        dict.fromkeys(("y1", "y2", "y3"), ("poisson", 2)),
        exchangeable(3, 0.4, NARROW),
    ),
    "slope": case(death(weibull(-6.6), {"value(y)": 0.8, "slope(y)": 2.5})),
    "integral": case(death(weibull(-6.0), {"integral(y)": 0.15})),
    "average": case(death(weibull(-6.2), {"average(y)": 1.0})),
    "lag": case(death(weibull(-6.2), {f"value(y, lag={LAG})": 1.0})),
    "shared": case(death(weibull(-5.3), {"shared(y)[Intercept]": 0.7, "shared(y)[t]": 3.0})),
    "expit": case(
        death(weibull(-6.6), {"expit(value(y))": 2.5}), ("yes_no", 2), WIDE, visit_gap=0.5
    ),
    "interaction": case(death(weibull(-6.5), {"value(y)": 0.8, "value(y):trt": 0.4})),
    "time_varying_coefficient": case(death(weibull(-6.5), {"value(y)": 1.3, "value(y):t": -0.07})),
    "competing_risks": case(
        causes(weibull(-6.4, 0.8)) | {"other": rate(weibull(-4.4, 1.1), OTHER)}
    ),
    "strata": case(
        death({"A": weibull(-6.5), "B": weibull(-5.4, 0.8), "C": weibull(-7.6, 1.6)}),
    ),
    "delayed_entry": case(death(weibull(-6.7), {"value(y)": 1.25}), latest_entry=4.9),
    "late_start": case(
        set_start_time(death(weibull(-6.0), {"value(y)": 1.25}), 2.0),
        earliest_entry=2.0,
        latest_entry=4.9,
    ),
    "conditional_truncation": case(
        set_start_time(death(weibull(-6.0), {"value(y)": 1.25}), 2.0),
        earliest_entry=2.0,
        latest_entry=4.9,
        truncation="conditional",
    ),
    "time_varying_covariate": case(
        death(weibull(-6.6), VALUE | {"dose": 0.4}),
        values={"y": dosed("gaussian")},
        time_varying="dose",
    ),
    "multivariate_t": case(DEATH, df=4),
    "groups": case(DEATH, effects=GROUPS),
    "calendar_dates": case(DEATH, dates=True),
    "combined_serial_groups": case(
        death(weibull(-6.8), {"value(y)": 0.8, "slope(y)": 2.0, "value(y):trt": 0.3}),
        ("serial", 2),
        GROUPS,
        latest_entry=4.0,
        visit_gap=0.5,
    ),
    "combined_associations": case(
        death(
            steps(-5.8),
            {
                "integral(y)": 0.08,
                "average(y)": 0.3,
                f"value(y, lag={LAG})": 0.5,
                "shared(y)[Intercept]": -0.2,
                "shared(y)[t]": 1.5,
                "value(y):t": -0.04,
            },
        ),
        dates=True,
    ),
    "combined_events": case(
        causes(
            {"A": weibull(-7.0, 0.8), "B": weibull(-6.4, 0.7), "C": weibull(-7.4, 0.9)},
            VALUE | {"dose": 0.4, "frailty(visit)": 0.6},
        )
        | {"other": rate(steps(-4.2), OTHER)},
        ("serial_only", 2),
        diagonal(D, 0.3),
        VISITS,
        values={"y": dosed("serial_only")},
        frailty=True,
        latest_entry=3.0,
        time_varying="dose",
    ),
    "combined_discrete_long": case(
        death(weibull(-7.3), {"expit(value(y1))": 2.0, "value(y2)": 0.7, "value(y3)": 0.4}),
        {"y1": ("yes_no", 1), "y2": ("poisson", 1), "y3": ("ordinal", 1)},
        diagonal(2.0, 0.36, 1.5),
        blocks="markers",
        long=True,
    ),
    "combined_families": case(
        death(weibull(-6.2), {"value(y1)": 0.5, "value(y3)": -0.5, "value(y6)": 0.8}),
        {
            "y1": ("binomial", 1),
            "y2": ("negative_binomial", 0),
            "y3": ("gamma", 1),
            "y4": ("beta", 0),
            "y5": ("student_t", 0),
            "y6": ("censored", 1),
        },
        [[1.0, -0.15, 0.3], [-0.15, 0.36, 0.1], [0.3, 0.1, 0.8]],
    ),
    "combined_t_readmissions": case(DEATH, recurrent=READMISSIONS, df=6),
}
