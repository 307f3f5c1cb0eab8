"""Dask data frames, on threads and on a cluster of two workers, against one process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import dask
import dask.dataframe as dd
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster, futures_of, get_task_stream
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.cli import app
from jaxjm.cluster import scoring
from jaxjm.cluster.frames import aligned
from jaxjm.cluster.partitions import Partitions, in_parts
from jaxjm.design.records import code_parts
from jaxjm.files.wanted import Wanted
from jaxjm.fitting.cohort import CohortLikelihood
from jaxjm.fitting.sizes import sizes_of
from jaxjm.fitting.start import coordinates_for
from jaxjm.fitting.studies import Studies
from jaxjm.tables.cohort import Cohort
from tests.helpers import CALL, assert_same_fit, compilations

MODEL = cohorts.model()
WANTED = Wanted("id", {}, ["t", "x"])
NUMBERS = np.arange(60)


def start_cluster():
    """Two worker processes on the loopback address."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # else it takes port 8787
    return LocalCluster(n_workers=2, scheduler_kwargs=quiet, **options)


@pytest.fixture(scope="module")
def cached_cluster():
    """A function that returns the current cluster, and starts one if there is none."""
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(start_cluster()))


@pytest.fixture
def disposable_cluster(cached_cluster):
    """Closes the cluster after a test that kills a worker, so that no other test gets it.

    Dask drops a worker that takes over 15 seconds to restart. Such tests are last in this file,
    because each new cluster's workers must import JAX and trace the kernels again.
    """
    cluster = cached_cluster()
    yield
    cached_cluster.cache_clear()
    cluster.close()


@pytest.fixture
def client(cached_cluster):
    """Makes the cluster Dask's scheduler. Tests without it run on threads."""
    with Client(cached_cluster()) as connected:
        connected.wait_for_workers(2, timeout=120)
        yield connected


def scattered(table, n=3):
    """With each patient's rows in any order and partition."""
    return dd.from_pandas(table.sample(frac=1, random_state=n).reset_index(drop=True), n)


def pieces(*tables):
    """Exactly these partitions, whatever their types."""
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed([*map(dask.delayed, tables)], tables[0][:0], verify_meta=False)


def pairs_of(visits, patients=None, wanted=WANTED):
    return dask.compute(*aligned(visits, patients, wanted))


def two_visits_each(ids):
    visits = pd.DataFrame({"id": ids, "t": NUMBERS})
    return pd.concat([visits, visits], ignore_index=True)


def assert_patients_are_whole(pairs):
    joined = [Cohort.join(*pair, MODEL) for pair in pairs]
    assert sum(x.size for x in joined) == 60 > max(x.size for x in joined)
    for cohort in joined:
        assert (np.bincount(cohort.who) == 2).all()
        assert (cohort.times == cohort.covariate("x")[cohort.who]).all()


@pytest.mark.parametrize(
    ("in_visits", "in_patients"),
    [
        (NUMBERS.astype(np.int32) - 30, NUMBERS - 30),
        (-NUMBERS.astype(float), pd.array(-NUMBERS, "Int64")),
        (2**60 + 101 * NUMBERS, (2**60 + 101 * NUMBERS).astype(np.uint64)),
        (pd.Categorical(NUMBERS), pd.Series(NUMBERS, dtype=object)),
        (pd.Categorical(NUMBERS.astype(str)), pd.Series(NUMBERS.astype(str), dtype=object)),
        (["0" * k + "7" for k in NUMBERS],) * 2,
    ],
)
def test_equal_ids_meet_whatever_their_types(in_visits, in_patients):
    patients = pd.DataFrame({"id": in_patients, "x": NUMBERS})
    for given in (patients, pieces(patients[:9], patients[:0], patients[9:])):
        pairs = pairs_of(scattered(two_visits_each(in_visits), 4), given)
        assert_patients_are_whole(pairs)
        assert {x for _, own in pairs for x in own.id.tolist()} == set(patients.id.tolist())


def test_any_kind_of_table_beside_a_dask_frame_and_an_id_that_is_the_index():
    visits, patients = two_visits_each(NUMBERS), pd.DataFrame({"id": NUMBERS, "x": NUMBERS})
    graded = pl.from_pandas(patients).with_columns(grade=pl.lit("a", pl.Enum(["b", "a"])))
    for tables in (
        (scattered(visits), pa.table(patients)),
        (scattered(visits).set_index("id"), patients.set_index("id")),
        (visits, scattered(patients)),
        (scattered(visits.merge(patients), 40), None),
        (scattered(visits), graded),
    ):
        pairs = pairs_of(*tables, Wanted("id", {"grade": []}, ["t", "x"]))
        assert_patients_are_whole(pairs)
    assert pairs[0][1].grade.cat.categories.tolist() == ["b", "a"]


def test_each_partition_is_read_once_and_only_when_asked_for():
    visits, reads = two_visits_each(NUMBERS).assign(note="unused"), []

    def read(k):
        reads.append(k)
        return visits[k::3]

    pairs = aligned(dd.from_map(read, range(3), meta=visits[:0]), None, WANTED)
    assert not reads
    assert all(own.note.isna().all() for own, _ in dask.compute(*pairs))
    assert sorted(reads) == [0, 1, 2]


def test_partitions_agree_on_types_and_categories():
    rows = two_visits_each(NUMBERS).assign(x=["c"] * 119 + ["a"])
    first, last = (own.astype({"x": "category"}) for own in (rows[:100], rows[100:]))
    for visits, _ in pairs_of(pieces(first, last.astype({"t": float}), rows[:0])):
        assert visits.x.cat.categories.tolist() == ["a", "c"]
        assert visits.t.dtype == float


def test_one_partition_settles_the_order_in_every_date():
    wanted = Wanted("id", {}, ["t"], dates=["t"])
    rows = pd.DataFrame({"id": NUMBERS, "t": "03/04/2020"})
    for telling, expected in (("13/04/2020", "2020-04-03"), ("04/13/2020", "2020-03-04")):
        pairs = pairs_of(pieces(rows[:30], rows[30:], rows[:1].assign(t=telling)), None, wanted)
        assert {x.strip() for own, _ in pairs for x in own.t} == {expected, "2020-04-13"}
    both = pieces(rows, rows.assign(t="13/04/2020"), rows.assign(t="04/13/2020"))
    with pytest.raises(jm.DataError, match="'t' holds '03/04/2020', which could have the day"):
        pairs_of(both, None, wanted)


def assert_same_result(found, expected):
    assert_same_fit(found, expected, within=1e-6)
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-6)
    assert found.estimation.sizes == expected.estimation.sizes
    assert found.design.learnt.summary == expected.design.learnt.summary
    assert found.troubles == expected.troubles


def test_a_cluster_gives_the_fit_of_one_process(client, trial, fitted, monkeypatch):
    kept, keep = [], Partitions.keep

    def recorded(*arguments):
        kept.extend((result := keep(*arguments)).delayed)
        return result

    monkeypatch.setattr(Partitions, "keep", recorded)
    assert_same_result(MODEL.fit(scattered(trial[0], 4), scattered(trial[1])), fitted)
    assert kept and all(futures_of(part) for part in kept)  # and so never on the client


@pytest.mark.slow
def test_workers_compile_once_for_all_passes_and_fits(client, trial):
    def count_compilations(dask_worker):
        dask_worker.counting = ExitStack()
        dask_worker.compiled = dask_worker.counting.enter_context(compilations())

    def counted(dask_worker):
        dask_worker.counting.close()
        return len(dask_worker.compiled)

    model = cohorts.model(marker="y ~ ns(t, df=2)", random="1", event="value(y)")
    client.run(count_compilations)
    for _ in range(2):
        model.fit(scattered(trial[0], 2), trial[1])
    assert 0 < max(client.run(counted).values()) <= 2


def assert_same_risks(found, expected):
    """A Dask frame has its patients in order of partition."""
    found = found.sort_values("id", kind="stable", ignore_index=True)
    pd.testing.assert_frame_equal(found, expected, rtol=0, atol=1e-12)


def test_threads_give_the_risks_from_one_table_and_with_options(trial, fitted):
    one, call = trial[0].merge(trial[1]), {"landmark": "last_visit", "horizons": [1, 3, 5]}
    lazy = fitted.predict(scattered(one), **call, tolerance=1e-6, device="cpu")
    expected = fitted.predict(one, **call, tolerance=1e-6, device="cpu")
    assert_same_risks(lazy.compute(), expected)
    with pytest.raises(jm.ArgumentError, match="horizons must be"):
        fitted.predict(scattered(one), landmark=5, horizons=-1)
    with pytest.raises(jm.ArgumentError, match="lazy Dask frame"):
        fitted.predict(scattered(one), **call, output="risks.csv")


def test_dask_partitions_are_checked_together(trial, fitted):
    visits, patients = trial[0][trial[0].id < 60], trial[1][:60]
    lazy = fitted.predict(scattered(visits, 4), patients.assign(age=12 * patients.age), **CALL)
    with pytest.raises(jm.DataError, match=r"60 patients.*'age'"):
        lazy.partitions[0].compute()
    incomplete = patients.assign(age=patients.age.mask(patients.id == 7)).drop(index=9)
    lazy = fitted.predict(scattered(visits, 4), incomplete, **CALL, on_invalid="flag")
    expected = fitted.predict(visits, incomplete, **CALL, on_invalid="flag")
    assert set(expected.id[expected.reason != ""]) == {7, 9}
    assert_same_risks(lazy.compute(), expected.sort_values("id", kind="stable", ignore_index=True))


@pytest.fixture
def command(client, trial, tmp_path, monkeypatch):
    """Runs a command on the trial's files, through the cluster."""
    monkeypatch.chdir(tmp_path)
    trial[0].sample(frac=1, random_state=0).to_parquet("visits.parquet")
    trial[1].to_parquet("patients.parquet")
    files = f"visits.parquet patients.parquet --scheduler {client.scheduler.address}"
    return lambda start, options: CliRunner().invoke(
        app, f"{start} {files} {options}", catch_exceptions=False
    )


def test_the_command_line_fits_through_a_scheduler(client, command, fitted):
    Path("model.toml").write_text(
        'time = "t"\nevent_time = "time"\nstatus = "status"\n'
        '[markers.y]\nformula = "y ~ t + t:trt"\nrandom = "1 + t"\n'
        f'[events.death]\nformula = "{cohorts.HAZARD}"\nbaseline = "weibull"\n'
    )
    with get_task_stream(client) as tasks:
        assert not command("fit model.toml", "-o fit.json").exit_code
    assert any("jaxjm-" in str(task["key"]) for task in tasks.data)
    assert_same_result(jm.load("fit.json"), fitted)
    assert "--scheduler does not apply to --sample" in command("fit model.toml", "--sample").stderr


def test_a_scheduler_that_is_not_there_is_an_error(standard, tmp_path):
    standard.save(tmp_path / "model.json")
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind(("127.0.0.1", 0))
        options = f"--landmark 5 --horizons 1 --scheduler 127.0.0.1:{unused.getsockname()[1]}"
        result = CliRunner().invoke(app, f"predict {tmp_path}/model.json visits.csv {options}")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Cannot reach a Dask scheduler" in result.stderr


def test_threads_give_the_fit_with_every_option(trial, capsys):
    visits, patients = trial
    weights = np.random.default_rng(0).uniform(1, 2, 400) * (patients.id % 5 > 0)
    table = pd.concat([visits, visits[50:53].assign(t=99)]).merge(patients.assign(w=weights))
    priors = {"events": {"death": {"coefficients": {"trt": dist.Normal(0, 0.1)}}}}
    options = {"weights": "w", "robust": True, "priors": priors, "drop_late_visits": True}
    fit = MODEL.fit(scattered(table), progress=True, **options)
    assert_same_result(fit, MODEL.fit(table, **options))
    assert fit.estimation.sizes.dropped_visits > 0
    assert "320/320" in capsys.readouterr().err


def test_troubles_name_the_same_patients_in_order(trial):
    visits, patients = (table.assign(id="patient-" + table.id.astype(str)) for table in trial)
    visits = visits.assign(y=visits.y.mask(visits.index == 900, 50))
    with pytest.warns(jm.FitWarning):
        found, expected = (MODEL.fit(own, patients) for own in (scattered(visits), visits))
    assert found.troubles[0].patients == (visits.id[900],)
    assert found.troubles == expected.troubles


def started(model, *tables, weights=None):
    """What a fit has learnt before its first pass."""
    with in_parts(model, *tables, weights, None) as parts, jax.enable_x64(True):
        studies = Studies(*code_parts(model, parts, weights, False))
        scales = ravel_pytree(coordinates_for(studies))[0]
        return studies.design.learnt, sizes_of(studies, studies.weights), np.asarray(scales)


def assert_same_start(model, visits, patients, n, **options):
    frame = scattered(visits, n)
    learnt, sizes, scales = started(model, frame, patients, **options)
    expected = started(model, frame.compute(), patients, **options)
    assert (learnt, sizes) == expected[:2]
    assert_allclose(scales, expected[2], rtol=1e-7, atol=1e-9)
    return learnt


def test_every_modelling_option_starts_as_in_one_process(case_name):
    assert_same_start(CASES[case_name].model, *CASES[case_name].simulate(60), 3)


def test_levels_and_knots_come_from_all_partitions_though_some_lack_patients_or_visits(trial):
    visits, patients = trial[0].query("id < 12"), trial[1][:30]
    patients = patients.assign(site=["c", "a", *"b" * 28], w=1 * (patients.id % 7 < 6))
    event = "site + C(trt) + ns(age, df=2) + value(y)"
    model = cohorts.model(jm.Spline(), marker="y ~ bs(t, df=4)", event=event)
    learnt = assert_same_start(model, visits, patients, 20, weights="w")
    assert learnt.levels == {"site": ["a", "b", "c"], "C(trt)": [0, 1]}


@pytest.mark.slow
def test_every_modelling_option_gives_the_fit_of_one_process(client, case_name):
    model, (visits, patients) = CASES[case_name].model, CASES[case_name].simulate(300)
    found = model.fit(scattered(visits), scattered(patients, 2))
    assert_same_result(found, model.fit(visits, patients))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda v, p: (v.assign(id=v.id.astype(str)), p),
        lambda v, p: (v, p.assign(id=p.id.astype(str))),
        lambda v, p: (v, pd.concat([p, p[7:8]])),
        lambda v, p: (v.assign(id=v.id.mask(v.index % 900 == 5)), p),
        lambda v, p: (v, p.assign(id=p.id.mask(p.id == 300))),
        lambda v, p: (v, p.drop(index=7)),
        lambda v, p: (v.rename(columns={"id": "Id"}), p),
        lambda v, p: (v, p.rename(columns={"age": "Age"})),
        lambda v, p: (v, p.assign(age=p.age.mask(p.id == 7))),
        lambda v, p: (v, p.assign(trt=["Old.", *["old", "new", "new"] * 133])),
        lambda v, p: (v, p.assign(status=0)),
        lambda v, p: (v.assign(y=np.nan), p),
        lambda v, p: (v.assign(y=2.0), p),
        lambda v, p: (v[:0], p[:0]),
    ],
)
def test_bad_tables_give_the_errors_of_one_process(trial, spoil):
    messages, tables = [], spoil(*trial)
    for given in (tables, [dd.from_pandas(x.reset_index(drop=True), 3) for x in tables]):
        with pytest.raises(jm.DataError) as caught:
            MODEL.fit(*given)
        messages.append(str(caught.value).partition("The patients' ids start")[0])
    assert messages[0] == messages[1]


def test_a_fault_in_several_partitions_says_so(client, trial):
    with pytest.raises(jm.DataError, match=r"'age' is missing.*others have faults too"):
        MODEL.fit(scattered(trial[0]), trial[1].assign(age=np.nan))


def test_other_verbs_refuse_dask_frames(trial):
    tables = scattered(trial[0]), trial[1]
    for verb in (MODEL.sample, MODEL.log_likelihood, partial(MODEL.cross_validate, **CALL)):
        with pytest.raises(jm.DataError, match="Read, collect or convert it first"):
            verb(*tables)


def test_tables_in_memory_do_not_import_dask():
    code = (
        "import sys, jaxjm.cluster.partitions as own\n"
        "with own.in_parts(None, [], None, None, None): assert 'dask' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.usefixtures("disposable_cluster")
@pytest.mark.slow
def test_a_worker_that_is_killed_midway_costs_only_time(client, monkeypatch):
    """On sparse records, so that the patients' finer rules are lost too."""
    tables = cohorts.simulate(cohorts.SCENARIOS["sparse"], 300, seed=1)
    expected = MODEL.fit(*tables)
    lost, refine = {}, CohortLikelihood.refine

    def refine_and_kill(likelihood, *arguments):
        changed = refine(likelihood, *arguments)
        if changed and not lost:
            holders = client.who_has(futures_of(likelihood.integrations.delayed))
            worker = next(own[0] for own in holders.values() if len(own) == 1)
            lost.update(worker=worker, likelihood=likelihood, n_passes=likelihood.n_passes)
            os.kill(client.run(os.getpid)[worker], signal.SIGKILL)
        return changed

    monkeypatch.setattr(CohortLikelihood, "refine", refine_and_kill)
    fit = MODEL.fit(scattered(tables[0], 4), tables[1])
    assert lost["worker"] not in client.nthreads()
    assert 0 < lost["n_passes"] < lost["likelihood"].n_passes
    assert_same_result(fit, expected)


@pytest.mark.usefixtures("disposable_cluster")
@pytest.mark.slow
def test_a_cluster_gives_the_risks_of_one_process_though_a_worker_dies(
    client, trial, fitted, tmp_path
):
    def die_once(rows, marker):
        if len(rows) and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    lazy = fitted.predict(scattered(trial[0], 4), scattered(trial[1]), **CALL)
    found = lazy.map_partitions(die_once, tmp_path / "died", meta=lazy._meta).compute()
    assert int((tmp_path / "died").read_text()) not in client.run(os.getpid).values()
    assert_same_risks(found, fitted.predict(*trial, **CALL))
    assert found.dtypes.equals(lazy.dtypes)


@pytest.mark.usefixtures("disposable_cluster")
def test_the_command_line_scores_through_a_scheduler(client, command, trial, fitted, monkeypatch):
    finished, lost = scoring._collect_result, []

    def kill_and_finish(*arguments):
        if not lost:
            lost.append(next(iter(client.run(os.getpid).items())))
            os.kill(lost[0][1], signal.SIGKILL)
        return finished(*arguments)

    monkeypatch.setattr(scoring, "_collect_result", kill_and_finish)
    fitted.save("fit.json")
    assert not command("predict fit.json", "--landmark 5 --horizons 1,3,5 -o out.parquet").exit_code
    assert lost[0][0] not in client.nthreads()
    expected = fitted.predict(*trial, **CALL)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected, rtol=0, atol=1e-12)
