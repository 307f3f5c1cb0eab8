"""Counts in a study and a hash of it, both of which add up over its parts."""

from typing import Any

import numpy as np
from jaxtyping import Float, UInt64

from jaxjm.design.records import Study
from jaxjm.fitting.result import Sizes
from jaxjm.fitting.studies import Studies

ODD = 0x9E3779B97F4A7C15  # multiplying by it spreads a hash's bits


def sizes_of(study: Study | Studies, counts: Float[np.ndarray, " patients"]) -> Sizes:
    design, studies = study.design, Studies.of(study)
    totals = np.sum(studies.parts.map(_totals, studies.split(counts)), axis=0)
    patients, dropped, *rest = totals.tolist()
    return Sizes(
        patients,
        dict(zip(design.hazards, rest, strict=False)),
        dict(zip(design.markers, rest[len(design.hazards) :], strict=True)),
        int(dropped),
        f"{sum(studies.parts.map(_fingerprint)) % 2**64:016x}",
    )


def _totals(study: Study, counts: Float[np.ndarray, " patients"]) -> list[float]:
    """Of patients, dropped visits, each event and each marker."""
    return [
        counts.sum(),
        study.n_dropped,
        *(counts[study.occurrences(name)[1]].sum() for name in study.design.hazards),
        *(counts @ measured.counts for measured in study.histories.markers),
    ]


def compute_covariate_fingerprint(study: Study) -> str:
    """Hash the encoded covariates, each bound to its patient's outcome and measurements.

    It includes changes over time, binomial trials and sides of censoring, and does not depend on
    the order of the rows. It is separate from `Sizes.fingerprint`, which models with different
    covariates must share.
    """
    histories = study.histories
    hashes = _hash_outcomes(study)
    for series in (*histories.markers, *histories.recurrences, *histories.changes):
        extra = () if series.extra is None else (series.extra,)
        row_hashes = _mix_columns(hashes[series.owners], series.times, series.values, *extra)
        np.add.at(hashes, series.owners, row_hashes)
    return f"{int(_mix_columns(hashes, *histories.covariates.T).sum()):016x}"


def _fingerprint(study: Study) -> int:
    """Of the outcomes, the weights and the measurements, whatever the order of the rows."""
    total = patients = _hash_outcomes(study)
    for own in (*study.histories.markers, *study.histories.recurrences):
        total = np.append(
            total.sum(), _mix_columns(np.repeat(patients, own.counts), own.times, own.values)
        )
    return int(total.sum())


def _hash_outcomes(study: Study) -> UInt64[np.ndarray, " patients"]:
    entries = [study.cohort.entries] * (study.histories.entry is not None)
    return _mix_columns(np.uint64(0), study.ended, *study.events.T, study.weights, *entries)


def _mix_columns(key: Any, *columns: np.ndarray) -> UInt64[np.ndarray, " rows"]:
    for column in columns:
        key = (key ^ (column.astype(np.float32) + 0).view(np.uint32)) * np.uint64(ODD)
        key ^= key >> np.uint64(32)
    return key
